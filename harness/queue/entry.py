"""A message, and what has happened to it so far. Both are stored, so fields are only ever added."""

from enum import IntEnum, StrEnum

from msgspec import Struct

from harness.queue.model import Fallback, Priority, Route, State, Via
from harness.queue.settings import Mode


class Kind(StrEnum):
    CHAT = "chat"
    REVIEW = "review"
    COMPACT = "compact"
    RESULT = "result"
    """A subagent's result."""
    SUMMARY = "summary"
    """Stands for the messages that the cap removed. It has no receipt."""


class Result(Struct, frozen=True):
    """Where a subagent's result comes from. Results are ordered by the first three fields."""

    ended_at: float
    created_at: float
    run_id: str
    metadata: str = ""


class Message(Struct, frozen=True, omit_defaults=True):
    """What was submitted. `images` are data URLs."""

    id: str
    text: str
    session: str = ""
    sender: str | None = None
    route: Route | None = None
    images: tuple[str, ...] = ()
    lane: str = "main"
    priority: Priority = Priority.FOREGROUND
    kind: Kind = Kind.CHAT
    result: Result | None = None


class Stage(IntEnum):
    WAITING = 0
    SENDING = 1
    """Named in a delivery that the runtime has not acknowledged."""
    SENT = 2
    ENTERED = 3
    SEEN = 4


class Reason(Struct, frozen=True):
    code: str
    text: str


class Entry(Struct, eq=False, omit_defaults=True):
    message: Message
    order: int = 0
    """Its place in the queue, which it keeps until the model has seen it."""
    mode: Mode = Mode.STEER
    arrived: float = 0
    ceiling_s: float = 0
    direct: bool = False
    """It starts a run at once, with no quiet window."""
    stage: Stage = Stage.WAITING
    delivery: str | None = None
    via: Via | None = None
    fallback: Fallback | None = None
    returned: bool = False
    """It came back from the runtime, so the cap never evicts it."""
    alone: bool = False
    """Its batch was refused as invalid, so it travels alone to find the culprit."""
    kept: bool = False
    """It has waited through a pause, so hitting the same limit again does not fail it."""
    second_pass: bool = False
    """`steer-backlog` has steered with it, and now owes it a run."""
    tries: int = 0
    redelivered: bool = False
    doubted: bool = False
    """It was on its way during a crash, and the model may have read it without leaving a trace."""
    withdrawn: Reason | None = None
    """Its run was told to stop. The outcome waits for what the runtime did with it."""
    in_history: bool = False
    reply: str | None = None
    outcome: State | None = None
    reason: Reason | None = None
    removed: int = 0
    previews: tuple[str, ...] = ()
    """For a summary: how many messages it stands for, and the start of the latest ones."""

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def kind(self) -> Kind:
        return self.message.kind

    @property
    def own_run(self) -> bool:
        """A review or a compaction: it is a run, rather than something that a run reads."""
        return self.message.kind in (Kind.REVIEW, Kind.COMPACT)

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome
        if self.stage is Stage.SEEN or self.second_pass:
            return State.SEEN
        return State.SENT if self.stage >= Stage.SENT else State.QUEUED
