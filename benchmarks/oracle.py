"""Searches a second through the engine pool, over as many bare Stockfish processes that are fed directly.

The bare processes get all their commands at once, prepared beforehand, and write to a file that nobody reads
until the clock has stopped. Both sides make the same searches from a cleared engine. Start-up is not timed.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import chess

from lineal.environments.chess.endgames import endgames
from lineal.environments.chess.stockfish import OPTIONS, EnginePool, completed_lines, find_stockfish
from lineal.methods.queen.positions import final_score
from lineal.methods.queen.scores import Lines, Search


def middlegames(pool: EnginePool, count: int) -> list[str]:
    """Positions of games in which each side plays one of the engine's three best moves."""
    rng, fens = random.Random(0), dict[str, None]()
    while len(fens) < count:
        boards = [chess.Board() for _ in range(1 + count // 50)]
        for ply in range(70):
            results = pool.search([Search(board.fen(), 50, 3) for board in boards])
            for board, lines in zip(boards, results, strict=True):
                board.push_uci(rng.choice(lines).moves[0])
            boards = [board for board in boards if final_score(board) is None]
            fens.update({f"{board.epd()} {board.halfmove_clock} 1": None for board in boards if ply >= 10})
    return list(fens)[:count]


def bare(searches: list[Search], workers: int) -> tuple[float, list[Lines | None]]:
    """Seconds, and the results. `ucinewgame` waits for the search before it, so no reply is awaited."""
    start = "".join(f"setoption name {name} value {value}\n" for name, value in OPTIONS.items())
    scripts = [
        "".join(f"position fen {s.fen}\ngo nodes {s.nodes}\nucinewgame\n" for s in searches[worker::workers])
        for worker in range(workers)
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        logs, engines = [folder / str(worker) for worker in range(workers)], []
        for log in logs:
            output = stack.enter_context(log.open("w"))
            engine = subprocess.Popen([find_stockfish()], stdin=subprocess.PIPE, stdout=output, text=True)
            engines.append(stack.enter_context(engine))
            print(f"{start}ucinewgame\nisready", file=engine.stdin, flush=True)
            wait_until_ready(log)

        def feed(engine: subprocess.Popen[str], script: str, log: Path) -> None:
            print(f"{script}isready", file=engine.stdin, flush=True)
            wait_until_ready(log, beyond=ready_at[log])

        ready_at = {log: log.stat().st_size for log in logs}
        began = time.perf_counter()
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(feed, engines, scripts, logs))
        seconds = time.perf_counter() - began
        replies = [log.read_text().split("bestmove") for log in logs]
    found = [completed_lines(replies[i % workers][i // workers], 1, s.nodes) for i, s in enumerate(searches)]
    return seconds, found


def wait_until_ready(log: Path, beyond: int = 0) -> None:
    with log.open("rb", buffering=0) as file:
        while True:
            if (size := file.seek(0, 2)) > max(beyond, 8):
                file.seek(size - 8)
                if file.read(8) == b"readyok\n":
                    return
            time.sleep(0.005)


def measure(pool: EnginePool, searches: list[Search], workers: int, repeats: int) -> dict[str, Any]:
    """The two sides take turns, so that a change in the machine's load falls on both."""
    pairs = []
    python = 0.0
    for _ in range(repeats):
        bare_seconds, expected = bare(searches, workers)
        began = time.perf_counter()
        python -= time.process_time()
        results = pool.search(searches)
        python += time.process_time()
        pairs.append((len(searches) / (time.perf_counter() - began), len(searches) / bare_seconds))
        if any(lines and lines != ours for lines, ours in zip(expected, results, strict=True)):
            raise SystemExit("The pool and the bare processes gave different lines.")
    return {
        "pool_per_second": round(statistics.median(ours for ours, _ in pairs), 1),
        "bare_per_second": round(statistics.median(theirs for _, theirs in pairs), 1),
        "python_microseconds": round(1e6 * python / repeats / len(searches)),
        "pair_ratios": sorted(round(ours / theirs, 3) for ours, theirs in pairs),
        "ratio": round(statistics.median(ours / theirs for ours, theirs in pairs), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"searches": 1000, "nodes": 1000, "workers": 2, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with EnginePool(find_stockfish(), args.workers) as pool:
        # The pool answers a repeated search only once, so the positions must differ.
        endings = list(dict.fromkeys(islice(endgames(["KPvK", "KPvKP"], 0), 2 * args.searches)))
        sets = {"middlegames": middlegames(pool, args.searches), "pawn_endings": endings[: args.searches]}
        rates = {
            name: measure(pool, [Search(fen, args.nodes) for fen in fens], args.workers, args.repeats)
            for name, fens in sets.items()
        }
    ratio = min(rate["ratio"] for rate in rates.values())
    print(json.dumps({"engine": pool.name, **vars(args), **rates, "ratio": ratio}))


if __name__ == "__main__":
    main()
