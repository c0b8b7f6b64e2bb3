"""Overrides of the smoke recipes that make a round take a few seconds."""

import json

QUEEN = {
    "held_out.positions": 12,
    "expert.positions": 24,
    "expert.train.steps": 4,
    "curriculum.stages": [2],
    "curriculum.positions": 16,
    "curriculum.validation": 4,
    "seeding.positions": 48,
    "seeding.train.steps": 90,
    "seeding.train.batch": 8,
    "seeding.train.snapshot_every": 30,
    "round.roots": 24,
    "round.shard": 12,
    "train.steps": 6,
    "train.snapshot_every": 2,
}


def flags(overrides):
    """The same as `--set` arguments."""
    return [part for key, value in overrides.items() for part in ("--set", f"{key}={json.dumps(value)}")]
