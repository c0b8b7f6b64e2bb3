"""The policy that this process holds in memory, and how it is brought to the version that a group names.

A version is the checkpoint that an epoch starts from, with some of the epoch's updates applied. A learner in
this process changes the held policy itself. Any other process reads what the learner has shared in the store.
"""

import atexit
import logging
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from lineal.db.checkpoints import StoredFile, get_checkpoint, has_adapter, manifest, without_adapter
from lineal.db.locks import Claim
from lineal.db.policy.groups import get_update
from lineal.db.rounds import get_round, record_event
from lineal.methods.errors import RunError
from lineal.methods.hashing import content_hash
from lineal.models.decoders import Decoder
from lineal.models.policy.versions import Policy, ServedPolicy, write_merged
from lineal.models.snapshots import CHANGED_WEIGHTS
from lineal.models.weights import free_device
from lineal.recipes.models import Precision
from lineal.recipes.policy import EpochRecipe, LoraSettings
from lineal.tasks.rounds import load_round, recipe_of
from lineal.tasks.training_runs import TrainingRun
from lineal.workspace.database import reading
from lineal.workspace.store import Store

log = logging.getLogger(__name__)

_OLD_BASE = "base/"
"""Where a checkpoint whose adapters were merged keeps the weights under them, within its optimizer part."""

seconds_spent: dict[str, float] = defaultdict(float)
"""This process's time in each kind of work on weights, since the epoch began."""


@contextmanager
def timed(work: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds_spent[work] += time.perf_counter() - began


def epoch_run(claim: Claim) -> TrainingRun:
    return TrainingRun(claim, "epoch", load_round(claim).start_id)


def warn_and_record(connection: Connection, claim: Claim, kind: str, message: str) -> None:
    log.warning("%s", message)
    record_event(connection, claim.writer.experiment_id, kind, message, round_id=claim.round_id)


class Origin(NamedTuple):
    """The stored files from which training goes on after a checkpoint."""

    base: list[StoredFile]
    state: list[StoredFile]
    """A snapshot to apply to the base. Without one, the base alone is the checkpoint."""
    reset: str | None = None
    """Why the checkpoint's own snapshot cannot be used."""


def origin_of(checkpoint_id: int, lora: LoraSettings | None) -> Origin:
    with reading() as connection:
        weights = manifest(connection, checkpoint_id)
        try:
            files = manifest(connection, checkpoint_id, "optimizer")
        except RunError:
            return Origin(weights, [], "the parent checkpoint's state was freed")
        made_in = get_round(connection, get_checkpoint(connection, checkpoint_id).round_id)
    if not files:
        return Origin(weights, [])
    if made_in.stored_recipe["lora"] != (lora.model_dump(mode="json") if lora else None):
        return Origin(weights, [], "the lora settings have changed")
    state = [file for file in files if not file.path.startswith(_OLD_BASE)]
    base = [file._replace(path=file.path.removeprefix(_OLD_BASE)) for file in files if file not in state]
    return Origin(base or without_adapter(weights), state)


@dataclass
class HeldPolicy:
    token: object
    """The run that loaded it."""
    policy: Policy
    files: list[StoredFile]
    """The stored files that its base equals; none once an update has changed the base."""
    folder: Path | None
    """Its base as an ordinary Hugging Face folder, if there is one."""
    stack: ExitStack
    version: tuple[int, int | None] | None = None
    """A checkpoint's id, and that of the last update applied to it."""
    sampled: dict[Precision, Decoder] = field(default_factory=dict)
    served: ServedPolicy | None = None
    served_files: ExitStack = field(default_factory=ExitStack)

    def now_at(self, checkpoint_id: int, version_id: int | None) -> None:
        """Notes that the policy's weights have become these."""
        self.version = (checkpoint_id, version_id)
        self.sampled = {}
        self.served = None
        if version_id is not None and self.policy.lora is None:
            self.files = []
            self.folder = None


_held: list[HeldPolicy] = []  # At most one.
_loading = threading.RLock()


@atexit.register
def release_policy() -> None:
    """Drops the held policy, and gives its memory back."""
    with _loading:
        while _held:
            _held[0].served_files.close()
            _held.pop().stack.close()
        free_device()


def release_sampler() -> None:
    """On a GPU, drops the sampler's copy of the weights, whose room an update needs."""
    with _loading:
        for held in _held:
            held.sampled = {}
            held.policy.free_gpu_copy()
        free_device()


def _held_by(claim: Claim) -> HeldPolicy | None:
    return next((held for held in _held if held.token == claim.writer.token), None)


def hold_base(claim: Claim, origin: Origin, lora: LoraSettings | None, *, new_adapters: bool) -> HeldPolicy:
    """Holds a policy with this base, which is checked and loaded only if it is not held already."""
    held = _held_by(claim)
    if held and held.files == origin.base and held.policy.lora in (None, None if new_adapters else lora):
        return held
    del held
    release_policy()
    with ExitStack() as stack:
        with timed("hashing"):
            folder = stack.enter_context(Store().checkout(origin.base))
        with timed("loading"):
            if has_adapter(origin.base):  # It is not trained further, so it becomes a part of the base.
                merged = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lineal-base-")))
                write_merged(folder, merged)
                folder = merged
            policy = Policy(folder)
        _held.append(HeldPolicy(claim.writer.token, policy, origin.base, folder, stack.pop_all()))
    return _held[0]


def hold_snapshot(claim: Claim, checkpoint_id: int, snapshot: Path) -> HeldPolicy:
    """Holds the weights of a snapshot that was trained from this checkpoint, or that is its own."""
    lora = recipe_of(claim, EpochRecipe).lora
    held = _held_by(claim)
    if lora or not (held and held.version and held.version[0] == checkpoint_id):
        held = hold_base(claim, origin_of(checkpoint_id, lora), lora, new_adapters=False)
    held.version = None
    with timed("loading"):
        held.policy.adapt(lora)
        held.policy.load(snapshot)
    return held


def _hold(claim: Claim, checkpoint_id: int, version_id: int | None) -> HeldPolicy:
    if (held := _held_by(claim)) and held.version == (checkpoint_id, version_id):
        return held
    del held
    lora = recipe_of(claim, EpochRecipe).lora
    if version_id is not None:
        with reading() as connection:
            number = get_update(connection, id=version_id).number
        with Store().shared_weights(epoch_run(claim).key, number) as folder:
            if folder is None:
                raise RunError(
                    "The epoch's latest weights have gone from the store. Run the same command again."
                )
            held = hold_snapshot(claim, checkpoint_id, folder)
    elif (origin := origin_of(checkpoint_id, lora)).state and lora:
        with Store().checkout([file for file in origin.state if file.path == CHANGED_WEIGHTS]) as folder:
            held = hold_snapshot(claim, checkpoint_id, folder)
    else:
        held = hold_base(claim, origin, lora, new_adapters=True)
    held.now_at(checkpoint_id, version_id)
    return held


def sampling_policy(
    claim: Claim, checkpoint_id: int, version_id: int | None, precision: Precision
) -> Decoder:
    """A checkpoint, or the version that an update made of it, with any adapters merged.

    Each version has a `Decoder` of its own, but the next version may change its model in place.
    """
    with _loading:
        held = _hold(claim, checkpoint_id, version_id)
        if precision not in held.sampled:
            with timed("loading"):
                held.sampled = {precision: held.policy.for_sampling(precision)}
        return held.sampled[precision]


def served_policy(claim: Claim, checkpoint_id: int, version_id: int | None) -> ServedPolicy:
    """The same version as files, which last until another version is asked for."""
    with _loading:
        held = _hold(claim, checkpoint_id, version_id)
        if held.served is None:
            name = f"lineal-{content_hash(str(held.token), checkpoint_id, version_id)[:16]}"
            held.served_files.close()
            written = None
            if held.policy.lora or held.folder is None:
                scratch = tempfile.TemporaryDirectory(prefix="lineal-served-")
                written = Path(held.served_files.enter_context(scratch))
                with timed("storing"):
                    held.policy.save(written)
            base = held.folder or written
            assert base is not None
            held.served = ServedPolicy(name, base, written if held.policy.lora else None)
        return held.served
