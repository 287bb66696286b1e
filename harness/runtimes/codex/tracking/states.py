"""The life of a turn, as one run sees it through one connection after another.

A step of ours that the table does not list is a bug, and raises. What Codex sends is never illegal:
it may repeat itself or come late, so a sign that the table does not list changes nothing.
"""

from enum import Enum, auto


class TurnState(Enum):
    DETACHED = auto()
    """No connection is heard."""
    LISTENING = auto()
    """The thread is heard, but none of its turns is known to be ours."""
    STARTING = auto()
    """We have asked for a turn, and do not know its id yet."""
    NAMED = auto()
    """Codex has accepted the turn. It has not begun, so a steer would be refused."""
    BEGUN = auto()
    """It takes steers. Its opening message may not be stored yet."""
    RUNNING = auto()
    PICKED_UP = auto()
    """It was found running after a lost connection or a restart of the host."""
    PICKED_UP_SILENT = auto()
    """The same, without any output of the model yet: it may be someone else's compaction."""
    ENDED = auto()
    """Its ending is known. Its commands may still be running."""
    IN_DOUBT = auto()
    """This connection will not tell how it ends. The stored history will."""


class Step(Enum):
    """What we do, or conclude."""

    ATTACH = auto()
    DETACH = auto()
    START = auto()
    NAME = auto()
    FIND_RUNNING = auto()
    FIND_SILENT = auto()
    END = auto()
    DOUBT = auto()


class Sign(Enum):
    """What a frame shows about the turn."""

    BEGAN = auto()
    STORED_ITEM = auto()
    STORED_OUTPUT = auto()


class IllegalStep(Exception):
    """The tracker was driven in an order that cannot happen."""


_WAYS_OUT = {
    Step.END: TurnState.ENDED,
    Step.DOUBT: TurnState.IN_DOUBT,
    Step.DETACH: TurnState.DETACHED,
}

TRANSITIONS: dict[TurnState, dict[Step, TurnState]] = {
    TurnState.DETACHED: {Step.ATTACH: TurnState.LISTENING, Step.END: TurnState.ENDED},
    TurnState.LISTENING: {
        Step.START: TurnState.STARTING,
        Step.FIND_RUNNING: TurnState.PICKED_UP,
        Step.FIND_SILENT: TurnState.PICKED_UP_SILENT,
        Step.END: TurnState.ENDED,
        Step.DETACH: TurnState.DETACHED,
    },
    TurnState.STARTING: {Step.NAME: TurnState.NAMED, **_WAYS_OUT},
    TurnState.NAMED: _WAYS_OUT,
    TurnState.BEGUN: _WAYS_OUT,
    TurnState.RUNNING: _WAYS_OUT,
    TurnState.PICKED_UP: _WAYS_OUT,
    TurnState.PICKED_UP_SILENT: _WAYS_OUT,
    # An ending and a closed connection race each other. Whichever came first stands.
    TurnState.ENDED: {
        Step.END: TurnState.ENDED,
        Step.DOUBT: TurnState.ENDED,
        Step.DETACH: TurnState.DETACHED,
    },
    TurnState.IN_DOUBT: {
        Step.NAME: TurnState.IN_DOUBT,
        Step.END: TurnState.IN_DOUBT,
        Step.DOUBT: TurnState.IN_DOUBT,
        Step.DETACH: TurnState.DETACHED,
    },
}

SIGN_TRANSITIONS: dict[tuple[TurnState, Sign], TurnState] = {
    (TurnState.NAMED, Sign.BEGAN): TurnState.BEGUN,
    (TurnState.NAMED, Sign.STORED_ITEM): TurnState.RUNNING,
    (TurnState.NAMED, Sign.STORED_OUTPUT): TurnState.RUNNING,
    (TurnState.BEGUN, Sign.STORED_ITEM): TurnState.RUNNING,
    (TurnState.BEGUN, Sign.STORED_OUTPUT): TurnState.RUNNING,
    (TurnState.PICKED_UP_SILENT, Sign.STORED_OUTPUT): TurnState.PICKED_UP,
}

PICKED_UP = (TurnState.PICKED_UP, TurnState.PICKED_UP_SILENT)
UNDER_WAY = (TurnState.RUNNING, *PICKED_UP)
STEERABLE = (TurnState.BEGUN, *UNDER_WAY)


def after_step(state: TurnState, step: Step) -> TurnState:
    if step not in TRANSITIONS[state]:
        raise IllegalStep(f"a turn that is {state.name} cannot {step.name}")
    return TRANSITIONS[state][step]


def after_sign(state: TurnState, sign: Sign) -> TurnState:
    return SIGN_TRANSITIONS.get((state, sign), state)
