"""How well the fact check tells true claims from false ones, on the positions of a chess file.

It must pass and read every sentence of the template teacher, and catch false claims that are planted in those
explanations. The baseline checks only that pieces stand where they are said to, and that moves are legal.
`ratio` is the number of false claims caught over the baseline's.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import chess

from benchmarks.planted_claims import WORDINGS, planted
from lineal.environments.chess.sampling import sample_positions
from lineal.environments.chess.stockfish import EnginePool, find_stockfish
from lineal.methods.errors import LinealError
from lineal.methods.queen.facts import check_claims
from lineal.methods.queen.passages import Passage, parse_passages, passage_board, write_passages
from lineal.methods.queen.scores import Lines, Search
from lineal.methods.queen.teacher import TemplateSettings, teach

_BASELINE = ("piece", "move")


def measure(searched: Sequence[tuple[chess.Board, Lines]], seed: int = 0) -> Counter[str]:
    rng, counts = random.Random(seed), Counter[str]()
    for board, lines in searched:
        explanation = teach(board, lines, TemplateSettings(sentences=40), seed)
        passages, claims = parse_passages(explanation.analysis), check_claims(board, explanation.text())
        sentences = {sentence for passage in passages for sentence in passage.sentences}
        counts.update(explanations=1, sentences=len(sentences), claims=len(claims))
        counts["passed"] += all(claim.holds for claim in claims)
        counts["read"] += len(sentences & {claim.sentence for claim in claims if claim.kind not in _BASELINE})

        # Claims go into the root's passage, or into one about a position along the line.
        moves = explanation.line[: rng.randrange(3)]
        position = passage_board(board, Passage(moves, ()))
        assert position is not None
        plants = [plant for plant in planted(position, board.turn, rng) if plant[1] not in sentences]
        text = write_passages([*passages, Passage(moves, tuple(sentence for _, sentence, _ in plants))])
        refuted = [claim for claim in check_claims(board, text) if not claim.holds]
        for kind, sentence, true in plants:
            kinds = {claim.kind for claim in refuted if claim.sentence == sentence}
            if true:
                counts.update(true=1, false_alarms=bool(kinds))
            else:
                counts.update({"false": 1, f"false {kind}": 1})
                counts.update({"caught": kind in kinds, f"caught {kind}": kind in kinds})
                counts["baseline"] += not kinds.isdisjoint(_BASELINE)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="games, puzzles or a list of positions")
    parser.add_argument("--positions", type=int, default=1000)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        fens = [
            one.fen for one in sample_positions(options.file, None, options.positions, options.seed).positions
        ]
        with EnginePool(find_stockfish()) as pool:
            results = pool.search([Search(fen, options.nodes, 3) for fen in fens])
    except LinealError as error:
        parser.error(str(error))
    counts = measure(list(zip(map(chess.Board, fens), results, strict=True)), options.seed)
    print(f"Template explanations passed: {counts['passed']} of {counts['explanations']}")
    print(f"Their sentences read: {counts['read']} of {counts['sentences']}, in {counts['claims']} claims")
    for kind in WORDINGS:
        print(f"False {kind} claims caught: {counts[f'caught {kind}']} of {counts[f'false {kind}']}")
    print(f"False alarms: {counts['false_alarms']} of {counts['true']} true claims")
    totals = {name: int(count) for name, count in counts.items() if " " not in name}
    print(json.dumps({**totals, "ratio": round(counts["caught"] / max(counts["baseline"], 1), 2)}))


if __name__ == "__main__":
    main()
