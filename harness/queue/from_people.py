"""What the machine does with the facts from the people in a session, and from the host."""

from harness.queue import facts, goals, own_work, prompt, steering, unanswered
from harness.queue.effects import Notify
from harness.queue.entries import Entries
from harness.queue.entry import Entry, Overflow
from harness.queue.message import (
    CANCELLED,
    SET_ASIDE,
    SHUTDOWN,
    STOPPED,
    SUPERSEDED,
    Kind,
    Outcome,
    Reason,
    routes_of,
)
from harness.queue.model import Fallback, State, Via
from harness.queue.settings import Drop, Mode, longest_wait_ms
from harness.queue.state import QueueState, Reach
from harness.queue.transitions import WAITING_STAGES, Change, Move, Stage
from harness.queue.work import Activity

MAX_WAITING_RESULTS = 1000


def arrived(state: QueueState, fact: facts.Arrived, now: float) -> None:
    entries, settings = state.entries, fact.settings
    state.arrivals += 1
    entry = Entry(fact.message, state.arrivals, arrived=now)
    entry.max_wait_s = longest_wait_ms(settings) / 1000
    if fact.steer_now and _can_steer_now(state, entry):
        state.skips_window = True
    else:
        entry.mode = _mode(entry, Mode(settings.mode))
    if _is_barred(state, entry) and (fact.steer_now or entry.mode is Mode.INTERRUPT):
        entry.mode, entry.fallback = Mode.FOLLOWUP, Fallback.PERMISSIONS
    if entry.kind is not Kind.RESULT:
        state.paused = None
    if entry.mode is Mode.INTERRUPT:
        _withdraw_all(state, SUPERSEDED, entry.role, spared=Kind.RESULT)
    if entry.mode is Mode.INTERRUPT or not (state.run or entries):
        entry.opens_via = Via.START
    elif entry.mode is Mode.COLLECT:
        entry.opens_via = Via.COLLECT

    entries.cap = settings.cap
    make_room(entries, entry, Drop(settings.drop), state.reach)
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
    if entry.runs_alone:
        return Mode.FOLLOWUP
    if entry.kind is Kind.RESULT:
        return Mode.STEER
    if entry.message.shapes_run and chosen is not Mode.INTERRUPT:
        return Mode.FOLLOWUP
    return chosen


def _is_barred(state: QueueState, entry: Entry) -> bool:
    return state.role_holds and not state.reach.may_end(entry.role, state.role)


def _can_steer_now(state: QueueState, entry: Entry) -> bool:
    if state.run is None or entry.runs_alone or entry.message.shapes_run:
        return False
    return steering.obstacle(state, entry) is None


def edit(state: QueueState, fact: facts.Edit, now: float) -> None:
    entry = state.entries.editable(fact.message_id)
    if entry:
        entry.message = fact.applied_to(entry.message)
        state.entries.note([entry])


def promote(state: QueueState, fact: facts.Promote, now: float) -> None:
    """It steers if it may, and else has the next run. Either way it passes all that waits."""
    waiting = state.entries.waiting
    entry, first = waiting.get(fact.message_id), waiting.first
    if entry is None or first is None:
        return
    waiting.remove(entry)
    entry.order, entry.opens_via = min(entry.order, first.order - 1), Via.START
    if state.run and not (entry.runs_alone or entry.message.shapes_run):
        entry.fallback = steering.obstacle(state, entry)
        if entry.fallback in (None, Fallback.BEHIND_EARLIER):
            entry.fallback, state.skips_window = None, True
        if not entry.mode.steers and entry.fallback is None:
            entry.mode = Mode.STEER
    state.paused = None
    waiting.put_back([entry])
    state.entries.note([entry])


def cancel(state: QueueState, fact: facts.Cancel, now: float) -> None:
    entry = state.entries.waiting.get(fact.message_id)
    if entry is None:
        return
    reason = CANCELLED
    if fact.by and fact.by != entry.message.sender:
        reason = Reason(CANCELLED.code, f"it was withdrawn by {fact.by} while it waited")
    state.entries.discard(entry, Outcome(State.CANCELLED, reason))


def stop(state: QueueState, fact: facts.Stop, now: float) -> None:
    if state.reach.may_end(fact.role, state.role):
        state.work.ends_background |= fact.background
    _withdraw_all(state, STOPPED, fact.role)


def _withdraw_all(
    state: QueueState, reason: Reason, role: str | None, spared: Kind | None = None
) -> None:
    """End all that `role` may end."""
    entries, reach = state.entries, state.reach

    def is_hit(entry: Entry) -> bool:
        return entry.kind is not spared and reach.may_end(role, entry.role)

    for entry in filter(is_hit, entries.undelivered()):
        entries.discard(entry, Outcome(State.CANCELLED, reason))
    state.paused = None
    if reach.may_end(role, state.work.goal_origin.role):
        goals.pause(state)
    if not reach.may_end(role, state.role):
        return
    for entry in filter(is_hit, entries.delivered):
        if not entry.withdrawn:
            entry.withdrawn = reason
            entries.note([entry])
    own_work.stop_run_and_subagents(state, reason)
    if state.run is None and not state.needs_recovery:
        # These wait for a continuation, so there is no run whose end would settle them.
        delivered = entries.take_all_back()
        kept = [entry for entry in delivered if not entry.withdrawn]
        unanswered.take_out(state, delivered, kept)
        for entry in delivered:
            if entry.withdrawn:
                entries.settle(entry, Outcome(State.CANCELLED, reason))
        entries.keep(kept, Fallback.TURN_ENDED)


def revoked(state: QueueState, fact: facts.Revoked, now: float) -> None:
    for entry in state.entries.undelivered():
        if entry.id in fact.messages:
            state.entries.discard(entry, Outcome(State.REJECTED, fact.messages[entry.id]))
    if fact.goal:
        goals.pause(state, fact.goal.text)
    if state.run:
        steering.keep_other_roles_out(state)


def outdated(state: QueueState, fact: facts.Outdated, now: float) -> None:
    if state.run:
        steering.refuse(state, state.run, Fallback.PERMISSIONS)


def sender_barred(state: QueueState, fact: facts.SenderBarred, now: float) -> None:
    entries, origin = state.entries, state.work.origin
    if state.work.owed_stop or (state.run and not state.run.can(Change.STOP)):
        return
    for entry in entries.delivered:
        # Other senders' steers are kept for a run of their own.
        if entry.message.sender == origin.sender and not entry.withdrawn:
            entry.withdrawn = fact.reason
            entries.note([entry])
    if state.work.activity.subagents and not entries.delivered:
        state.effects.append(
            Notify("subagents_stopped", f"Stopping: {fact.reason.text}.", origin.routes)
        )
    own_work.stop_run_and_subagents(state, fact.reason)


def resume(state: QueueState, fact: facts.Resume, now: float) -> None:
    state.paused = None


def clear_lane(state: QueueState, fact: facts.ClearLane, now: float) -> None:
    reason = Reason("lane_cleared", f"lane {fact.lane} was cleared")
    for entry in state.entries.undelivered():
        if entry.message.lane == fact.lane:
            state.entries.discard(entry, Outcome(State.REJECTED, reason))


def restored(state: QueueState, fact: facts.Restored, now: float) -> None:
    entries = state.entries
    for entry in sorted(fact.entries, key=lambda entry: entry.sort_key):
        entry.arrived = now  # The last process had a clock of its own.
        state.arrivals = max(state.arrivals, entry.order)
        if entry.can(Move.RECHECK):
            entry.move(Move.RECHECK)
        if entry.stage not in WAITING_STAGES:
            entries.delivered.add(entry)
        elif entry.kind is Kind.SUMMARY:
            entries.summaries[entry.role] = entry
        else:
            entries.waiting.append(entry)
    work = state.work
    work.unfinished, work.owed_stop = work.stored.unfinished, work.stored.owed_stop
    for entry in entries.delivered:
        work.owed_stop = entry.withdrawn or work.owed_stop
    if fact.crashed_in:
        _set_aside(state, fact)
    state.needs_recovery = bool(entries.delivered) or work.unfinished


def _set_aside(state: QueueState, fact: facts.Restored) -> None:
    """Fail what was in progress, and pause the goal. What waits behind it is kept."""
    entries, work = state.entries, state.work
    are_stand_ins = fact.crashed_in is facts.CrashedIn.LOADING
    was_set_aside = work.owed_stop == SET_ASIDE
    work.unfinished, work.owed_stop = False, None
    if was_set_aside and not are_stand_ins:
        # The recovery that was to stop it has brought down a host as well.
        text = "Warning: the work that was set aside could not be stopped, and may still go on."
        state.effects.append(Notify("stop_unconfirmed", text, work.origin.routes))
        return
    failed = entries.take_all_back()
    unanswered.take_out(state, failed, is_unverified=True)
    # Nobody has looked up whether the model read these, or what became of their turn.
    outcome = Outcome(State.FAILED, Reason("unverified", SET_ASIDE.text))
    if are_stand_ins:
        outcome = Outcome(State.INTERRUPTED, SET_ASIDE)  # `retry` would send a failed stand-in.
    for entry in failed:
        entries.settle(entry, outcome)
    if are_stand_ins:
        for entry in entries.undelivered():
            entries.discard(entry, Outcome(State.REJECTED, SET_ASIDE))
            failed.append(entry)
    routes = routes_of(entry.message for entry in failed) or work.origin.routes
    state.effects.append(Notify(SET_ASIDE.code, f"Warning: {SET_ASIDE.text}.", routes))
    goals.pause(state)
    if fact.runtime_outlives_host:
        work.unfinished, work.owed_stop = True, SET_ASIDE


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


def make_room(entries: Entries, newcomer: Entry, drop: Drop, reach: Reach) -> None:
    """Apply the cap when a message arrives. If the newcomer may not stay, it is settled.

    Only chat messages that have never left the queue can be removed. One that came back from the
    runtime was accepted as sent, and a review or a subagent's result would make no sense in a
    summary. A newcomer removes only what its role may end, so that a flood costs nobody else their
    message.
    """
    results = entries.waiting.count(Kind.RESULT)
    if newcomer.kind is Kind.RESULT:
        count, limit, drop = results, MAX_WAITING_RESULTS, Drop.NEW
    else:
        count, limit = len(entries.waiting) - results, entries.cap
    if count < limit:
        return

    full = Reason("queue_full", f"the queue is full: {limit} are waiting")
    in_reach = (entry for entry in entries.waiting if reach.may_end(newcomer.role, entry.role))
    victim = next(filter(_removable, in_reach), newcomer)
    if drop is Drop.NEW or not _removable(victim):
        entries.settle(newcomer, Outcome(State.REJECTED, full))
        return
    if victim is not newcomer:
        entries.waiting.remove(victim)
    if drop is Drop.OLD:
        entries.settle(victim, Outcome(State.DROPPED, full))
    else:
        entries.settle(victim, Outcome(State.SUMMARIZED, full))
        entries.summarize(victim, Overflow(1, (prompt.preview(victim.message),)))


def _removable(entry: Entry) -> bool:
    # In a summary, a request for a plan would reach a run that can write.
    return entry.kind is Kind.CHAT and entry.stage is Stage.WAITING and not entry.message.plan
