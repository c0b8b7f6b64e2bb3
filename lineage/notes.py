"""A user's own words about an experiment: one note, and any number of tags."""

import re
from collections.abc import Iterable

from lineal.db.bulk import storable
from lineal.db.experiments import lock_experiment, set_experiment
from lineal.db.rounds import record_event
from lineal.lineage.status import ExperimentStatus, experiment_status
from lineal.methods.errors import InputError
from lineal.workspace.database import database

MOST_CHARACTERS = 10_000
MOST_TAGS = 100


def note(experiment: str, text: str) -> ExperimentStatus:
    """Replaces the experiment's note. An empty text removes it. Earlier notes stay in the log."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"A note may have {MOST_CHARACTERS:,} characters, and this one has {len(text):,}.")
    text = storable(text).strip()
    with database().begin() as connection:
        stored = lock_experiment(connection, experiment)
        if text != stored.note:
            set_experiment(connection, stored.id, note=text)
            record_event(connection, stored.id, "noted", text)
    return experiment_status(experiment)


def tag(experiment: str, tags: str | Iterable[str], *, remove: bool = False) -> ExperimentStatus:
    """Adds these tags to the experiment, or with `remove` takes them off."""
    given = {tags} if isinstance(tags, str) else set(tags)
    for one in given:
        if not re.fullmatch(r"\w[\w.:=/+-]{0,99}", one):
            raise InputError(
                f"{one!r} cannot be a tag. Use up to 100 letters, digits and any of _ . : = / + -, "
                "starting with a letter or digit."
            )
    with database().begin() as connection:
        stored = lock_experiment(connection, experiment)
        if remove and (absent := sorted(given - set(stored.tags))):
            raise InputError(
                f"{experiment} has no tag {absent[0]}. It has: {', '.join(stored.tags) or 'none'}."
            )
        wanted = sorted(set(stored.tags) - given if remove else set(stored.tags) | given)
        if len(wanted) > MOST_TAGS:
            raise InputError(
                f"An experiment may have {MOST_TAGS} tags, and {experiment} would have {len(wanted)}."
            )
        if wanted != stored.tags:
            set_experiment(connection, stored.id, tags=wanted)
            record_event(connection, stored.id, "tagged", ", ".join(wanted))
    return experiment_status(experiment)
