"""Brings arms to their last round, for a sweep or a study, and goes on past those that fail."""

from collections.abc import Sequence

from lineal.lineage.arms import Arm, arm_state, check_jobs, refuse_stale, restore_gate
from lineal.methods.errors import RunError
from lineal.workspace.console import console_notes
from lineal.workspace.database import reopen_database


@console_notes()
def try_arms(arms: Sequence[Arm], jobs: int = 1, name: str | None = None) -> dict[str, str]:
    """Skips the finished arms and resumes the others. Returns why each that did not finish failed.

    One job runs in this process. `name` is the flow run's, and by default the first arm's.
    """
    check_jobs(arms, jobs)
    reopen_database()
    for arm in arms:
        refuse_stale(arm)
    waiting = []
    for arm in arms:
        if arm_state(arm) == "done":
            restore_gate(arm)  # A kill may have come just before it.
        else:
            waiting.append(arm)
    if not waiting:
        return {}
    # Prefect is slow to import, and keeps its log off the console only if it is imported in here.
    from lineal.flows.sweep_flow import run_sweep_flow

    return run_sweep_flow(name or arms[0].name, waiting, jobs)


def run_arms(arms: Sequence[Arm], jobs: int = 1) -> None:
    """As `try_arms`, but raises if any arm failed."""
    if faults := try_arms(arms, jobs):
        raise RunError("\n".join(f"{name} failed: {cause}" for name, cause in faults.items()))
