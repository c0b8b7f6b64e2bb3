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
    """If every candidate move loses this much, the engine's move replaces the worst one."""
    fill: bool = True
    """Fill missing and illegal candidates from the engine."""
    recurse_on: tuple[Trigger, ...] = ("mistake",)
    """When a child becomes the new root: its best move is a `mistake`, it has a `malformed_evaluation`, the
    children's evaluations lead to a `wrong_choice` or a `wrong_value`, or the merged line is
    `no_improvement`."""
    choice_margin: float = Field(0.05, gt=0, le=1)
    """It is a `wrong_choice` if the engine rates the chosen move this far below the best candidate."""
    value_margin: float = Field(0.10, gt=0, le=1)
    """It is a `wrong_value` if the chosen child's evaluation is this far from the engine's for the root."""
    depth: int = Field(5, ge=0, le=100)
    """The most recursions from one sampled position."""
    at_limit: Literal["merge", "discard"] = "merge"
    """What becomes of a root that would recurse past that depth."""
    child_lines: Literal["written", "cut"] = "written"
    """Merge a child's line as `written`, or `cut` it before its first illegal move or mistake."""
    evaluation: Literal["children", "engine"] = "children"
    """Whose evaluation the example states."""
    evaluation_margin: float = Field(0.075, gt=0, le=1)
    """With `evaluation = "engine"`, drop a merge if the children's evaluation is this far from it."""
    mistaken_best: Literal["keep", "drop", "replace"] = "keep"
    """If the children's evaluations put a mistake first, `keep` the merge, `drop` it, or `replace` that move
    with the candidate that they rank highest among those that are no mistake."""
    filter_margin: float = Field(0, ge=0, le=1)
    """Drop a merge if, where its line first differs from the model's own, it is worse by more than this."""
    facts: Literal["off", "record", "filter", "repair"] = "record"
    """`record` whether each claim in an explanation is true of the board. Also `filter` out explanations with
    a false one, or `repair` them with the template teacher's sentences."""
    line_plies: int = Field(12, ge=1, le=200)
    """The most plies in a merged line."""
    sentences: int = Field(12, ge=0, le=200)
    """The most sentences that a template or constrained merge keeps, so that texts do not triple."""
