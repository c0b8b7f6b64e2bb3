"""What every recipe has, whatever its method."""

from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

from pydantic import Field

from lineal.methods.errors import InputError
from lineal.methods.settings import Settings
from lineal.recipes.serving import Serving


class RunnerSettings(Settings):
    kind: Literal["local", "ray"] = "local"
    """Where shards run: on this machine, or on Ray (the `ray` extra)."""
    workers: int = Field(1, ge=1, le=65_536)
    """Shards that run at once. With the local runner, more than one means a process for each."""
    address: str | None = None
    """The Ray head's HOST:PORT. Without one, a cluster starts on this machine."""
    cpus: float = Field(1, gt=0, le=65_536)
    """CPUs that each worker asks Ray for."""
    gpus: float = Field(0, ge=0, le=65_536)
    """GPUs that each worker asks Ray for."""
    retries: int = Field(2, ge=0, le=10**9)
    """The error budget: how often a shard is tried again after an outage before the round stops."""

    @property
    def uses_workers(self) -> bool:
        """Whether shards run in other processes than the flow's."""
        return self.kind != "local" or self.workers > 1

    def check_installed(self) -> None:
        if self.kind == "ray" and not find_spec("ray"):
            raise InputError(
                'runner.kind = "ray" needs the ray extra. Install it with `scripts/setup ray`, '
                "or as lineal[ray] from the wheel or repository that you installed, "
                "or set runner.kind=local."
            )


class GateSettings(Settings):
    enabled: bool = False
    """Keep the head where it is when a new checkpoint is significantly worse than its parent."""
    metric: str | None = None
    """The held-out metric to compare, where higher is better. By default the method's headline metric."""
    confidence: float = Field(0.95, gt=0.5, lt=1)
    """The round is gated when the paired interval at this level lies wholly below zero."""
    collapse: bool = True
    """Keep the head where it is when training has broken the checkpoint, even if `enabled` is off."""


class RetentionSettings(Settings):
    optimizer_states: int | None = Field(None, ge=1)
    """After each round, keep optimizer state for only this many of the last rounds. By default, all."""
    weights: int | None = Field(None, ge=1)
    """The same for weights. What any head, fork or unfinished round needs is always kept."""
    free_gigabytes: float = Field(1, ge=0)
    """A round starts only if a local store has this much room beyond what its checkpoint will take."""


class ScheduleSettings(Settings):
    pause_after: int = Field(3, ge=1)
    """A schedule pauses after this many failed or gated ticks in a row."""


class Exclusions(Settings):
    sources: tuple[str, ...] = ()
    """SHA-256 hashes of sources whose contents give no training data, in whichever file they come."""
    records: tuple[str, ...] = ()
    """Ids of games and puzzles, and names of tasks and problems, to keep out of training, copies too."""
    phrases: tuple[str, ...] = ()
    """An explanation or a problem that contains one of these, in any letter case, is dropped."""


class Recipe(Settings):
    """A method subclasses this, adds its own sections, and fills in the class variables."""

    FLOWS: ClassVar[str]
    """The module that makes rounds: see `lineal.flows.method.Method`."""
    LINEAGE: ClassVar[str]
    """The module that replays and exports rounds: see `lineal.lineage.method.MethodLineage`."""
    TABLES: ClassVar[tuple[Any, ...]] = ()
    """A plugged-in method's tables, each from `lineal.db.schema.own_table`. A run creates them."""
    PAGES: ClassVar[str | None] = None
    """The module that shows rounds in the browser: see `lineal.web.method.MethodPages`."""
    MERGER: ClassVar[str | None] = None
    """The `module:function` that merges a checkpoint's adapter, for an export or a download from MLflow."""
    PREDICTOR: ClassVar[str | None] = None
    """The `module:class` with which a version in MLflow predicts: see `lineal.recipes.serving.Predictor`."""
    RULES_VERSION: ClassVar[int]
    """Raise it whenever a change to the method makes the same evidence lead to another decision."""
    EARLIER_RULES: ClassVar[tuple[int, ...]] = ()
    """Earlier versions that the method keeps, to finish and replay the rounds that began with them."""
    EARLIER_DEFAULTS: ClassVar[dict[str, Any]] = {}
    """The old values of keys whose default, or whose value in shipped recipes, has changed. A stored recipe
    without such a key gets the old value, and an older experiment keeps it until the user sets the key."""
    HEADLINE: ClassVar[str]
    """The held-out metric that the gate compares."""
    SHOWN: ClassVar[dict[str, str]]
    """The metrics in the table of `status`, each with its format, such as ".1%" or ".0f". Those stored as
    `baseline/NAME/METRIC` make a row of their own."""
    RATES: ClassVar[dict[str, str]] = {}
    """The key of each training run's learning rate, by the run's name, for advice when training fails."""
    FIXED: ClassVar[tuple[str, ...]] = ()
    """Keys and sections that only round 0 reads, so that a later change to them is refused."""
    LATER: ClassVar[tuple[str, ...]] = ()
    """Keys and sections that cannot change round 0's checkpoint, so that a sweep's arms may share it."""
    OPERATIONAL: ClassVar[tuple[str, ...]] = ("rounds", "runner", "gate", "retention", "schedule")
    """Keys and sections that change no result, and so may change within a round."""
    FLAGS: ClassVar[dict[str, str]] = {}
    """The keys behind `run`'s file flags (games, puzzles, positions, tasks, problems). Each lists paths."""

    method: str
    """The name of a built-in method, or the `module:object` of your own recipe class."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Every random choice derives from this, the round's number and its attempt."""
    rounds: int = Field(1, ge=0)
    """The last round: where `run` stops unless told otherwise, and where a schedule pauses."""
    threads: int = Field(2, ge=1, le=4096)
    """CPU threads of a model. It is part of the recipe because sums, and so samples, depend on it."""
    runner: RunnerSettings = RunnerSettings()
    gate: GateSettings = GateSettings()
    retention: RetentionSettings = RetentionSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    exclude: Exclusions = Exclusions()

    def held_out_keys(self) -> tuple[str, ...]:
        """Keys and sections that choose the held-out items or grade them. A sweep cannot vary them."""
        return ()

    def sole_server(self) -> str | None:
        """The key of a server that this recipe uses, and that serves one experiment at a time."""
        return None

    def serving(self, files: Collection[str]) -> Serving | None:
        """What `PREDICTOR` takes and gives for a checkpoint with these files. None if it cannot predict."""
        return None

    @classmethod
    def kept_meanings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The keys that an experiment with these dotted keys must keep, since one of its values has come to
        mean something else. They hold until they are set, even if the recipe is given again."""
        return {}
