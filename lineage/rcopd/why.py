"""A stored chain as people read it: each segment cut into its valid prefix, its fault and the rest."""

from dataclasses import dataclass

from sqlalchemy import Connection

from lineal.db.rcopd.chains import StoredChain, read_chains
from lineal.db.rcopd.listings import provenance_of, request_of
from lineal.methods.errors import InputError
from lineal.methods.rcopd.chains import ENDINGS, Stretch
from lineal.methods.rcopd.spans import ROLES, Span
from lineal.workspace.database import reading


@dataclass(frozen=True)
class TaughtSpan:
    role: str
    meaning: str
    first_token: int
    end_token: int
    weight: float
    """Of each of its tokens, in the update's loss."""


@dataclass(frozen=True)
class ShownSegment:
    place: int
    """0 for the first attempt, and one more after each repair."""
    valid: str
    """The text before the fault, or all of it if no fault was found."""
    fault: str
    dropped: str
    """The text after the fault."""
    repair: str | None
    """None unless the student went on from it."""
    tokens: int
    stop: str
    answer: str | None
    correct: bool
    reason: str | None
    goal: str | None
    path_to_anchor: str | None
    request: str | None
    """What a chat diagnoser was asked."""
    reply: str | None
    """The diagnoser's raw reply, or the error if it was unreachable."""
    flaw: str | None
    """Why the reply could not be used."""
    spans: list[TaughtSpan]


@dataclass(frozen=True)
class ChainStory:
    id: int
    experiment: str
    round_id: int
    round_number: int
    on_head_branch: bool
    split: str
    batch: int
    problem: str
    """Its name in its source."""
    statement: str
    solution: str
    answer: str
    source: str
    source_sha256: str
    source_path: str | None
    ending: str
    meaning: str
    """The ending in words."""
    fell_back: bool
    checker: str
    diagnoser: str | None
    student: str
    """The checkpoint that sampled it. In training, the epoch's earlier updates were applied to that one."""
    teacher: str | None
    trained_into: str | None
    segments: list[ShownSegment]


def _taught(span: Span) -> TaughtSpan:
    return TaughtSpan(span.role, ROLES[span.role], span.start, span.end, span.weight)


def _shown(connection: Connection, stored: StoredChain, place: int, stretch: Stretch) -> ShownSegment:
    segment = stretch.segment
    found = stretch.diagnosis
    reply = stretch.reply
    texts = [step.text for step in segment.steps]
    first, last = (found.first_step - 1, found.last_step) if found else (len(texts), len(texts))
    return ShownSegment(
        place=place,
        valid="".join(texts[:first]),
        fault="".join(texts[first:last]),
        dropped="".join(texts[last:]),
        repair=found.repair if found and place + 1 < len(stored.chain.stretches) else None,
        tokens=len(segment.ids),
        stop=segment.stop,
        answer=segment.answer,
        correct=segment.correct,
        reason=found.reason if found else None,
        goal=found.goal if found else None,
        path_to_anchor=found.path_to_anchor if found else None,
        request=request_of(connection, reply.call_id) if reply and reply.call_id else None,
        reply=reply.text if reply else None,
        flaw=stretch.flaw,
        spans=[_taught(span) for span in stored.spans if span.place == place],
    )


def story_of(connection: Connection, stored: StoredChain) -> ChainStory:
    origin = provenance_of(connection, stored.row.id)
    assert origin is not None
    shared = (
        "experiment",
        "round_id",
        "round_number",
        "on_head_branch",
        "split",
        "batch",
        "problem",
        "source",
    )
    return ChainStory(
        id=stored.row.id,
        **{name: getattr(origin, name) for name in shared},
        **stored.chain.opening.problem._asdict(),
        source_sha256=origin.source_sha256,
        source_path=origin.path,
        ending=origin.ending,
        meaning=ENDINGS[origin.ending],
        fell_back=origin.fell_back and bool(stored.spans),
        checker=stored.row.checker,
        diagnoser=stored.diagnoser,
        student=origin.student,
        teacher=origin.teacher,
        trained_into=origin.trained,
        segments=[_shown(connection, stored, *one) for one in enumerate(stored.chain.stretches)],
    )


def stored_chain(connection: Connection, chain_id: int) -> StoredChain:
    if not (abs(chain_id) < 2**63 and (found := read_chains(connection, id=chain_id))):
        raise InputError(f"There is no chain {chain_id}. The view chain_provenance lists them.")
    return found[0]


def load_chain(chain_id: int) -> ChainStory:
    """An RC-OPD chain: its attempt, each diagnosis and repair, the spans that were taught, and its source."""
    with reading() as connection:
        return story_of(connection, stored_chain(connection, chain_id))
