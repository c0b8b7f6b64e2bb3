"""Counts a round's roots by outcome, lists them, and finds them by position, record, phrase or id."""

from dataclasses import replace
from typing import Any

import chess
from sqlalchemy import Connection, Row, text

from lineal.db.paging import Listing, Page, Selection, fetch_page, says, scan_page
from lineal.db.queen import datasets
from lineal.methods.queen.decisions import OUTCOMES

_AHEAD = 1000
_SHOWN = """
SELECT t.id, t.fen, t.depth, t.outcome, t.reason, t.cp, t.mate, t.round_id, r.number AS round_number,
       e.name AS experiment, x.id AS example_id, o.name AS source, s.record_id, s.title,
       (SELECT move FROM children WHERE id = coalesce(
            (SELECT from_child_id FROM roots WHERE (sample_id, depth) = (t.sample_id, t.depth + 1)),
            (SELECT chosen_child_id FROM merges WHERE root_id = t.id))) AS move
FROM page JOIN roots t USING (id)
JOIN rounds r ON r.id = t.round_id JOIN experiments e ON e.id = r.experiment_id
JOIN samples s ON s.id = t.sample_id JOIN sources o ON o.id = s.source_id
LEFT JOIN examples x ON x.root_id = t.id"""
_SCORE = "coalesce(cp, CASE WHEN mate > 0 THEN 1000000 - mate ELSE -1000000 - mate END)"
"""A mate lies beyond every score in centipawns, and a quicker one further out."""
_DRAWN = "FROM samples WHERE round_id = :round AND purpose = 'roots'"
# It reads only columns of roots_listing_idx.
_ROOTS = Listing(
    rows="roots WHERE round_id = :round",
    conditions={
        "outcome": "outcome = :outcome",
        "source": f"sample_id IN (SELECT id {_DRAWN} AND source_id = CAST(:source AS bigint))",
        "ahead": """id IN (SELECT unnest(CAST(:ahead AS bigint[])))
                    AND (SELECT source_id FROM samples WHERE id = sample_id) = CAST(:source AS bigint)""",
        "depth": "depth = :depth",
        "min_score": f"{_SCORE} >= round(:min_score * 100)",
        "max_score": f"{_SCORE} <= round(:max_score * 100)",
    },
    sorts={"id": "id", "score": _SCORE, "depth": "depth", "outcome": 'outcome COLLATE "C"'},
    shown=_SHOWN,
)


def _listed(ids: str) -> str:
    """Builds a listing from a query of root ids. It limits the ids first, so that few rows are joined."""
    return f"WITH page(id) AS ({ids} ORDER BY 1 LIMIT :limit) {_SHOWN} ORDER BY t.id"


# Comparing whole rows leaves the planner no other index to prefer, whatever its statistics say.
_BY_OUTCOME = _listed("""
SELECT t.id FROM unnest(CAST(:outcomes AS text[])) AS wanted,
LATERAL (SELECT id, round_id, outcome FROM roots WHERE (round_id, outcome, id) > (:round, wanted, :after)
         ORDER BY round_id, outcome, id LIMIT :limit) t
WHERE (t.round_id, t.outcome) = (:round, wanted)""")
# OFFSET 0 keeps these on their own indexes: in the order of ids, a rare match would mean reading every root.
_BY_POSITION = _listed("""
SELECT id FROM (SELECT id, fen FROM roots WHERE split_part(fen, ' ', 1) = ANY(:placements) OFFSET 0) t
WHERE id > :after AND fen LIKE ANY(:patterns)""")
_BY_RECORD = _listed("""
SELECT id FROM (SELECT t.id FROM samples s JOIN roots t ON t.sample_id = s.id
                WHERE s.record_id = :record
                   OR (s.record_id LIKE 'http%' AND split_part(s.record_id, '/', -1) = :record) OFFSET 0) t
WHERE id > :after""")
_CALL_SAYS = f"""(SELECT {says("reply || ' ' || reasoning")} FROM chat_calls WHERE id = {{}}.call_id)"""
_BY_DETAIL = _listed(f"""
SELECT t.id FROM roots t WHERE t.id > :after AND t.id <= :until AND (
    {says("t.reason")} OR replace(t.outcome, '_', ' ') = lower(replace(:phrase, '_', ' '))
    OR (SELECT {says("concat_ws(' ', s.title, o.name, s.record_id)")}
        FROM samples s JOIN sources o ON o.id = s.source_id
        WHERE s.id = t.sample_id AND :phrase NOT IN (coalesce(s.record_id, ''),
                                                     coalesce(split_part(s.record_id, '/', -1), '')))
    OR (SELECT bool_or({says("sentence || ' ' || reason")}) FROM claims WHERE root_id = t.id AND NOT holds)
    OR {says("t.text")} OR (SELECT bool_or({says("text")}) FROM children WHERE root_id = t.id)
    OR (SELECT {says("m.text")} OR {_CALL_SAYS.format("m")} FROM merges m WHERE root_id = t.id)
    OR {_CALL_SAYS.format("t")}
)""")
_BY_PHRASE = f"""
SELECT x.id, x.fen, x.readable AS text, x.round_id, r.number AS round_number, e.name AS experiment
FROM (SELECT * FROM examples WHERE id > :after AND id <= :until AND {says("readable")}
      ORDER BY id LIMIT :limit) x
JOIN rounds r ON r.id = x.round_id JOIN experiments e ON e.id = r.experiment_id ORDER BY x.id"""
# It hops from one source to the next in the index, and so reads one sample of each.
_SOURCES = f"""
WITH RECURSIVE drawn(id) AS (
    SELECT min(source_id) {_DRAWN}
    UNION ALL
    SELECT (SELECT min(source_id) {_DRAWN} AND source_id > drawn.id) FROM drawn WHERE id IS NOT NULL)
SELECT id::text, name FROM drawn JOIN sources USING (id) ORDER BY name"""


def funnel(connection: Connection, round_id: int) -> dict[str, int]:
    """The outcomes that occurred, with their numbers of roots, in the order of `OUTCOMES`."""
    counts = datasets.funnel(connection, round_id)
    return {outcome: counts[outcome] for outcome in OUTCOMES if outcome in counts}


def root_sources(connection: Connection, round_id: int) -> dict[str, str]:
    """The names of the sources that a round drew its roots from, by id."""
    return dict(connection.execute(text(_SOURCES), {"round": round_id}).all())


def roots_of(connection: Connection, round_id: int, selection: Selection) -> Page:
    others = dict(selection.filters)
    # Gathering a large source's samples is slow, but it nearly always fills a page from the next roots.
    if source := others.pop("source", None):
        ahead = _ROOTS.next_ids(connection, replace(selection, filters=others), _AHEAD, round=round_id)
        page = _ROOTS.page(
            connection, replace(selection, filters={"ahead": ahead}), round=round_id, source=source
        )
        if page.after or len(ahead) < _AHEAD:
            return page
    if selection.filters.keys() - {"outcome"} or selection.sort != "id" or selection.descending:
        return _ROOTS.page(connection, selection, round=round_id)
    outcomes = list(selection.filters.values() or OUTCOMES)  # The index has these in order.
    return fetch_page(connection, _BY_OUTCOME, selection.after, round=round_id, outcomes=outcomes)


def roots_at(connection: Connection, board: chess.Board, after: int = 0, *, any_turn: bool = False) -> Page:
    """Roots with these pieces, and those that the model sees alike: with colours swapped, or mirrored."""
    twins = [board, board.mirror()]
    if not board.castling_rights:
        twins += [twin.transform(chess.flip_horizontal) for twin in twins]
    patterns = [f"{twin.board_fen()} {'_' if any_turn else 'bw'[twin.turn]} %" for twin in twins]
    placements = [twin.board_fen() for twin in twins]
    return fetch_page(connection, _BY_POSITION, after, placements=placements, patterns=patterns)


def roots_from(connection: Connection, record_id: str, after: int = 0) -> Page:
    """Roots that started in the puzzle or game with this id, which may be the last part of its address."""
    return fetch_page(connection, _BY_RECORD, after, record=record_id)


def roots_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    """By outcome, reason, false claim, players, source or any text but a prompt. Ids are for `roots_from`."""
    return scan_page(connection, "roots", _BY_DETAIL, after, seconds, cost=10, phrase=phrase)


def examples_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    return scan_page(connection, "examples", _BY_PHRASE, after, seconds, phrase=phrase)


def describe_example(connection: Connection, example_id: int) -> Row[Any] | None:
    query = "SELECT id AS page, fen AS detail, round_id FROM examples WHERE id = :id"
    return connection.execute(text(query), {"id": example_id}).first()


def describe_root(connection: Connection, root_id: int) -> Row[Any] | None:
    query = "SELECT id AS page, outcome || ': ' || reason AS detail, round_id FROM roots WHERE id = :id"
    return connection.execute(text(query), {"id": root_id}).first()


def describe_merge(connection: Connection, merge_id: int) -> Row[Any] | None:
    query = """SELECT t.id AS page, 'of root ' || t.id AS detail, t.round_id
               FROM merges m JOIN roots t ON t.id = m.root_id WHERE m.id = :id"""
    return connection.execute(text(query), {"id": merge_id}).first()
