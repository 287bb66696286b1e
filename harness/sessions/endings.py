"""Makes an ending that can be stored of whatever a runtime returned or raised."""

import traceback
from collections.abc import Callable

from harness.errors import ConfigError
from harness.queue.model import End, Ending, RunKind
from harness.queue.text import encodable
from harness.sessions.run_output import storable_copy


def describe(error: Exception) -> str:
    """Its class and its text. Unlike `str` and `repr`, this cannot raise."""
    return encodable("".join(traceback.format_exception_only(error)).strip())


def unplanned(kind: RunKind, error: ConfigError) -> Ending:
    """For a run that never reached its runtime."""
    if kind in (RunKind.RECOVER, RunKind.STOP):
        return Ending(End.ABANDONED, encodable(str(error)))
    return Ending(End.FAILED, encodable(str(error)))


def checked(ending: object, fault: str | None, on_fault: Callable[[str], None]) -> Ending:
    """`fault` is what the runtime has done wrong during the run, if anything."""
    if not isinstance(ending, Ending):
        return Ending(End.FAILED, f"the runtime returned {type(ending).__name__}, not an Ending")
    if ending.status not in tuple(End):
        return Ending(End.FAILED, f"the runtime ended with the status {ending.status!a:.40}")
    if fault and ending.status == End.COMPLETED:
        return Ending(End.FAILED, fault)
    resume_at = ending.resume_at
    if resume_at is not None:
        resume_at = storable_copy(resume_at, float, on_fault)
    return Ending(End(ending.status), encodable(str(ending.reason)), resume_at)
