"""The recipe of a Queen experiment."""

import functools
import math
from collections.abc import Callable, Collection, Container
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from lineal.methods.needs import Rule
from lineal.methods.queen import METHOD
from lineal.methods.queen.curriculum import KINDS, MAX_PLIES, kind_weights
from lineal.methods.queen.decisions import Decision
from lineal.methods.queen.filters import RULES_VERSION, Context
from lineal.methods.queen.merger import Merger, template_merger
from lineal.methods.queen.rating import LadderSettings
from lineal.methods.queen.seeding import Teacher, seed_root
from lineal.methods.queen.settings import RuleSettings
from lineal.methods.queen.teacher import TemplateSettings, teach
from lineal.methods.settings import Settings
from lineal.recipes.base import Recipe
from lineal.recipes.chat import ChatSettings
from lineal.recipes.components import load_component
from lineal.recipes.models import (
    LAYOUT,
    BridgeSettings,
    DecoderSettings,
    EncoderSettings,
    SamplingSettings,
    TrainSettings,
)
from lineal.recipes.serving import Serving

QUEEN_ROUND = 7
"""The round whose checkpoint, Pawn-8, is also called Queen."""
FILE_KINDS: tuple[Literal["games", "puzzles", "positions"], ...] = ("games", "puzzles", "positions")
DECISIVE_POOL = 6
"""Positions drawn for each decisive one wanted. A mistake is possible in about 3 of 10 pawn endings."""


class EngineSettings(Settings):
    path: Path | None = None
    """Stockfish's program. By default LINEAL_STOCKFISH, then the PATH, then /usr/games."""
    nodes: int = Field(100_000, ge=1, le=10**9)
    """Nodes for each line of a search."""
    workers: int = Field(2, ge=1, le=1024)
    """Engine processes of each shard."""

    @property
    def program(self) -> str | None:
        return str(self.path) if self.path else None


class Shares(Settings):
    """How the roots divide among the kinds of source that the recipe has. Only the ratios matter."""

    games: float = Field(210, ge=0, le=10**12)
    """Human games."""
    puzzles: float = Field(115, ge=0, le=10**12)
    """Puzzles."""
    positions: float = Field(100, ge=0, le=10**12)
    """FEN and EPD lists."""
    endgames: float = Field(100, ge=0, le=10**12)
    """Generated endgames."""
    own_games: float = Field(75, ge=0, le=10**12)
    """The checkpoint's games against Stockfish, from round 1 on."""
    custom: float = Field(100, ge=0, le=10**12)
    """Your own sampler."""


class SourceSettings(Settings):
    games: tuple[Path, ...] = ()
    """PGN files (`--games`)."""
    puzzles: tuple[Path, ...] = ()
    """Lichess puzzle CSV files (`--puzzles`)."""
    positions: tuple[Path, ...] = ()
    """FEN or EPD lists (`--positions`)."""
    endgames: tuple[str, ...] = ()
    """Material signatures of generated endgames, such as `KPvK`."""
    sampler: str | None = None
    """The `module:object` of a function that takes a seed and yields FENs."""
    shares: Shares = Shares()
    per_game: int = Field(6, ge=1)
    """The most positions from one game."""
    opponent_nodes: int = Field(1000, ge=1)
    """Stockfish's nodes per move in own games, which start from positions of the other sources."""
    own_game_plies: int = Field(80, ge=1, le=10_000)
    """The most plies in an own game."""
    decisive: bool = False
    """Draw only roots where a mistake is possible, for the teacher too. Own games are not filtered."""

    def static_shares(self) -> dict[str, float]:
        """The shares above 0 of the sources that are given, without own games."""
        given = {kind: getattr(self, kind) for kind in (*FILE_KINDS, "endgames")} | {"custom": self.sampler}
        return {kind: share for kind in given if given[kind] and (share := getattr(self.shares, kind))}


class HeldOutSettings(Settings):
    positions: int = Field(1000, ge=1, le=10**9)
    """Positions that round 0 sets aside from the sources, and on which every checkpoint is measured."""
    nodes: int = Field(10_000, ge=1, le=10**9)
    """Nodes for each search that grades a move."""
    decisive: bool = False
    """Take only positions where a mistake is possible."""
    temperature: float = Field(0, ge=0, le=10)
    """The temperature of the graded explanations."""


class ExpertSettings(Settings):
    """The training of the default encoder, on Stockfish's labels."""

    positions: int = Field(4000, ge=1, le=10**9)
    """Labelled positions."""
    lines: int = Field(12, ge=1, le=256)
    """Moves that the engine scores in each."""
    nodes: int = Field(300, ge=1, le=10**9)
    """Nodes for each of those moves."""
    train: TrainSettings = TrainSettings(epochs=3, rate=5e-3)


class CurriculumSettings(Settings):
    stages: tuple[Literal[1, 2, 3, 4], ...] = (1, 2, 3, 4)
    """The stages to run. An empty list is the ablation without a curriculum."""
    positions: int = Field(100_000, ge=1, le=10**9)
    """Positions that the questions are about."""
    validation: int = Field(1000, ge=0, le=10**9)
    """Further positions, with one question each, whose loss decides when a stage stops early."""
    steps: tuple[int, int, int, int] = (50_000, 60_000, 30_000, 100_000)
    """The most steps of each stage."""
    rates: tuple[float, float, float, float] = (1e-4, 8e-5, 7.5e-5, 2e-4)
    """The peak rate of each stage."""
    kinds: dict[str, float] | None = None
    """Weights of the kinds of question. By default all are asked."""
    max_plies: int = Field(MAX_PLIES, ge=1, le=MAX_PLIES)
    """The most plies that stages 3 and 4 look ahead."""
    train: TrainSettings = TrainSettings(batch=256, validate_every=1000, patience=5)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if unknown := set(self.kinds or ()) - set(KINDS):
            raise ValueError(f"there is no kind of question {min(unknown)!r}; there are {', '.join(KINDS)}")
        if list(self.stages) != sorted(set(self.stages)):
            raise ValueError("stages are given once each, in rising order")
        if idle := [stage for stage in self.stages if not kind_weights(stage, self.kinds)]:
            raise ValueError(f"stage {idle[0]} asks none of the given kinds")
        if min(self.steps) < 0 or min(self.rates) <= 0:
            raise ValueError("steps cannot be negative, and rates must be positive")
        if self.train.steps is not None or self.train.rate != TrainSettings().rate:
            raise ValueError(
                "each stage has its own steps and rate: set curriculum.steps and curriculum.rates"
            )
        return self

    def stage(self, number: int) -> TrainSettings:
        return self.train.model_copy(update={"steps": self.steps[number - 1], "rate": self.rates[number - 1]})


class _Role(Settings):
    kind: str = "template"
    """`template`, `chat` (the model under `chat`), or the `module:object` of your own function."""
    chat: ChatSettings | None = None

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        if self.kind == "chat" and self.chat is None:
            raise ValueError('kind = "chat" needs chat.model, and chat.base_url for an endpoint')
        return self


class TeacherSettings(_Role):
    hints: bool = True
    """Show a chat model the engine's best lines."""
    moves: Literal["engine", "expert"] = "engine"
    """Whose three moves it explains. A model learns the `expert`'s far sooner than the `engine`'s. A position
    where the expert's first choice is a mistake gives no example."""
    template: TemplateSettings = TemplateSettings()


class MergerSettings(_Role):
    constrained: bool = True
    """Where its server can, hold a chat model to a JSON schema in which it chooses among the children's
    sentences. Otherwise it writes in its own words, which takes a large model."""


class SeedingSettings(Settings):
    positions: int = Field(15_000, ge=1, le=10**9)
    """Positions that the teacher explains."""
    train: TrainSettings = TrainSettings(epochs=4, batch=16, rate=1e-5)


class RoundSettings(Settings):
    roots: int = Field(400_000, ge=1, le=10**9)
    """Positions sampled in each round. Recursion adds roots of its own."""
    shard: int = Field(512, ge=1)
    """Positions in a shard: the most work that a crash loses."""
    least_yield: float = Field(0, ge=0, le=1)
    """A round fails if less than this share of its positions become examples, or if none do."""


class QueenRecipe(Recipe):
    FLOWS: ClassVar[str] = "lineal.flows.queen"
    LINEAGE: ClassVar[str] = "lineal.lineage.queen.method"
    PAGES: ClassVar[str] = "lineal.web.queen.pages"
    PREDICTOR: ClassVar[str | None] = "lineal.tasks.queen.predictor:QueenPredictor"
    RULES_VERSION: ClassVar[int] = RULES_VERSION
    EARLIER_RULES: ClassVar[tuple[int, ...]] = (1, 2)
    EARLIER_DEFAULTS: ClassVar[dict[str, Any]] = {"merger.constrained": False, "rules.facts": "record"}
    HEADLINE: ClassVar[str] = "no_mistake"
    RATES: ClassVar[dict[str, str]] = {
        "expert": "expert.train.rate",
        **{f"curriculum-{stage}": "curriculum.rates" for stage in (1, 2, 3, 4)},
        "seeding": "seeding.train.rate",
        "round": "train.rate",
    }
    SHOWN: ClassVar[dict[str, str]] = METHOD.shown
    FIXED: ClassVar[tuple[str, ...]] = (
        *("start", "decoder", "encoder", "bridge", "expert", "curriculum", "seeding"),
        *("teacher.kind", "teacher.chat", "teacher.hints", "teacher.moves"),
        *("held_out.positions", "held_out.decisive"),
    )
    # The teacher's explanations pass `rules.mistake` and `rules.facts`, whose repairs read `merger.kind`.
    LATER: ClassVar[tuple[str, ...]] = (
        *("round.roots", "sampling", "merger.chat", "merger.constrained", "train"),
        *("sources.shares.own_games", "sources.opponent_nodes", "sources.own_game_plies"),
        *(f"rules.{key}" for key in RuleSettings.model_fields if key not in ("mistake", "facts")),
    )
    OPERATIONAL: ClassVar[tuple[str, ...]] = (
        *Recipe.OPERATIONAL,
        *("engine.workers", "engine.path", "round.least_yield", "sampling.batch", "ladder", "judge"),
        *(
            f"{role}.chat.{key}"
            for role in ("teacher", "merger")
            for key in ("base_url", "key_variable", "concurrency", "retries", "backoff", "timeout")
        ),
        *(
            f"{section}train.{key}"
            for section in ("", "expert.", "curriculum.", "seeding.")
            for key in ("micro_batch", *LAYOUT)
        ),
    )
    FLAGS: ClassVar[dict[str, str]] = {kind: f"sources.{kind}" for kind in ("games", "puzzles", "positions")}

    start: Path | None = None
    """A checkpoint folder, the authors' released one or an export, to import as round 0."""
    engine: EngineSettings = EngineSettings()
    sources: SourceSettings = SourceSettings()
    held_out: HeldOutSettings = HeldOutSettings()
    decoder: DecoderSettings = DecoderSettings()
    encoder: EncoderSettings = EncoderSettings()
    bridge: BridgeSettings = BridgeSettings()
    expert: ExpertSettings = ExpertSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
    teacher: TeacherSettings = TeacherSettings()
    seeding: SeedingSettings = SeedingSettings()
    round: RoundSettings = RoundSettings()
    sampling: SamplingSettings = SamplingSettings()
    rules: RuleSettings = RuleSettings()
    merger: MergerSettings = MergerSettings()
    train: TrainSettings = TrainSettings()
    ladder: LadderSettings = LadderSettings()
    judge: ChatSettings | None = None
    """The chat model that `lineal eval` asks for its three scores."""

    @model_validator(mode="after")
    def _has_its_expert(self) -> Self:
        if self.teacher.moves == "expert" and self.encoder.kind == "none":
            raise ValueError('encoder.kind = "none" leaves no expert: set teacher.moves to "engine"')
        if self.teacher.moves == "expert" and self.teacher.kind == "chat":
            raise ValueError('a chat teacher chooses its own moves: set teacher.moves to "engine"')
        return self

    def held_out_keys(self) -> tuple[str, ...]:
        """Round 0 draws the held-out positions from the sources."""
        return (
            *("held_out", "exclude.sources", "exclude.records"),
            *(f"sources.{key}" for key in (*FILE_KINDS, "endgames", "sampler", "per_game")),
            *(f"sources.shares.{key}" for key in Shares.model_fields if key != "own_games"),
        )

    @property
    def trains_expert(self) -> bool:
        return self.encoder.kind == "expert" and self.encoder.path is None

    @property
    def own_roots(self) -> int:
        """How many of a round's positions come from own games. At least one does not: games start there."""
        own = self.sources.shares.own_games
        total = own + sum(self.sources.static_shares().values())
        return min(self.round.roots - 1, round(self.round.roots * own / total))

    @property
    def openings(self) -> int:
        """How many positions own games start from, with a quarter to spare. Each gives two games."""
        return math.ceil(self.own_roots / self.sources.per_game / 2 * 1.25)

    @property
    def openings_per_shard(self) -> int:
        return math.ceil(self.sampling.batch / 2)

    @property
    def held_out_sampling(self) -> SamplingSettings:
        return self.sampling.model_copy(update={"temperature": self.held_out.temperature})

    def serving(self, files: Collection[str]) -> Serving | None:
        if "queen.json" not in files:  # The expert, which writes no explanations.
            return None
        sampling = self.held_out_sampling
        texts = ("move", "uci", "how", "explanation", "raw")
        return Serving(
            inputs={"fen": "string"},
            outputs=dict.fromkeys(texts, "string") | {"checked": "boolean", "cut_off": "boolean"},
            params={
                "seed": 0,
                "temperature": float(sampling.temperature),
                "max_tokens": sampling.max_tokens,
                "raw": False,
                "legal": False,
            },
            settings={f"sampling.{key}": value for key, value in self.sampling.model_dump().items()},
        )

    def teacher_function(self) -> Teacher | None:
        """The teacher, or None if it is a chat model."""
        found: Teacher | None = load_component(
            self.teacher.kind, "teacher", {"template": teach, "chat": None}
        )
        return found

    def seeding_rule(self, seed: int, context: Context) -> Callable[[str], Rule[Decision]]:
        """Round 0's rule for a FEN. `seed` is the round's."""
        return functools.partial(
            seed_root,
            seed=seed,
            teacher=self.teacher_function(),
            context=context,
            hints=self.teacher.hints,
            expert=self.teacher.moves == "expert",
        )

    def context(self, held_out: Container[str] = frozenset(), version: int = RULES_VERSION) -> Context:
        """What the rules need from the recipe. `version` is the rules' version when the round began."""
        merger: Merger | None = load_component(
            self.merger.kind, "merger", {"template": template_merger, "chat": None}
        )
        return Context(
            self.rules,
            self.engine.nodes,
            self.teacher.template,
            merger,
            held_out,
            self.exclude.phrases,
            version,
            free_prose=self.start is not None or {self.teacher.kind, self.merger.kind} != {"template"},
            constrained=self.merger.constrained,
        )
