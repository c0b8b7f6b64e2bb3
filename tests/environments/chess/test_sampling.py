import tracemalloc
from collections import Counter
from itertools import islice

import chess

from lineal.environments.chess.endgames import endgames
from lineal.environments.chess.sampling import MAX_SKIPS_KEPT, sample_positions

FENS = list(dict.fromkeys(islice(endgames(["KPPvKP"], 0), 300)))


def games(count):
    """Distinct games of two plies: a pawn steps, and the other king."""
    tags = '[Site "https://example.org/{n}"]\n[FEN "k7/8/{a}/{b}/{c}/8/7P/7K w - - 0 1"]\n\n'
    template = tags + "1. h3 {{{pad}}} Kb8 *\n\n"
    ranks = [f"{file}p{7 - file}".replace("0", "") for file in range(8)]
    for n in range(count):
        yield template.format(n=n, a=ranks[n % 8], b=ranks[n // 8 % 8], c=ranks[n // 64 % 8], pad="x" * 500)


def test_a_sample_is_seeded_distinct_and_leads_back_to_its_game(write, read):
    path = write("".join(games(60)))
    sample = sample_positions(path, "games", 25, seed=1, per_game=2)
    assert sample == sample_positions(path, None, 25, seed=1, per_game=2)
    assert sample.positions != sample_positions(path, None, 25, seed=2, per_game=2).positions
    assert len({position.fen for position in sample.positions}) == 25
    assert sorted(Counter(position.number for position in sample.positions).values()) == [1] + [2] * 12
    records = {record.id: record for record in read(path)[0]}
    for position in sample.positions:
        assert records[position.record_id].positions[position.ply].fen == position.fen
        assert records[position.record_id].where == position.where


def test_every_record_is_equally_likely(write):
    path = write("\n".join(FENS[:10]))
    drawn = Counter(p.number for seed in range(300) for p in sample_positions(path, None, 3, seed).positions)
    assert len(drawn) == 10
    assert all(65 <= times <= 115 for times in drawn.values())


def test_vetoed_positions_are_replaced(write):
    def accept(record, position):
        return record.number % 5 == 0 and chess.Board(position.fen).turn == chess.BLACK

    positions = sample_positions(write("".join(games(100))), None, 15, 0, 1, accept).positions
    assert len(positions) == 15
    assert {(position.number % 5, position.ply) for position in positions} == {(0, 1)}


def test_a_small_file_gives_all_its_unfinished_positions_once(write):
    sample = sample_positions(write("1. f3 e5 2. g4 Qh4# 0-1\n1. f3 e5 2. Ke3"), None, 100, 0, per_game=50)
    assert sorted(position.ply for position in sample.positions) == [0, 1, 2, 3]
    assert (sample.records, sample.skipped) == (2, 1)


def test_skips_are_all_counted_and_only_some_kept(write):
    sample = sample_positions(write(FENS[0] + "\njunk" * 500), None, 5, 0)
    assert (sample.skipped, len(sample.skips)) == (500, MAX_SKIPS_KEPT)
    assert (sample.skips[0].where, sample.skips[-1].where) == ("line 2", "line 501")


def test_a_file_ten_times_the_size_needs_no_more_memory_and_little_more_parsing(write):
    peaks = []
    for count in (500, 5_000):
        path, seen = write("".join(games(count))), []
        tracemalloc.start()
        sample = sample_positions(path, "games", 12, 0, 3, progress=seen.append)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (sample.records, len(sample.positions), len(seen)) == (count, 12, count // 1000)
        assert sample.parsed < 60
    assert peaks[1] < 1.2 * peaks[0]


def test_sampled_puzzles_carry_their_solution(real):
    sample = sample_positions(real / "puzzles" / "lichess_5000_indexcol.csv", "puzzles", 20, 0)
    assert (sample.records, len(sample.positions), sample.skipped) == (5000, 20, 0)
    for puzzle in sample.positions:
        assert len(puzzle.record_id) == 5
        assert chess.Move.from_uci(puzzle.solution[0]) in chess.Board(puzzle.fen).legal_moves
