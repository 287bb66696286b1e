"""What the machine does with the facts from the people in a session, and from the host."""

from harness.queue import cap, facts, own_work, steering
from harness.queue.entry import Entry
from harness.queue.message import CANCELLED, SHUTDOWN, STOPPED, SUPERSEDED, Kind, Outcome, Reason
from harness.queue.model import State, Via
from harness.queue.settings import Drop, Mode, longest_wait_ms
from harness.queue.state import QueueState
from harness.queue.transitions import WAITING_STAGES, Move
from harness.queue.work import Activity


def arrived(state: QueueState, fact: facts.Arrived, now: float) -> None:
    entries, settings = state.entries, fact.settings
    state.arrivals += 1
    entry = Entry(fact.message, state.arrivals, arrived=now)
    entry.max_wait_s = longest_wait_ms(settings) / 1000
    if fact.steer_now and state.run and not steering.obstacle(state, entry):
        state.hurried = True
    else:
        entry.mode = _mode(entry, Mode(settings.mode))
    if entry.kind is not Kind.RESULT:
        state.paused = None
    if entry.mode is Mode.INTERRUPT:
        _withdraw_all(state, SUPERSEDED, spared=Kind.RESULT)
    if entry.mode is Mode.INTERRUPT or not (state.run or entries):
        entry.opens_via = Via.START
    elif entry.mode is Mode.COLLECT:
        entry.opens_via = Via.COLLECT

    entries.cap = settings.cap
    cap.make_room(entries, entry, Drop(settings.drop))
    if entry.outcome:
        return
    if entry.mode.steers:
        entry.fallback = steering.obstacle(state, entry)
    if entry.mode is Mode.INTERRUPT:
        entries.waiting.put_back([entry])
    else:
        entries.waiting.append(entry)
    entries.note([entry])
    state.quiet_at = now + settings.debounce_ms / 1000


def _mode(entry: Entry, chosen: Mode) -> Mode:
    if entry.own_run:
        return Mode.FOLLOWUP
    if entry.kind is Kind.RESULT:
        return Mode.STEER
    return chosen


def cancel(state: QueueState, fact: facts.Cancel, now: float) -> None:
    entry = state.entries.waiting.get(fact.message_id)
    if entry:
        state.entries.discard(entry, Outcome(State.CANCELLED, CANCELLED))


def stop(state: QueueState, fact: facts.Stop, now: float) -> None:
    state.work.ends_background |= fact.background
    _withdraw_all(state, STOPPED)


def _withdraw_all(state: QueueState, reason: Reason, spared: Kind | None = None) -> None:
    entries = state.entries
    for entry in entries.undelivered():
        if entry.kind is not spared:
            entries.discard(entry, Outcome(State.CANCELLED, reason))
    for entry in entries.delivered:
        if entry.kind is not spared and not entry.withdrawn:
            entry.withdrawn = reason
            entries.note([entry])
    state.paused = None
    own_work.stop_everything(state, reason)
    if state.run is None and not state.needs_recovery:
        # These wait for a continuation, so there is no run whose end would settle them.
        for entry in entries.take_all_back():
            if entry.withdrawn:
                entries.settle(entry, Outcome(State.CANCELLED, reason))
            else:
                entries.delivered.add(entry)


def resume(state: QueueState, fact: facts.Resume, now: float) -> None:
    state.paused = None


def clear_lane(state: QueueState, fact: facts.ClearLane, now: float) -> None:
    reason = Reason("lane_cleared", f"lane {fact.lane} was cleared")
    for entry in state.entries.undelivered():
        if entry.message.lane == fact.lane:
            state.entries.discard(entry, Outcome(State.REJECTED, reason))


def restored(state: QueueState, fact: facts.Restored, now: float) -> None:
    entries = state.entries
    for entry in sorted(fact.entries, key=lambda entry: entry.place):
        entry.arrived = now  # The last process had a clock of its own.
        state.arrivals = max(state.arrivals, entry.order)
        if entry.can(Move.RECHECK):
            entry.move(Move.RECHECK)
        if entry.stage not in WAITING_STAGES:
            entries.delivered.add(entry)
        elif entry.kind is Kind.SUMMARY:
            entries.summary = entry
        else:
            entries.waiting.append(entry)
    work = state.work
    work.unfinished, work.owed_stop = work.stored.unfinished, work.stored.owed_stop
    state.needs_recovery = bool(entries.delivered) or work.unfinished


def shut_down(state: QueueState, fact: facts.ShutDown, now: float) -> None:
    state.closing = True
    own_work.stop_everything(state, SHUTDOWN)


def abandon(state: QueueState, fact: facts.Abandon, now: float) -> None:
    entries = state.entries
    state.run = None
    state.work.activity = Activity()
    for entry in entries.undelivered():
        entries.discard(entry, Outcome(State.REJECTED, SHUTDOWN))
    for entry in entries.take_all_back():
        entries.settle(entry, Outcome(State.INTERRUPTED, SHUTDOWN))
