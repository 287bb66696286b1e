"""All that is known about a family: a session's thread, its subagents, its goal and its commands.

Codex has no atomic stop. An interrupt ends one turn of one thread. It leaves the thread's commands
running, its goal active, and its subagents at work, and any of those can start more. A connection
can also drop while all of it goes on. So one `Family` holds the whole picture, by these rules:

- **One writer.** A family changes only in `step.step(family, observation, now)`, which is pure. It
  returns facts for the harness and requests for Codex. `owner.Owner` is its one caller, carries out
  the requests, and feeds their answers back as observations.
- **What is wanted is a value.** It is a turn for the run, a goal that is held, or a `Scope` that
  must be quiet. A stop, `/stop all`, a change of role, the release of an idle thread and a move to
  another host differ only in their scope.
- **It is level-triggered.** After every observation, the step compares what is wanted with what is
  known, and asks for whatever is still missing. A request that was lost is therefore simply made
  again. Input is never repeated. Nor, on one connection, is an interrupt that Codex may have taken.
- **One resync.** Frames keep the family up to date. After any time without them, such as a first
  load, a reconnection or a restart of the host, a `Snapshot` does.
- **A stop ends at a fixed point**: when a snapshot that was taken after the last known work had
  ended shows nothing new. A subagent that has been given a task counts as work from then on,
  since a snapshot shows it as idle until Codex has prepared its turn.

This module holds the data alone: the state, the observations and the requests.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import TypeAlias

from msgspec import Struct, field

from harness.queue.model import Delivery, Ending, RunKind
from harness.queue.work import Activity, BackgroundCommand, Goal, GoalState, Subagent
from harness.runtimes.codex.family.items import Deliveries
from harness.runtimes.codex.family.turn import TurnTracker, begins_turn
from harness.runtimes.codex.records import Bookmark
from harness.runtimes.codex.stored_turns import History
from harness.runtimes.facts import Fact
from harness.runtimes.setup import Setup
from protocol import CodexError, messages

_MAX_ENDED_COMMANDS = 64
_MAX_UNCLAIMED_TURNS = 16
_MAX_UNCLAIMED_FRAMES = 100_000


# The state


class Life(Enum):
    IDLE = auto()
    EXPECTED = auto()
    """Its goal, or a task from another thread, brings a turn that Codex has not announced yet."""
    RUNNING = auto()


class CommandState(Enum):
    AWAITING_APPROVAL = auto()
    """It has no process, and never gets one if its turn is interrupted."""
    STARTING = auto()
    """Codex has announced it, and may not list or end it yet."""
    LISTED = auto()
    BACKGROUND = auto()
    """An earlier run left it running on purpose, as a development server. `/stop` spares it."""


class Command(Struct):
    text: str
    state: CommandState
    since: float
    turn_id: str | None = None


class Member(Struct):
    """One loaded thread: the session's own, one that it had before `/new`, or a subagent's."""

    id: str
    root: str
    parent: str | None = None
    """`None` for a root."""
    task: str = ""
    model: str | None = None
    is_subscribed: bool = False
    """This connection hears its turns and items."""
    life: Life = Life.IDLE
    life_changed_at_tick: int = 0
    turn_id: str = ""
    """Empty if it was found running. Codex takes that to mean whichever turn runs."""
    deadline: float | None = None
    """When an expected turn is given up on, or when an interrupted one must have ended."""
    may_have_next_task: bool = False
    """It got a message in mid-turn. An unread task starts a turn, even after an interrupt."""
    goal: Goal | None = None
    """As Codex last showed it."""
    commands: dict[str, Command] = {}
    """By item id."""
    ended_commands: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_ENDED_COMMANDS))
    """A snapshot can be older than the frame that told of a command's end."""
    needs_cleaning: bool = False
    """Something may have started since Codex was last asked to end this thread's commands."""
    open_edits: dict[str, messages.Item] = {}
    """A subagent's request to approve an edit names only the item, which has the diff."""
    setup: Setup | None = None
    """What a root was last made ready for."""
    idle_since: float | None = None
    """Set while a root is ready for a run, and has none."""

    @property
    def is_subagent(self) -> bool:
        return self.parent is not None

    @property
    def active_goal(self) -> Goal | None:
        if self.goal and self.goal.state is GoalState.ACTIVE:
            return self.goal
        return None


class GoalChange(Enum):
    """What we have done to the session's goal in Codex, and not yet seen the end of."""

    NONE = auto()
    ACTIVATING = auto()
    """Until Codex confirms that, all else that it says about the goal is about the past."""
    PAUSED_IN_MID_TURN = auto()
    """The pause may have come too late to prevent the next turn. `ProbeForTurn` finds out."""


class Scope(Struct, frozen=True):
    """What must be quiet. The turn of a run that is stopped, with its commands, always must.

    A stop adds the subagents, and `/stop all` the background commands too, as does a change of
    role. New settings and the release of an idle thread end only the background commands. A turn
    that is found running at a load is ended alone. A move to another host ends everything but
    another client's turn.
    """

    subagents: bool = False
    """Their turns, goals and commands."""
    other_turn: bool = False
    """The thread's goal, and any turn that no run follows, with that turn's commands."""
    background: tuple[str, ...] = ()
    """The roots whose commands all end, with those of their idle subagents."""


STOP = Scope(subagents=True)


class StopIgnored(Exception):
    """Something did not end when Codex was told to end it."""


class Stop(Struct):
    """The progress of making a scope quiet."""

    scope: Scope
    began_at: float
    checked_at: float
    """When `EndCommands` or `TakeSnapshot` was last answered. Polling waits a moment from then."""
    busy_at_tick: int
    """The last step at which something in the scope was known to be going."""
    is_done: bool = False
    failure: StopIgnored | None = None
    subagents: set[str] = set()
    commands: dict[str, BackgroundCommand] = {}
    """The subagents and the background commands that it has set out to end."""


class _UnclaimedTurn(Struct):
    ids: set[str]
    """A review has two."""
    frames: list[messages.ThreadEvent] = []
    has_ended: bool = False


class UnclaimedTurns:
    """Keeps the frames of the thread's turns until a run follows them.

    A turn can begin at any moment, for a goal or for another client. Its run is made a moment
    later, and must not miss what was said meanwhile. Our own turn waits here until it is named.
    """

    __slots__ = ("_turns",)

    def __init__(self) -> None:
        self._turns: list[_UnclaimedTurn] = []

    def __bool__(self) -> bool:
        return bool(self._turns)

    @property
    def running(self) -> bool:
        return bool(self._turns) and not self._turns[-1].has_ended

    def has(self, turn_id: object) -> bool:
        return any(turn_id in turn.ids for turn in self._turns)

    def oldest_id(self) -> str | None:
        return next((begins_turn(turn.frames[0]) for turn in self._turns), None)

    def oldest(self) -> list[messages.ThreadEvent]:
        return list(self._turns[0].frames)

    def newest(self) -> list[messages.ThreadEvent]:
        return list(self._turns[-1].frames)

    def hear(self, event: messages.ThreadEvent) -> None:
        begun = begins_turn(event)
        if begun and not self.running:
            self._turns = [*self._turns, _UnclaimedTurn({begun})][-_MAX_UNCLAIMED_TURNS:]
        if not self.running:
            return
        turn = self._turns[-1]
        if begun:
            turn.ids.add(begun)
        turn.has_ended = isinstance(event, messages.TurnCompleted)
        if turn.has_ended or len(turn.frames) < _MAX_UNCLAIMED_FRAMES:
            turn.frames.append(event)

    def put_first(self, frames: Iterable[messages.ThreadEvent]) -> None:
        """Add a turn that began before all that wait here. Frames after its end are left out."""
        later, self._turns = self._turns, []
        for event in frames:
            self.hear(event)
            if not self.running:
                break
        self._turns += later

    def claim(self, turn_id: str) -> None:
        """A run follows this turn. Any before it are over, and too old to be reported now."""
        while self._turns:
            if turn_id in self._turns.pop(0).ids:
                return

    def drop_ended(self, reported: Collection[str]) -> None:
        """Forget the ended turns up to the last that has been reported from the stored history."""
        while any(turn.has_ended and not turn.ids.isdisjoint(reported) for turn in self._turns):
            self._turns.pop(0)

    def clear(self) -> None:
        self._turns.clear()


class Family:
    def __init__(self, *, is_remote: bool, interrupt_timeout_s: float) -> None:
        self.is_remote = is_remote
        """A remote Codex goes on without a connection. A local one ends with it."""
        self.interrupt_timeout_s = interrupt_timeout_s
        self.tick = 0
        """Counts the steps, and so orders a snapshot against the frames around it."""

        # What is known
        self.members: dict[str, Member] = {}
        self.root: Member | None = None
        """The thread that the session works in now."""
        self.unclaimed = UnclaimedTurns()
        self.needs_recovery = False
        """Work may go on that we no longer hear, and the harness has not been told yet."""
        self.lost_turn: str | None = None
        """A turn that no run had followed, and whose frames went with the connection."""
        self.detached: Sequence[BackgroundCommand] = ()
        """Commands that Codex does not know of, while the stop that has found them ends them."""
        self.snapshot_tick = 0
        self.recheck_at: float | None = None
        """When Codex will have listed every command that began while we could not hear it."""

        # What is wanted
        self.has_run = False
        self.turn: TurnTracker | None = None
        """The run's. A run of the kind `stop` has none."""
        self.held_goal: str | None = None
        """The objective of a goal that must start no further turn."""
        self.stop: Stop | None = None

        # What has been asked and told
        self.goal_change = GoalChange.NONE
        self.asked: dict[Request, float] = {}
        """No request is made again before its time here, which is infinite while it is open."""
        self.published = Activity()
        """What `activity` gave at the end of the last step."""
        self.reports: list[Report] = []
        self.requests: list[Request] = []

    @property
    def roots(self) -> tuple[str, ...]:
        return tuple(each.id for each in self.members.values() if not each.is_subagent)

    @property
    def may_answer(self) -> bool:
        """Whether a turn may come, or has, that no run has followed."""
        has_goal = self.root is not None and self.root.active_goal is not None
        return has_goal or bool(self.lost_turn or self.unclaimed)

    @property
    def shown_goal(self) -> Goal | None:
        """The session's goal as Codex has it, unless a request to change that is open."""
        if self.root is None or self.goal_change is GoalChange.ACTIVATING:
            return None
        return self.root.goal

    def under(self, root: str) -> list[Member]:
        """The root and its subagents."""
        return [each for each in self.members.values() if each.root == root]

    def activity(self, root: str | None = None) -> Activity:
        """What goes on outside the run: under one root, or in all."""
        subagents, commands = [], []
        for member in self.members.values():
            if root not in (None, member.root):
                continue
            if member.is_subagent and member.life is not Life.IDLE:
                subagents.append(Subagent(member.id, member.task))
            else:
                commands += background_commands(member)
        # During a run, an unclaimed turn may yet prove to be that run's own.
        has_turn = not self.has_run and bool(self.unclaimed)
        return Activity(has_turn, tuple(subagents), (*commands, *self.detached))


def background_commands(member: Member) -> list[BackgroundCommand]:
    """Those that have outlived their turn, for a root or a subagent that is idle."""
    if member.is_subagent:
        return [BackgroundCommand(id, it.text, member.id) for id, it in member.commands.items()]
    return [
        BackgroundCommand(id, command.text)
        for id, command in member.commands.items()
        if command.state is CommandState.BACKGROUND
    ]


# Requests: what the step asks the owner to do


class StartTurn(Struct, frozen=True):
    """Start the run's turn, review or compaction. The answer is its id, if Codex gives one."""


class ActivateGoal(Struct, frozen=True):
    thread: str
    objective: str
    token_budget: int | None


class WatchGoal(Struct, frozen=True):
    """This is answered when the harness wants the goal held."""

    objective: str


class PauseGoal(Struct, frozen=True):
    """The answer is the goal as Codex has it afterwards."""

    thread: str


class ProbeForTurn(Struct, frozen=True):
    """The answer is the id of the thread's turn, even if Codex has not announced it."""

    thread: str


class Interrupt(Struct, frozen=True):
    thread: str
    turn_id: str


class EndCommands(Struct, frozen=True):
    thread: str
    spared: frozenset[str]


class TakeSnapshot(Struct, frozen=True):
    """The owner reports the `Snapshot` before it answers."""


class Wait(Struct, frozen=True):
    until: float


Request: TypeAlias = (
    StartTurn
    | ActivateGoal
    | WatchGoal
    | PauseGoal
    | ProbeForTurn
    | Interrupt
    | EndCommands
    | TakeSnapshot
    | Wait
)


# Reports: what the step has for the harness. A `Goal` is one that somebody else has changed.


class WorkEnded(Struct, frozen=True):
    """What was left running has ended, though nobody in the session asked for that."""

    why: str
    commands: Sequence[BackgroundCommand]
    subagents: int = 0


class LostSight(Struct, frozen=True):
    """Work may be going on that we no longer hear, so the harness must start a recovery."""


Report: TypeAlias = Fact | Activity | Goal | WorkEnded | LostSight


# Observations from Codex, beside its frames


class Connected(Struct, frozen=True):
    pass


class ConnectionLost(Struct, frozen=True):
    cause: CodexError


class Answered(Struct, frozen=True):
    request: Request
    result: str | Goal | None = None


class Failed(Struct, frozen=True):
    request: Request
    error: CodexError


class SubagentFound(Struct, frozen=True):
    thread: str
    parent: str
    task: str
    model: str | None
    is_subscribed: bool
    """Codex subscribes a connection to each subagent that is born while it is open."""


class LeftThreadFound(Struct, frozen=True):
    """A thread that the session had before `/new` is still loaded."""

    thread: str


class ThreadSnapshot(Struct, frozen=True):
    status: str | None
    """`active`, `notLoaded` or another of Codex's words, or `None` if it was not asked."""
    commands: Mapping[str, str] | None
    """The text of each that is running, by item id, or `None` if Codex would not list them."""
    turn_id: str = ""


class Snapshot(Struct, frozen=True):
    threads: Mapping[str, ThreadSnapshot]
    began_at: float
    began_at_tick: int
    is_between_runs: bool
    """A root's commands that we do not know of are then those of earlier runs."""


class Subscribed(Struct, frozen=True):
    """The session's thread has been started or resumed."""

    missed_work: bool
    """It may have worked unheard, so it or a subagent may have a command that is not listed yet."""


class Unsubscribed(Struct, frozen=True):
    """The session's thread is about to be loaded afresh, which ends any turn that is going."""


class GoalFound(Struct, frozen=True):
    """The goal that Codex has stored, beside the one that the session has."""

    stored: Goal | None
    wanted: Goal | None = None
    has_begun: bool = False
    """Codex has worked on the session's goal, so that is no new one in the words of the last."""


class EarlierTurnsFound(Struct, frozen=True):
    history: History
    newest: str | None


class HistoryRead(Struct, frozen=True):
    """What Codex has stored of the time in which the run's turn went unheard."""

    history: History
    deliveries: Deliveries
    running: messages.Turn | None
    unnamed: str | None
    """The newest turn that has ended, if that may be the run's own without a delivery's id."""
    reason: str
    """Why the turn went unheard. It stands as the ending's, if the turn was cut short."""
    background: Collection[str] = ()
    """The ids of the commands that earlier runs had left running when the turn began."""


class ToolRequested(Struct, frozen=True):
    """The model of the run's turn calls a tool, which Codex may give no item for."""

    call_id: str
    is_question: bool = False


class ToolSkipped(Struct, frozen=True):
    call_id: str


class CommandApproved(Struct, frozen=True):
    thread: str
    turn_id: str | None
    call_id: str
    text: str


class DetachedFound(Struct, frozen=True):
    commands: Sequence[BackgroundCommand]


# Observations from the harness and the runner


class RunBegan(Struct, frozen=True):
    kind: RunKind
    opening: Delivery | None
    pending: Sequence[str]


class RunStopping(Struct, frozen=True):
    pass


class RunEnded(Struct, frozen=True):
    ending: Ending | None
    """`None` if the run was cancelled."""


class UseThread(Struct, frozen=True):
    thread: str


class ThreadReady(Struct, frozen=True):
    setup: Setup


class ThreadIdle(Struct, frozen=True):
    pass


class ForgetThread(Struct, frozen=True):
    """It is no longer loaded, or no longer ours. A root takes its subagents with it."""

    thread: str


class KeepBookmark(Struct, frozen=True):
    stored: Bookmark | None


class Attach(Struct, frozen=True):
    """The run's turn hears the thread from now on, on a connection that may be a new one."""


class Detach(Struct, frozen=True):
    pass


class BeginTurn(Struct, frozen=True):
    goal: Goal | None
    """An `agent` run that finds no turn to follow starts one for this."""


class SteerQueued(Struct, frozen=True):
    delivery: Delivery


class SteerSent(Struct, frozen=True):
    delivery: Delivery


class GiveUp(Struct, frozen=True):
    """No connection can tell any more about the run's turn."""

    ending: Ending


class WantQuiet(Struct, frozen=True):
    scope: Scope | None


Observation: TypeAlias = (
    messages.ThreadEvent
    | Connected
    | ConnectionLost
    | Answered
    | Failed
    | SubagentFound
    | LeftThreadFound
    | Snapshot
    | Subscribed
    | Unsubscribed
    | GoalFound
    | EarlierTurnsFound
    | HistoryRead
    | ToolRequested
    | ToolSkipped
    | CommandApproved
    | DetachedFound
    | RunBegan
    | RunStopping
    | RunEnded
    | UseThread
    | ThreadReady
    | ThreadIdle
    | ForgetThread
    | KeepBookmark
    | Attach
    | Detach
    | BeginTurn
    | SteerQueued
    | SteerSent
    | GiveUp
    | WantQuiet
)
