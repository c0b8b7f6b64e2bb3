"""The settings of a round's rules. The defaults are the paper's."""

from typing import Literal

from pydantic import Field

from lineal.methods.queen.scores import MISTAKE
from lineal.methods.settings import Settings

Trigger = Literal["mistake", "malformed_evaluation", "wrong_choice", "wrong_value", "no_improvement"]


class RuleSettings(Settings):
    """Thresholds are in win rate, from 0 to 1."""

    mistake: float = Field(MISTAKE, gt=0, le=1)
    """A move that loses this much against the engine's best is a mistake."""
    inject_at: float = Field(MISTAKE, gt=0, le=1)
    """The engine's move replaces the worst candidate when even the best one loses this much."""
    fill: bool = True
    """Fill missing and illegal candidates from the engine."""
    recurse_on: tuple[Trigger, ...] = ("mistake",)
    """What makes a child the new root: its best move is a `mistake`; its `malformed_evaluation`; a
    `wrong_choice` among the children; a `wrong_value` backed up; a line that is `no_improvement`."""
    choice_margin: float = Field(0.05, gt=0, le=1)
    """The chosen child is a wrong choice when it is this far below the best candidate."""
    value_margin: float = Field(0.10, gt=0, le=1)
    """The backed-up value is wrong when it is this far from the engine's."""
    depth: int = Field(5, ge=0, le=100)
    """The most recursions from one sampled position."""
    at_limit: Literal["merge", "discard"] = "merge"
    """What becomes of a root that would recurse past that depth."""
    child_lines: Literal["written", "cut"] = "written"
    """Merge a child's line as `written`, or `cut` it before its first illegal move or mistake."""
    evaluation: Literal["children", "engine"] = "children"
    """Whose evaluation the example states."""
    evaluation_margin: float = Field(0.075, gt=0, le=1)
    """With the engine's evaluation, drop a merge whose own is this far from it."""
    mistaken_best: Literal["keep", "drop"] = "keep"
    """What becomes of a merge that passes the filter although its best move is a mistake."""
    filter_margin: float = Field(0, ge=0, le=1)
    """The filter drops a merge whose move, at the first difference, is worse by more than this."""
    facts: Literal["off", "record", "filter"] = "record"
    """`record` whether each claim in an explanation is true of the board, or also `filter` out false ones."""
    line_plies: int = Field(12, ge=1, le=200)
    """The longest merged line."""
    sentences: int = Field(12, ge=0, le=200)
    """The most sentences that the template merger keeps, so that texts do not triple each round."""
