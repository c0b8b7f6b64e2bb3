"""Finds problems in RC-OPD's training data: demonstrations, and the chains that were taught."""

from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection

from lineal.db.checkpoints import checkpoints_of_round
from lineal.db.rcopd.problems import excluded_keys, leaked_problems, taught_chains, taught_demonstrations
from lineal.db.rounds import Round
from lineal.lineage.method import LISTED, Leak, Use, given_files
from lineal.lineage.rcopd.contents import given_problems
from lineal.methods.policy.agents import Message
from lineal.methods.rcopd.problems import generated_name
from lineal.recipes.base import Exclusions


class DemonstrationFilter:
    """Tells which generated demonstrations are excluded. `keys` are those of the excluded problems."""

    def __init__(self, wanted: Exclusions, keys: Collection[str]) -> None:
        self._sources = wanted.sources
        self._names = {*wanted.records, *map(generated_name, keys)}
        self._phrases = [phrase.casefold() for phrase in wanted.phrases]

    def covers(self, source_sha256: str, name: str, messages: Sequence[Message]) -> bool:
        if source_sha256 in self._sources or name in self._names:
            return True
        return any(phrase in one["content"].casefold() for phrase in self._phrases for one in messages)


def find_uses(connection: Connection, within: Round, wanted: Exclusions) -> Iterator[Use]:
    """Matches problems by their statements, so copies count."""
    keys = excluded_keys(connection, wanted)
    for given in given_files(wanted):
        keys |= {one.problem.key for _, records in given_problems(within, given) for one in records}
    if within.number:
        table = "chains"
        ids = [chain_id for chain_id, key in taught_chains(connection, [within.id]) if key in keys]
    else:
        table = "demonstrations"
        excluded = DemonstrationFilter(wanted, keys)
        shown = taught_demonstrations(connection, within.id)
        ids = [row.id for row in shown if excluded.covers(row.sha256, row.place, row.messages)]
    if ids:
        yield Use(
            within.id, table, table, len(ids), ids[:LISTED], list(checkpoints_of_round(connection, within.id))
        )


def find_leaks(connection: Connection, along: Sequence[Round]) -> Iterator[Leak]:
    """Finds held-out problems in the training data, also where an earlier round trained on one."""
    return (Leak(*row) for row in leaked_problems(connection, along))
