"""What becomes of each delivered message when its run ends.

The verdict is looked up by how far the message got and by how the run closed. Nothing here changes
a message.
"""

from collections.abc import Mapping
from enum import Enum, auto

from harness.queue.entry import Entry
from harness.queue.message import SHUTDOWN, SUPERSEDED, Kind, Outcome, Reason
from harness.queue.model import End, Ending, State, Via
from harness.queue.settings import Mode
from harness.queue.transitions import Stage

MAX_TRIES = 3
"""Continuations and redeliveries that one message gets after its first run."""

_FAULTS = ("timeout", "run_failed")
"""The codes of the causes for which we stop a run, and which nobody asked for."""


class Standing(Enum):
    """How far a message got."""

    SEEN = auto()
    OWED_A_RUN = auto()
    """Seen as a steer, in `steer-backlog` mode."""
    WITHDRAWN = auto()
    """Unseen, and someone has stopped it."""
    FIRST_TRY = auto()
    """It opened the run and entered the history, and has never waited through a pause."""
    OPENER = auto()
    """Any other message that opened the run."""
    UNSEEN = auto()
    """A steer in the history, or a subagent's result that opened the run."""
    NOT_ENTERED = auto()
    """A steer that is not in the history."""


class Close(Enum):
    """How a run closed."""

    COMPLETED = auto()
    BROKEN = auto()
    BLOCKED = auto()
    LOST = auto()
    ABANDONED = auto()
    SET_ASIDE = auto()
    """We stopped it to shut down or to start a newer message, through no fault of its messages."""


class Verdict(Enum):
    ANSWER = auto()
    BREAK = auto()
    """It shares the run's fate: failed or interrupted."""
    CANCEL = auto()
    UNKNOWN = auto()
    """Nobody can tell whether the model read it, so it fails rather than risk a second copy."""
    KEEP = auto()
    """It gets another run."""
    RETRY = auto()
    """The same, at the cost of one of its tries."""
    RERUN = auto()
    """It is sent a second time, on purpose."""


def _row(verdicts: str) -> Mapping[Close, Verdict]:
    return dict(zip(Close, (Verdict[name] for name in verdicts.split()), strict=True))


# fmt: off
VERDICTS: Mapping[Standing, Mapping[Close, Verdict]] = {
    #                           COMPLETED BROKEN BLOCKED LOST   ABANDONED SET_ASIDE
    Standing.SEEN:        _row("ANSWER    BREAK  BREAK   BREAK  BREAK     BREAK"),
    Standing.OWED_A_RUN:  _row("RERUN     RERUN  RERUN   RERUN  RERUN     RERUN"),
    Standing.WITHDRAWN:   _row("CANCEL    CANCEL CANCEL  CANCEL UNKNOWN   CANCEL"),
    Standing.FIRST_TRY:   _row("RETRY     BREAK  BREAK   RETRY  UNKNOWN   KEEP"),
    Standing.OPENER:      _row("RETRY     BREAK  KEEP    RETRY  UNKNOWN   KEEP"),
    Standing.UNSEEN:      _row("RETRY     RETRY  KEEP    RETRY  UNKNOWN   KEEP"),
    Standing.NOT_ENTERED: _row("KEEP      KEEP   KEEP    RETRY  UNKNOWN   KEEP"),
}
# fmt: on

_CLOSES = {
    End.COMPLETED: Close.COMPLETED,
    End.INTERRUPTED: Close.BROKEN,
    End.FAILED: Close.BROKEN,
    End.INVALID: Close.BROKEN,
    End.BLOCKED: Close.BLOCKED,
    End.LOST: Close.LOST,
    End.ABANDONED: Close.ABANDONED,
}


def verdict_on(entry: Entry, opening: str | None, ending: Ending, cause: Reason | None) -> Verdict:
    """`opening` is the delivery that started the run, and `cause` why we stopped it, if we did."""
    close = _CLOSES[ending.status]
    if cause in (SHUTDOWN, SUPERSEDED) and close not in (Close.COMPLETED, Close.ABANDONED):
        close = Close.SET_ASIDE
    return VERDICTS[_standing(entry, opening)][close]


def _standing(entry: Entry, opening: str | None) -> Standing:
    if entry.stage is Stage.SEEN:
        steered = entry.mode is Mode.STEER_BACKLOG and entry.via is Via.STEER
        # A continuation was a run of its own already, so such a message gets no further one.
        was_continued = entry.continued and not entry.redelivered
        if steered and not was_continued and not entry.withdrawn:
            return Standing.OWED_A_RUN
        return Standing.SEEN
    if entry.withdrawn:
        return Standing.WITHDRAWN
    entered = entry.stage is Stage.ENTERED and not entry.runs_alone
    if entry.delivery != opening:
        if entered:
            return Standing.UNSEEN
        return Standing.NOT_ENTERED
    if entry.kind is Kind.RESULT:
        return Standing.UNSEEN
    if entered and not entry.pauses:
        return Standing.FIRST_TRY
    return Standing.OPENER


def outcome_of(
    verdict: Verdict, entry: Entry, ending: Ending, cause: Reason | None
) -> Outcome | None:
    """`None` if the message goes on to another run."""
    match verdict:
        case Verdict.ANSWER:
            return Outcome(State.ANSWERED)
        case Verdict.BREAK:
            return broken_by(ending, cause)
        case Verdict.CANCEL:
            return Outcome(State.CANCELLED, entry.withdrawn)
        case Verdict.UNKNOWN:
            return Outcome(State.FAILED, Reason("unverified", ending.reason))
        case Verdict.RETRY if entry.tries >= MAX_TRIES:
            last = "the model produced no output"
            if cause:
                last = cause.text
            text = f"the model had not seen it after {MAX_TRIES} further tries"
            return Outcome(
                State.FAILED, Reason("tries_exhausted", f"{text}: {ending.reason or last}")
            )
    return None


def broken_by(ending: Ending, cause: Reason | None) -> Outcome:
    """What an ending other than completion means for the run, and for what it had seen."""
    if cause and ending.status is End.ABANDONED:
        text = f"{cause.text}, but its end is unconfirmed and it may still go on: {ending.reason}"
        return Outcome(State.FAILED, Reason("unverified", text))
    if cause and cause.code in _FAULTS:
        return Outcome(State.FAILED, cause)
    if cause:
        return Outcome(State.INTERRUPTED, cause)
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
