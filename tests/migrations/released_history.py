"""Run with the released package: gives each method an abandoned branch and an unfinished round."""

import gc
import json
import sys
from unittest.mock import patch

from lineal.flows import depgpo, shards
from lineal.flows.run import run
from lineal.lineage.rollback import rollback
from lineal.methods.errors import RunError

gc.set_threshold(2000, 10, 100)  # As `collect_less` does today.
run_shards = shards.run_shards
sample_batch = depgpo._sample_batch


def first_shard_only(task, claim, stage, count, *arguments, title):
    run_shards(task, claim, stage, 1 if stage == "roots" else count, *arguments, title=title)
    if stage == "roots":
        raise RunError("Stopped halfway.")


def first_batch_only(claim, number, updates):
    if number > 1:
        raise RunError("Stopped halfway.")
    sample_batch(claim, number, updates)


for name, overrides in json.loads(sys.argv[1]).items():
    run(f"{name}-smoke", name=name, rounds=1, overrides=overrides)
    rollback(name, to=0)
    run(name=name, rounds=1)
    with (
        patch.object(shards, "run_shards", first_shard_only),
        patch.object(depgpo, "_sample_batch", first_batch_only),
    ):
        try:
            run(name=name, rounds=2)
        except RunError as error:
            print(name, error)
