"""Rows of the session's experiments that have something to show, and the links that a list shows."""

import re
from html import unescape


def recursed_example(sql, experiment):
    """One that has a merge and was reached by recursion."""
    return sql(f"""
        SELECT p.*, m.fork_ply, m.merged_move, (SELECT sample_id FROM roots WHERE id = p.root_id)
        FROM example_provenance p JOIN merges m ON m.id = p.merge_id
        WHERE experiment = '{experiment}' AND depth > 0 ORDER BY fork_ply IS NULL, example_id LIMIT 1""")[0]


def writing_trajectory(sql, experiment):
    """A training trajectory that wrote lines, with credit if any has."""
    return sql(f"""
        SELECT * FROM command_credit
        WHERE experiment = '{experiment}' AND split = 'train' AND lines_written > 0
        ORDER BY fallback IS NOT NULL, credit DESC, trajectory_id LIMIT 1""")[0]


def walk(client, path, link=r'class="card root" href="([^"]+)"'):
    """The matching links on a list's pages, and the number of pages."""
    found, pages = [], 0
    while path:
        text, pages = client.get(path).raise_for_status().text, pages + 1
        found += re.findall(link, text)
        path = (following := re.search(r'rel="next" href="([^"]+)"', text)) and unescape(following[1])
    return found, pages
