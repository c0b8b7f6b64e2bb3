"""Draws the tasks of each split, and the demonstrations, from seeded task families."""

import posixpath
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice
from pathlib import Path

from lineal.environments.terminal.generator.blueprint import Blueprint, Move, harbor_files, write_task
from lineal.environments.terminal.generator.families import FAMILIES, WORDS
from lineal.environments.terminal.generator.long_families import LONG_FAMILIES
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash, derive_seed
from lineal.methods.policy.agents import Action, Agent, Message, Printed, TerminusAgent
from lineal.methods.policy.agents.terminus import imagined_screen
from lineal.methods.policy.groups import SPLITS, Split
from lineal.recipes.components import load_component
from lineal.recipes.policy import GeneratorSettings

_DRAWS = 2000  # A family counts as exhausted after this many draws in a row give no usable task.


def _split_of(instruction: str) -> Split:
    """Assigns an instruction by its hash: a tenth to validation, a tenth to test, the rest to training."""
    held_out: dict[int, Split] = {0: "validation", 1: "test"}
    return held_out.get(derive_seed("split", instruction.strip()) % 10, "train")


def _stream(name: str, split: Split, seed: object, distinct: bool) -> Iterator[Blueprint]:
    family = load_component(name, "task family", {**FAMILIES, **LONG_FAMILIES})
    rng = random.Random(derive_seed(seed, name, split))
    seen: set[str] = set()
    while True:
        for _ in range(_DRAWS):
            blueprint = family(rng)
            if not isinstance(blueprint, Blueprint):
                raise InputError(f"The task family {name!r} must return a Blueprint, not {blueprint!r:.60}.")
            identity = content_hash(harbor_files(blueprint)) if distinct else ""
            if _split_of(blueprint.instruction) == split and identity not in seen:
                break
        else:
            raise InputError(
                f"The task family {name!r} has only {len(seen)} different tasks in the {split} split. "
                "Ask for fewer, or vary its instructions more."
            )
        if distinct:
            seen.add(identity)
        yield blueprint


def _round_robin(settings: GeneratorSettings, split: Split, purpose: str) -> Iterator[tuple[str, Blueprint]]:
    streams = [
        (name.rpartition(":")[2], _stream(name, split, (settings.seed, purpose), distinct=purpose == "tasks"))
        for name in settings.families
    ]
    for number in count():
        family, stream = streams[number % len(streams)]
        yield f"{split}-{number:05}-{family}", next(stream)


def draw_tasks(settings: GeneratorSettings, split: Split) -> dict[str, Blueprint]:
    """A split's tasks by name. Asking for more tasks keeps the earlier ones the same."""
    return dict(islice(_round_robin(settings, split, "tasks"), getattr(settings, split)))


def generated_identity(settings: GeneratorSettings) -> str:
    """The hash of everything that `generate_tasks` would write."""
    return content_hash(
        [{name: harbor_files(one) for name, one in draw_tasks(settings, split).items()} for split in SPLITS]
    )


def generate_tasks(settings: GeneratorSettings, folder: Path) -> None:
    """Writes Harbor tasks under `train`, `validation` and `test`. `folder` appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Name a new or empty folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".generating-"))
    try:
        for split in SPLITS:
            for name, blueprint in draw_tasks(settings, split).items():
                write_task(blueprint, draft / split / name)
        draft.chmod(0o755)
        draft.replace(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def script(blueprint: Blueprint, settings: GeneratorSettings, rng: random.Random) -> list[Move]:
    """The moves of one demonstration. At the rates in `settings`, it makes a mistake or takes detours."""
    solved = not blueprint.mistakes or rng.random() >= settings.mistakes
    moves: list[Move] = []
    here = "/app"
    for move in blueprint.solution if solved else rng.choice(blueprint.mistakes):
        if rng.random() < settings.detours:
            anywhere = [[Move("pwd", f"{here}\n")], [Move(f"echo {rng.choice(WORDS)} > /tmp/notes")]]
            moves += rng.choice(move.detours or anywhere)
        moves.append(move)
        here = _directory_after(move, here)
    return moves


def _directory_after(move: Move, here: str) -> str:
    if not move.shell.startswith("cd "):
        return here
    return posixpath.normpath(posixpath.join(here, move.shell.removeprefix("cd ")))


def demonstrate(moves: Sequence[Move], agent: Agent) -> list[Message]:
    """The replies that make these moves and end the work, with what is shown between them."""
    ends = agent.write(Action(done=True))
    texts = []
    here = "/app"
    for move in moves:
        printed = move.printed
        if isinstance(agent, TerminusAgent):
            printed = imagined_screen(move.shell, printed, here, _directory_after(move, here))
        texts += [agent.write(Action(move.shell)), agent.show(printed)]
        here = _directory_after(move, here)
    if isinstance(agent, TerminusAgent):
        texts += [ends, agent.answer(ends, imagined_screen("", Printed(""), here, here))]
    roles = cycle(("assistant", "user"))
    return [{"role": role, "content": text} for role, text in zip(roles, [*texts, ends], strict=False)]


def demonstrations(settings: GeneratorSettings, agent: Agent) -> Iterator[tuple[str, list[Message]]]:
    """Yields named conversations in the agent's format, on tasks of the training split."""
    rng = random.Random(derive_seed(settings.seed, "scripts"))
    for name, blueprint in islice(_round_robin(settings, "train", "demonstrations"), settings.demonstrations):
        moves = script(blueprint, settings, rng)
        yield name, agent.opening(blueprint.instruction) + demonstrate(moves, agent)
