"""Shows an attempt with its repairs, as a tree."""

from rich.tree import Tree

from lineal.cli.output import console, label
from lineal.lineage.rcopd.why import ChainStory, ShownSegment


def _add_segment(tree: Tree, segment: ShownSegment, diagnoser: str | None) -> None:
    verdict = f"{'right' if segment.correct else 'wrong'}, with the answer {segment.answer or '(none)'}"
    cut = ", and was cut off" if segment.stop in ("length", "context") else ""
    title = f"Continuation {segment.place}" if segment.place else "Attempt"
    node = tree.add(label(title, f"{segment.tokens} tokens, {verdict}{cut}"))
    parts = (
        ("Valid prefix" if segment.fault else "Text", segment.valid, "green" if segment.fault else "bold"),
        ("Fault", segment.fault, "red"),
        ("After the fault", segment.dropped, "dim"),
        ("Repair", segment.repair, "yellow"),
    )
    for name, text, style in parts:
        if text:
            node.add(label(name, body=text.strip(), style=style))
    if segment.reply is not None:
        flaw = f", not used since {segment.flaw}" if segment.flaw else ""
        judged = node.add(label("Diagnosis", f"by {diagnoser}{flaw}"))
        fields = {
            "Reason": segment.reason,
            "Goal": segment.goal,
            "Way to the anchor": segment.path_to_anchor,
            "Request": segment.request,
            "Reply": segment.reply,
        }
        for name, text in fields.items():
            if text:
                judged.add(label(name, body=text, style=""))
    for span in segment.spans:
        weight = f"each with the weight {span.weight:.4g}, {span.meaning}"
        node.add(label(f"Tokens {span.first_token} to {span.end_token - 1}", f"({span.role}), {weight}"))


def print_story(found: ChainStory) -> None:
    fell_back = " It fell back to OPSD." if found.fell_back else ""
    tree = Tree(label(f"Chain {found.id}", f"{found.ending}: {found.meaning}{fell_back}"), guide_style="dim")
    problem = tree.add(label("Problem", f"{found.problem}, with the answer {found.answer}", found.statement))
    problem.add(label("Source", f"{found.source} ({found.source_sha256})", found.source_path or "", ""))
    for segment in found.segments:
        _add_segment(tree, segment, found.diagnoser)
    place = f"update {found.batch}" if found.split == "train" else f"{found.split} split"
    aside = "" if found.on_head_branch else ", off the head's branch"
    node = tree.add(
        label(f"Round {found.round_number}", f"of {found.experiment} (id {found.round_id}{aside}), {place}")
    )
    makers = {
        "Sampled from": found.student,
        "Checked by": found.checker,
        "Teacher": found.teacher,
        "Trained into": found.trained_into or "nothing",
    }
    for name, maker in makers.items():
        if maker:
            node.add(label(name, maker, style=""))
    console.print(tree)
