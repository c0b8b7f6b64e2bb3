"""Runs Queen's rules again on stored searches, texts and chat replies, with no engine or model.

A chain of roots is followed where the replayed rules lead, not along its stored links. So an edited row is
the only one reported, and under other settings the roots that would not be reached drop out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from lineal.db.bulk import storable
from lineal.db.queen import decisions as values
from lineal.db.queen.chains import Chain, StoredRoot, read_chains, read_page, round_pages, stray_examples
from lineal.db.queen.decisions import Values
from lineal.db.queen.exclusions import off_limits
from lineal.db.queen.provenance import root_of_merge
from lineal.db.queen.searches import canonical, engine_of, read_searches
from lineal.db.rounds import Round
from lineal.lineage.method import Part, Replayed
from lineal.methods.errors import InputError
from lineal.methods.needs import Answered, Ask, Provider, Rule, settle
from lineal.methods.queen.decisions import Decision
from lineal.methods.queen.merge_schema import same_schemas
from lineal.methods.queen.needs import ExpertMoves, Text
from lineal.methods.queen.rules import decide
from lineal.methods.queen.scores import Lines, Search
from lineal.recipes.keys import difference, within
from lineal.recipes.queen import QueenRecipe

UNIT = "merge"
REPLAYABLE = ("rules", "merger", "teacher", "engine.nodes", "exclude.phrases")


@dataclass(frozen=True)
class _Visit:
    """A root that the rules have reached."""

    chain: Chain
    depth: int
    fen: str
    text: str | None
    from_child_id: int | None

    @property
    def stored(self) -> StoredRoot:
        return self.chain.roots[self.depth]


def round_of(connection: Connection, unit_id: int) -> int:
    return int(root_of_merge(connection, unit_id).round_id)


def replay_round(
    connection: Connection, stored: Round, recipe: QueenRecipe, report: Replayed, only: int | None = None
) -> None:
    """`only` is a merge's id. Its root, that root's children and its example are replayed with it."""
    replayer = QueenReplayer(connection, stored, recipe)
    if only is None:
        for part in replayer.parts():
            replayer.replay(part.key, report)
        return
    round_id, sample_id, root_id = root_of_merge(connection, only)
    if round_id != stored.id:
        raise InputError(f"Merge {only} is not of round {stored.number} of {stored.experiment}.")
    replayer.alone(read_chains(connection, [sample_id])[0], root_id, report)


class QueenReplayer:
    counted = "Positions"

    def __init__(self, connection: Connection, stored: Round, recipe: QueenRecipe) -> None:
        self.connection = connection
        self.round = stored
        self.recipe = recipe
        self.context = recipe.context(off_limits(connection, stored.id), stored.rules_version)
        self.seeding = None if stored.number else recipe.seeding_rule(stored.seed, self.context)
        self.engine_id = engine_of(connection, stored.id)
        changed = difference(stored.recipe.model_dump(mode="json"), recipe.model_dump(mode="json"))
        self.varied = bool(changed)
        role = "merger" if stored.number else "teacher"
        self.same_chat_model = not any(
            within(key, [f"{role}.chat", f"{role}.constrained"]) for key in changed
        )
        merger = recipe.merger
        if stored.number and merger.constrained and merger.chat and merger.chat.base_url:
            # The schema is part of the request, but only the messages are stored to compare with.
            assert isinstance(stored.recipe, QueenRecipe)
            self.same_chat_model &= same_schemas(stored.recipe.rules, recipe.rules)

    def parts(self) -> list[Part]:
        """The pages of positions, and last the search for examples that belong to none of them."""
        return [
            *(Part(page, len(page)) for page in round_pages(self.connection, self.round.id)),
            Part(None, 0),
        ]

    def replay(self, key: range | None, report: Replayed) -> None:
        if key is None:
            for example_id, claimed, actual in stray_examples(self.connection, self.round.id):
                report.compare("examples", example_id, {"round_id": claimed}, {"round_id": actual})
            return
        visits = []
        for chain in read_page(self.connection, self.round.id, key):
            if 0 in chain.roots:
                visits.append(_Visit(chain, 0, chain.fen, chain.roots[0].row["text"], None))
            elif chain.roots or self.round.checkpoint_id is not None:
                report.compare_row("samples", chain.sample_id, None, {}, "its root")
        while visits:
            decided = zip(visits, self._settle(visits), strict=True)
            visits = [
                later
                for pair in decided
                if self._compare(*pair, report) and (later := self._follow(*pair, report))
            ]

    def alone(self, chain: Chain, root_id: int, report: Replayed) -> None:
        [row] = [root.row for root in chain.roots.values() if root.row["id"] == root_id]
        visit = _Visit(chain, row["depth"], row["fen"], row["text"], row["from_child_id"])
        [decision] = self._settle([visit])
        if self._compare(visit, decision, report):
            self._follow(visit, decision, report)

    def _rule(self, visit: _Visit) -> Rule[Decision | None]:
        try:
            if self.seeding is None:
                return (yield from decide(visit.fen, visit.depth, visit.text or "", self.context))
            return (yield from self.seeding(visit.fen))
        except ValueError:
            if self.varied:  # A user's own merger may have raised it. That is not missing evidence.
                raise
            return None  # The same rules ran before, so a stored FEN or move has become unreadable.

    def _settle(self, visits: list[_Visit]) -> list[Decision | None]:
        def texts(needs: Sequence[tuple[int, Text]]) -> list[str | None]:
            return [_child_text(visits[index].stored, need) for index, need in needs]

        def replies(needs: Sequence[tuple[int, Ask]]) -> list[Answered | None]:
            return [self._reply(visits[index].stored, need) for index, need in needs]

        def expert(needs: Sequence[tuple[int, ExpertMoves]]) -> list[tuple[str, ...] | None]:
            stored = (visits[index].stored.row["expert_moves"] for index, _ in needs)
            return [tuple(moves.split()) if moves else None for moves in stored]

        providers: dict[type, Provider] = {
            Search: self._searches,
            Text: texts,
            ExpertMoves: expert,
            Ask: replies,
        }
        return settle([self._rule(visit) for visit in visits], providers)

    def _searches(self, needs: Sequence[tuple[int, Search]]) -> list[Lines | None]:
        wanted = [canonical(search) for _, search in needs]
        found = read_searches(self.connection, self.engine_id, wanted) if self.engine_id else {}
        return [found.get(search) for search in wanted]

    def _reply(self, stored: StoredRoot, ask: Ask) -> Answered | None:
        call = stored.call
        asked = [[role, storable(content)] for role, content in ask.messages]
        if call is None or call["messages"] != asked or not self.same_chat_model:
            return None
        return Answered(call["reply"], call["rejection"], call["id"])

    def _lacks(self, table: str, row_id: int, what: str, report: Replayed) -> None:
        """Missing evidence is expected under changed settings. Under the round's own it is a mismatch."""
        if self.varied:
            report.needs_evidence += 1
        else:
            report.compare_row(table, row_id, None, {}, what)

    def _compare(self, visit: _Visit, decision: Decision | None, report: Replayed) -> bool:
        row = visit.stored.row
        if decision is None:
            self._lacks("roots", row["id"], "its evidence", report)
            return False
        links = {"round_id": self.round.id, "from_child_id": visit.from_child_id}
        report.compare("roots", row["id"], row, values.root_values(decision) | links)
        if row["outcome"] != decision.outcome:
            report.outcomes[f"{row['outcome']} -> {decision.outcome}"] += 1
        _compare_dependants(report, visit.stored, decision, self.round.id)
        return True

    def _follow(self, visit: _Visit, decision: Decision | None, report: Replayed) -> _Visit | None:
        """Returns the chain's next root. Stored roots that the decision does not reach are mismatches."""
        assert decision is not None
        if decision.recurse_into is not None:
            child = decision.children[decision.recurse_into]
            row = next((row for row in visit.stored.children.values() if row["fen"] == child.fen), {})
            later = visit.chain.roots.get(visit.depth + 1)
            if later and (later.row["fen"] == child.fen or later.row["from_child_id"] == row.get("id")):
                return _Visit(visit.chain, visit.depth + 1, child.fen, child.text, row.get("id"))
            self._lacks("roots", visit.stored.row["id"], f"the root after {child.san}", report)
        for depth, root in sorted(visit.chain.roots.items()):
            if depth > visit.depth:
                report.compare_row("roots", root.row["id"], root.row, None)
                report.outcomes[f"{root.row['outcome']} -> never reached"] += 1
                _compare_dependants(report, root, None, self.round.id)
        return None


def _child_text(stored: StoredRoot, need: Text) -> str | None:
    return next((row["text"] for row in stored.children.values() if row["fen"] == need.fen), None)


def _compare_dependants(
    report: Replayed, stored: StoredRoot, decision: Decision | None, round_id: int
) -> None:
    """Compares a root's children, merge, claims and example. A missing row is reported by the root's id."""
    root_id = stored.row["id"]

    def compare(table: str, row: Values | None, recomputed: Values | None, missing: str) -> None:
        if row is None:
            report.compare_row("roots", root_id, None, recomputed, missing)
        else:
            report.compare_row(table, row["id"], row, recomputed)

    children = dict(enumerate(map(values.child_values, decision.children))) if decision else {}
    for place in sorted(children.keys() | stored.children.keys()):
        compare("children", stored.children.get(place), children.get(place), f"its child {place}")
    merge: dict[str, Any] | None = None
    if decision and decision.merge:
        chosen = stored.children.get(decision.merge.chosen, {}).get("id")
        merge = values.merge_values(decision) | {"chosen_child_id": chosen}
    compare("merges", stored.merge, merge, "its merge")
    claims = dict(enumerate(map(values.claim_values, decision.claims))) if decision else {}
    for number in sorted(claims.keys() | stored.claims.keys()):
        report.compare_row(
            "claims", root_id, stored.claims.get(number), claims.get(number), f"number {number}"
        )
    example = None
    if decision and decision.example is not None:
        merge_id = stored.merge["id"] if stored.merge else None
        example = values.example_values(decision) | {"round_id": round_id, "merge_id": merge_id}
    compare("examples", stored.example, example, "its example")
