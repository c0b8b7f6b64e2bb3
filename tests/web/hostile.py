"""Markup and escape codes, planted wherever a model, a user's file or a terminal can put text."""

MARKUP = "\"'></title></svg></pre><i id=planted>[bold]x</i><script>alert(1)</script>"
PAYLOAD = f"{MARKUP}\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"
CONTROLS = set("\x1b\x07\x9b\r\u202e")

TEXTS = {
    "samples": ("place", "title"),
    "sources": ("name", "path"),
    "roots": ("reason",),
    "components": ("name",),
    "rounds": ("error",),
    "experiments": ("note",),
    "tasks": ("instruction",),
    "round_tasks": ("name",),
    "steps": ("reply", "shown"),
    "commands": ("text",),
}
BYTES = {
    "commands": ("output",),
    "trajectories": ("verifier_output",),
    "file_versions": ("path", "content"),
    "file_reads": ("path",),
    "verifier_reads": ("path",),
    "edges": ("via",),
}
EXPLANATIONS = {"roots": ("text",), "children": ("text",), "merges": ("text",), "examples": ("readable",)}


def plant(connection, queen):
    """Also gives each merge a chat call and each root a false claim, and forks and rolls back `queen`."""
    values = {"text": PAYLOAD, "bytes": PAYLOAD.encode() + b"\x00\xff", "queen": queen}
    for columns_of, value in (
        (TEXTS, "concat({}, %(text)s::text)"),
        (BYTES, "{} || %(bytes)s"),
        (EXPLANATIONS, "'ANALYSIS: ' || %(text)s || E'\\n' || {}"),
    ):
        for table, columns in columns_of.items():
            changes = ", ".join(f"{column} = {value.format(column)}" for column in columns)
            connection.execute(f"UPDATE {table} SET {changes}", values)
    for statement in (
        """INSERT INTO chat_calls (key, round_id, role, model, messages, reply, reasoning)
           SELECT 'planted', min(id), 'merger', %(text)s,
                  jsonb_build_array(ARRAY['user', 'Prompt ' || %(text)s]), 'Reply ' || %(text)s, %(text)s
           FROM rounds""",
        "UPDATE samples SET record_id = %(text)s || ' ' || id",
        "UPDATE merges SET call_id = (SELECT id FROM chat_calls WHERE key = 'planted')",
        "INSERT INTO claims SELECT id, 9999, 'pin', 'Claim ' || %(text)s, '', false, %(text)s FROM roots",
        """INSERT INTO experiments (name, method, recipe, overrides, head_id, forked_from_id)
           SELECT 'offshoot', method, recipe, overrides, head_id, head_id FROM experiments
           WHERE name = %(queen)s""",
        """INSERT INTO events (experiment_id, kind, detail)
           SELECT id, 'forked', 'from ' || %(queen)s || '; ' || %(text)s FROM experiments
           WHERE name = 'offshoot'""",
        """UPDATE experiments
           SET recipe = jsonb_set(recipe, '{exclude,phrases}', to_jsonb(ARRAY[%(text)s::text]))
           WHERE name = 'offshoot'""",
        """UPDATE experiments SET head_id = (SELECT parent_id FROM rounds WHERE id = head_id)
           WHERE name = %(queen)s""",
    ):
        connection.execute(statement, values)
