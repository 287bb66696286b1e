"""What becomes of each message in flight when its run ends."""

from enum import Enum, auto
from typing import NamedTuple

from harness.queue.entry import Entry, Kind, Reason, Stage
from harness.queue.model import End, Ending, State, Via
from harness.queue.settings import Mode

MAX_TRIES = 3
"""Continuations and redeliveries that one message gets after its first run."""

SHUTDOWN = Reason("shutdown", "the harness shut down")
SUPERSEDED = Reason("superseded", "a newer message interrupted it")


class Next(Enum):
    REQUEUE = auto()
    """It never entered the history: it waits again, in its original place."""
    CONTINUE = auto()
    """It is in the history, unseen: call the model again, and never send a second copy."""
    SECOND_PASS = auto()


class Outcome(NamedTuple):
    state: State
    reason: Reason | None = None


def judge(entry: Entry, ending: Ending, cause: Reason | None, opened: bool) -> Outcome | Next:
    """`cause` is why we stopped the run, if we did; `opened`, whether the entry started it."""
    status = ending.status
    broken = broken_by(ending, cause)
    if entry.stage is Stage.SEEN:
        if _owed_a_run(entry) and not entry.withdrawn:
            return Next.SECOND_PASS
        return Outcome(State.ANSWERED) if status is End.COMPLETED else broken

    entered = entry.stage is Stage.ENTERED and not entry.own_run
    again = Next.CONTINUE if entered else Next.REQUEUE
    if status is End.ABANDONED:
        return Outcome(State.FAILED, Reason("unverified", ending.reason))
    if entry.withdrawn:
        return Outcome(State.CANCELLED, entry.withdrawn)
    if cause is SHUTDOWN or cause is SUPERSEDED:
        return again
    if status is End.BLOCKED and (entry.kept or not opened or not entered):
        return again
    if opened and status not in (End.COMPLETED, End.LOST) and entry.kind is not Kind.RESULT:
        return broken
    if not opened and not entered and status is not End.LOST:
        return Next.REQUEUE
    if entry.tries < MAX_TRIES:
        entry.tries += 1
        return again
    last = ending.reason or (cause.text if cause else "the model produced no output")
    text = f"the model had not seen it after {MAX_TRIES} further tries: {last}"
    return Outcome(State.FAILED, Reason("tries_exhausted", text))


def _owed_a_run(entry: Entry) -> bool:
    """A continuation was a run of its own already, so the message gets no further one."""
    return entry.mode is Mode.STEER_BACKLOG and entry.via is Via.STEER and not entry.tries


def broken_by(ending: Ending, cause: Reason | None) -> Outcome:
    """What an ending other than completion means for the run, and for what it had seen."""
    if cause and ending.status is End.ABANDONED:
        text = f"{cause.text}, but its end is unconfirmed and it may still go on: {ending.reason}"
        return Outcome(State.FAILED, Reason("unverified", text))
    if cause:
        return Outcome(State.FAILED if cause.code == "timeout" else State.INTERRUPTED, cause)
    match ending.status:
        case End.INTERRUPTED:
            text = ending.reason or "the run was interrupted from outside"
            return Outcome(State.INTERRUPTED, Reason("stopped", text))
        case End.LOST | End.ABANDONED:
            text = f"not repeated, because its tools may have run: {ending.reason}"
            return Outcome(State.FAILED, Reason("runtime_lost", text))
        case End.BLOCKED:
            return Outcome(State.FAILED, Reason("blocked", ending.reason))
    return Outcome(State.FAILED, Reason("run_failed", ending.reason))
