"""The life of a message and the life of a run, as tables.

A stage or a phase changes only through `follow`, which raises for a step that its table lacks.
So the tables are the whole truth.

A runtime may report facts late or twice: the echo of a steer can come before the reply that accepts
it. That is no fault, so whoever passes such a fact on asks the table first whether it still
applies. An `IllegalTransition` is therefore always Midturn's own fault, never a runtime's.
"""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import TypeVar

_State = TypeVar("_State", bound=StrEnum)
_Step = TypeVar("_Step", bound=StrEnum)


class IllegalTransition(RuntimeError):
    """Midturn tried a step that the table does not have."""


def follow(table: Mapping[_State, Mapping[_Step, _State]], state: _State, step: _Step) -> _State:
    try:
        return table[state][step]
    except KeyError:
        raise IllegalTransition(f"there is no step {step!r} from {state!r}") from None


class Stage(StrEnum):
    """How far a message has got. These are stored."""

    WAITING = auto()
    RETURNED = auto()
    """It waits again, after the runtime had it. The cap never removes it."""
    SUSPECT = auto()
    """Its batch was refused as invalid. It waits to travel alone, so that the culprit is found."""
    SENDING = auto()
    """It is in a delivery that the runtime has not acknowledged."""
    SENT = auto()
    ENTERED = auto()
    """It is in the history."""
    SEEN = auto()
    """The model has produced output with it in view."""
    SETTLED = auto()
    """It has its outcome."""


class Move(StrEnum):
    SEND = auto()
    ACCEPT = auto()
    ENTER = auto()
    SEE = auto()
    RECHECK = auto()
    """After a crash, what was reported about the history no longer counts."""
    RETURN = auto()
    SUSPECT = auto()
    SETTLE = auto()


MESSAGE_LIFE: Mapping[Stage, Mapping[Move, Stage]] = {
    Stage.WAITING: {Move.SEND: Stage.SENDING, Move.SETTLE: Stage.SETTLED},
    Stage.RETURNED: {Move.SEND: Stage.SENDING, Move.SETTLE: Stage.SETTLED},
    Stage.SUSPECT: {Move.SEND: Stage.SENDING, Move.SETTLE: Stage.SETTLED},
    Stage.SENDING: {
        Move.ACCEPT: Stage.SENT,
        Move.ENTER: Stage.ENTERED,
        Move.RETURN: Stage.RETURNED,
        Move.SUSPECT: Stage.SUSPECT,
        Move.SETTLE: Stage.SETTLED,
    },
    Stage.SENT: {
        Move.ENTER: Stage.ENTERED,
        Move.RETURN: Stage.RETURNED,
        Move.SUSPECT: Stage.SUSPECT,
        Move.SETTLE: Stage.SETTLED,
    },
    Stage.ENTERED: {
        Move.SEE: Stage.SEEN,
        Move.RECHECK: Stage.SENT,
        # Only a review, a compaction or what is taken out: the history has nothing to continue.
        Move.RETURN: Stage.RETURNED,
        Move.SETTLE: Stage.SETTLED,
    },
    # Only `steer-backlog` returns from here, for the run of its own that it is owed.
    Stage.SEEN: {Move.RETURN: Stage.RETURNED, Move.SETTLE: Stage.SETTLED},
    Stage.SETTLED: {},
}
WAITING_STAGES = (Stage.WAITING, Stage.RETURNED, Stage.SUSPECT)
UNENTERED_STAGES = (Stage.SENDING, Stage.SENT)


class Presence(StrEnum):
    """What is known of a message's place in the history. It outlasts each delivery."""

    ABSENT = auto()
    DOUBTFUL = auto()
    """A crash or an interrupt met it on its way, and it may have entered without a trace."""
    PRESENT = auto()
    PERHAPS_TWICE = auto()
    """It is present, and an earlier copy is in doubt."""
    READ = auto()
    """An earlier run has read it, and `steer-backlog` owes it a run of its own."""


class Evidence(StrEnum):
    FOUND = auto()
    NOT_FOUND = auto()
    CRASH = auto()
    READ = auto()


PRESENCE: Mapping[Presence, Mapping[Evidence, Presence]] = {
    Presence.ABSENT: {
        Evidence.FOUND: Presence.PRESENT,
        Evidence.NOT_FOUND: Presence.ABSENT,
        Evidence.CRASH: Presence.DOUBTFUL,
        Evidence.READ: Presence.READ,
    },
    Presence.DOUBTFUL: {
        Evidence.FOUND: Presence.PERHAPS_TWICE,
        Evidence.NOT_FOUND: Presence.DOUBTFUL,
        Evidence.CRASH: Presence.DOUBTFUL,
        Evidence.READ: Presence.READ,
    },
    Presence.PRESENT: {
        Evidence.FOUND: Presence.PRESENT,
        Evidence.NOT_FOUND: Presence.ABSENT,
        Evidence.CRASH: Presence.PERHAPS_TWICE,
        Evidence.READ: Presence.READ,
    },
    Presence.PERHAPS_TWICE: {
        Evidence.FOUND: Presence.PERHAPS_TWICE,
        Evidence.NOT_FOUND: Presence.DOUBTFUL,
        Evidence.CRASH: Presence.PERHAPS_TWICE,
        Evidence.READ: Presence.READ,
    },
    Presence.READ: {
        Evidence.FOUND: Presence.READ,
        Evidence.NOT_FOUND: Presence.READ,
        Evidence.CRASH: Presence.READ,
    },
}


class Phase(StrEnum):
    """What a run can take."""

    STARTED = auto()
    """Nothing is pushed to it. Its runtime may ask for steers."""
    CHECKING = auto()
    """A recovery that has yet to find a steer of the last process. No newer one may pass that."""
    STEERABLE = auto()
    STEERING = auto()
    """A steer is out, and the next waits until it is acknowledged."""
    UNSTEERABLE = auto()
    STOPPING = auto()
    RETURNED = auto()
    """The runtime has returned. A steer that was still being sent is being cancelled."""
    ENDED = auto()


class Change(StrEnum):
    CHECK = auto()
    OFFER = auto()
    """The runtime offers to be pushed to."""
    STEER = auto()
    ACKNOWLEDGE = auto()
    REFUSE = auto()
    STOP = auto()
    RETURN = auto()
    END = auto()


RUN_LIFE: Mapping[Phase, Mapping[Change, Phase]] = {
    Phase.STARTED: {
        Change.CHECK: Phase.CHECKING,
        Change.OFFER: Phase.STEERABLE,
        Change.REFUSE: Phase.UNSTEERABLE,
        Change.STOP: Phase.STOPPING,
        Change.RETURN: Phase.RETURNED,
    },
    Phase.CHECKING: {
        Change.OFFER: Phase.STEERING,
        Change.ACKNOWLEDGE: Phase.STARTED,
        Change.STOP: Phase.STOPPING,
        Change.RETURN: Phase.RETURNED,
    },
    Phase.STEERABLE: {
        Change.STEER: Phase.STEERING,
        Change.REFUSE: Phase.UNSTEERABLE,
        Change.STOP: Phase.STOPPING,
        Change.RETURN: Phase.RETURNED,
    },
    Phase.STEERING: {
        Change.ACKNOWLEDGE: Phase.STEERABLE,
        Change.REFUSE: Phase.UNSTEERABLE,
        Change.STOP: Phase.STOPPING,
        Change.RETURN: Phase.RETURNED,
    },
    Phase.UNSTEERABLE: {Change.STOP: Phase.STOPPING, Change.RETURN: Phase.RETURNED},
    Phase.STOPPING: {Change.RETURN: Phase.RETURNED},
    Phase.RETURNED: {Change.END: Phase.ENDED},
    Phase.ENDED: {},
}
