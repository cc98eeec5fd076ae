"""The two ways in which a run stops early: from inside its loop, and from outside its task."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from foveate.core.entries import PendingCall
from foveate.core.messages import RunStatus


class RunHalted(BaseException):
    """Unwinds the loop when the run pauses or reaches a limit.

    It is not an `Exception`, so that a custom loop's error handling cannot catch it.
    """

    def __init__(
        self,
        status: RunStatus,
        reason: str | None = None,
        pending: Iterable[PendingCall] = (),
        *,
        resumable: bool = False,
    ) -> None:
        self.resumable = resumable
        self.status, self.reason, self.pending = status, reason, tuple(pending)


@dataclass(slots=True)
class TaskControl:
    """Interrupts the task that executes a run and its sub-agent runs.

    Attributes:
        interrupt: Cancels the task, from any thread. Its argument becomes `stop_reason`.
        stop_reason: Why the task is being cancelled. "cancel" ends the runs for good. "interrupt"
            means that the caller's task was cancelled, which ends them until their id is repeated.
            "suspend" and "lost" leave them running, for another owner to resume.
    """

    interrupt: Callable[[str], None] = lambda reason: None
    stop_reason: str = "interrupt"

    @property
    def is_suspending(self) -> bool:
        return self.stop_reason in ("suspend", "lost")
