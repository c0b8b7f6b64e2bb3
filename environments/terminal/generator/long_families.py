"""The built-in families whose tasks take 8 to 20 steps.

A task is a series of stages. Each has a right way, and plausible wrong ways: a look in the wrong place, a
wrong write or a missing step. A failing script takes one wrong way. A detour takes one and then puts it
right, or looks at a distractor. Commands and their output are a few words long, since every token costs time.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lineal.environments.terminal.generator.blueprint import Blueprint, Family, Move, holds, lines
from lineal.environments.terminal.generator.families import NAMES, PLACES, RESULTS, WORDS


@dataclass(frozen=True)
class _Stage:
    right: Sequence[Move]
    wrong: Sequence[Sequence[Move]] = ()
    """Each makes the task fail, and leaves the output of all later moves as it is."""


def _blueprint(
    instruction: str, files: Mapping[str, str], checks: list[str], stages: list[_Stage]
) -> Blueprint:
    def moves(part: list[_Stage]) -> list[Move]:
        return [move for stage in part for move in stage.right]

    mistakes = [
        [*moves(stages[:place]), *wrong, *moves(stages[place + 1 :])]
        for place, stage in enumerate(stages)
        for wrong in stage.wrong
    ]
    return Blueprint(instruction, files, " && ".join(checks), moves(stages), mistakes)


def follow_logs(rng: random.Random) -> Blueprint:
    """Follow a chain of logs, gather lines from each, put it away, and sort what was gathered."""
    stray, *chain = rng.sample(NAMES, rng.choice((3, 4)))
    word, other = rng.sample(WORDS, 2)
    folder, shared, *places = rng.sample(PLACES, len(chain) + 2)
    result = rng.choice(RESULTS)
    files = {stray: lines([f"{word} {folder}", "gone"])}
    stages = [_Stage([Move(f"mkdir {folder}")])]
    for name, place, following in zip(chain, places, [*chain[1:], "end"], strict=True):
        files[name] = lines([stray, f"{word} {shared}", f"{other} {place}", f"{word} {place}", following])
        dead_end = [Move(f"head -1 {name}", f"{stray}\n"), Move(f"tail -1 {stray}", "gone\n")]
        look = Move(f"tail -1 {name}", f"{following}\n", detours=[dead_end])
        spoil = Move(f"cat {name} >> pile" if name == chain[0] else f"grep {word} {name} > pile")
        copy = Move(f"cp {name} {folder}")
        stages += [
            _Stage([Move(f"grep {word} {name} >> pile")], [[spoil]]),
            _Stage([look, Move(f"mv {name} {folder}", detours=[[copy]])], [[look, copy]]),
        ]
    unsorted = Move("cat pile > sorted")
    repeated = Move(f"cat sorted > {result}")
    stages += [
        _Stage([Move("sort pile > sorted", detours=[[unsorted]])], [[unsorted]]),
        _Stage([Move(f"uniq sorted > {result}", detours=[[repeated]])], [[repeated]]),
    ]
    gathered = lines([f"{word} {place}" for place in sorted([shared, *places])])
    moved = [f"[[ -f /app/{folder}/{name} && ! -e /app/{name} ]]" for name in chain]
    return _blueprint(
        f"Each log ends with the name of the next. From {chain[0]} on, move them to {folder} "
        f"and sort their distinct {word} lines into {result}",
        files,
        [holds(f"/app/{result}", gathered), *moved],
        stages,
    )


def collect_files(rng: random.Random) -> Blueprint:
    """Look up three files in either of two indexes, copy them and not their old versions, and list them."""
    unwanted, *names = rng.sample(NAMES, 4)
    folder, *places = rng.sample(PLACES, 4)
    result = rng.choice(RESULTS)
    unlisted = rng.choice([unwanted, *names])
    files = {"index": "", "extra": "", "stale": ""}
    checks = [holds(f"/app/{result}", lines(names))]
    stages = [_Stage([Move(f"mkdir {folder}")])]
    for name in [*names, unwanted]:
        place = rng.choice(places)
        current, old = rng.sample(WORDS, 2)
        entry = f"{name} {place}\n"
        files |= {f"{place}/{name}": f"{current}\n", f"old/{name}": f"{old}\n"}
        files["extra" if name == unlisted else "index"] += entry
        files["stale"] += f"{name} old\n"
        if name == unwanted:
            break
        misled = [Move(f"grep {name} stale", f"{name} old\n"), Move(f"cp old/{name} {folder}")]
        looks = [Move(f"grep {name} index", entry, detours=[misled])]
        if name == unlisted:
            looks = [
                Move(f"grep {name} index", status=1, detours=[misled]),
                Move(f"grep {name} extra", entry),
            ]
        copy = Move(f"cp {place}/{name} {folder}", detours=[[Move(f"cat old/{name}", f"{old}\n")]])
        forget = [] if name == names[0] else [Move(f"echo {name} > {result}")]
        stages += [_Stage([*looks, copy], [misled]), _Stage([Move(f"echo {name} >> {result}")], [forget])]
        checks.append(holds(f"/app/{folder}/{name}", current))
    return _blueprint(
        f"Copy the current {names[0]} {names[1]} {names[2]} to {folder} and list them in {result}",
        files,
        checks,
        stages,
    )


def update_profile(rng: random.Random) -> Blueprint:
    """Look up a team's profile, back it up, and replace three of its settings by those of another file."""
    name, retired = rng.sample(NAMES, 2)
    team, rival = rng.sample(WORDS, 2)
    source = rng.choice(PLACES)
    backup = rng.choice(RESULTS)
    files = {
        "live": lines(sorted([f"{team} {name}", f"{rival} {retired}"])),
        "former": f"{team} {retired}\n",
        name: f"threads {rng.choice(WORDS)}\n",
        source: "",
        "defaults": "",
    }
    updated = files[name]
    dead_end = [Move(f"grep {team} former", f"{team} {retired}\n"), Move(f"cp {retired} {backup}")]
    find = Move(f"grep {team} live", f"{team} {name}\n", detours=[dead_end])
    stages = [_Stage([find, Move(f"cp {name} {backup}")], [[find]])]
    for key in ("depth", "limit", "size"):
        old, new, default = (f"{key} {word}" for word in rng.sample(WORDS, 3))
        files[name] += f"{old}\n"
        files[source] += f"{new}\n"
        files["defaults"] += f"{default}\n"
        updated += f"{new}\n"
        misled = [Move(f"grep {key} defaults", f"{default}\n"), Move(f"echo {default} >> {name}")]
        remove = Move(f"sed -i /{key}/d {name}", detours=[misled])
        add = [Move(f"grep {key} {source}", f"{new}\n"), Move(f"echo {new} >> {name}")]
        stages.append(_Stage([remove, *add], [[remove, *misled], add]))
    return _blueprint(
        f"Back up the live profile of {team} to {backup} and take its depth, limit and size from {source}",
        files | {retired: files["defaults"]},
        [holds(f"/app/{name}", updated), holds(f"/app/{backup}", files[name])],
        stages,
    )


LONG_FAMILIES: Mapping[str, Family] = {
    "follow_logs": follow_logs,
    "collect_files": collect_files,
    "update_profile": update_profile,
}
