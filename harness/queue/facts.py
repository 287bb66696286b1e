"""All that can happen to a session. `machine.step` takes one of these at a time."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from harness.queue.entry import Entry
from harness.queue.message import Message, Reason
from harness.queue.model import Ending, Fallback, State
from harness.queue.settings import QueueSettings
from harness.queue.work import Activity, Goal, Origin


class Fact(Struct, frozen=True):
    pass


# From people and the host


class Arrived(Fact, frozen=True):
    message: Message
    settings: QueueSettings
    steer_now: bool = False
    """Skip the mode and the quiet window, if the run can be steered at all."""


class Cancel(Fact, frozen=True):
    """Withdraw one message, if it still waits."""

    message_id: str
    by: str | None = None


class Edit(Fact, frozen=True):
    """Change the text of a message, if it is `editable`."""

    message_id: str
    text: str
    by: str | None = None
    role: str | None = None

    def applied_to(self, message: Message) -> Message:
        return replace(message, text=self.text, edited_by=self.by, editor_role=self.role)


class Promote(Fact, frozen=True):
    """Send one message now, if it still waits."""

    message_id: str


class Stop(Fact, frozen=True):
    """Cancel what waits, pause the goal, and end the run and the subagents."""

    background: bool = False
    """Also end the commands that earlier runs left running, listed or not."""
    role: str | None = None
    """Of whoever asks. What that role may not end is spared."""


class Revoked(Fact, frozen=True):
    """Some senders have lost a right. Whatever is not named here goes on."""

    messages: Mapping[str, Reason] = {}
    """By id, the waiting messages that may no longer run."""
    goal: Reason | None = None
    """Why the goal may not go on."""


class Outdated(Fact, frozen=True):
    """The run began with settings that no longer hold. It goes on, but takes in nothing more."""


class SenderBarred(Fact, frozen=True):
    """The sender of the run and the subagents is out of budget or has lost a role, so those end."""

    reason: Reason


class SetGoal(Fact, frozen=True):
    goal: Goal
    origin: Origin


class Resume(Fact, frozen=True):
    """End a pause."""


class ClearLane(Fact, frozen=True):
    lane: str


class CrashedIn(Enum):
    """Which step of resuming a session's work has brought down too many hosts."""

    RECOVERY = auto()
    """What was in progress is not tried again. What waits behind it is kept."""
    LOADING = auto()
    """The messages have not been loaded, so the entries are only stand-ins, and none is kept."""


class Restored(Fact, frozen=True):
    """An earlier process stored these entries, oldest first."""

    entries: Sequence[Entry]
    crashed_in: CrashedIn | None = None
    """If it is given, the work is set aside."""
    runtime_outlives_host: bool = False
    """Work that is set aside may then still be going, and must be stopped there."""


class ShutDown(Fact, frozen=True):
    """Abort the run and start no other. What the model has not seen is kept."""


class Abandon(Fact, frozen=True):
    """The harness is gone and nothing is kept: give every message its outcome now."""


# From the clock and the lanes


class Tick(Fact, frozen=True):
    """Only time has passed."""


class SlotGranted(Fact, frozen=True):
    limit_s: float


# From the runtime, at any time


class ActivityChanged(Fact, frozen=True):
    activity: Activity
    after_stop: bool = False
    """A stop still holds for the turns that the agent begins by itself."""


class LostSight(Fact, frozen=True):
    """Work may be going on that it no longer hears of."""


class GoalChanged(Fact, frozen=True):
    """By the model, another client or the runtime's own rules."""

    goal: Goal


class Spent(Fact, frozen=True):
    tokens: int


# From the runtime, about the active run


class Marked(Fact, frozen=True):
    place: str


class Steerable(Fact, frozen=True):
    """It wants steers pushed to it."""


class AtBoundary(Fact, frozen=True):
    """It asks for the steers that wait."""


class ToolAhead(Fact, frozen=True):
    """A tool is held back for the steers that wait, so their quiet window closes."""


class Accepted(Fact, frozen=True):
    delivery: str


class Refused(Fact, frozen=True):
    delivery: str
    fallback: Fallback


class Invalid(Fact, frozen=True):
    delivery: str
    reason: str
    outcome: State = State.REJECTED
    code: str = "invalid"
    """These two are for the message that is to blame."""


class Entered(Fact, frozen=True):
    delivery: str


class Missing(Fact, frozen=True):
    delivery: str


class Doubtful(Fact, frozen=True):
    delivery: str


class Seen(Fact, frozen=True):
    only: Collection[str] | None = None


class Replied(Fact, frozen=True):
    text: str


class Misbehaved(Fact, frozen=True):
    """It reported something that cannot be used, so its run must fail."""

    reason: Reason


class Returned(Fact, frozen=True):
    ending: Ending
    unix_time: float = 0
    """By which the ending's `resume_at` is read."""
    last_commentary: str = ""
    digest: int | None = None
    """It is equal for runs that said and did the same."""


class Ended(Fact, frozen=True):
    """It has returned, and no task of the run is left."""

    output_faults: Mapping[str, str] = {}
    """By message id, why its answer does not pass its `output_schema`."""
