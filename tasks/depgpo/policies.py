"""Loads a version of the policy from the store, by id, in whichever process needs it."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sqlalchemy import select

from lineal.db.checkpoints import StoredFile, manifest
from lineal.db.depgpo.tables import updates
from lineal.db.locks import Claim
from lineal.db.rounds import get_round
from lineal.methods.errors import RunError
from lineal.models.decoders import Decoder
from lineal.models.policy.versions import Version, load_version
from lineal.recipes.models import Precision
from lineal.tasks.depgpo.task_sets import recipe_of
from lineal.tasks.rounds import load_round
from lineal.tasks.training_runs import TrainingRun, checkout
from lineal.workspace.database import reading
from lineal.workspace.store import Store

_BASE = "base"
"""With LoRA, the folder within a checkpoint's optimizer part that holds the weights under the adapters."""
_loaded: dict[tuple[object, ...], Decoder] = {}
_loading = threading.Lock()


def epoch_run(claim: Claim) -> TrainingRun:
    return TrainingRun(claim, "epoch", load_round(claim).start_id)


def carried_state(claim: Claim) -> tuple[list[StoredFile], str | None]:
    """The parent's training state, with which this epoch goes on; or none, and why the optimizer starts
    anew."""
    this = load_round(claim)
    assert this.parent_id is not None and this.start_id is not None
    with reading() as connection:
        try:
            files = manifest(connection, this.start_id, "optimizer")
        except RunError:
            return [], "the parent checkpoint's state was freed"
        if (
            files
            and get_round(connection, this.parent_id).stored_recipe["lora"] != this.stored_recipe["lora"]
        ):
            return [], "the lora settings have changed"
    return files, None


@contextmanager
def latest_version(run: TrainingRun) -> Iterator[Version]:
    """The epoch's policy, after the updates that are stored."""
    assert run.start_id is not None
    files, _ = carried_state(run.claim)
    if run.snapshot_step is not None:  # The epoch's own snapshot has taken the place of the rest.
        files = [file for file in files if file.path.startswith(f"{_BASE}/")]
    with ExitStack() as stack:
        carried = stack.enter_context(Store().checkout(files))
        base = carried / _BASE if (carried / _BASE).is_dir() else stack.enter_context(checkout(run.start_id))
        snapshot = stack.enter_context(run.snapshot())
        if run.snapshot_step is not None and snapshot is None:
            raise RunError("The epoch's latest weights have gone from the store. Run the same command again.")
        yield Version(base, snapshot or (carried if files else None), recipe_of(run.claim).lora)


def lay_out_state(version: Version, folder: Path) -> None:
    """Links what the next epoch needs into `folder`. The store holds equal files once, so a base costs
    nothing."""
    if version.snapshot is not None:
        shutil.copytree(version.snapshot, folder, ignore=shutil.ignore_patterns(_BASE), copy_function=_link)
        if version.lora is not None:
            shutil.copytree(version.base, folder / _BASE, copy_function=_link)


def _link(source: str, target: str) -> None:
    Path(target).symlink_to(source)


def sampling_policy(
    claim: Claim, checkpoint_id: int, version_id: int | None, precision: Precision
) -> Decoder:
    """A checkpoint, or the version that an update made of it. A process keeps the last one that it loaded."""
    key = (claim.writer.token, checkpoint_id, version_id, precision)
    with _loading:
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = _load(claim, checkpoint_id, version_id, precision)
        return _loaded[key]


def release_policy() -> None:
    """Frees the device's memory for an update."""
    with _loading:
        _loaded.clear()


def _load(claim: Claim, checkpoint_id: int, version_id: int | None, precision: Precision) -> Decoder:
    if version_id is None:
        with checkout(checkpoint_id) as folder:
            return load_version(Version(folder), precision)
    run = epoch_run(claim)
    with reading() as connection:
        wanted = connection.scalar(select(updates.c.number).where(updates.c.id == version_id))
    assert run.snapshot_step == wanted, "a group is sampled by the version that it names"
    with latest_version(run) as version:
        return load_version(version, precision)
