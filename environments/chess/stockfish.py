"""Stockfish as the oracle: a search's result depends on that search and the binary, and on nothing else."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import chess

from lineal.environments.chess.engines import ERROR_BUDGET, PATIENCE, Engine, EngineFailure, Engines
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash, content_of
from lineal.methods.queen.positions import final_score, read_fen
from lineal.methods.queen.scores import Line, Lines, Score, Search

OPTIONS = {"Threads": 1, "Hash": 1}
NODES_PER_HASH_MB = 100_000
"""The hash table is cleared before every search, which takes time, so it is sized to the search."""
MAX_HASH_MB = 256
SEARCH_VERSION = 1
"""Part of a pool's identity. Raise it when the same binary could give another result for a search."""
SLOWEST_NODES_A_SECOND = 5_000
RUN_SEARCHES = 48
RUN_NODES = 50_000

_GAMES_FOLDERS = "/usr/games:/usr/local/games"
_INSTALL = "Install it (`apt install stockfish` or `brew install stockfish`), or set LINEAL_STOCKFISH to it."
_REPORT = re.compile(
    r"info depth (?P<depth>\d+) .*?multipv (?P<rank>\d+) score (?P<unit>cp|mate) (?P<value>-?\d+)"
    r"(?P<notes>.*?) nodes (?P<nodes>\d+) .*?\bpv (?P<moves>.+)"
)
_names: dict[str, str] = {}
"""The engines that have started, by identity. Many pools never search, and so need no process."""


def find_stockfish(path: str | None = None) -> Path:
    """The given program, else LINEAL_STOCKFISH, else `stockfish` on the PATH or in /usr/games."""
    given = path or os.environ.get("LINEAL_STOCKFISH")
    if found := find_program(given or "stockfish"):
        return found
    if not given:
        raise InputError(f"Stockfish is not on the PATH or in /usr/games. {_INSTALL}")
    origin = "The Stockfish path" if path else "LINEAL_STOCKFISH"
    fault = "is not an executable file" if os.path.exists(os.path.expanduser(given)) else "does not exist"
    raise InputError(
        f"{origin} {given!r} {fault}. Correct it, or leave it out to use the system's Stockfish."
    )


def find_program(name: str) -> Path | None:
    """An engine by path or by name. Debian installs engines in /usr/games, which is often not on the PATH."""
    name = os.path.expanduser(name)
    found = shutil.which(name) or shutil.which(name, path=_GAMES_FOLDERS)
    return Path(found).absolute() if found else None


class EnginePool:
    """Stockfish processes that answer batches of searches.

    `patience` is the seconds that an engine may take beyond what its nodes need. More than `error_budget`
    crashes and hangs in one batch raise Outage; the pool can be used again after that.
    """

    def __init__(
        self, path: Path, workers: int = 1, *, patience: float = PATIENCE, error_budget: int = ERROR_BUDGET
    ) -> None:
        program = find_stockfish(os.path.abspath(path))
        self.identity = content_hash(content_of(program), OPTIONS, NODES_PER_HASH_MB, SEARCH_VERSION)
        known = _names.get(self.identity, "")
        self._engines = Engines([str(program)], OPTIONS, workers, patience, error_budget, name=known)
        self.name = _names[self.identity] = self._engines.name
        self._workers = workers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engines.close()

    @property
    def restarts(self) -> int:
        return self._engines.restarts

    def search(self, searches: Sequence[Search]) -> list[Lines]:
        """The results, in order. An impossible position is an InputError, and no engine sees it."""
        results: dict[Search, Lines] = {}
        for answered in self._engines.map(_answer, list(_runs(list(dict.fromkeys(searches)), self._workers))):
            results |= answered
        return [results[search] for search in searches]


class _Run(tuple[Search, ...]):
    """Searches that go to one engine together, so that it never waits for Python between them."""

    def __str__(self) -> str:
        return self[0].fen if len(self) == 1 else f"{len(self)} searches, from {self[0].fen}"


def _runs(searches: Sequence[Search], workers: int) -> Iterator[_Run]:
    """Groups searches into runs, which shrink towards the end so that the engines finish together."""
    run: list[Search] = []
    nodes = 0
    for index, search in enumerate(searches):
        run.append(search)
        nodes += search.nodes * search.lines
        if nodes >= RUN_NODES or len(run) >= min(RUN_SEARCHES, (len(searches) - index) // (2 * workers)):
            yield _Run(run)
            run = []
            nodes = 0


class _Request(NamedTuple):
    search: Search
    fen: str
    lines: int

    @property
    def nodes(self) -> int:
        return self.search.nodes * self.lines


def _answer(engine: Engine, run: _Run) -> dict[Search, Lines]:
    results: dict[Search, Lines] = {}
    requests = []
    for search in run:
        if search.nodes < 1 or search.lines < 1:
            raise InputError(f"A search needs at least one node and one line: {search}.")
        board = read_fen(search.fen)
        if (score := final_score(board)) is not None:
            results[search] = (Line(score, ()),)
        else:
            lines = min(search.lines, board.legal_moves.count()) if search.lines > 1 else 1
            requests.append(_Request(search, _engine_fen(search.fen, board), lines))
    results |= _go(engine, requests, by_nodes=True)
    # Stopped within its first iteration, Stockfish reports 0.00 for moves that it has not looked at.
    results |= _go(engine, [request for request in requests if request.search not in results], by_nodes=False)
    if len(results) < len(run):
        raise EngineFailure("it reported no scored line")
    return results


def _engine_fen(fen: str, board: chess.Board) -> str:
    """A canonical FEN. The pieces' field is reused, since it was just checked and is slow to write."""
    pieces = board.board_fen() if "~" in fen else fen.split()[0]
    passed = "-" if board.ep_square is None else chess.square_name(board.ep_square)
    castling = board.castling_xfen() if board.castling_rights else "-"
    return f"{pieces} {'w' if board.turn else 'b'} {castling} {passed} {board.halfmove_clock} 1"


def _go(engine: Engine, requests: Sequence[_Request], *, by_nodes: bool) -> dict[Search, Lines]:
    """Sends all searches at once. `ucinewgame` waits for the one before, and clears the hash table."""
    if not requests:
        return {}
    commands = ""
    for request in requests:
        hash_mb = min(1 + request.nodes // NODES_PER_HASH_MB, MAX_HASH_MB)
        options = engine.option_commands({"Hash": hash_mb, "MultiPV": request.lines})
        limit = f"nodes {request.nodes}" if by_nodes else "depth 1"
        commands += f"ucinewgame\n{options}position fen {request.fen}\ngo {limit}\n"
    seconds = sum(request.nodes for request in requests) / SLOWEST_NODES_A_SECOND
    outputs = engine.ask(commands, "bestmove", seconds, len(requests)).split("bestmove")[:-1]
    return {
        request.search: lines
        for request, output in zip(requests, outputs, strict=True)
        if (lines := completed_lines(output, request.lines, request.nodes if by_nodes else None))
    }


class _Report(NamedTuple):
    depth: int
    nodes: int
    bound: bool
    found: re.Match[str]

    @property
    def line(self) -> Line:
        score = Score(**{self.found["unit"]: int(self.found["value"])})
        return Line(score, tuple(self.found["moves"].split()))


def completed_lines(output: str, lines: int, node_limit: int | None = None) -> Lines | None:
    """The lines of the deepest iteration that ran to its end, or None if not even the first did.

    What is printed at the node limit mixes depths, bounds and stale scores, and a slow search also prints
    its progress within an iteration. Neither is used, so a result does not depend on the machine's speed.
    """
    interrupted: int | None = None
    for block in _blocks_from_last(output):
        depths = {report.depth for report in block}
        if interrupted is None and node_limit is not None and block[0].nodes >= node_limit:
            interrupted = max(depths)
        whole = len(block) == lines and len(depths) == 1 and not any(report.bound for report in block)
        if whole and (interrupted is None or block[0].depth < interrupted):
            return tuple(sorted((r.line for r in block), key=lambda line: line.score.order, reverse=True))
    return None


def _blocks_from_last(output: str) -> Iterator[list[_Report]]:
    block: list[_Report] = []
    for text in reversed(output.splitlines()):
        if found := _REPORT.match(text):
            block.append(_Report(int(found["depth"]), int(found["nodes"]), "bound" in found["notes"], found))
            if found["rank"] == "1":
                yield block[::-1]
                block = []


def check_stockfish() -> str:
    """For `lineal doctor`: starts the default engine, and returns its name and path."""
    path = find_stockfish(None)
    with EnginePool(path, 1) as pool:
        return f"{pool.name} at {path}"
