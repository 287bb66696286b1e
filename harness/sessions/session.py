"""Drives one session's state machine: carries out its effects, and keeps its timer and its slot.

A session is in memory only while it has work. An idle one is a row in the store.
"""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from harness import events
from harness.queue.effects import Effect, Handover, Interrupt, Paused, Record, StartRun, Steer
from harness.queue.entry import Entry, Kind, Reason
from harness.queue.machine import Machine
from harness.queue.model import End, Ending, Route, RunKind, State
from harness.queue.settings import Override, QueueSettings, resolve
from harness.queue.verdicts import broken_by
from harness.runtimes import Runtime
from harness.sessions.journal import Journal
from harness.sessions.lanes import Lanes, Ticket
from harness.sessions.run import LiveRun
from harness.store.records import SessionRecord


@dataclass
class Hub:
    """What all sessions share."""

    runtime: Runtime
    journal: Journal
    lanes: Lanes
    tasks: TaskGroup
    queue: QueueSettings
    channels: Mapping[str, Override]
    approval_timeout_s: float
    active: dict[str, "Session"] = field(default_factory=dict)
    emptied: anyio.Event = field(default_factory=anyio.Event)
    """Set, and replaced, whenever a session's run ends or it goes idle."""

    def new_id(self) -> str:
        return secrets.token_hex(8)

    def session(self, key: str) -> "Session":
        """Look a session up without waking it. Use it, and call `step`, before the next await."""
        return self.active.get(key) or Session(self, key)

    def channel(self, route: Route | None) -> Override:
        return self.channels.get(route.channel, {}) if route and route.channel else {}


class Session:
    def __init__(self, hub: Hub, key: str) -> None:
        stored = hub.journal.session(key)
        self.hub = hub
        self.key = key
        self.record = stored or SessionRecord()
        self.machine = Machine(hub.new_id, hub.runtime.max_input_chars, self.settings(None))
        self.run: LiveRun | None = None
        self.ticket: Ticket | None = None
        self._unsaved = stored is None
        self._timer: anyio.CancelScope | None = None

    def settings(self, route: Route | None) -> QueueSettings:
        return resolve(self.hub.queue, self.hub.channel(route), self.record.override)

    def save(self) -> None:
        self._unsaved = False
        self.hub.journal.save_session(self.key, self.record)

    def emit(self, event: events.Event) -> None:
        event.session, event.run = self.key, self.record.run
        self.hub.journal.emit(event)

    def announce(self, handover: Handover) -> None:
        delivery, via, messages = handover.delivery, handover.via, handover.messages
        self.emit(events.DeliveryMade(id=delivery.id, via=via, messages=messages))

    def restore(self, entries: list[Entry]) -> None:
        """Close what the last process left open, and take up its messages."""
        for request_id in self.record.approvals:
            self.emit(events.ApprovalResolved(request_id=request_id, outcome="withdrawn"))
        if self.record.run:
            self.emit(events.RunEnded(status="failed", reason="the host ended during the run"))
        self.record.run, self.record.approvals = None, ()
        self.save()
        for entry in entries:
            self.hub.journal.adopt(entry)
        self.machine.restore(entries, anyio.current_time())
        self.step()

    def step(self, now: float = -math.inf) -> None:
        """Act on whatever the machine has been told."""
        machine, now = self.machine, max(now, anyio.current_time())
        self._apply(machine.advance(now))
        if self.run is None and self._holds_slot():
            assert self.ticket
            machine.start(now, self.hub.lanes.timeout_s(self.ticket.slot.lane))
            self._apply(machine.advance(now))
        self._set_timer(machine.timer_at)
        if self._unsaved:
            self.save()
        if self.run:
            self.run.stepped()
        if machine.idle:
            self.hub.active.pop(self.key, None)
            self._tell_hub()
        else:
            self.hub.active[self.key] = self
        self.hub.journal.commit_soon()

    def end_run(self, run: LiveRun, ending: Ending) -> None:
        assert self.machine.run and self.ticket
        event = _run_ended(run, ending, self.machine.run.cause)
        self.machine.ended(ending, anyio.current_time())
        self._apply(self.machine.drain())
        if run.unconfirmed:
            self.emit(events.Notice(code="stop_unconfirmed", text=f"Warning: {event.reason}"))
        self.emit(event)
        ticket, self.ticket, self.run, self.record.run = self.ticket, None, None, None
        self.save()
        self.hub.lanes.release(ticket)
        self.step()
        self._tell_hub()

    def abandon(self) -> None:
        """The tasks are gone and nothing is kept: settle what is left."""
        self.machine.abandon()
        self._apply(self.machine.drain())

    def _tell_hub(self) -> None:
        self.hub.emptied.set()
        self.hub.emptied = anyio.Event()

    def _holds_slot(self) -> bool:
        slot = self.machine.slot
        if self.ticket and self.ticket.slot != slot:
            ticket, self.ticket = self.ticket, None
            self.hub.lanes.release(ticket)
        if slot and not self.ticket:
            self.ticket = self.hub.lanes.request(slot, self.step)
        return bool(self.ticket and self.ticket.granted)

    def _apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Record():
                    self.hub.journal.record(effect.entry)
                case StartRun():
                    self._start(effect)
                case Steer():
                    assert self.run
                    self.announce(effect.handover)
                    self.run.push(effect.handover.delivery)
                case Interrupt():
                    assert self.run
                    self.run.interrupt()
                case Paused():
                    text = "The queue is paused, and keeps its messages. /resume tries again."
                    self.emit(events.Notice(code="paused", text=f"{effect.reason}\n{text}"))

    def _start(self, order: StartRun) -> None:
        assert self.ticket
        if order.starter.kind not in (Kind.RESULT, Kind.SUMMARY):
            self.record.starter = order.starter.sender
        run = self.run = LiveRun(self, order, self.ticket.slot.lane)
        if self.record.fresh and order.kind is not RunKind.RECOVER:
            self.record.thread, self.record.fresh = None, False
            run.transcript.replace([])
        self.record.run = run.id
        self.save()
        self.emit(events.RunStarted(kind=order.kind))
        if order.opening:
            self.announce(order.opening)
        self.hub.tasks.start_soon(run.execute)

    def _set_timer(self, at: float) -> None:
        if self._timer and (at == math.inf or self._timer.cancel_called):
            self._timer.cancel()
            self._timer = None
        if self._timer:
            if self._timer.deadline != at:  # Setting it schedules a new timer, changed or not.
                self._timer.deadline = at
        elif at < math.inf:
            self._timer = anyio.CancelScope(deadline=at)
            self.hub.tasks.start_soon(self._tick, self._timer)

    async def _tick(self, timer: anyio.CancelScope) -> None:
        with timer:
            await anyio.sleep_forever()
        if self._timer is timer:
            self._timer = None
            self.step(timer.deadline)


def _run_ended(run: LiveRun, ending: Ending, cause: Reason | None) -> events.RunEnded:
    event = events.RunEnded(
        status="completed",
        finished_tools=tuple(run.finished_tools),
        changed_files=tuple(run.edited_files),
    )
    # A recovery ends as `LOST` when it has done its work.
    recovered = run.kind is RunKind.RECOVER and ending.status is End.LOST
    if not (recovered or ending.status is End.COMPLETED):
        state, reason = broken_by(ending, cause)
        event.status = "interrupted" if state is State.INTERRUPTED else "failed"
        event.reason = reason.text if cause and reason else ending.reason
    return event
