"""What the mode logic knows of one session. Anyone may read it; only `machine.step` changes it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct

from harness.queue.effects import Effect, Handover, Slot
from harness.queue.entries import Entries
from harness.queue.entry import Entry
from harness.queue.message import Kind, Reason
from harness.queue.model import Ending, Fallback, RunKind, Via
from harness.queue.transitions import RUN_LIFE, UNENTERED_STAGES, Change, Phase, Presence, follow
from harness.queue.work import GOAL_IS_OVER, Work, WorkRecord

_NO_WORK = WorkRecord()


class Reach:
    """Which roles steer which. A run has one role: that of the message which opened it.

    Text of another role enters the run, and another role ends it, only if that role steers it. A
    message that entered and was not seen stays with the run's role, as does its continuation.
    Subagents keep their run's role, and no run of another role starts beside them, since it could
    give them orders. A summary holds the text of one role, and only a run of that role reads it.

    Without roles every role is `None`, and all of this holds by itself.
    """

    def __init__(self, steers: Mapping[str, Collection[str]]) -> None:
        self._steers = steers

    def may_enter(self, role: str | None, run_role: str | None) -> bool:
        if role == run_role:
            return True
        return role is not None and run_role in self._steers.get(role, ())

    def may_enter_all(self, role: str | None) -> bool:
        return all(self.may_enter(role, run_role) for run_role in self._steers)

    def may_speak_as(self, role: str, owner: str | None) -> bool:
        """Whether `role` may enter every run that a message of the role `owner` could enter.

        Steering `owner` is not enough, since `owner` may steer roles that `role` does not.
        """
        if owner is None:
            return False
        return all(self.may_enter(role, each) for each in (owner, *self._steers.get(owner, ())))

    def may_end(self, role: str | None, owner: str | None) -> bool:
        """The host has no role, and may end anything. Anyone may end what has none."""
        return role is None or owner is None or self.may_enter(role, owner)


NO_ROLES = Reach({})


class ActiveRun(Struct):
    id: str
    kind: RunKind
    limit_s: float
    limit_at: float
    opening: str | None = None
    mark: str | None = None
    phase: Phase = Phase.STARTED
    unacknowledged: str | None = None
    """The steer that holds up the next one."""
    lease_at: float = math.inf
    """When that steer is offered again, if it carries subagent results alone."""
    refusal: Fallback | None = None
    """Why it takes no steering. After one refusal it is not tried again."""
    cause: Reason | None = None
    """Why it was told to stop."""
    ending: Ending | None = None
    blocked_s: float = math.inf
    """How long the limit that ended it will last."""
    digest: int | None = None

    def can(self, change: Change) -> bool:
        return change in RUN_LIFE[self.phase]

    def change(self, change: Change) -> None:
        self.phase = follow(RUN_LIFE, self.phase, change)

    def claim(self, entries: Iterable[Entry]) -> None:
        """A message keeps the mark of the run in which it entered the conversation."""
        for entry in entries:
            entry.run, entry.mark = self.id, entry.mark or self.mark


class QueueState:
    def __init__(
        self,
        new_id: Callable[[], str],
        max_chars: int,
        cap: int,
        work: WorkRecord = _NO_WORK,
        reach: Reach = NO_ROLES,
    ) -> None:
        self.new_id = new_id
        self.reach = reach
        self.entries = Entries(new_id, max_chars, cap)
        self.work = Work(work)
        self.run: ActiveRun | None = None
        self.paused: str | None = None
        """Why no run starts until someone tries again."""
        self.resume_at = math.inf
        """When that pause ends by itself."""

        # Two standing orders, which hold until the next step.
        self.timer_at = math.inf
        """When the machine needs a `Tick`."""
        self.slot: Slot | None = None
        """The lane that the next run waits for."""

        self.arrivals = 0
        self.quiet_at = -math.inf
        self.idle_since = -math.inf
        self.skips_window = False
        """The steers that wait skip their quiet window."""
        self.needs_recovery = False
        """Messages or work were left with the runtime, and nobody has checked on them."""
        self.closing = False
        self.effects: list[Effect] = []

    @property
    def idle(self) -> bool:
        """Whether the session has no work. Commands that were left running do not count."""
        if self.run or self.entries or self.needs_recovery:
            return False
        return not (self.work.activity.subagents or self.work.active_goal)

    @property
    def role(self) -> str | None:
        """The role of the latest run, and so of all that it has left going."""
        return self.work.origin.role

    @property
    def role_holds(self) -> bool:
        """Something of the latest run is still going, or is owed a continuation."""
        activity = self.work.activity
        return bool(self.run or self.entries.delivered or activity.subagents or activity.turn)

    def all_in_reach(self, role: str | None) -> bool:
        """Whether that role may end all that goes on or waits."""
        owners = {entry.role for entry in (*self.entries.delivered, *self.entries.undelivered())}
        if self.role_holds:
            owners.add(self.role)
        if self.work.active_goal:
            owners.add(self.work.goal_origin.role)
        return all(self.reach.may_end(role, owner) for owner in owners)

    def hand_over(self, candidates: Iterable[Entry], via: Via) -> Handover:
        """Deliver as many of the candidates to the run as fit."""
        assert self.run
        handover = self.entries.hand_over(candidates, via, self.role)
        self.run.claim(self.entries.delivered.deliveries[handover.delivery.id])
        return handover

    def has_goal_out_of_reach(self, role: str | None) -> bool:
        """Whether there is an unfinished goal that `role` may not end."""
        goal = self.work.goal
        if goal is None or goal.state in GOAL_IS_OVER:
            return False
        return not self.reach.may_end(role, self.work.goal_origin.role)

    def goal_may_go_on(self, objective: str) -> bool:
        """Whether the runtime may start a further turn for it, when the run's own has ended."""
        goal = self.work.active_goal
        if goal is None or goal.objective != objective or self.closing or self.work.owed_stop:
            return False
        if self.work.goal_origin.role != self.role or self.work.origin.plan:
            return False  # Its turn would have this run's permissions.
        if self.run and self.run.refusal is Fallback.PERMISSIONS:
            return False  # Its turn would have this run's outdated settings.
        return not (self.entries.waiting or self.entries.summaries)

    @property
    def can_steer(self) -> bool:
        return bool(self.entries.waiting.steers) and self.entries.room() > 0

    @property
    def window_open(self) -> bool:
        """Nothing but the quiet window holds the waiting steers back."""
        return self.run is not None and self.run.phase is Phase.STEERABLE and self.can_steer

    @property
    def steer_unsent(self) -> bool:
        """A steer is due to be pushed, or has been and is not acknowledged."""
        if self.run and self.run.phase in (Phase.STEERING, Phase.CHECKING):
            return True
        return self.window_open

    @property
    def steer_pending(self) -> bool:
        """Someone's message is on its way into this run, and has not entered the history yet."""
        if any(entry.kind is Kind.CHAT for entry in self.entries.waiting.steers.values()):
            return True
        for entry in self.entries.delivered.unseen.values():
            steers = entry.via is Via.STEER and entry.presence is not Presence.READ
            if steers and entry.kind is Kind.CHAT and entry.stage in UNENTERED_STAGES:
                return True
        return False
