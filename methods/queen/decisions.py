"""What the rules decide about a root, with the reasons. Each record is stored as one row.

A root is a position that the model is to learn to explain, and its children are the positions after its
candidate moves. Losses are in win rate, from 0 to 1.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from lineal.methods.queen.scores import Score

if TYPE_CHECKING:  # The fact check is slow to import, and `why` has no use for it.
    from lineal.methods.queen.facts import Claim

OUTCOMES = {
    "kept": "It became a training example.",
    "recursed": "A child took its place as the root.",
    "depth_limit": "It would have recursed past the depth limit, and was discarded.",
    "held_out": "It would have recursed into a position that is held out for evaluation.",
    "no_evaluation": "No child had a readable evaluation.",
    "rejected_reply": "The chat reply was empty, cut off or unreadable, or had a move that no child gave.",
    "illegal_line": "Its line, best move or a candidate is illegal.",
    "worse_line": "At the first difference from the model's own line, the merged move is worse.",
    "mistake": "Its best move, or a move of the teacher's line, is a mistake.",
    "evaluation_off": "The children's evaluation is too far from the engine's.",
    "false_claim": "Its prose says something that is not true of the board.",
    "excluded": "It contains a phrase that the recipe excludes.",
}


@dataclass(slots=True)
class Child:
    move: str
    """The move that leads here from the root, in UCI notation."""
    san: str
    origin: Literal["model", "injected", "filled"]
    fen: str
    score: Score
    """The engine's score, for the side to move in the child."""
    loss: float
    """What the move loses against the engine's best move at the root."""
    text: str | None = None
    """The model's explanation of the child. None where the game is over."""
    evaluation: Score | None = None
    """The evaluation that `text` states, or the result of a finished game."""
    reply: str | None = None
    """The best move that `text` states, in UCI notation, if it is legal."""
    reply_loss: float | None = None
    """What `reply` loses: 1 if it is illegal or missing, None where the game is over."""


@dataclass(frozen=True, slots=True)
class Fork:
    """The first move at which the merged line differs from the line that the model gave for the root."""

    ply: int
    """Counted from 0."""
    merged_move: str
    original_move: str | None
    """The model's own move, or None if that is illegal."""
    merged_win_rate: float | None = None
    """Both win rates are for the side that plays at this ply."""
    original_win_rate: float | None = None


@dataclass(slots=True)
class Merge:
    chosen: int
    """The index in `Decision.children` of the child that the merged best move leads to."""
    text: str | None
    """The merged explanation. None if the merger's reply was rejected."""
    call_id: int | None = None
    fork: Fork | None = None


@dataclass(slots=True)
class Decision:
    fen: str
    depth: int
    text: str | None
    """The model's own explanation of the root, or the teacher's."""
    score: Score
    engine_move: str
    outcome: str = "kept"
    reason: str = ""
    children: list[Child] = field(default_factory=list)
    recurse_into: int | None = None
    merge: Merge | None = None
    claims: list["Claim"] = field(default_factory=list)
    call_id: int | None = None
    """The stored chat call, where a chat model was the teacher."""
    expert_moves: tuple[str, ...] = ()
    """The expert's likeliest moves in UCI notation, where the teacher followed it."""
    readable: str = ""
    """The example in ordinary notation, if it is kept."""
    position_key: str = ""
    """The `positions.position_key` of the example's position, if it is kept."""

    @property
    def example(self) -> str | None:
        if self.outcome != "kept":
            return None
        return self.merge.text if self.merge else self.text

    def ends(self, outcome: str, reason: str) -> "Decision":
        assert outcome in OUTCOMES
        self.outcome = outcome
        self.reason = reason
        return self
