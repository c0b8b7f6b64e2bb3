"""Runs a piece of work as a Prefect flow run, which shows its progress and stops when it is cancelled."""

import contextvars
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar, cast
from uuid import UUID

from prefect import Flow, State, Task, flow, get_client, tags
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, StateType, TaskRun
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext, TagsContext
from prefect.exceptions import ObjectNotFound, TerminationSignal
from prefect.flow_engine import run_flow_sync
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Pending
from prefect.utilities.asyncutils import run_coro_as_sync

from lineal.db.bulk import storable
from lineal.flows.markdown import literal
from lineal.methods.errors import RunError
from lineal.workspace.progress import Count, counting, open_counts
from lineal.workspace.settings import masked, masking_errors

log = logging.getLogger(__name__)

T = TypeVar("T")

WATCH_SECONDS = 5.0
"""How often a run sends its progress, and looks whether it has been cancelled."""
DEPLOYMENT = "in-process"
_DESCRIPTION = (
    "Holds the runs that a command, a Python call or a tick makes in its own process, so that they can be "
    "cancelled from these pages. No worker runs it. To start or resume a run, give the command again."
)
_REQUEST_SECONDS = 5
_CANCELLED = "Cancelled in Prefect"
_STOPPING = (StateType.CANCELLING, StateType.CANCELLED, StateType.PAUSED)
_NO_RESULT = object()
_SIGNAL = signal.SIGURG  # It is ignored by default, so one that comes late does no harm.


class Cancellation(RunError):
    """The flow run was cancelled in Prefect."""


class _CancelRequested(KeyboardInterrupt):
    """Work winds down from this as it does from Ctrl-C."""


def cause_of(error: BaseException) -> str:
    """Says why work stopped, in words that can be stored and shown."""
    if isinstance(error, Cancellation):
        return _CANCELLED
    if isinstance(error, TerminationSignal):
        return "Stopped by Prefect's worker"
    return storable(masked(error)) or (
        "Interrupted" if isinstance(error, KeyboardInterrupt) else type(error).__name__
    )


def _first_line(error: Exception) -> str:
    return cause_of(error).partition("\n")[0]


def was_asked_for(error: BaseException) -> bool:
    """Whether someone stopped the work on purpose."""
    return isinstance(error, KeyboardInterrupt | Cancellation | TerminationSignal)


@contextmanager
def _impatient_client() -> Iterator[SyncPrefectClient]:
    """Makes each request once, so that an outage delays no work."""
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client(sync_client=True, httpx_settings={"timeout": _REQUEST_SECONDS}) as client,
    ):
        yield client


class WatchedRun:
    """One flow run. Use it inside `prefect_session`."""

    def __init__(self, flow_name: str, title: str, tag: str, experiment: str, number: int | None) -> None:
        self.id: UUID | None = None
        """None until the work begins."""
        self.title = title
        self.ending: State[Any] | None = None
        """The work may set the state in which the run ends. By default that is Completed."""
        self._flow = _watched_flow.with_options(name=flow_name)
        self._tag = tag
        self._parameters = {"experiment": experiment, "round_number": number}
        self._result = _NO_RESULT
        self._error: BaseException | None = None
        self._cancelled = False
        self._progress_id: UUID | None = None
        self._progress: tuple[float, str] | None = None

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` in this thread. Raises what it raises, or `Cancellation`."""
        token = _current.set((self, work))
        try:
            with tags(self._tag), get_client(sync_client=True) as client:
                self._run(client)
        except Exception as error:
            if self._result is not _NO_RESULT:
                cause = _first_line(error)
                log.warning("Prefect was not told that %s has finished (%s).", self.title, cause)
            elif self._error is None:  # Otherwise the user needs that error, which Prefect could not store.
                raise
        finally:
            _current.reset(token)
        if self._error and not isinstance(self._error, _CancelRequested):
            raise self._error
        if self._cancelled:
            raise Cancellation(
                f"{_CANCELLED}. What was stored is kept. Run the same command again to resume."
            )
        return cast(T, self._result)

    def stop_if_cancelled(self) -> None:
        """Interrupts the work, from inside it."""
        if self._cancelled:
            raise _CancelRequested(_CANCELLED)

    def _run(self, client: SyncPrefectClient) -> None:
        state = run_flow_sync(self._flow, self._create(client), self._parameters, return_type="state")
        assert isinstance(state, State)
        if state.type in _STOPPING:
            self._cancelled = True
            if not state.is_cancelled():  # The request came at the very end.
                ended: State[Any] = Cancelled(message=_CANCELLED)
                client.set_flow_run_state(cast(UUID, state.state_details.flow_run_id), ended, force=True)

    def _create(self, client: SyncPrefectClient) -> FlowRun:
        """Prefect's pages offer Cancel only for the run of a deployment."""
        try:
            home = client.read_deployment_by_name(f"{self._flow.name}/{DEPLOYMENT}").id
        except ObjectNotFound:
            flow_id = client.create_flow(self._flow)
            home = client.create_deployment(flow_id, DEPLOYMENT, description=_DESCRIPTION)
        parent_id = None
        if parent := FlowRunContext.get():  # A subflow is tied to its parent by a task run.
            tie = Task(_perform, name=self._flow.name)
            parent_id = cast(TaskRun, run_coro_as_sync(tie.create_run(flow_run_context=parent))).id
        created = client.create_flow_run_from_deployment(
            home,
            name=self.title,
            parameters=self._parameters,
            tags=TagsContext.get().current_tags,
            state=Pending(),
            parent_task_run_id=parent_id,
        )
        # Told of the deployment, Prefect's engine would open a connection of its own to watch the run.
        return created.model_copy(update={"deployment_id": None})

    def _perform(self, work: Callable[[], object]) -> State[Any] | None:
        self.id = UUID(flow_run.id)
        try:
            with self._watching():
                self._result = masking_errors(work)()
        except KeyboardInterrupt as interruption:
            self._error = interruption
            return Cancelled(message=cause_of(interruption))
        except Exception as error:
            self._error = error
            raise
        return self.ending

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Only the main thread can be interrupted. Work in another is cancelled once it has ended."""
        interruptible = threading.current_thread() is threading.main_thread()
        counts = open_counts()
        ended = threading.Event()

        def interrupt(number: int, frame: FrameType | None) -> None:
            if not ended.is_set():
                self.stop_if_cancelled()
            if callable(before):  # It may be meant for a run around this one.
                before(number, frame)

        def watch() -> None:
            if not ended.wait(WATCH_SECONDS):
                self._watch(counts, ended)
            if self._cancelled and interruptible:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True)
        before = signal.signal(_SIGNAL, interrupt) if interruptible else None
        thread.start()
        try:
            with counting(counts):
                yield
        finally:
            ended.set()
            if interruptible:
                signal.signal(_SIGNAL, before)
            thread.join(_REQUEST_SECONDS)

    def _watch(self, counts: list[Count], ended: threading.Event) -> None:
        """Returns once the work has ended, or the run has been cancelled."""
        assert self.id
        with _impatient_client() as client:
            while not ended.is_set():
                with suppress(Exception):  # The work goes on through an outage.
                    if client.read_flow_run(self.id).state_type in _STOPPING:
                        self._cancelled = True
                        return
                    for count in counts[:1]:
                        share = min(1, count.done / count.total) if count.total else 0
                        of = f" of {count.total:,}" if count.total else ""
                        self._show(client, 100 * share, f"{literal(count.description)}: {count.done:,}{of}")
                ended.wait(WATCH_SECONDS)

    def _show(self, client: SyncPrefectClient, percent: float, stage: str) -> None:
        shown: dict[str, Any] = {"data": round(percent, 1), "description": stage}
        if self._progress_id is None:
            bar = ArtifactCreate(type="progress", flow_run_id=self.id, **shown)
            self._progress_id = client.create_artifact(bar).id
        elif self._progress != (percent, stage):
            client.update_artifact(self._progress_id, ArtifactUpdate(**shown))
        self._progress = (percent, stage)

    def report(self, key: str, markdown: Callable[[], str], *, finished: bool) -> None:
        """Leaves a Markdown artifact on the run, and fills its progress bar if the work is `finished`.

        It never raises. After work that failed it does not even warn, since the user needs that error.
        """
        if self.id is None:
            return
        try:
            artifact = ArtifactCreate(key=key, type="markdown", data=markdown(), flow_run_id=self.id)
            with _impatient_client() as client:
                client.create_artifact(artifact)
                if finished:
                    self._show(client, 100, "Finished")
        except Exception as error:
            if finished:
                cause = _first_line(error)
                log.warning("Prefect has no report of %s (%s). The results are stored.", self.title, cause)


# A flow and its parameters are sent to the server and to each worker, so the work is passed beside them.
_current: contextvars.ContextVar[tuple[WatchedRun, Callable[[], object]]] = contextvars.ContextVar("run")


def _perform(experiment: str, round_number: int | None) -> State[Any] | None:
    watched, work = _current.get()
    return watched._perform(work)


_watched_flow: Flow[..., Any] = flow(persist_result=False, validate_parameters=False)(_perform)
