"""Follows a source, record or phrase to the data that it gave, and the checkpoints that inherit it."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sqlalchemy import Connection

from lineal.db.bulk import storable
from lineal.db.checkpoints import resolve_checkpoint
from lineal.db.rounds import Round, branch, get_experiment, rounds_of
from lineal.db.sources import every_round, every_source, heirs_of
from lineal.lineage.method import LISTED, Asked, Leak, Use, extras_of
from lineal.methods.errors import InputError
from lineal.methods.hashing import file_hash
from lineal.recipes.base import Exclusions
from lineal.workspace.database import reading


@dataclass(frozen=True)
class RoundUse(Use):
    experiment: str
    round_number: int


@dataclass(frozen=True)
class Affected:
    checkpoint_id: int
    label: str
    experiment: str
    """The experiment that made the checkpoint."""
    round_number: int
    direct: bool
    """It was trained on the data itself. The others descend from one that was, or use it as their encoder."""
    head_of: list[str]
    """The experiments, forks too, whose head it is."""


@dataclass(frozen=True)
class Impact:
    asked: dict[str, tuple[str, ...]]
    """What was searched for, in the form of a recipe's `exclude` section."""
    rows: int
    uses: list[RoundUse]
    checkpoints: list[Affected]
    not_searched: list[str]
    """Experiments of a plugged-in method that cannot be searched, or is not installed here."""


@dataclass(frozen=True)
class LeakCheck:
    checkpoint_id: int
    label: str
    rounds: int
    evaluated: int
    """Distinct positions or tasks."""
    leaks: int
    """Rows of training data that hold one of them."""
    leaked: list[Leak]
    """The first 1,000 of those rows."""


def _existing_path(given: str) -> Path | None:
    path = os.path.expanduser(given)
    return Path(path).resolve() if os.path.isfile(path) or os.path.isdir(path) else None


def _known_hashes(connection: Connection, given: str) -> list[str]:
    """The hashes of the stored sources that `given` matches by content or path, or else by name or hash."""
    known = every_source(connection)
    content = _content_hash(given)
    place = os.path.realpath(os.path.expanduser(given))
    found = [
        row for row in known if row.sha256 == content or (row.path and Path(row.path).is_relative_to(place))
    ]
    if not found and content is None:  # An existing file is never matched by its name alone.
        is_hash = re.fullmatch("[0-9a-f]{8,64}", given)
        found = [row for row in known if row.name == given or (is_hash and row.sha256.startswith(given))]
    return sorted({row.sha256 for row in found})


def _content_hash(given: str) -> str | None:
    path = _existing_path(given)
    try:
        return file_hash(path) if path and path.is_file() else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _unknown_source(connection: Connection, given: str) -> InputError:
    known = (row.name for row in every_source(connection))
    names = ", ".join(islice(dict.fromkeys(known), 10)) or "none"
    return InputError(
        f"No round has drawn on the source {given!r}. Give its file, name or hash. "
        f"The table sources has: {names}."
    )


def _texts(given: Iterable[str | Path] | Path) -> list[str]:
    """A lone text or path counts as one item."""
    return [storable(str(item)) for item in ([given] if isinstance(given, str | Path) else given)]


def exclusions(
    connection: Connection, sources: Iterable[str | Path], records: Iterable[str], phrases: Iterable[str]
) -> Asked:
    """Turns each source into hashes. A path gives its present content, and whatever rounds read there."""
    sources = _texts(sources)
    records = _texts(records)
    phrases = _texts(phrases)
    if not all(item.strip() for item in (*sources, *records, *phrases)):
        raise InputError("A source, game, puzzle, task or phrase cannot be empty.")
    hashes: list[str | None] = []
    for source in sources:
        if not (known := _known_hashes(connection, source)) and not _existing_path(source):
            raise _unknown_source(connection, source)
        hashes += [*known, _content_hash(source)]
    return Asked(
        sources=tuple(filter(None, dict.fromkeys(hashes))),
        records=tuple(records),
        phrases=tuple(phrases),
        files=tuple(filter(None, map(_existing_path, sources))),
    )


def _check_drawn_on(connection: Connection, sources: Iterable[str]) -> None:
    """Refuses a file or folder that has nothing in common with any round's data, as it may be a typo."""
    for source in sources:
        if not _known_hashes(connection, source):
            wanted = exclusions(connection, [source], (), ())
            every = filter(_is_searchable, every_round(connection))
            if not any(uses_in(connection, [item], wanted) for item in every):
                raise _unknown_source(connection, source)


def uses_in(connection: Connection, searched: Sequence[Round], wanted: Exclusions) -> list[RoundUse]:
    return [
        RoundUse(**vars(use), experiment=item.experiment, round_number=item.number)
        for item in searched
        for use in extras_of(item.recipe, "be searched", "find_uses").find_uses(connection, item, wanted)
    ]


def _is_searchable(item: Round) -> bool:
    try:
        extras_of(item.recipe, "be searched", "find_uses")
    except InputError:
        return False
    return True


def _searches_phrases(item: Round) -> bool:
    return getattr(extras_of(item.recipe, "be searched"), "SEARCHES_PHRASES", True)


def impact(
    experiment: str | None = None,
    *,
    sources: Iterable[str | Path] = (),
    records: Iterable[str] = (),
    phrases: Iterable[str] = (),
) -> Impact:
    """Searches an experiment's rounds on all branches, or every round, for data that matches any of these.

    `records` are ids of games and puzzles, and names of tasks. Checkpoints are followed into every fork.
    """
    sources = _texts(sources)
    with reading() as connection:
        if experiment is None:
            every = every_round(connection)
            skipped = sorted({item.experiment for item in every if not _is_searchable(item)})
            searched = [item for item in every if item.experiment not in skipped]
        else:
            searched = rounds_of(connection, get_experiment(connection, experiment).name)
            skipped = []
        if (wanted := exclusions(connection, sources, records, phrases)) == Asked():
            raise InputError(
                "Say what to follow: --source, --game, --puzzle, --task, --problem or --phrase; "
                "or use --leaks."
            )
        if wanted.phrases and searched and not any(map(_searches_phrases, searched)):
            raise InputError("A phrase is looked for in explanations, and there are none to search.")
        uses = uses_in(connection, searched, wanted)
        if not uses:
            _check_drawn_on(connection, sources)
        direct = [key for use in uses for key in use.checkpoint_ids]
        affected = [Affected(*row) for row in heirs_of(connection, direct)]
    return Impact(wanted.exclusions().model_dump(), sum(use.count for use in uses), uses, affected, skipped)


def check_leaks(reference: str) -> LeakCheck:
    """Checks that nothing that `EXP[@LABEL]` or an ancestor was evaluated on had been trained on by then."""
    with reading() as connection:
        checkpoint = resolve_checkpoint(connection, reference)
        along = branch(connection, checkpoint.round_id)
        method = extras_of(along[-1].recipe, "be checked for leaks", "count_evaluated", "find_leaks")
        found = iter(method.find_leaks(connection, along))
        listed = list(islice(found, LISTED))
        count = len(listed) + sum(1 for _ in found)
        evaluated = method.count_evaluated(connection, along)
    return LeakCheck(checkpoint.id, checkpoint.label, len(along), evaluated, count, listed)
