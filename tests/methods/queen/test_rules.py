"""Each rule of a round, on evidence that is given move by move. Every case runs for White and for Black."""

import math
import random
from dataclasses import replace

import chess
import pytest

from lineal.environments.chess.stockfish import EnginePool, find_stockfish
from lineal.methods.needs import Answered, Ask, settle
from lineal.methods.queen.explanation import Explanation, parse_explanation
from lineal.methods.queen.facts import check_claims, check_sentences
from lineal.methods.queen.filters import Context
from lineal.methods.queen.grading import grade, random_mover
from lineal.methods.queen.needs import ExpertMoves, Text
from lineal.methods.queen.passages import parse_passages
from lineal.methods.queen.positions import position_key
from lineal.methods.queen.rules import decide, mine
from lineal.methods.queen.scores import WIN_RATE_SLOPE, Line, Score, Search
from lineal.methods.queen.seeding import seed_root
from lineal.methods.queen.settings import RuleSettings
from lineal.methods.queen.teacher import TemplateSettings, teach
from lineal.methods.queen.tokens import piece_token, read_line, square_token, write_line

ILLEGAL = "<PIECE_MQ><SQUARE_1><SQUARE_64>"
EVERY_TRIGGER = ("mistake", "malformed_evaluation", "wrong_choice", "wrong_value", "no_improvement")


def cp(win_rate):
    return Score(cp=round(math.log(win_rate / (1 - win_rate)) / WIN_RATE_SLOPE))


class World:
    """Positions are named by White's moves from the root, in UCI, and mirrored when Black is to move.

    By default the engine finds every position level, and the model plays e4, d4 or c4 and answers a6.
    """

    def __init__(self, color, fen=chess.STARTING_FEN):
        self.color = color
        self.root = chess.Board(fen) if color else chess.Board(fen).mirror()
        self.values, self.texts, self.bests, self.asked = {}, {}, {}, []
        if fen == chess.STARTING_FEN:
            self.engine_plays("", "g1f3 b1c3 e2e4")
            self.says("", line="e2e4", promising="e2e4 d2d4 c2c4")
            for move in ("e2e4", "d2d4", "c2c4", "g1f3", "b1c3"):
                self.says(move, line="a7a6")

    def moves(self, path):
        flip = 0 if self.color else 56
        given = map(chess.Move.from_uci, path.split())
        return [chess.Move(move.from_square ^ flip, move.to_square ^ flip, move.promotion) for move in given]

    def uci(self, path):
        return [move.uci() for move in self.moves(path)]

    def board(self, path):
        board = self.root.copy()
        for move in self.moves(path):
            board.push(move)
        return board

    def worth(self, path, win_rate):
        """For the side that has just moved, or at the root for the side to move."""
        self.values[self.board(path).fen()] = cp(1 - win_rate if path else win_rate)

    def engine_plays(self, path, moves):
        self.bests[self.board(path).fen()] = self.uci(moves)

    def says(self, path, line="", promising="", evaluation=Score(cp=0), analysis="", tail=()):  # noqa: B008
        board = self.board(path)
        written = (*write_line(board, self.moves(line), board.turn), *tail)
        candidates = [
            ILLEGAL if move == "illegal" else write_line(board, self.moves(move), board.turn)[0]
            for move in promising.split()
        ]
        explanation = Explanation(
            analysis, written[0] if written else None, written, tuple(candidates), evaluation
        )
        self.texts[board.fen()] = explanation.text()

    def lines(self, search):
        best = self.bests.get(search.fen) or [next(iter(chess.Board(search.fen).legal_moves)).uci()]
        return tuple(Line(self.values.get(search.fen, Score(cp=0)), (move,)) for move in best[: search.lines])

    def settle(self, rule, reply=None):
        def texts(needs):
            self.asked += [need.fen for _, need in needs]
            return [self.texts.get(need.fen, "") for _, need in needs]

        engine = lambda needs: [self.lines(need) for _, need in needs]  # noqa: E731
        return settle([rule], {Search: engine, Text: texts, Ask: lambda _: [reply]})[0]

    def decide(self, depth=0, context=None, reply=None, **rules):
        given = replace(Context(RuleSettings(**rules), 1), **(context or {}))
        return self.settle(decide(self.root.fen(), depth, self.texts[self.root.fen()], given), reply)

    def line(self, decision):
        return [
            move.uci()
            for move in read_line(self.root, parse_explanation(decision.merge.text).line, self.color)
        ]


@pytest.fixture(params=[chess.WHITE, chess.BLACK], ids=["white", "black"])
def color(request):
    return request.param


@pytest.fixture
def world(color):
    return World(color)


def candidates(decision):
    return [child.move for child in decision.children], [child.origin for child in decision.children]


def test_sound_candidates_are_left_alone(world):
    world.worth("e2e4", 0.2), world.worth("d2d4", 0.2), world.worth("c2c4", 0.41)
    assert candidates(world.decide()) == (world.uci("e2e4 d2d4 c2c4"), ["model"] * 3)


def test_the_engines_move_replaces_the_worst_of_three_mistakes(world):
    world.worth("e2e4", 0.39), world.worth("d2d4", 0.1), world.worth("c2c4", 0.3)
    decision = world.decide()
    assert candidates(decision) == (world.uci("e2e4 c2c4 g1f3"), ["model", "model", "injected"])
    assert [child.loss for child in decision.children] == pytest.approx([0.11, 0.2, 0], abs=0.002)


def test_the_released_threshold_injects_sooner(world):
    for move in ("e2e4", "d2d4", "c2c4"):
        world.worth(move, 0.44)
    assert "injected" not in candidates(world.decide())[1]
    assert "injected" in candidates(world.decide(inject_at=0.05))[1]


def test_illegal_and_repeated_candidates_are_filled_from_the_engine(world):
    world.says("", promising="illegal d2d4 d2d4")
    assert candidates(world.decide()) == (world.uci("d2d4 g1f3 b1c3"), ["model", "filled", "filled"])
    assert candidates(world.decide(fill=False)) == (world.uci("d2d4"), ["model"])


def test_an_illegal_candidate_is_the_worst_mistake(world):
    world.says("", promising="illegal d2d4 c2c4")
    world.worth("d2d4", 0.1), world.worth("c2c4", 0.1)
    assert candidates(world.decide()) == (world.uci("d2d4 c2c4 g1f3"), ["model", "model", "injected"])


def test_a_finished_game_needs_no_model_and_mate_is_chosen(color):
    world = World(color, "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1")
    world.says("", promising="a1a2 a1a8 a1a3")
    world.says("a1a2", line="h7h6", evaluation=Score(cp=-900)), world.says("a1a3", line="h7h6")
    decision = world.decide()
    assert world.board("a1a8").fen() not in world.asked and decision.children[1].text is None
    assert world.line(decision) == world.uci("a1a8")
    assert parse_explanation(decision.example).evaluation == Score(mate=1)


def test_recursion_goes_into_the_worst_child_and_reuses_its_text(world):
    world.worth("e2e4 a7a6", 0.35), world.worth("d2d4 a7a6", 0.2)
    first, second = world.settle(mine(world.root.fen(), Context(RuleSettings(depth=1), 1)))
    assert (first.outcome, first.recurse_into, first.merge, first.example) == ("recursed", 1, None, None)
    assert (second.fen, second.depth, second.text) == (world.board("d2d4").fen(), 1, first.children[1].text)
    assert world.asked.count(second.fen) == 1


def test_a_small_loss_is_no_mistake_and_an_illegal_move_is_the_worst(world):
    world.worth("e2e4 a7a6", 0.41)
    assert world.decide().outcome == "kept"
    world.worth("e2e4 a7a6", 0.01), world.says("c2c4", tail=(ILLEGAL,))
    assert world.decide().recurse_into == 2


def test_the_depth_limit_merges_or_discards(world):
    world.worth("d2d4 a7a6", 0.2)
    assert world.decide(depth=4).outcome == "recursed"
    assert world.decide(depth=5).outcome == "kept"
    assert world.decide(depth=5, at_limit="discard").outcome == "depth_limit"


def test_recursion_never_enters_a_held_out_position(world):
    world.worth("d2d4 a7a6", 0.2)
    decision = world.decide(context={"held_out": {position_key(world.board("d2d4").mirror())}})
    assert (decision.outcome, decision.recurse_into) == ("held_out", None)


def test_the_best_move_leads_to_the_child_that_is_worst_for_the_opponent(world):
    world.says("e2e4", line="a7a6", evaluation=None)
    world.says("d2d4", line="a7a6", evaluation=Score(cp=40))
    world.says("c2c4", line="e7e5 b1c3", evaluation=Score(cp=-30))
    decision = world.decide()
    merged = parse_explanation(decision.example)
    assert world.line(decision) == world.uci("c2c4 e7e5 b1c3")
    assert merged.evaluation == Score(cp=30)
    assert merged.promising == tuple(
        write_line(world.root, [m], world.color)[0] for m in world.moves("c2c4 d2d4 e2e4")
    )


def test_no_readable_evaluation_gives_no_merge(world):
    for move in ("e2e4", "d2d4", "c2c4"):
        world.says(move, line="a7a6", evaluation=None)
    assert world.decide().outcome == "no_evaluation"


def king_sentence(world, path):
    board = world.board(path)
    king = board.king(board.turn)
    return f"The {piece_token(board.piece_at(king), board.turn)} is on {square_token(king, board.turn)}."


def test_merged_prose_is_the_childrens_turned_round_and_capped(world):
    for move in ("e2e4", "d2d4", "c2c4"):
        world.says(move, line="a7a6", analysis=f"{king_sentence(world, move)} Nothing else matters.")
    decision = world.decide(sentences=4)
    passages = parse_passages(parse_explanation(decision.example).analysis)
    assert [len(passage.sentences) for passage in passages] == [2, 1, 1]
    assert passages[0].sentences[0] == "The <PIECE_OK> is on <SQUARE_61>."
    assert decision.claims and all(claim.holds for claim in decision.claims)


def test_a_false_claim_is_recorded_or_filtered(world):
    world.says("e2e4", line="a7a6", analysis="The <PIECE_MQ> is on <SQUARE_28>.")
    recorded = world.decide()
    assert recorded.outcome == "kept" and not all(claim.holds for claim in recorded.claims)
    assert world.decide(facts="filter").outcome == "false_claim"
    assert world.decide(facts="off").claims == []
    assert world.decide(context={"excluded_phrases": ("QUEEN IS ON",)}).outcome == "excluded"


def test_repair_puts_the_teachers_sentences_in_place_of_those_that_fail(world):
    true = "Material is level."
    world.says("e2e4", line="a7a6", analysis=f"The <PIECE_MQ> is on <SQUARE_28>. {true} Nothing matters.")
    recorded, repaired = world.decide(), world.decide(facts="repair")
    before, after = (parse_explanation(decision.example) for decision in (recorded, repaired))
    assert replace(after, analysis="") == replace(before, analysis="")
    old, new = (check_sentences(world.root, one.analysis) for one in (before, after))
    assert len(new) == len({sentence.gist for sentence in new}) == len(old)
    assert all(sentence.confirmed for sentence in new) and true in after.analysis
    assert "failed the fact check" in repaired.reason
    assert repaired.claims == check_claims(world.root, repaired.example)

    free = world.decide(facts="repair", context={"free_prose": True})
    assert "Nothing matters." in free.example and "<PIECE_OQ> is on" not in free.example


def test_an_earlier_round_keeps_the_fact_check_that_it_ran_with(world):
    world.says(
        "e2e4",
        line="a7a6",
        analysis="<PIECE_MP><SQUARE_9><SQUARE_17> controls the central square <SQUARE_26>.",
    )
    outcomes = [world.decide(facts="filter", context={"version": version}).outcome for version in (1, 2, 3)]
    assert outcomes == ["kept", "kept", "false_claim"]


def test_the_filter_judges_the_first_difference_for_the_side_that_plays_it(world):
    world.says("", line="e2e4 e7e5", promising="e2e4 d2d4 c2c4")
    world.worth("e2e4 a7a6", 0.45)
    dropped = world.decide()
    assert (dropped.outcome, dropped.example) == ("worse_line", None)
    fork = dropped.merge.fork
    assert [fork.ply, fork.merged_move, fork.original_move] == [1, *world.uci("a7a6 e7e5")]
    assert world.decide(filter_margin=0.06).outcome == "kept"
    world.worth("e2e4 a7a6", 0.55)
    assert world.decide().outcome == "kept"


@pytest.mark.parametrize("own", ["", "e2e4", "e2e4 a7a6", "e2e4 a7a6 d2d4"])
def test_equal_lines_and_prefixes_pass(world, own):
    world.says("", line=own, promising="e2e4 d2d4 c2c4")
    decision = world.decide()
    assert (decision.outcome, decision.merge.fork) == ("kept", None)


@pytest.mark.parametrize(
    ("own", "verdict"),
    [
        ("", "the model gave no line of its own, and the merged line is legal"),
        ("e2e4", "the merged line agrees with the model's own as far as both go"),
        ("e2e4 a7a6", "the merged line agrees with the model's own"),
    ],
)
def test_a_verdict_claims_only_the_agreement_that_there_is(world, own, verdict):
    world.says("", line=own, promising="e2e4 d2d4 c2c4")
    assert world.decide().reason == verdict
    assert world.decide(context={"version": 1}).reason == "the merged line agrees with the model's own"


def test_the_filter_never_drops_the_engines_best_move(world):
    world.engine_plays("", "e2e4"), world.says("", line="d2d4", promising="e2e4 d2d4 c2c4")
    world.worth("e2e4", 0.45), world.worth("d2d4", 0.6), world.worth("d2d4 a7a6", 0.4)
    assert world.decide().outcome == "kept"
    old = world.decide(context={"version": 1})
    assert old.reason == "move 1 of the merged line is 0.149 worse than the model's own"


def test_a_verdict_names_the_move_the_unit_and_the_side(world):
    opponent, (e4, a6, e5) = ("Black", ["e4", "a6", "e5"]) if world.color else ("White", ["e5", "a3", "e4"])
    world.says("", line="e2e4 e7e5", promising="e2e4 d2d4 c2c4"), world.worth("e2e4 a7a6", 0.45)
    assert world.decide().reason == (
        f"move 2 of the merged line, {a6}, is 0.050 of win rate worse for {opponent} "
        f"than the model's own {e5}"
    )
    world.worth("e2e4 a7a6", 0.2)
    assert world.decide().reason == (
        f"the model's best move after {e4}, {a6}, loses 0.30 of win rate for {opponent}"
    )
    assert world.decide(context={"version": 1}).reason == f"the best move after {e4} loses 0.30"


def test_a_childs_loss_follows_from_its_score_and_the_engines_move_loses_nothing(world):
    chance = random.Random(0)
    scores = [*(Score(cp=value) for value in range(-400, 401, 100)), *(Score(mate=n) for n in (-2, -1, 1, 3))]
    world.engine_plays("", "d2d4")
    for _ in range(60):
        for path in ("", "e2e4", "d2d4", "c2c4"):
            world.values[world.board(path).fen()] = chance.choice(scores)
        decision = world.decide()
        for child in decision.children:
            assert child.loss == decision.score.win_rate - child.score.backed_up().win_rate >= 0
        assert decision.children[1].score.backed_up() == decision.score


def test_a_teachers_first_move_is_judged_by_the_search_that_the_root_shows(world):
    first, second, third = world.uci("b2b4") + world.uci("d2d4") + world.uci("h2h4")
    shown = (Line(cp(0.5), (first,)), Line(cp(0.45), (second,)), Line(cp(0.3), (third,)))
    world.lines = lambda search, usual=world.lines: shown if search.lines == 3 else usual(search)
    world.worth("b2b4", 0.01), world.worth("d2d4", 0.01), world.worth("a2a4", 0.2)

    def seeded(line, version=2):
        world.says("", line=line)
        taught = parse_explanation(world.texts[world.root.fen()])
        context = Context(RuleSettings(), 1, version=version)
        return world.settle(seed_root(world.root.fen(), 0, lambda *_: taught, context))

    assert [seeded(line).outcome for line in ("b2b4", "d2d4", "a2a4")] == ["kept", "kept", "mistake"]
    assert seeded("b2b4", version=1).reason == "move 1 of its line loses 0.49"
    side, rank = ("White", 4) if world.color else ("Black", 5)
    assert seeded("h2h4").reason == (
        f"move 1 of its line, h{rank}, loses 0.20 of win rate for {side} against the engine's b{rank} "
        "in that position"
    )


def test_a_legal_move_beats_an_illegal_original(world):
    world.says("", tail=(ILLEGAL,), promising="e2e4 d2d4 c2c4")
    decision = world.decide()
    assert (decision.outcome, decision.merge.fork.original_move) == ("kept", None)


def test_an_illegal_line_is_dropped_unless_child_lines_are_cut(world):
    world.says("e2e4", line="a7a6 d2d4", tail=(ILLEGAL,))
    assert world.decide().outcome == "illegal_line"
    assert world.line(world.decide(child_lines="cut")) == world.uci("e2e4 a7a6 d2d4")
    world.worth("e2e4 a7a6 d2d4", 0.3)
    assert world.line(world.decide(child_lines="cut")) == world.uci("e2e4 a7a6")


def test_a_mistaken_best_move_is_kept_or_dropped(world):
    world.worth("e2e4", 0.3), world.worth("e2e4 a7a6", 0.7)
    assert world.decide().outcome == "kept"
    assert world.decide(mistaken_best="drop").outcome == "mistake"


def test_a_mistaken_best_move_gives_way_to_the_childrens_next_choice(world):
    world.says("d2d4", line="a7a6", evaluation=Score(cp=50))
    world.says("c2c4", line="a7a6", evaluation=Score(cp=20))
    assert world.decide(mistaken_best="replace").example == world.decide().example
    world.worth("e2e4", 0.3), world.worth("e2e4 a7a6", 0.7), world.worth("c2c4", 0.45)
    decision = world.decide(mistaken_best="replace")
    # The engine likes d4 best, but it only vetoes.
    assert (decision.outcome, world.line(decision)) == ("kept", world.uci("c2c4 a7a6"))
    assert decision.children[decision.merge.chosen].move == world.uci("c2c4")[0]
    assert f"choice {decision.children[0].san} was passed over: it loses 0.20" in decision.reason
    world.says("d2d4", line="a7a6", evaluation=None), world.says("c2c4", line="a7a6", evaluation=None)
    assert world.decide(mistaken_best="replace").reason == "no sound child has a readable evaluation"
    world.worth("d2d4", 0.3), world.worth("c2c4", 0.3)
    assert world.decide(mistaken_best="replace", inject_at=0.5, depth=5).outcome == "mistake"


def test_the_teacher_explains_the_experts_moves_unless_the_first_is_a_mistake(world):
    def taught():
        rule = seed_root(world.root.fen(), 0, teach, Context(RuleSettings(), 1), expert=True)
        expert = lambda _: [tuple(world.uci("e2e4 d2d4 c2c4"))]  # noqa: E731
        [decision] = settle([rule], {Search: lambda n: [world.lines(s) for _, s in n], ExpertMoves: expert})
        promising = parse_explanation(decision.text).promising
        moves = [read_line(world.root, [move], world.color)[0].uci() for move in promising]
        assert moves == list(decision.expert_moves) == world.uci("e2e4 d2d4 c2c4")
        assert [decision.engine_move] == world.uci("g1f3")
        return decision

    world.worth("e2e4", 0.41), world.worth("d2d4", 0.1)
    kept = parse_explanation(taught().example)
    assert kept.line[0] == kept.best_move == kept.promising[0] and len(kept.line) == 2
    world.worth("e2e4", 0.39)
    assert taught().outcome == "mistake"


def test_the_engines_evaluation_is_stated_unless_it_is_too_far_off(world):
    world.worth("", 0.55)
    assert parse_explanation(world.decide(evaluation="engine").example).evaluation == Score(cp=50)
    assert parse_explanation(world.decide().example).evaluation == Score(cp=0)
    world.worth("", 0.58)
    assert world.decide(evaluation="engine").outcome == "evaluation_off"


RELEASED_TRIGGERS = {
    "malformed_evaluation": (lambda world: world.says("c2c4", line="a7a6", evaluation=None), 2, "kept"),
    "wrong_choice": (lambda world: (world.worth("e2e4", 0.44), world.worth("e2e4 a7a6", 0.56)), 0, "kept"),
    "wrong_value": (lambda world: world.says("d2d4", line="a7a6", evaluation=cp(0.39)), 1, "kept"),
    "no_improvement": (
        lambda world: (world.says("", line="d2d4", promising="e2e4 d2d4 c2c4"), world.worth("e2e4", 0.48)),
        0,
        "worse_line",
    ),
}


@pytest.mark.parametrize("trigger", RELEASED_TRIGGERS)
def test_each_released_trigger_recurses_only_when_it_is_on(world, trigger):
    arrange, child, otherwise = RELEASED_TRIGGERS[trigger]
    assert world.decide(recurse_on=EVERY_TRIGGER).outcome == "kept"
    arrange(world)
    assert world.decide(recurse_on=tuple(set(EVERY_TRIGGER) - {trigger})).outcome == otherwise
    assert world.decide(recurse_on=(trigger,)).recurse_into == child


def test_a_chat_mergers_failure_is_a_stored_rejection(world):
    decision = world.decide(context={"merger": None}, reply=Answered("", "cut_off", 7))
    assert (decision.outcome, decision.reason, decision.merge.call_id) == ("rejected_reply", "cut_off", 7)


def test_a_users_merger_is_judged_by_the_move_that_it_chose(world):
    def merging(move):
        line = tuple(write_line(world.root, world.moves(move), world.color))
        merger = lambda *_: Explanation("", line[0], line, line, Score(cp=0))  # noqa: E731
        return world.decide(depth=5, context={"merger": merger}, mistaken_best="drop", filter_margin=1)

    world.worth("c2c4", 0.2)
    blunder, sound = merging("c2c4"), merging("d2d4")
    assert (blunder.outcome, blunder.merge.chosen) == ("mistake", 2)
    assert (sound.outcome, sound.merge.chosen) == ("kept", 1)
    assert merging("h2h4").outcome == "rejected_reply"


def test_missing_evidence_decides_nothing(world):
    assert world.decide(context={"merger": None}, reply=None) is None


def test_seeding_drops_mistakes_and_illegal_moves(world):
    def seeded(**said):
        world.says("", **said)
        taught = parse_explanation(world.texts[world.root.fen()])
        return world.settle(
            seed_root(world.root.fen(), 0, lambda *_: taught, Context(RuleSettings(), 1))
        ).outcome

    assert seeded(line="e2e4 e7e5") == "kept"
    assert seeded(line="e2e4", tail=(ILLEGAL,)) == "illegal_line"
    assert seeded(line="e2e4", promising="illegal") == "illegal_line"
    world.worth("e2e4 e7e5", 0.3)
    assert seeded(line="e2e4 e7e5") == "mistake"


def test_grading_counts_only_the_solvers_mistakes(world):
    def graded(**said):
        world.says("", **said)
        return world.settle(grade(world.root.fen(), world.texts[world.root.fen()], 1))[:3]

    world.worth("e2e4 e7e5", 0.2), world.worth("d2d4", 0.3), world.worth("c2c4 e7e5 h2h4", 0.3)
    assert graded(line="e2e4 e7e5") == (True, True, True)
    assert graded(line="c2c4 e7e5 h2h4") == (True, True, False)
    assert graded(line="e2e4", tail=(ILLEGAL,)) == (True, True, False)
    assert graded(line="d2d4") == (True, False, False)
    assert graded(tail=(ILLEGAL,)) == (False, False, False)
    assert world.settle(random_mover(world.root.fen(), 1)) == 19 / 20


def test_whatever_a_model_writes_what_is_kept_is_legal_and_batching_changes_nothing():
    chance, fens = random.Random(0), []
    for _ in range(24):
        board = chess.Board()
        for _ in range(chance.randrange(4, 40)):
            board.push(chance.choice([*board.legal_moves] or [chess.Move.null()]))
        fens += [] if board.is_game_over() else [board.fen()]
    with EnginePool(find_stockfish(), 1) as pool:

        def garbled(fen):
            text = teach(chess.Board(fen), pool.search([Search(fen, 50, 3)])[0], TemplateSettings(), 0).text()
            cut = random.Random(fen).randrange(3 * len(text))
            return text[:cut] + text[cut + 30 :]

        providers = {
            Search: lambda needs: pool.search([need for _, need in needs]),
            Text: lambda needs: [garbled(need.fen) for _, need in needs],
        }
        context = Context(RuleSettings(depth=2), 50)
        chains = settle([mine(fen, context) for fen in fens], providers)
        assert chains[:4] == [settle([mine(fen, context)], providers)[0] for fen in fens[:4]]
    kept = [chain[-1] for chain in chains if chain[-1].example]
    assert len(kept) >= 5
    for decision in kept:
        board, merged = chess.Board(decision.fen), parse_explanation(decision.example)
        assert len(read_line(board, merged.line, board.turn)) == len(merged.line) > 0
    assert all(step.outcome == "recursed" for chain in chains for step in chain[:-1])
