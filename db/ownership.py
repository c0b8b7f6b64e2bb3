"""Works out from the database's foreign keys which round or experiment each row belongs to.

No table is listed here, so this holds for a method's own tables too, even where its code is not installed.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection, text

_ROOTS = {"rounds": "= ANY(:rounds)", "experiments": "= :experiment"}
_USED_BY_OTHERS = {"checkpoints", "chat_calls"}
"""A link to one of these says little about a row's owner, since it may lead to another experiment's."""

_NAMES = """ARRAY(SELECT quote_ident(attname) FROM unnest({key}) WITH ORDINALITY AS part(number, place)
                  JOIN pg_attribute ON (attrelid, attnum) = ({table}, number) ORDER BY place)"""
_LINKS = f"""
SELECT conrelid::regclass::text, {_NAMES.format(key="conkey", table="conrelid")},
       confrelid::regclass::text, {_NAMES.format(key="confkey", table="confrelid")},
       EXISTS (SELECT FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY(conkey) AND NOT attnotnull)
FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 ORDER BY conrelid, conkey"""


def _row(alias: str, columns: list[str]) -> str:
    return f"({', '.join(f'{alias}.{column}' for column in columns)})"


class KeyLink(NamedTuple):
    """A foreign key. Its names are quoted for SQL."""

    table: str
    columns: list[str]
    target: str
    target_columns: list[str]
    optional: bool

    def joins(self, alias: str, target_alias: str) -> str:
        return f"{_row(alias, self.columns)} = {_row(target_alias, self.target_columns)}"


Chain = tuple[KeyLink, ...]
"""Links that lead from a table to `rounds` or `experiments`."""


def _rank(chain: Chain) -> tuple[bool, ...]:
    return (
        any(link.optional for link in chain),
        chain[-1].target != "rounds",
        any(link.target in _USED_BY_OTHERS for link in chain),
        chain[0].columns != ["round_id"],
    )


def _end_of(chain: Chain, alias: str) -> str:
    """SQL for the id of the round or experiment that the chain leads to."""
    if not chain:
        return f"{alias}.id"
    link = chain[0]
    parent = f"{alias}_"
    end = _end_of(chain[1:], parent)
    return f"(SELECT {end} FROM {link.target} {parent} WHERE {link.joins(alias, parent)})"


def _leads_to_chosen(table: str, chain: Chain, alias: str) -> str:
    if not chain:
        return f"{alias}.id {_ROOTS[table]}"
    link = chain[0]
    parent = f"{alias}_"
    rest = _leads_to_chosen(link.target, chain[1:], parent)
    return f"EXISTS (SELECT FROM {link.target} {parent} WHERE {link.joins(alias, parent)} AND {rest})"


class Ownership:
    """A row belongs to the round of its `round_id`, or else to what its first required link belongs to.

    Its other links are mere references. A row from which no link leads to a round or an experiment, such as
    a source or a task, belongs to the workspace.
    """

    def __init__(self, connection: Connection) -> None:
        self.every_link = [KeyLink(*row) for row in connection.execute(text(_LINKS))]
        self._from: dict[str, list[KeyLink]] = defaultdict(list)
        for link in self.every_link:
            self._from[link.table].append(link)
        self._chains = {
            table: sorted(self._walk(table, {table}), key=_rank)
            for table in list(self._from)
            if table not in _ROOTS
        }
        self.tables = [*_ROOTS, *(table for table, chains in self._chains.items() if chains)]
        """The tables whose rows belong to a round or an experiment."""
        self.links = [link for link in self.every_link if link.target in self.tables]

    def _walk(self, table: str, passed: set[str]) -> Iterator[Chain]:
        for link in self._from[table]:
            if link.target in _ROOTS:
                yield (link,)
            elif link.target not in passed:
                onward = sorted(self._walk(link.target, passed | {link.target}), key=_rank)
                yield from ((link, *best) for best in onward[:1])

    def _owners(self, table: str) -> list[Chain]:
        """One chain. Or, where each may be null, all of them: the first that is not null then counts."""
        if table in _ROOTS:
            return [()]
        chains = self._chains[table]
        return chains if any(link.optional for link in chains[0]) else chains[:1]

    def is_reference(self, link: KeyLink) -> bool:
        """Whether a row may stay although the row that this link leads to goes."""
        return self._owners(link.table) != [(link, *chain) for chain in self._owners(link.target)]

    def chosen(self, table: str, alias: str) -> str:
        """SQL for whether the row `alias` belongs to one of `:rounds`, or to `:experiment` and no round."""
        cases = []
        unowned: list[str] = []
        for chain in self._owners(table):
            cases.append(" AND ".join([*unowned, _leads_to_chosen(table, chain, alias)]))
            unowned.append(f"{_end_of(chain, alias)} IS NULL")
        return f"({' OR '.join(cases)})"

    def round_of(self, table: str, alias: str) -> str | None:
        """SQL for the id of the round that the row is about, if the table leads to rounds."""
        chains = [chain for chain in self._chains.get(table, ()) if chain[-1].target == "rounds"]
        return _end_of(chains[0], alias) if chains else None

    def experiment_of(self, table: str, alias: str) -> str:
        """SQL for the id of the experiment that the row belongs to."""
        ids = []
        for chain in self._owners(table):
            end = _end_of(chain, alias)
            of_round = (chain[-1].target if chain else table) == "rounds"
            ids.append(
                f"(SELECT made.experiment_id FROM rounds made WHERE made.id = {end})" if of_round else end
            )
        return f"coalesce({', '.join(ids)})"
