"""The owner of one session's queue.

Every change goes through `Session.apply`. It feeds a fact to the state machine, carries out every
effect, and brings the session's timer and its slot in a lane up to date. It never awaits, so no
other task sees the session half changed, and all that one fact changes is committed together.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from msgspec.structs import replace

from harness import events
from harness.errors import ConfigError
from harness.quarantine import Quarantine
from harness.queue import effects, facts, machine
from harness.queue.effects import Effect
from harness.queue.message import Kind, Reason
from harness.queue.model import RunKind, State
from harness.queue.settings import HostSettings
from harness.queue.state import QueueState
from harness.queue.work import Origin, origin_of
from harness.runtimes import OwnWork
from harness.runtimes.contract import abilities_of
from harness.runtimes.host_calls import HostCalls
from harness.sessions.approvals import Approvals
from harness.sessions.budgets import Budgets
from harness.sessions.crash_guard import CrashGuard
from harness.sessions.job import Job, Report
from harness.sessions.journal import SessionJournal
from harness.sessions.lanes import Lanes, Ticket
from harness.sessions.run import LiveRun, is_continuation
from harness.sessions.shell import Shell
from harness.sessions.tasks import SessionTasks, Timer
from harness.sessions.workspace import Workspace
from harness.store.records import Choices
from harness.store.undone import UndoneConversations
from harness.team import Plan, Team
from harness.validation.validator import Validator
from harness.workspaces.files import Uploads

if TYPE_CHECKING:
    from harness.workspaces.worktrees import Worktrees


_CANNOT_TAKE_OUT = (
    "A message was left unanswered, and this agent cannot take it out of the conversation. So that "
    "no other role's run acts on it, the session goes on without its earlier context."
)
_ROLE_LOST = Reason("revoked", "the sender's rights have changed since it was sent")
_CONTEXT_LOST = (
    "The profile has another runtime, so the session goes on without its earlier context."
)


@dataclass(frozen=True, kw_only=True)
class Services:
    """What all the sessions of a host share."""

    team: Team
    settings: HostSettings
    lanes: Lanes
    quarantine: Quarantine
    uploads: Uploads
    worktrees: "Worktrees | None"
    undone: UndoneConversations | None
    """Only with several hosts."""
    shell: Shell
    budgets: Budgets
    host_calls: HostCalls
    validator: Validator
    approval_timeout_s: float


class Session:
    """One session's queue, with its run, its approvals and its slot in a lane."""

    def __init__(
        self,
        journal: SessionJournal,
        services: Services,
        tasks: SessionTasks,
        *,
        own_work: Callable[[Origin], OwnWork],
        on_change: Callable[["Session"], None],
        on_usage: Callable[[Origin, events.Usage], None],
    ) -> None:
        team, record = services.team, journal.record
        cap = services.settings.resolve(None, record.override).cap
        self.key = journal.key
        self.queue = QueueState(_new_id, team.max_input_chars, cap, record.work, team.roles.reach)
        """Anyone may read it. Only `apply` changes it."""
        self.journal = journal
        self.team = team
        self.budgets = services.budgets
        self.approvals = Approvals(journal, team.roles, services.approval_timeout_s)
        self.workspace = Workspace(journal, self.queue, team, services.worktrees, services.shell)
        self.undone = services.undone
        self.run: LiveRun | None = None
        self.ticket: Ticket | None = None
        self._services = services
        self._lanes = services.lanes
        self._tasks = tasks
        self._own_work = own_work
        self._on_change = on_change
        self._on_usage = on_usage
        self._timer = Timer(tasks)
        self._crash_guard = CrashGuard(journal, services.quarantine, Timer(tasks))

    def apply(self, fact: facts.Fact, not_before: float = -math.inf) -> list[Effect]:
        """Take in a fact, carry out its effects, and return them.

        A timer gives its deadline as `not_before`, since a sleep can end a moment early.
        """
        now = max(anyio.current_time(), not_before)
        done = self._step(fact, now)
        if isinstance(fact, facts.Restored | facts.Refused | facts.Ended):
            # These bring messages back, which were out of reach when a right was taken away.
            revoked = self.revoked()
            if revoked.messages or revoked.goal:
                self._step(revoked, now)
        if self.run is None:
            ticket = self._hold_ticket(now)
            if not (ticket and ticket.granted):
                self._crash_guard.withdraw()
            elif self._may_start(ticket, fact):
                self._step(facts.SlotGranted(self._lanes.timeout_s(ticket.slot.lane)), now)
        self._timer.set(self.queue.timer_at, self._tick)
        if self.run:
            self.run.queue_changed.notify()
        if self.approvals and self.queue.steer_pending:
            self.approvals.skip_for_steer()
        self._on_change(self)
        return done

    @property
    def idle(self) -> bool:
        """Whether it has no work, in its queue or as a job."""
        return self.queue.idle and self.workspace.job is None

    def require_quiet(self) -> None:
        """Raise `ConfigError` if something of the agent's could write in the session's files."""
        if not self.queue.idle:
            raise ConfigError("the session has work; wait for it, or stop it")
        if self.queue.work.activity.background:
            # It could swap a folder for a link while git writes there, outside any sandbox.
            raise ConfigError(
                "a command that was left running could still write; end it with /stop all"
            )

    def start_job(self, job: Job[Report]) -> Job[Report]:
        """Raises `ConfigError` if another is going."""
        if self.workspace.job:
            command = self.workspace.job.command
            raise ConfigError(f"the session's {command} is still going; wait for it, or stop it")
        self.workspace.job = job
        self._tasks.start(self._do_job, job)
        self._on_change(self)
        return job

    async def _do_job(self, job: Job[Any]) -> None:
        try:
            await job.execute(self.journal)
        finally:
            self.workspace.job = None
            job.over.set()
            self._on_change(self)

    def note_stop(self) -> None:
        """It is stored, since an idle session leaves memory while its agent's process lives on."""
        record = self.journal.record
        runtime = self.team.holder(record)
        if record.thread and runtime and abilities_of(runtime).starts_turns:
            self.journal.update(stopped=True)

    def refusal(self, origin: Origin) -> Reason | None:
        """Why that sender can have no work done now."""
        if self.team.has_lost_role(origin):
            return _ROLE_LOST
        return self.budgets.refusal(origin)

    def stop_overspending(self, payer: Origin) -> None:
        """End the run and the subagents, if `payer` is over budget."""
        reason, subagents = self.budgets.refusal(payer), self.queue.work.activity.subagents
        if reason is None or not (self.run or subagents):
            return
        if self.run and not subagents and self.run.spare_if_finishing():
            self.apply(facts.Outdated())  # A steer would cost another call.
        else:
            self.apply(facts.SenderBarred(reason))

    def withdraw_revoked(self) -> None:
        """Withdraw what would be refused now, and end the work of a sender who lost their role."""
        self.apply(self.revoked())
        work = self.queue.work
        if (self.run or work.activity.subagents) and self.team.has_lost_role(work.origin):
            self.apply(facts.SenderBarred(_ROLE_LOST))

    def revoked(self) -> facts.Revoked:
        """Find the work that was accepted, and would be refused now."""
        messages = {}
        for entry in self.queue.entries.waiting:
            message = entry.message
            editor = Origin(message.edited_by, message.route, role=message.editor_role)
            if reason := self.refusal(origin_of(message)):
                messages[message.id] = reason
            elif message.edited_by and self.team.has_lost_role(editor):
                messages[message.id] = _ROLE_LOST
        work, goal = self.queue.work, None
        if work.active_goal:
            goal = self.refusal(work.goal_origin)
        return facts.Revoked(messages, goal)

    def run_plan_now(self) -> Plan | None:
        """The plan that the run's profile and role would give now, if there is one."""
        if self.run is None:
            return None
        try:
            return self.team.plan(Choices(by_host=self.run.profile), self.run.origin.role)
        except ConfigError:
            return None

    @property
    def ahead_in_lane(self) -> int | None:
        if self.ticket is None or self.ticket.granted:
            return None
        return self._lanes.ahead_of(self.ticket)

    def _may_start(self, ticket: Ticket, fact: facts.Fact) -> bool:
        """Work that the runtime has begun waits for no suspect, nor does someone's stop.

        That holds also for what is left of a stop when its first run has ended.
        """
        is_owed = self.queue.work.owed_stop is not None
        if is_owed and ticket.slot.at_once and isinstance(fact, facts.Restored):
            self._crash_guard.start_now()
            return True
        is_stopped = is_owed and isinstance(fact, facts.Stop | facts.Ended)
        if ticket.slot.at_once and (is_stopped or not self.queue.needs_recovery):
            self._crash_guard.withdraw()
            return True
        return self._crash_guard.may_start(self._slot_freed)

    def _step(self, fact: facts.Fact, now: float) -> list[Effect]:
        produced = machine.step(self.queue, fact, now)
        for effect in produced:
            self._carry_out(effect)
        return produced

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case effects.Record():
                self.journal.record_entry(effect.entry)
            case effects.SaveWork():
                self.journal.update(work=effect.record)
            case effects.TakeOut():
                self.journal.set_unanswered(self.journal.unanswered + effect.deliveries)
            case effects.StartRun():
                self._start_run(effect)
            case effects.EndRun():
                self._end_run(effect)
            case effects.PostReply():
                self._post_reply(effect)
            case effects.Steer():
                assert self.run
                self._announce(effect.handover)
                self.run.push(effect.handover.delivery)
            case effects.Hand():
                self._announce(effect.handover)
            case effects.Interrupt():
                assert self.run
                self.run.interrupt()
                self.note_stop()
            case effects.ShowActivity(activity):
                self.journal.emit(
                    events.ActivityChanged(
                        subagents=activity.subagents, background=activity.background
                    )
                )
            case effects.Notify():
                self.journal.emit(
                    events.Notice(code=effect.code, text=effect.text, routes=effect.routes)
                )

    def _start_run(self, start: effects.StartRun) -> None:
        journal, ticket = self.journal, self.ticket
        assert ticket
        # Work that is going already is in the old conversation.
        under_way = start.kind is RunKind.RECOVER or ticket.slot.at_once
        if journal.record.stopped and not under_way:
            journal.update(stopped=False)
        if journal.record.fresh and not under_way:
            journal.start_conversation()
        self.run = LiveRun(
            start,
            plan=self._plan(start, under_way),
            under_way=under_way,
            workspace=self.workspace,
            lane_is_wanted=partial(self._lanes.is_wanted, ticket.slot.lane),
            own_work=self._own_work(start.origin),
            queue=self.queue,
            apply=self.apply,
            journal=journal,
            approvals=self.approvals,
            host_calls=self._services.host_calls,
            validator=self._services.validator,
            uploads=self._services.uploads,
            budgets=self.budgets,
            on_usage=partial(self._on_usage, start.origin),
        )
        if not under_way or start.kind is RunKind.RECOVER:
            self.approvals.begin_run(journal.record.choices.profile)
        ticket.on_wanted = self.run.queue_changed.notify
        journal.update(run=self.run.id)
        self._crash_guard.run_started(start.kind)
        runtime = self.team.holder(journal.record) or self.team.runtime
        journal.run_started(start.kind, abilities_of(runtime).provider_name)
        if start.opening:
            self._announce(start.opening)
        self._tasks.start(self.run.execute)

    def _plan(self, start: effects.StartRun, under_way: bool) -> Plan | ConfigError:
        role, record = start.origin.role, self.journal.record
        try:
            if under_way:
                plan = self.team.plan_work_under_way(record, role)
            elif start.kind is RunKind.TURN and start.opening is None:
                plan = self.team.plan_continuation(record, role)
            else:
                plan = self._plan_new_run(role)
            if self.queue.has_goal_out_of_reach(role):
                plan = _without_goal_tools(plan)
            if start.origin.plan:
                return _in_plan_mode(plan)
            return plan
        except ConfigError as error:
            return error

    def _plan_new_run(self, role: str | None) -> Plan:
        """Also brings the session's record into line with the plan. Raises `ConfigError`."""
        journal, team = self.journal, self.team
        record = journal.record
        plan = team.plan(record.choices, role)
        if plan.runtime is not team.holder(record) and record.thread and not record.fresh:
            routes = record.work.origin.routes
            journal.emit(events.Notice(code="context_lost", text=_CONTEXT_LOST, routes=routes))
            journal.start_conversation()
        if journal.unanswered and not (
            abilities_of(plan.runtime).can_take_out or is_continuation(self.queue)
        ):
            routes = record.work.origin.routes
            journal.emit(events.Notice(code="context_lost", text=_CANNOT_TAKE_OUT, routes=routes))
            journal.start_conversation()
        if record.checkpoints and not plan.worktree:
            journal.update(checkpoints=())  # No undo could take this run's files back.
        if record.held_by != team.holder_name(plan):
            journal.update(held_by=team.holder_name(plan))
        return plan

    def _end_run(self, effect: effects.EndRun) -> None:
        run, ticket = self.run, self.ticket
        assert run and ticket
        event = events.RunEnded(
            status="completed",
            finished_tools=tuple(run.output.tools.finished),
            changed_files=run.known_changes,
        )
        if effect.failure and effect.failure.reason:
            event.status, event.reason = "failed", effect.failure.reason.text
            if effect.failure.state is State.INTERRUPTED:
                event.status = "interrupted"
            if effect.failure.reason.code == "unverified":
                run.unconfirmed = event.reason
        if run.stopping and run.unconfirmed:
            text = f"Warning: {run.unconfirmed}"
            self.journal.emit(
                events.Notice(code="stop_unconfirmed", text=text, routes=run.routes())
            )
        self.journal.emit(event)
        self.journal.update(run=None)
        self._crash_guard.run_ended(run.kind, is_idle=self.queue.idle)
        self.run = self.ticket = ticket.on_wanted = None
        slot = self.queue.slot
        if slot and slot.at_once:
            # Before the release, or the lane would hand the slot on and go over its limit.
            self.ticket = self._lanes.request(slot, ticket.since, self._slot_freed)
        self._lanes.release(ticket)

    def _post_reply(self, effect: effects.PostReply) -> None:
        answered = tuple(
            events.Answered(message.id, message.sender, message.route)
            for message in effect.messages
            if message.kind is not Kind.SUMMARY
        )
        self.journal.emit(events.Reply(text=effect.text, messages=answered, routes=effect.routes))

    def _announce(self, handover: effects.Handover) -> None:
        delivery, via, messages = handover.delivery, handover.via, handover.messages
        self.journal.emit(events.DeliveryMade(id=delivery.id, via=via, messages=messages))

    def _hold_ticket(self, now: float) -> Ticket | None:
        """Ask for the slot that the queue wants now. Asking for another keeps the time waited."""
        slot, since = self.queue.slot, now
        # While the session waits for a suspect, it holds a slot and has no run yet.
        if self.ticket and (self.ticket.slot != slot or self._lanes.is_crowded_out(self.ticket)):
            ticket, self.ticket = self.ticket, None
            since = ticket.since
            self._lanes.release(ticket)
        if slot and not self.ticket:
            self.ticket = self._lanes.request(slot, since, self._slot_freed)
        return self.ticket

    def _slot_freed(self) -> None:
        self.apply(facts.Tick())

    def _tick(self, at: float) -> None:
        self.apply(facts.Tick(), not_before=at)


def _without_goal_tools(plan: Plan) -> Plan:
    """With them, Codex's model could complete or replace a goal that the run's role may not."""
    if "config" not in abilities_of(plan.runtime).takes:
        return plan
    config = {**(plan.setup.config or {}), "features.goals": False}
    return plan._replace(setup=replace(plan.setup, config=config))


def _in_plan_mode(plan: Plan) -> Plan:
    """Plan mode itself prevents no write. Nor can we tell which host or MCP tools only read."""
    if "plan" not in abilities_of(plan.runtime).takes:
        raise ConfigError("this session's runtime has no plan mode")
    setup = replace(plan.setup, plan=True, sandbox="read-only", approval_policy="never", tools=())
    if setup.limits:
        setup = replace(setup, limits=replace(setup.limits, mcp_servers=()))
    return plan._replace(setup=setup)


def _new_id() -> str:
    return secrets.token_hex(8)
