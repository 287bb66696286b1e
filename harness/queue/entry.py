"""A message, and what has happened to it so far. It is stored, so fields are only ever added."""

from msgspec import Struct

from harness.queue.message import Kind, Message, Outcome, Reason
from harness.queue.model import Fallback, State, Via
from harness.queue.settings import Mode
from harness.queue.transitions import (
    MESSAGE_LIFE,
    PRESENCE,
    Evidence,
    Move,
    Presence,
    Stage,
    follow,
)

_IN_HISTORY = (Presence.PRESENT, Presence.PERHAPS_TWICE, Presence.READ)
_DOUBT = "the runtime had been given it and left no record, so it may stand in the history"


class Overflow(Struct, frozen=True):
    """What a summary stands for: how many messages, and the start of the latest ones."""

    count: int
    previews: tuple[str, ...]


class Entry(Struct, eq=False, omit_defaults=True):
    message: Message

    # Fixed at arrival
    order: int = 0
    """Its place in the queue, which it keeps until it is seen or promoted."""
    mode: Mode = Mode.STEER
    opens_via: Via = Via.FOLLOWUP
    """How it would open a run. `START` waits for no quiet window."""
    arrived: float = 0
    max_wait_s: float = 0

    # Its progress
    stage: Stage = Stage.WAITING
    presence: Presence = Presence.ABSENT
    delivery: str | None = None
    tries: int = 0
    continued: bool = False
    """It was left unseen in the history, and a continuation was started for it."""
    pauses: int = 0
    """How many it has waited through. After one, meeting the same limit again does not fail it."""
    withdrawn: Reason | None = None
    """Its run was told to stop. The outcome waits for what the runtime did with it."""
    overflow: Overflow | None = None
    mark: str | None = None
    """Where the run that took it begins in the conversation."""
    taken_out: bool = False
    """Its latest copy was left unanswered, and no later run will find it in the history."""
    was_answered: bool = False
    """It has had an answer as a steer, and `steer-backlog` has sent it again since."""

    # For its receipt
    run: str | None = None
    via: Via | None = None
    fallback: Fallback | None = None
    redelivered: bool = False
    reply: str | None = None
    outcome: Outcome | None = None

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def kind(self) -> Kind:
        return self.message.kind

    @property
    def role(self) -> str | None:
        return self.message.role

    @property
    def runs_alone(self) -> bool:
        """Whether it is a review or a compaction, which is a run rather than input to one."""
        return self.message.kind in (Kind.REVIEW, Kind.COMPACT)

    @property
    def sort_key(self) -> tuple[bool, int]:
        """Sorts the queue. A message that interrupted goes before whatever it spared."""
        return self.mode is not Mode.INTERRUPT, self.order

    @property
    def in_history(self) -> bool:
        return self.presence in _IN_HISTORY and (self.was_answered or not self.taken_out)

    @property
    def can_be_continued(self) -> bool:
        """Whether a run with no input would find it in the history, unseen."""
        return self.stage is Stage.ENTERED and not (self.runs_alone or self.taken_out)

    @property
    def state(self) -> State:
        """What its receipt says."""
        if self.outcome:
            return self.outcome.state
        if self.stage is Stage.SEEN or self.presence is Presence.READ:
            return State.SEEN
        if self.stage is Stage.SENT or self.stage is Stage.ENTERED:
            return State.SENT
        return State.QUEUED

    def can(self, move: Move) -> bool:
        return move in MESSAGE_LIFE[self.stage]

    def move(self, move: Move) -> None:
        self.stage = follow(MESSAGE_LIFE, self.stage, move)

    def learn(self, evidence: Evidence) -> None:
        self.presence = follow(PRESENCE, self.presence, evidence)

    def settle(self, outcome: Outcome) -> None:
        """`cancelled` and `rejected` promise that the model never reads the message."""
        self.move(Move.SETTLE)
        self.outcome = outcome
        if outcome.state not in (State.CANCELLED, State.REJECTED):
            return
        if self.presence in _IN_HISTORY or self.taken_out:
            self.outcome = Outcome(State.INTERRUPTED, outcome.reason)
        elif self.presence is Presence.DOUBTFUL:
            assert outcome.reason
            reason = Reason(outcome.reason.code, f"{outcome.reason.text}; {_DOUBT}")
            self.outcome = Outcome(State.INTERRUPTED, reason)


def settled(message: Message, outcome: Outcome, reply: str | None = None) -> Entry:
    """The entry of a message that never joins a queue, such as a command."""
    entry = Entry(message, reply=reply)
    entry.settle(outcome)
    return entry
