import chess

from lineal.methods.queen import prompts
from lineal.methods.queen.explanation import Explanation
from lineal.methods.queen.positions import after
from lineal.methods.queen.prompts import PROMPT_HASHES, judge_messages, merger_messages, teacher_messages
from lineal.methods.queen.scores import Line, Score
from lineal.methods.queen.teacher import TemplateSettings, teach
from lineal.methods.queen.tokens import TOKEN

BOARD = chess.Board("4k3/8/8/3n4/8/8/7P/Q3K3 b - - 0 1")
FORK = (Line(Score(cp=-500), ("d5b4", "a1a8", "e8e7")),)


def asked(messages):
    assert [message["role"] for message in messages] == ["system", "user"]
    assert not TOKEN.search(str(messages))
    return messages[1]["content"]


def test_the_teacher_sees_the_pieces_and_the_engines_lines_only_if_given():
    plain = asked(teacher_messages(BOARD))
    assert "White: king e1, queen a1, pawn h2\nBlack: king e8, knight d5\nBlack is to move." in plain
    assert "engine" not in plain
    assert asked(teacher_messages(BOARD, FORK, plies=2)).endswith("scored for Black:\n-5.00: Nb4 Qa8+")


def test_the_merger_sees_each_child_from_the_root():
    nb4, kd7 = map(chess.Move.from_uci, ("d5b4", "e8d7"))
    lines = (Line(Score(cp=500), ("a1a8", "e8e7")),)
    child = teach(after(BOARD, nb4), lines, TemplateSettings(sentences=1, brief=True), 0)
    assert asked(merger_messages(BOARD, {nb4: child, kd7: Explanation()}, nb4)).split("\n\n")[1:] == [
        "Candidate: Nb4\nLine: Nb4 Qa8+ Ke7\nEvaluation for Black: -5.00\n"
        "Notes:\nAfter Nb4: Qa8+ gives check.",
        "Candidate: Kd7\nLine: Kd7\nEvaluation for Black: unknown\nNotes:\nnone",
        "The best move is Nb4.",
    ]


def test_the_judge_sees_what_a_person_would():
    explanation = teach(BOARD, FORK, TemplateSettings(), 0)
    assert asked(judge_messages(BOARD, explanation)).endswith(explanation.readable(BOARD))


def test_a_changed_prompt_changes_its_own_hash_only(monkeypatch):
    monkeypatch.setattr(prompts, "_JUDGE", "Grade it.")
    assert [role for role, pin in prompts._hashes().items() if pin != PROMPT_HASHES[role]] == ["judge"]
