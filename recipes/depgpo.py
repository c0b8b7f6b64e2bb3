"""The recipe of a DepGPO experiment."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import field_validator

from lineal.methods.depgpo import METHOD
from lineal.methods.depgpo.advantages import ADVANTAGE_RULES, AlgorithmSettings
from lineal.methods.depgpo.settings import RULES_VERSION, CreditSettings
from lineal.methods.policy.advantages import SHARED_RULES
from lineal.methods.policy.attempts import AdvantageRule
from lineal.methods.policy.groups import Split
from lineal.recipes.base import Exclusions
from lineal.recipes.policy import TerminalRecipe


class DepGPORecipe(TerminalRecipe):
    """A warm start, then epochs of sampling, verifying, assigning credit and updating."""

    FLOWS: ClassVar[str] = "lineal.flows.depgpo"
    LINEAGE: ClassVar[str] = "lineal.lineage.depgpo.method"
    PAGES: ClassVar[str] = "lineal.web.depgpo.pages"
    RULES_VERSION: ClassVar[int] = RULES_VERSION
    EARLIER_RULES: ClassVar[tuple[int, ...]] = (1, 2)
    EARLIER_DEFAULTS: ClassVar[dict[str, Any]] = {
        "algorithm.blame": "weighted",
        "credit.rules": "paper",
        "tasks.validation_share": 0,
    }
    LATER: ClassVar[tuple[str, ...]] = ("rollouts", "algorithm", "credit", "update")
    ADVANTAGE_RULES: ClassVar[dict[str, AdvantageRule]] = ADVANTAGE_RULES
    SHOWN: ClassVar[dict[str, str]] = METHOD.shown

    algorithm: AlgorithmSettings = AlgorithmSettings()
    credit: CreditSettings = CreditSettings()

    def traces(self, split: Split) -> bool:
        """No shared rule reads a step's weight. `dependency` does, and a rule of the user's may."""
        may_use_weights = split == "train" and self.algorithm.resolved.advantage not in SHARED_RULES
        return self.rollouts.trace_all or may_use_weights

    @field_validator("exclude")
    @classmethod
    def _no_phrases(cls, exclude: Exclusions) -> Exclusions:
        if exclude.phrases:
            raise ValueError("phrases are looked for in Queen's explanations only; exclude tasks or sources")
        return exclude

    @classmethod
    def kept_meanings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """In a recipe that was stored without this key, the name `gigpo` stood for the rule `anchored`."""
        key = "algorithm.anchored_gigpo"
        return {key: True} if stored.get(key, stored.get("algorithm.name") == "gigpo") else {}
