"""What the machine does with the facts that a runtime reports. Each needs an active run."""

from harness.queue import facts, steering, verdicts
from harness.queue.effects import EndRun, Hand, Notify, PostReply
from harness.queue.message import Outcome, Reason
from harness.queue.model import End, Ending, Fallback, RunKind, State
from harness.queue.state import ActiveRun, QueueState
from harness.queue.transitions import UNENTERED_STAGES, Change, Evidence, Move
from harness.queue.verdicts import Verdict


def _run(state: QueueState) -> ActiveRun:
    assert state.run
    return state.run


def steerable(state: QueueState, fact: facts.Steerable, now: float) -> None:
    run = _run(state)
    if run.can(Change.OFFER):
        run.change(Change.OFFER)


def at_boundary(state: QueueState, fact: facts.AtBoundary, now: float) -> None:
    if state.can_steer:
        state.orders.append(Hand(steering.next_steer(state)))


def tool_ahead(state: QueueState, fact: facts.ToolAhead, now: float) -> None:
    state.hurried = True


def accepted(state: QueueState, fact: facts.Accepted, now: float) -> None:
    steering.acknowledge(_run(state), fact.delivery)
    state.entries.note(state.entries.delivered.mark_accepted(fact.delivery))


def refused(state: QueueState, fact: facts.Refused, now: float) -> None:
    run = _run(state)
    returning = steering.take_back(state, run, fact.delivery)
    if returning:
        state.entries.requeue(returning, fact.fallback)
        steering.refuse(state, run, fact.fallback)


def invalid(state: QueueState, fact: facts.Invalid, now: float) -> None:
    """A batch is tried again one by one, so that only the culprit is rejected."""
    run, entries = _run(state), state.entries
    carried = len(entries.delivered.deliveries.get(fact.delivery, ()))
    returning = steering.take_back(state, run, fact.delivery)
    if returning and carried == 1:
        entries.settle(returning[0], Outcome(State.REJECTED, Reason("invalid", fact.reason)))
    else:
        entries.requeue(returning, run.refusal, Move.SUSPECT)


def entered(state: QueueState, fact: facts.Entered, now: float) -> None:
    steering.acknowledge(_run(state), fact.delivery)
    state.entries.note(state.entries.delivered.mark_entered(fact.delivery))


def missing(state: QueueState, fact: facts.Missing, now: float) -> None:
    state.entries.note(state.entries.delivered.mark_missing(fact.delivery))


def seen(state: QueueState, fact: facts.Seen, now: float) -> None:
    state.entries.note(state.entries.delivered.mark_seen(fact.only))


def replied(state: QueueState, fact: facts.Replied, now: float) -> None:
    answered = state.entries.delivered.answer(fact.text)
    state.entries.note(answered)
    state.orders.append(PostReply(fact.text, tuple(entry.message for entry in answered)))


def misbehaved(state: QueueState, fact: facts.Misbehaved, now: float) -> None:
    steering.abort(state, _run(state), fact.reason)


def returned(state: QueueState, fact: facts.Returned, now: float) -> None:
    run, ending = _run(state), fact.ending
    run.change(Change.RETURN)
    run.ending = ending
    if ending.status is End.INVALID and run.opening and not run.cause:
        invalid(state, facts.Invalid(run.opening, ending.reason), now)
    if ending.status is End.LOST:
        steering.refuse(state, run, Fallback.RUNTIME_LOST)
    else:
        steering.refuse(state, run, Fallback.TURN_ENDED)


def ended(state: QueueState, fact: facts.Ended, now: float) -> None:
    run = _run(state)
    run.change(Change.END)
    ending = run.ending
    assert ending
    state.run, state.idle_since = None, now
    _apply_verdicts(state, run, ending)
    if ending.status is End.BLOCKED and not run.cause:
        _pause(state, ending.reason)
    state.orders.append(EndRun(_failure(run, ending)))


def _apply_verdicts(state: QueueState, run: ActiveRun, ending: Ending) -> None:
    entries, kept = state.entries, []
    for entry in entries.take_all_back():
        if ending.status is End.LOST and entry.stage in UNENTERED_STAGES:
            entry.learn(Evidence.CRASH)
        verdict = verdicts.verdict_on(entry, run.opening, ending, run.cause)
        outcome = verdicts.outcome_of(verdict, entry, ending, run.cause)
        if outcome:
            entries.settle(entry, outcome)
            continue
        if verdict is Verdict.RETRY:
            entry.tries += 1
        elif verdict is Verdict.RERUN:
            entries.owe_second_run(entry)
        kept.append(entry)
    entries.keep(kept, run.refusal)


def _pause(state: QueueState, reason: str) -> None:
    state.paused = reason
    held = [*state.entries.waiting, *state.entries.delivered]
    for entry in held:
        entry.pauses += 1
    state.entries.note(held)
    text = f"{reason}\nThe queue is paused, and keeps its messages. /resume tries again."
    state.orders.append(Notify("paused", text))


def _failure(run: ActiveRun, ending: Ending) -> Outcome | None:
    # A recovery ends as `LOST` when it has done its work.
    recovered = run.kind is RunKind.RECOVER and ending.status is End.LOST
    if recovered or ending.status is End.COMPLETED:
        return None
    broken = verdicts.broken_by(ending, run.cause)
    if run.cause or broken.reason is None:
        return broken
    # What a receipt adds to the runtime's words is about the message, not about the run.
    return Outcome(broken.state, Reason(broken.reason.code, ending.reason))
