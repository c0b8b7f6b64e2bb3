"""The recipe of an RC-OPD experiment."""

from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from lineal.methods.policy.groups import Split
from lineal.methods.rcopd import METHOD
from lineal.methods.rcopd.settings import RULES_VERSION, DistillationSettings, PromptSettings
from lineal.methods.settings import Settings
from lineal.recipes.chat import ChatSettings
from lineal.recipes.policy import EpochRecipe, SamplerSettings, Workload
from lineal.recipes.serving import Serving


class ColumnSettings(Settings):
    """Where a record keeps its parts. An unset one is found by its usual names."""

    problem: str | None = None
    """By default `problem` or `question`."""
    solution: str | None = None
    """By default `solution`, or else an `answer` that ends in GSM8K's `####` line."""
    answer: str | None = None
    """By default `answer`, or else the solution's last box."""


class HubDatasetSettings(Settings):
    """Problems from a Hugging Face dataset, which needs the `datasets` extra. They are added to any files."""

    name: str = Field(min_length=1)
    """Its name on the hub, or a folder."""
    config: str | None = None
    """Its configuration, such as `main` for GSM8K."""
    revision: str | None = None
    """A branch, tag or commit. Whichever it is, the problems are pinned by content."""
    train: str | None = "train"
    """The dataset's split to train on. It may be a slice, as in `train[:1000]`."""
    validation: str | None = None
    """Its split for the metric `accuracy`."""
    test: str | None = None
    """Its split for the metric `test_accuracy`."""


class ProblemSettings(Settings):
    """JSONL or Parquet files of problems. Without any to train on, the problems come from the generator."""

    train: tuple[Path, ...] = ()
    """Problems to train on. Each needs a reference solution."""
    validation: tuple[Path, ...] = ()
    """Held-out problems, for the metric `accuracy`."""
    test: tuple[Path, ...] = ()
    """Held-out problems, for the metric `test_accuracy`."""
    dataset: HubDatasetSettings | None = None
    columns: ColumnSettings = ColumnSettings()
    held_out: int = Field(200, ge=0)
    """If you give no validation problems, this many of your training problems are held out, but at most a
    fifth."""
    checker: str = "math"
    """`math` compares the last box with math-verify. Or name a `module:function` that takes the whole reply
    and the right answer, and returns whether the reply is right."""

    def gives(self, split: Split) -> bool:
        return bool(getattr(self, split) or (self.dataset and getattr(self.dataset, split)))


class DialSettings(Settings):
    """Generated problems, each of which turns a dial of ten digits several times."""

    steps: int = Field(3, ge=2, le=100)
    """The steps of arithmetic in each problem."""
    seed: int = Field(0, ge=0)
    """Separate from the recipe's seed, so that runs with different seeds share their problems."""
    train: int = Field(0, ge=0, le=10**6)
    """Problems to train on."""
    validation: int = Field(0, ge=0, le=10**6)
    """Held-out problems for tuning."""
    test: int = Field(0, ge=0, le=10**6)
    """Held-out problems for final figures."""
    demonstrations: int = Field(0, ge=0, le=10**6)
    """Scripted replies for the warm start. Two thirds follow a hint, so that the model can be a teacher."""
    mistakes: float = Field(0.6, ge=0, le=1)
    """The chance that a demonstration slips where the dial wraps around, unless its hint covers that step."""


class DiagnoserSettings(Settings):
    """What finds the earliest error of a wrong attempt. Only `algorithm.name = "rcopd"` needs one."""

    kind: str = "chat"
    """`chat`; `exact`, for generated problems; or a `module:function` that follows `Diagnoser`."""
    chat: ChatSettings | None = None
    """The model of the kind `chat`."""
    step_break: Literal["paragraph", "line"] = "paragraph"
    """What ends a step. Choose `line` for a student that leaves no blank lines between its steps."""
    error_budget: float = Field(0.1, ge=0, lt=1)
    """The share of a shard's wrong attempts that may be left out because their calls fail. Beyond it, the
    shard is not stored, and `runner.retries` applies."""

    @property
    def break_text(self) -> str:
        return "\n" if self.step_break == "line" else "\n\n"


class ChainSettings(SamplerSettings):
    """What an epoch samples."""

    problems_per_update: int = Field(32, ge=1, le=65_536)
    """The problems in a batch."""
    attempts: int = Field(1, ge=1, le=1024)
    """The chains on each of them. `grpo` needs at least 2."""
    updates: int | None = Field(None, ge=1, le=10**7)
    """The most updates in an epoch; by default as many as it takes to go through the problems once."""
    token_passes: int | None = Field(None, ge=1)
    """Ends the epoch with the update that brings its metric `token_passes` to this, for equal compute."""
    top_k: int = Field(0, ge=0)
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the fewest tokens that hold this share of the probability."""
    reply_tokens: int = Field(1024, ge=1, le=1_048_576)
    """The most tokens in an attempt, and in each continuation."""
    context_tokens: int = Field(4096, ge=16, le=1_048_576)
    """The most tokens in a prompt and its reply, the teacher's prompts included."""
    shard_size: int = Field(32, ge=1, le=4096)
    """Chains that are sampled together, and stored at once."""


class AccuracySettings(Settings):
    """The share of right answers on held-out problems, after every round. Nothing is repaired."""

    splits: tuple[Literal["validation", "test"], ...] = ("validation", "test")
    """The splits that are measured, if they have problems."""
    samples: int = Field(4, ge=1, le=1024)
    """Samples of each problem."""
    temperature: float = Field(1.0, ge=0, le=10)
    """0 always takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the fewest tokens that hold this share of the probability."""
    reply_tokens: int | None = Field(None, ge=1, le=1_048_576)
    """Replaces `rollouts.reply_tokens`, and comes on top of `rollouts.context_tokens`."""
    thinking: bool = False
    """Turns on the chat template's `enable_thinking` option, which is off in training."""


class RCOPDRecipe(EpochRecipe):
    """A warm start, then epochs of attempting, diagnosing, repairing and distilling."""

    FLOWS: ClassVar[str] = "lineal.flows.rcopd"
    LINEAGE: ClassVar[str] = "lineal.lineage.rcopd.method"
    PAGES: ClassVar[str] = "lineal.web.rcopd.pages"
    PREDICTOR: ClassVar[str | None] = "lineal.models.rcopd.predictor:StudentPredictor"
    RULES_VERSION: ClassVar[int] = RULES_VERSION
    HEADLINE: ClassVar[str] = "accuracy"
    SHOWN: ClassVar[dict[str, str]] = METHOD.shown
    FIXED: ClassVar[tuple[str, ...]] = (*EpochRecipe.FIXED, "generator.demonstrations", "generator.mistakes")
    LATER: ClassVar[tuple[str, ...]] = (
        *("diagnoser", "prompts.diagnoser", "algorithm", "update"),
        *(f"rollouts.{key}" for key in ChainSettings.model_fields if key != "context_tokens"),
    )
    OPERATIONAL: ClassVar[tuple[str, ...]] = (
        *EpochRecipe.OPERATIONAL,
        "diagnoser.error_budget",
        *(
            f"diagnoser.chat.{key}"
            for key in ("base_url", "key_variable", "concurrency", "retries", "backoff", "timeout")
        ),
    )
    FLAGS: ClassVar[dict[str, str]] = {"problems": "problems.train"}
    CONTEXT_KEY: ClassVar[str] = "rollouts.context_tokens"

    rollouts: ChainSettings = ChainSettings()
    problems: ProblemSettings = ProblemSettings()
    generator: DialSettings = DialSettings()
    diagnoser: DiagnoserSettings = DiagnoserSettings()
    prompts: PromptSettings = PromptSettings()
    algorithm: DistillationSettings = DistillationSettings()
    evaluation: AccuracySettings = AccuracySettings()

    @model_validator(mode="after")
    def _grpo_is_on_policy(self) -> Self:
        if self.algorithm.name != "grpo":
            return self
        if self.rollouts.attempts < 2:
            raise ValueError("grpo compares attempts at one problem, so set rollouts.attempts to 2 or more")
        if self.update.passes > 1 or self.rollouts.top_k or self.rollouts.top_p < 1:
            raise ValueError(
                "grpo has no ratio here, so it needs update.passes = 1, rollouts.top_k = 0 and "
                "rollouts.top_p = 1"
            )
        return self

    def held_out_keys(self) -> tuple[str, ...]:
        splits_off = self.problems.gives("train") and not self.problems.gives("validation")
        return (
            "evaluation",
            *(f"problems.{key}" for key in ("validation", "test", "columns", "held_out", "checker")),
            *(("problems.train", "problems.dataset", "exclude") if splits_off else ()),
        )

    @property
    def workload(self) -> Workload:
        rollouts = self.rollouts
        return Workload(
            context=rollouts.context_tokens,
            sampled_context=rollouts.context_tokens + (self.evaluation.reply_tokens or 0),
            sampled=rollouts.shard_size,
            trained=self.chains_per_update * max(1, self.algorithm.repairs),
            reference=self.algorithm.name in ("rcopd", "opsd"),
        )

    @property
    def chains_per_update(self) -> int:
        return self.rollouts.problems_per_update * self.rollouts.attempts

    def updates_per_epoch(self, problems: int) -> int:
        return self.rollouts.updates or -(-problems // self.rollouts.problems_per_update)

    def serving(self, files: Collection[str]) -> Serving:
        evaluation = self.evaluation
        return Serving(
            inputs={"problem": "string"},
            outputs={"reply": "string", "answer": "string", "cut_off": "boolean"},
            params={
                "seed": 0,
                "temperature": float(evaluation.temperature),
                "top_p": float(evaluation.top_p),
                "max_tokens": evaluation.reply_tokens or self.rollouts.reply_tokens,
            },
            settings={
                "prompt": self.prompts.student,
                "thinking": evaluation.thinking,
                "precision": self.rollouts.precision,
            },
        )
