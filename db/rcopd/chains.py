"""Stores chains with their evidence and spans, and reads them back as the rules' own types."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, func, select, text

from lineal.db.bulk import copy_rows, reserve_ids
from lineal.db.policy.tasks import records_hash
from lineal.db.rcopd.problems import problems_by_id
from lineal.db.rcopd.tables import FELL_BACK, chains, diagnoses, segments, spans
from lineal.methods.needs import Answered
from lineal.methods.rcopd.chains import FALLBACKS, Opening, Repair, RepairChain, Segment, Stretch
from lineal.methods.rcopd.diagnoses import Diagnosis
from lineal.methods.rcopd.spans import Span
from lineal.methods.rcopd.steps import Paragraph

_HELD_OUT_PAGE = 128


class ChainSlot(NamedTuple):
    slot: int
    sample: int
    problem_id: int


@dataclass(frozen=True)
class StoredChain:
    row: Row[Any]
    """Its row of `chains`."""
    chain: RepairChain
    spans: list[Span]
    diagnoser: str | None


def _write(connection: Connection, table: Table, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        values = ([list(one) if isinstance(one, tuple) else one for one in row.values()] for row in rows)
        copy_rows(connection, table, list(rows[0]), values)


def _segment_columns(segment: Segment) -> dict[str, object]:
    texts = [step.text for step in segment.steps]
    return segment._asdict() | {"steps": texts, "step_ends": [step.end for step in segment.steps]}


def reading_columns(stretch: Stretch) -> dict[str, Any]:
    """The columns of `diagnoses` that follow from the reply."""
    parsed = stretch.diagnosis._asdict() if stretch.diagnosis else dict.fromkeys(Diagnosis._fields)
    start, end = stretch.fault or (None, None)
    return {"flaw": stretch.flaw, **parsed, "fault_start": start, "fault_end": end}


def _diagnosis_columns(stretch: Stretch, reply: Answered) -> dict[str, object]:
    tokens = dict(zip(("repair_ids", "fault_ids", "prefix_ids"), stretch.repair or [None] * 3, strict=True))
    evidence = {"call_id": reply.call_id, "reply": reply.text, "rejection": reply.rejection}
    return evidence | reading_columns(stretch) | tokens


def span_columns(span: Span) -> dict[str, Any]:
    tokens = {"first_token": span.start, "end_token": span.end}
    return {
        "place": span.place,
        "role": span.role,
        **tokens,
        "weight": span.weight,
        "teacher_ids": span.teacher_ids,
    }


def store_chains(
    connection: Connection,
    slots: Sequence[ChainSlot],
    found: Sequence[RepairChain],
    diagnoser: str,
    **shared: object,
) -> None:
    """`shared` are the columns of `chains` that are the same for all."""
    rows: dict[Table, list[dict[str, object]]] = {chains: [], segments: [], diagnoses: []}
    for own, slot, chain in zip(reserve_ids(connection, chains, len(found)), slots, found, strict=True):
        opening = chain.opening._asdict()
        del opening["problem"]
        rows[chains].append({"id": own, **slot._asdict(), **opening, "ending": chain.ending, **shared})
        for place, stretch in enumerate(chain.stretches):
            key = {"chain_id": own, "place": place}
            rows[segments].append(key | _segment_columns(stretch.segment))
            if stretch.reply:
                rows[diagnoses].append(
                    key | {"diagnoser": diagnoser} | _diagnosis_columns(stretch, stretch.reply)
                )
    for table, written in rows.items():
        _write(connection, table, written)


def store_spans(connection: Connection, by_chain: Mapping[int, Sequence[Span]]) -> None:
    rows = [{"chain_id": own} | span_columns(span) for own, found in by_chain.items() for span in found]
    _write(connection, spans, rows)


def _by_chain(connection: Connection, table: Table, ids: list[int], *order: str) -> dict[int, list[Row[Any]]]:
    found = defaultdict(list)
    query = select(table).where(table.c.chain_id == func.any(ids)).order_by("place", *order)
    for row in connection.execute(query):
        found[row.chain_id].append(row)
    return found


def _stretch(row: Row[Any], judged: Row[Any] | None) -> Stretch:
    steps = tuple(map(Paragraph, row.steps, row.step_ends))
    tokens = (tuple(row.ids), tuple(row.logprobs))
    stretch = Stretch(
        Segment(tuple(row.kept_ids), row.seed, *tokens, row.stop, steps, row.answer, row.correct)
    )
    if judged is not None:
        stretch.reply = Answered(judged.reply, judged.rejection, judged.call_id)
        stretch.flaw = judged.flaw
        if judged.first_step is not None:
            stretch.diagnosis = Diagnosis(*(judged._mapping[name] for name in Diagnosis._fields))
            stretch.fault = (judged.fault_start, judged.fault_end)
        if judged.repair_ids is not None:
            stretch.repair = Repair(
                tuple(judged.repair_ids), tuple(judged.fault_ids), tuple(judged.prefix_ids)
            )
    return stretch


def _span(row: Row[Any]) -> Span:
    teacher_ids = None if row.teacher_ids is None else tuple(row.teacher_ids)
    return Span(row.place, row.role, row.first_token, row.end_token, row.weight, teacher_ids)


def read_chains(
    connection: Connection, *conditions: ColumnElement[bool], **columns: object
) -> list[StoredChain]:
    """The chains with these values, such as one batch's, in the order of their slots."""
    rows = connection.execute(
        select(chains).where(*conditions).filter_by(**columns).order_by("slot", "sample")
    ).all()
    ids = [row.id for row in rows]
    asked = problems_by_id(connection, {row.problem_id for row in rows})
    written = _by_chain(connection, segments, ids)
    judged = _by_chain(connection, diagnoses, ids)
    taught = _by_chain(connection, spans, ids, "first_token")
    found = []
    for row in rows:
        by_place = {one.place: one for one in judged[row.id]}
        stretches = [_stretch(one, by_place.get(one.place)) for one in written[row.id]]
        opening = Opening(asked[row.problem_id], tuple(row.prompt_ids), tuple(row.reference_ids), row.context)
        diagnoser = next((one.diagnoser for one in judged[row.id]), None)
        chain = RepairChain(opening, row.ending, stretches)
        found.append(StoredChain(row, chain, list(map(_span, taught[row.id])), diagnoser))
    return found


def _batch_numbers(connection: Connection, round_id: int) -> Sequence[int]:
    numbers = select(chains.c.batch).filter_by(round_id=round_id, split="train").distinct().order_by("batch")
    return connection.scalars(numbers).all()


def training_batches(connection: Connection, round_id: int) -> Iterator[list[StoredChain]]:
    for number in _batch_numbers(connection, round_id):
        yield read_page(connection, round_id, number)


def chain_pages(connection: Connection, round_id: int) -> list[int | Sequence[int]]:
    """The number of each training batch, then the ids of the held-out chains, a few at a time."""
    held_out = select(chains.c.id).filter_by(round_id=round_id, update_id=None).order_by("id")
    ids = connection.scalars(held_out).all()
    some = (ids[start : start + _HELD_OUT_PAGE] for start in range(0, len(ids), _HELD_OUT_PAGE))
    return [*_batch_numbers(connection, round_id), *some]


def read_page(connection: Connection, round_id: int, page: int | Sequence[int]) -> list[StoredChain]:
    """`page` is one of `chain_pages`."""
    if isinstance(page, int):
        return read_chains(connection, round_id=round_id, split="train", batch=page)
    return read_chains(connection, chains.c.id.in_(page))


def batch_of(connection: Connection, chain_id: int) -> list[StoredChain]:
    """The chain with the others of its update, or alone if it is held out."""
    [found] = read_chains(connection, id=chain_id)
    return read_chains(connection, update_id=found.row.update_id) if found.row.update_id else [found]


def chains_hash(connection: Connection, round_id: int) -> str:
    """Over every token and weight that the epoch trained on."""

    def records() -> Iterator[tuple[object, ...]]:
        for batch in training_batches(connection, round_id):
            for one in batch:
                for span in one.spans:
                    segment = one.chain.stretches[span.place].segment
                    tokens = (one.chain.opening.prompt_ids, segment.kept_ids, segment.ids)
                    yield one.row.batch, one.chain.opening.problem.sha256, tokens, span

    return records_hash(records())


def chain_figures(connection: Connection, round_id: int, batch: int | None) -> dict[str, float]:
    """Of one batch, or with None of the epoch. A fallback's share is of the chains that were diagnosed."""
    diagnosed = f"FILTER (WHERE c.ending = 'repaired' OR {FELL_BACK})"
    reasons = ", ".join(f"avg((c.ending = '{name}')::int) {diagnosed} AS {name}_share" for name in FALLBACKS)
    query = f"""
        SELECT count(*) AS chains, count(*) FILTER (WHERE c.ending = 'error') AS errors,
               avg((c.ending = 'correct')::int) FILTER (WHERE c.ending <> 'given') AS correct_share,
               avg((s.stop IN ('length', 'context'))::int) AS cut_off_share,
               avg(({FELL_BACK})::int) {diagnosed} AS fallback_share, {reasons}
        FROM chains c JOIN segments s ON (s.chain_id, s.place) = (c.id, 0)
        WHERE c.round_id = :round AND c.split = 'train' AND c.batch = coalesce(:batch, c.batch)"""
    row = connection.execute(text(query), {"round": round_id, "batch": batch}).one()
    return {name: float(value) for name, value in row._mapping.items() if value is not None}


def accuracies(connection: Connection, round_id: int, split: str) -> dict[str, float]:
    """The share of right samples, by the hash of each held-out problem."""
    query = """
        SELECT p.sha256, avg((c.ending = 'correct')::int)::float
        FROM chains c JOIN problems p ON p.id = c.problem_id
        WHERE c.round_id = :round AND c.split = :split GROUP BY p.sha256"""
    return dict(sorted(connection.execute(text(query), {"round": round_id, "split": split}).all()))
