"""Shows an example's whole derivation, as a tree."""

from rich.tree import Tree

from lineal.cli.output import console, label
from lineal.lineage.queen.readings import ORIGINS, ForkedLines, Written, in_pawns, mover
from lineal.lineage.queen.why import Candidate, CheckpointSummary, Derivation, SampleSource, StoredCall


def _readable(text: Written | None) -> str:
    return (text.readable.strip() or "(empty)") if text else "(no text)"


def _checkpoint(checkpoint: CheckpointSummary) -> str:
    return f"{checkpoint.label} (checkpoint {checkpoint.id}, weights {checkpoint.content_hash[:12]})"


def _add_call(parent: Tree, call: StoredCall | None) -> None:
    if call is not None:
        node = parent.add(label(f"Chat call {call.id}", f"to {call.model}"))
        for role, content in call.messages:
            node.add(label(f"Prompt ({role})", body=content))
        if call.reasoning:
            node.add(label("Reasoning", body=call.reasoning))
        node.add(label("Reply", call.rejection or "", call.reply))


def _add_lines(parent: Tree, lines: ForkedLines) -> None:
    differ = lines.merged and lines.original
    where = f"first differ at move {len(lines.shared) + 1}" if differ else "agree as far as both go"
    if not lines.shared and not differ:
        where = "are not compared: " + ("the model gave none" if lines.merged else "the merge has none")
    node = parent.add(label("The two lines", where))
    for name, rest, rate in (
        ("merged:", lines.merged, lines.merged_win_rate),
        ("own:   ", lines.original, lines.original_win_rate),
    ):
        moves = [*lines.shared, *([f"[{rest[0]}]", *rest[1:]] if differ else rest)]
        worth = "" if rate is None else f"  (win rate {rate:.3f} for the side that plays {rest[0]})"
        node.add(label(name, (" ".join(moves) or "(none)") + worth, style=""))


def _add_merge(tree: Tree, found: Derivation) -> None:
    if (merge := found.merge) is not None:
        # An example's text is its merge's, and stands at the top already.
        body = "" if found.example else _readable(merge.text)
        verdict = "kept" if merge.kept else "dropped"
        node = tree.add(label(f"Merge {merge.id}", f"by the {merge.merger} merger, {verdict}", body))
        if merge.lines:
            _add_lines(node, merge.lines)
        _add_call(node, merge.call)


def _add_child(parent: Tree, child: Candidate) -> None:
    notes = [ORIGINS[child.origin], f"engine {child.score}", f"loses {child.loss:.2f} of win rate"]
    notes += ["chosen"] if child.chosen else []
    notes += [f"became root {child.became_root_id}"] if child.became_root_id else []
    node = parent.add(label(child.san, f"({', '.join(notes)})", child.fen, "bold cyan"))
    if child.text is None:
        node.add(label("The game is over:", str(child.stated), style=""))
        return
    loss = f"loses {child.reply_loss or 0:.2f} of win rate for {mover(child.fen)}"
    reply = f"{child.reply} {loss}" if child.reply else "is illegal or missing"
    stated = f"backs up to {child.stated}" if child.stated else "cannot be read"
    node.add(label(f"Its best move {reply}; its evaluation {stated}", body=_readable(child.text), style=""))


def _add_recursion(tree: Tree, found: Derivation) -> None:
    if len(found.recursion) == 1:
        tree.add(label("Recursion", "none: this is the sampled position"))
        return
    node = tree.add(label("Recursion", f"this root is at depth {found.depth}"))
    for link in found.recursion:
        here = " (this one)" if link.root_id == found.root_id else ""
        went = f"recursed into {link.san}" if link.san else link.outcome
        node.add(label(f"Root {link.root_id}{here}", f"{went}: {link.reason}", link.fen, ""))


def _add_source(tree: Tree, title: str, source: SampleSource) -> Tree:
    node = tree.add(label(title, f"{source.name} ({source.kind})"))
    record = {"puzzles": "puzzle", "games": "game"}.get(source.kind, "record")
    place = [
        source.record_id and f"{record} {source.record_id}",
        source.game_id and f"row {source.game_id} of games",
        source.place,
        source.ply is not None and f"ply {source.ply}",
        source.title,
    ]
    node.add(label(", ".join(str(part) for part in place if part) or "position", body=source.fen, style=""))
    node.add(label("SHA-256" if source.is_file else "identity", source.sha256, source.path or "", ""))
    return node


def _add_round(tree: Tree, found: Derivation) -> None:
    node = tree.add(label(f"Round {found.round_number}", f"of {found.experiment} (id {found.round_id})"))
    if found.left_behind:
        node.add(label(found.left_behind.capitalize(), "and off the head's branch", style="bold red"))
    node.add(label("Prefect flow run", str(found.prefect_flow_run_id or "none"), style=""))
    for checkpoint in filter(None, (found.trained_into, found.writer)):
        run = f"{checkpoint.mlflow_run_id}, model version {checkpoint.mlflow_version}"
        shown = run if checkpoint.mlflow_run_id else "not mirrored yet"
        node.add(label(f"MLflow run of {checkpoint.label}", shown, style=""))


def print_derivation(found: Derivation) -> None:
    side = mover(found.fen)
    name = f"Example {found.example_id} (root {found.root_id})" if found.example else f"Root {found.root_id}"
    mark = f" [{found.left_behind}]" if found.left_behind else ""
    tree = Tree(label(name + mark, f"{side} to move in {found.fen}"), guide_style="dim")
    if found.example:
        tree.add(label("Text", body=found.example.readable))
        unmade = f"nothing: the round is {found.left_behind or 'unfinished'}"
        student = _checkpoint(found.trained_into) + mark if found.trained_into else unmade
        tree.add(label("Trained into", student))
    tree.add(label("Verdict", f"{found.outcome}: {found.reason}"))
    _add_merge(tree, found)
    if found.claims:
        facts = tree.add(label("Fact check", f"{len(found.false_claims)} of {found.claims} claims are false"))
        for claim in found.false_claims:
            facts.add(label(claim.reason, body=claim.sentence, style="red"))
    tree.add(label("Engine", f"{found.engine_move}, {in_pawns(found.score)} for {side}", found.engine or ""))
    if found.expert_moves:
        tree.add(label("Expert", f"{', '.join(found.expert_moves)}, the likeliest first"))
    if found.children:
        units = f"(scores in pawns and losses are for {side}; each text is for the other side)"
        children = tree.add(label("Children", units))
        for child in found.children:
            _add_child(children, child)
    writer = _checkpoint(found.writer) if found.writer else found.generated_by
    own = "" if found.example and not found.merge else _readable(found.text)
    _add_call(tree.add(label("Written by", writer, own)), found.call)
    _add_recursion(tree, found)
    source = _add_source(tree, "Source", found.source)
    if found.game_began_at:
        _add_source(source, "That game began at", found.game_began_at)
    _add_round(tree, found)
    console.print(tree)
