"""A training run's records: its curves, its snapshots, and the checkpoint that it ends with."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from lineal.db.checkpoints import Part, StoredFile, manifest
from lineal.db.locks import Claim, keep_files
from lineal.db.training_runs import open_run, set_run, write_checkpoint, write_curves
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash
from lineal.tasks.rounds import commit, load_round
from lineal.tasks.system_metrics import SystemMeter
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import try_mirror
from lineal.workspace.progress import progress
from lineal.workspace.store import Store

if TYPE_CHECKING:
    from lineal.models.training import Hooks, StepMetrics

log = logging.getLogger(__name__)

LIVE_SECONDS = 60
"""How often the curves of a long run reach Postgres and MLflow."""


@contextmanager
def checkout(checkpoint_id: int, part: Part = "weights") -> Iterator[Path]:
    """A folder with a checkpoint's files, checked against their hashes. Empty if it has no such part."""
    with reading() as connection:
        files = manifest(connection, checkpoint_id, part)
    with Store().checkout(files) as folder:
        yield folder


class TrainingRun:
    """Opens the round's run of this name, or finds it again. If `checkpoint_id` is set, it is finished."""

    def __init__(self, claim: Claim, name: str, start_id: int | None) -> None:
        self.claim = claim
        self.name = name
        self.start_id = start_id
        with commit(claim) as connection:
            row = open_run(connection, claim.round_id, name, start_id)
        self.id: int = row.id
        self.key = row.key
        self.snapshot_step: int | None = row.snapshot_step
        self.checkpoint_id: int | None = row.checkpoint_id
        self._points: list[tuple[int, str, int, float]] = []
        self._last_flush = time.monotonic()
        self.meter = SystemMeter(row.started_at)
        if self.checkpoint_id is not None:
            Store().clear_run(self.key)

    def log(self, step: int, figures: Mapping[str, float | None]) -> None:
        """Adds points to the run's curves. A step that is repeated after a crash keeps its first values."""
        figures = {**self.meter.read(), **figures}
        self._points += [(self.id, name, step, value) for name, value in figures.items() if value is not None]
        if time.monotonic() - self._last_flush > LIVE_SECONDS:
            with commit(self.claim) as connection:
                self._flush(connection)
            try_mirror(load_round(self.claim).experiment, artifacts=False)
            self._last_flush = time.monotonic()

    def _flush(self, connection: Connection, **columns: object) -> None:
        write_curves(connection, self._points)
        set_run(connection, self.id, mirrored_at=None, **columns)
        self._points = []

    def _rate_key(self) -> str | None:
        return load_round(self.claim).recipe.RATES.get(self.name)

    def _refuse_non_finite(self, folder: Path) -> None:
        """Keeps weights that hold NaN or infinity out of the store, whether trained or imported."""
        if not any(folder.rglob("*.safetensors")):  # A method without tensors needs no torch.
            return
        from lineal.models.divergence import Diverged, non_finite

        if fault := non_finite(folder):
            if key := self._rate_key():
                raise Diverged(fault, key)
            raise InputError(f"The weights of the run {self.name!r} were not stored: {fault}.")

    @contextmanager
    def saving_snapshot(self, step: int, folder: Path) -> Iterator[Connection]:
        """Stores a folder to resume from. What the block writes commits together with it."""
        self._refuse_non_finite(folder)
        Store().add_snapshot(self.key, step, folder)
        with commit(self.claim) as connection:
            self._flush(connection, snapshot_step=step)
            yield connection
        self.snapshot_step = step
        Store().clear_run(self.key, keep_step=step)

    def save_snapshot(self, step: int, folder: Path) -> None:
        with self.saving_snapshot(step, folder):
            pass

    @contextmanager
    def snapshot(self) -> Iterator[Path | None]:
        """The latest snapshot's folder, or None if the run starts from the beginning."""
        if self.snapshot_step is None:
            yield None
            return
        with Store().snapshot(self.key, self.snapshot_step) as folder:
            yield folder

    @contextmanager
    def _naming_rate_key(self) -> Iterator[None]:
        """Makes a `Diverged` error name the rate's recipe key, which the training loop does not know."""
        from lineal.models.divergence import Diverged

        try:
            yield
        except Diverged as error:
            raise Diverged(error.cause, self._rate_key() or error.setting) from None

    @contextmanager
    def hooks(self, steps: int) -> Iterator["Hooks"]:
        """Connects the supervised loop to this run: a progress bar, curves, snapshots and resuming."""
        from lineal.models.distributed import is_main_process, once_for_all
        from lineal.models.training import Hooks

        with self._naming_rate_key(), once_for_all(self.snapshot()) as folder:
            if not is_main_process():
                yield Hooks(resume=folder)
                return
            done = (self.snapshot_step or 0) if folder else 0
            if done:
                log.info("  Resuming %s from step %d", self.name, done)
            with progress(f"Training steps ({self.name})", steps, done) as advance:

                def on_step(step: "StepMetrics") -> None:
                    curves = ("loss", "rate", "gradient_norm", "validation_loss")
                    self.log(step.step, {name: getattr(step, name) for name in curves})
                    advance(1)

                yield Hooks(on_step, self.save_snapshot, folder)

    def finish(
        self,
        weights: Path,
        label: str,
        *,
        alias: str | None = None,
        encoder_id: int | None = None,
        optimizer: Path | None = None,
        kept: Mapping[str, Sequence[StoredFile]] | None = None,
    ) -> int:
        """Stores the folders as this run's checkpoint, and returns its id.

        `kept` adds files of the parent checkpoint to each part, without reading them again.
        """
        self._refuse_non_finite(weights)
        store = Store()
        with database().begin() as guard:
            keep_files(guard)  # Otherwise a prune could free a shared file before this checkpoint lists it.
            parts = {"weights": store.add(weights, self.key)}
            if optimizer is not None:
                parts["optimizer"] = store.add(optimizer, self.key)
            for part, files in (kept or {}).items():
                parts[part] = sorted([*parts.get(part, ()), *files], key=lambda file: Path(file.path))
            with commit(self.claim) as connection:
                made = write_checkpoint(
                    connection,
                    parts,
                    round_id=self.claim.round_id,
                    training_run_id=self.id,
                    parent_id=self.start_id,
                    encoder_id=encoder_id,
                    label=label,
                    alias=alias,
                    content_hash=content_hash([(file.path, file.sha256) for file in parts["weights"]]),
                )
                self._flush(connection, snapshot_step=None)
        self.checkpoint_id = made
        store.clear_run(self.key)
        return made
