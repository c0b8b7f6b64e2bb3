"""The recipe classes that an on-policy method extends, and their sections."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from lineal.methods.policy.advantages import SHARED_RULES
from lineal.methods.policy.agents import AGENTS, Agent, AgentSettings, Tool, tools_of
from lineal.methods.policy.algorithms import ObjectiveSettings
from lineal.methods.policy.attempts import AdvantageRule
from lineal.methods.policy.groups import Split
from lineal.methods.settings import Settings
from lineal.methods.terminal.settings import SandboxSettings
from lineal.recipes.base import Recipe
from lineal.recipes.components import load_component
from lineal.recipes.models import LAYOUT, DecoderSettings, Precision, TrainSettings
from lineal.recipes.serving import Serving
from lineal.recipes.vllm import VllmSettings


class TaskSettings(Settings):
    """Folders of Harbor or Terminal-Bench tasks. Without any, the tasks come from the generator."""

    train: tuple[Path, ...] = ()
    """Tasks to train on. A folder that holds `train` beside `validation` or `test` is read as those
    splits."""
    validation: tuple[Path, ...] = ()
    """Held-out tasks, for the metric `pass_at_1`."""
    test: tuple[Path, ...] = ()
    """Held-out tasks, for the metric `test_pass_at_1`."""
    validation_share: float = Field(0.2, ge=0, le=0.5)
    """The share of your training tasks that is held out if you give no validation tasks. At 0, generated
    tasks take their place."""


class GeneratorSettings(Settings):
    """Generated tasks. A task's instruction alone decides its split, so no seed or size can mix them."""

    families: tuple[str, ...] = Field(
        ("find_and_transform", "edit_config", "staged_pipeline", "start_service"), min_length=1
    )
    """The task families, which are used in turn. Each is built in, or a `module:object`."""
    seed: int = Field(0, ge=0)
    """Separate from the recipe's seed, so that runs with different seeds share their tasks."""
    train: int = Field(64, ge=0, le=10**7)
    """Tasks to train on."""
    validation: int = Field(16, ge=0, le=10**7)
    """Held-out tasks for tuning."""
    test: int = Field(0, ge=0, le=10**7)
    """Held-out tasks for final figures."""
    demonstrations: int = Field(2000, ge=0, le=10**7)
    """Scripted conversations for the warm start, each on a task of the training split."""
    mistakes: float = Field(0.5, ge=0, le=1)
    """The share of demonstrations that fail their task."""
    detours: float = Field(0.2, ge=0, lt=1)
    """The chance of a needless step, or of a series of them, before each step of a demonstration."""


class LoraSettings(Settings):
    """Train low-rank adapters, and leave the model's own weights as they are."""

    rank: int = Field(16, ge=1, le=1024)
    """The rank of each adapter."""
    alpha: int = Field(32, ge=1)
    """An adapter's output is multiplied by `alpha` / `rank`."""
    modules: tuple[str, ...] | None = Field(None, min_length=1)
    """Names of the layers to adapt; by default every linear layer but the output head."""


class UpdateSettings(Settings):
    """The policy update: AdamW at a constant rate, on fp32 weights."""

    rate: float = Field(1e-6, gt=0)
    """The learning rate."""
    decay: float = Field(0.0, ge=0)
    """Weight decay."""
    clip: float = Field(1.0, gt=0)
    """The greatest norm of the gradient."""
    passes: int = Field(1, ge=1, le=64)
    """Optimizer steps on each batch. The ratio is 1 in the first, so clipping acts only in later ones."""
    importance_cap: float = Field(2.0, ge=1)
    """Where the sampler's probabilities may differ from the trainer's, as in bf16, a token's loss is
    multiplied by the trainer's over the sampler's, up to this cap."""
    snapshot_every: int = Field(10, ge=1)
    """Updates between snapshots. A resumed epoch applies the stored batches since the last one again."""
    micro_batch_tokens: int = Field(4096, ge=1)
    """The most tokens in one forward pass, unless one trajectory has more. It does not change the
    gradient."""
    precision: Precision = "fp32"
    """`bf16` computes in bfloat16; weights and optimizer state stay in fp32."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    processes: int = Field(1, ge=1, le=1024)
    """Training processes on this host, one for each GPU."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """With several processes: `ddp` copies the model to each, `fsdp` shards weights and optimizer state."""


class FineTuneSettings(Settings):
    """Round 0: fine-tuning on demonstrations. With none, a named model is taken as it is."""

    training: TrainSettings = TrainSettings(rate=1e-5)


class WarmStartSettings(FineTuneSettings):
    """With demonstrations of your own."""

    files: tuple[Path, ...] = ()
    """ATIF trajectories and chat JSONL, or folders of them. They are added to the generated ones."""
    experiments: tuple[str, ...] = ()
    """Experiments, such as evaluations and imports, whose passing trajectories are added too."""


class SamplerSettings(Settings):
    """How an epoch samples, whatever its method."""

    temperature: float = Field(1.0, gt=0, le=10)
    """The temperature of sampling, and of the log-probabilities in the loss."""
    precision: Precision = "fp32"
    """The type of the weights while sampling."""
    sampler: Literal["local", "vllm"] = "local"
    """What writes the replies: Lineal's own decoder, with which runs repeat, or a vLLM server."""
    vllm: VllmSettings = VllmSettings()
    cache_gigabytes: float = Field(16.0, gt=0)
    """The most memory for the local sampler's KV caches. Conversations that do not fit wait for others to
    end. It changes only the rounding."""


class RolloutSettings(SamplerSettings):
    """What an epoch samples. There is no top-k or top-p, under which the update's ratio would be wrong."""

    group_size: int = Field(8, ge=2, le=1024)
    """K: the trajectories sampled on each task."""
    tasks_per_update: int = Field(4, ge=1, le=65_536)
    """The groups in a batch."""
    updates: int | None = Field(None, ge=1, le=10**7)
    """Updates in an epoch; by default as many as it takes to go through the training tasks once."""
    shard_size: int = Field(32, ge=1, le=4096)
    """Trajectories that are sampled together, each in a live sandbox, and stored at once. A group is
    never split."""
    hindsight: bool = False
    """Store the scores that `hcapo` reads under any other rule too, for `replay`, `audit` or a rule of your
    own. It costs a forward pass for each trajectory with a reward."""
    trace_all: bool = True
    """Trace every terminal trajectory. If false, only those are traced whose weights the advantage rule may
    read. The others are faster, but have no credit, and files planted while their verifier runs go unseen."""
    commands_at_once: int = Field(4, ge=1, le=1024)
    """How many of a shard's sandboxes work at the same time."""
    error_budget: float = Field(0.25, ge=0, le=1)
    """The share of a shard's trajectories that may be lost to outages. Up to this share, the shard is
    sampled again at once. Beyond it, `runner.retries` applies."""


class EvaluationSettings(Settings):
    """pass@1 on held-out tasks, after every round. A sample passes with a reward of 1 or more."""

    splits: tuple[Literal["validation", "test"], ...] = ("validation",)
    """The splits that are measured."""
    samples: int = Field(5, ge=1, le=1024)
    """Samples of each task in a run."""
    runs: int = Field(1, ge=1, le=64)
    """Runs with different seeds. With several, their standard deviation is recorded too."""
    temperature: float = Field(1.0, ge=0, le=10)
    """0 always takes the likeliest token."""
    max_steps: int | None = Field(None, ge=1)
    """Replaces `agent.max_steps` during evaluation."""


class Workload(NamedTuple):
    """The sizes from which a recipe's memory is counted."""

    context: int
    """The most tokens in a sequence that is trained on."""
    sampled_context: int
    """The same for a sequence that is sampled, in training or in an evaluation."""
    sampled: int
    """The most sequences that are sampled together."""
    trained: int
    """The most sequences in an update."""
    reference: bool
    """Whether the learner holds the warm start's model too."""


class EpochRecipe(Recipe):
    """Round 0 is a warm start. Each later round is an epoch, which samples batches and updates on them."""

    RATES: ClassVar[dict[str, str]] = {"warm-start": "warm_start.training.rate", "epoch": "update.rate"}
    MERGER: ClassVar[str | None] = "lineal.models.policy.versions:write_merged"
    FIXED: ClassVar[tuple[str, ...]] = ("decoder", "warm_start")
    OPERATIONAL: ClassVar[tuple[str, ...]] = (
        *Recipe.OPERATIONAL,
        "rollouts.cache_gigabytes",
        *(f"update.{key}" for key in ("micro_batch_tokens", *LAYOUT)),
        *(f"warm_start.training.{key}" for key in ("micro_batch", *LAYOUT)),
        "rollouts.vllm",
    )
    CONTEXT_KEY: ClassVar[str]
    """The key that sets `workload.context`."""

    decoder: DecoderSettings = DecoderSettings()
    lora: LoraSettings | None = None
    warm_start: FineTuneSettings = FineTuneSettings()
    rollouts: SamplerSettings = SamplerSettings()
    update: UpdateSettings = UpdateSettings()

    @property
    def workload(self) -> Workload:
        raise NotImplementedError("A method's recipe gives its sizes.")

    def tools(self) -> Sequence[Tool]:
        """What the chat template offers the policy."""
        return ()

    def sole_server(self) -> str | None:
        return "rollouts.vllm.url" if self.rollouts.vllm.url else None

    @model_validator(mode="after")
    def _server_has_one_user(self) -> Self:
        if self.rollouts.vllm.url and self.rollouts.sampler != "vllm":
            raise ValueError('rollouts.vllm.url is only used with rollouts.sampler = "vllm"')
        if self.rollouts.vllm.url and self.runner.workers > 1:
            raise ValueError(
                "workers would replace each other's weights on the server in rollouts.vllm.url. "
                "Set runner.workers = 1, and raise rollouts.shard_size"
            )
        return self


class PolicyRecipe(EpochRecipe):
    """Its epochs sample groups of an agent's trajectories, and learn from their advantages."""

    ADVANTAGE_RULES: ClassVar[dict[str, AdvantageRule]] = SHARED_RULES
    """The rules that `algorithm.advantage` can name."""
    HEADLINE: ClassVar[str] = "pass_at_1"
    OPERATIONAL: ClassVar[tuple[str, ...]] = (
        *EpochRecipe.OPERATIONAL,
        "rollouts.commands_at_once",
        "rollouts.error_budget",
    )
    CONTEXT_KEY: ClassVar[str] = "agent.context_tokens"

    agent: AgentSettings = AgentSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    rollouts: RolloutSettings = RolloutSettings()
    algorithm: ObjectiveSettings = ObjectiveSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    @property
    def workload(self) -> Workload:
        return Workload(
            context=self.agent.context_tokens,
            sampled_context=self.agent.context_tokens,
            sampled=max(self.rollouts.shard_size, self.rollouts.group_size, self.evaluation.samples),
            trained=self.rollouts.tasks_per_update * self.rollouts.group_size,
            reference=bool(self.algorithm.kl),
        )

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities are the trainer's, so that no correction is needed."""
        return self.rollouts.sampler == "local" and self.rollouts.precision == self.update.precision == "fp32"

    @property
    def scores_hindsight(self) -> bool:
        return self.rollouts.hindsight or self.algorithm.resolved.advantage == "hcapo"

    def tools(self) -> Sequence[Tool]:
        return tools_of(self.load_agent())

    def load_agent(self) -> Agent:
        agent: Agent = load_component(self.agent.format, "agent format", AGENTS)(self.agent)
        return agent

    def load_advantage_rule(self) -> AdvantageRule:
        name = self.algorithm.resolved.advantage
        rule: AdvantageRule = load_component(name, "advantage rule", self.ADVANTAGE_RULES)
        return rule

    def updates_per_epoch(self, tasks: int) -> int:
        return self.rollouts.updates or -(-tasks // self.rollouts.tasks_per_update)

    def group_size(self, split: Split) -> int:
        return self.rollouts.group_size if split == "train" else self.evaluation.samples

    def groups_per_shard(self, split: Split) -> int:
        return max(1, self.rollouts.shard_size // self.group_size(split))


class TerminalRecipe(PolicyRecipe):
    """An on-policy method whose tasks run in a sandboxed terminal."""

    FIXED: ClassVar[tuple[str, ...]] = (
        *PolicyRecipe.FIXED,
        "generator.demonstrations",
        "generator.mistakes",
        "generator.detours",
    )
    FLAGS: ClassVar[dict[str, str]] = {"tasks": "tasks.train"}
    PREDICTOR: ClassVar[str | None] = "lineal.models.policy.predictor:AgentPredictor"

    tasks: TaskSettings = TaskSettings()
    generator: GeneratorSettings = GeneratorSettings()
    sandbox: SandboxSettings = SandboxSettings()

    def held_out_keys(self) -> tuple[str, ...]:
        splits_off = self.tasks.train and self.tasks.validation_share and not self.tasks.validation
        return (
            *("evaluation", "tasks.validation", "tasks.test", "tasks.validation_share"),
            *(("tasks.train", "exclude") if splits_off else ()),
        )

    def serving(self, files: Collection[str]) -> Serving:
        step = {"reply": "string", "output?": "string", "status?": "long", "cut_off?": "boolean"}
        return Serving(
            inputs={"instruction": "string", "steps?": [step]},
            outputs={"reply": "string", "shell": "string", "done": "boolean", "cut_off": "boolean"},
            params={
                "seed": 0,
                "temperature": float(self.evaluation.temperature),
                "top_p": 1.0,
                "max_tokens": self.agent.reply_tokens,
            },
            settings={"agent": self.agent.model_dump(), "precision": self.rollouts.precision},
        )
