"""What the machine does with the facts that a runtime reports. Each needs an active run."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime

from harness.queue import facts, goals, own_work, steering, unanswered, verdicts
from harness.queue.effects import EndRun, Hand, Notify, PostReply
from harness.queue.message import Kind, Message, Outcome, Reason, routes_of
from harness.queue.model import End, Ending, Fallback, RunKind, State
from harness.queue.state import ActiveRun, QueueState
from harness.queue.transitions import UNENTERED_STAGES, Change, Evidence, Move, Stage
from harness.queue.verdicts import Verdict

NO_ANSWER = "The agent finished without giving an answer."

_LONGEST_LIMIT_S = 366 * 86_400


def _run(state: QueueState) -> ActiveRun:
    assert state.run
    return state.run


def marked(state: QueueState, fact: facts.Marked, now: float) -> None:
    run = _run(state)
    run.mark = run.mark or fact.place
    run.claim(state.entries.delivered)


def steerable(state: QueueState, fact: facts.Steerable, now: float) -> None:
    run = _run(state)
    if run.can(Change.OFFER):
        run.change(Change.OFFER)


def at_boundary(state: QueueState, fact: facts.AtBoundary, now: float) -> None:
    if state.can_steer:
        state.effects.append(Hand(steering.next_steer(state)))


def tool_ahead(state: QueueState, fact: facts.ToolAhead, now: float) -> None:
    state.skips_window = True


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
        entries.settle(returning[0], Outcome(fact.outcome, Reason(fact.code, fact.reason)))
    else:
        entries.requeue(returning, run.refusal, Move.SUSPECT)


def entered(state: QueueState, fact: facts.Entered, now: float) -> None:
    steering.acknowledge(_run(state), fact.delivery)
    state.entries.note(state.entries.delivered.mark_entered(fact.delivery))


def missing(state: QueueState, fact: facts.Missing, now: float) -> None:
    state.entries.note(state.entries.delivered.mark_missing(fact.delivery))


def doubtful(state: QueueState, fact: facts.Doubtful, now: float) -> None:
    state.entries.note(state.entries.delivered.mark_doubtful(fact.delivery))


def seen(state: QueueState, fact: facts.Seen, now: float) -> None:
    state.entries.note(state.entries.delivered.mark_seen(fact.only))


def replied(state: QueueState, fact: facts.Replied, now: float) -> None:
    # No chat product takes a blank message.
    if fact.text and not fact.text.isspace():
        _reply(state, fact.text)


def _reply(state: QueueState, text: str) -> None:
    answered = state.entries.delivered.answer(text)
    state.entries.note(answered)
    messages = tuple(entry.message for entry in answered)
    routes = state.work.origin.routes
    if messages:
        routes = routes_of(messages)
    state.effects.append(PostReply(text, messages, routes))


def _reply_for_silence(state: QueueState, last_commentary: str) -> None:
    """Whoever gets `answered` is owed something to read."""
    if all(entry.kind is Kind.COMPACT for entry in state.entries.delivered.unanswered):
        return
    if last_commentary.strip():
        _reply(state, f"{NO_ANSWER} The last thing that it said was:\n\n{last_commentary}")
    else:
        _reply(state, NO_ANSWER)


def misbehaved(state: QueueState, fact: facts.Misbehaved, now: float) -> None:
    own_work.stop_everything(state, fact.reason)


def returned(state: QueueState, fact: facts.Returned, now: float) -> None:
    run, ending = _run(state), fact.ending
    run.change(Change.RETURN)
    run.ending = ending
    if ending.resume_at is not None:
        run.blocked_s = ending.resume_at - fact.unix_time
    if ending.status is End.COMPLETED:
        run.digest = fact.digest
        _reply_for_silence(state, fact.last_commentary)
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
    delivered = [entry.message for entry in state.entries.delivered]
    _apply_verdicts(state, run, ending, fact.output_faults)
    if ending.status is End.BLOCKED and not run.cause:
        _pause(state, ending, run.blocked_s, now, delivered)
    goals.after_run(state, run, ending)
    state.work.limit_at = now + state.work.limit_s
    if run.kind is RunKind.RECOVER and not state.needs_recovery:
        state.work.unfinished = False
    state.effects.append(EndRun(_failure(run, ending)))


def _apply_verdicts(
    state: QueueState, run: ActiveRun, ending: Ending, output_faults: Mapping[str, str]
) -> None:
    entries, judged = state.entries, {}
    for entry in entries.take_all_back():
        if ending.status is End.LOST and entry.stage in UNENTERED_STAGES:
            entry.learn(Evidence.CRASH)
        verdict = verdicts.verdict_on(entry, run.opening, ending, run.cause)
        outcome = verdicts.outcome_of(verdict, entry, ending, run.cause)
        if verdict is Verdict.ANSWER and entry.id in output_faults:
            outcome = Outcome(State.FAILED, Reason("invalid_output", output_faults[entry.id]))
        judged[entry] = verdict, outcome
    kept = [entry for entry, (_, outcome) in judged.items() if outcome is None]
    is_unverified = ending.status is End.ABANDONED
    unanswered.take_out(state, list(judged), kept, run_mark=run.mark, is_unverified=is_unverified)
    for entry, (verdict, outcome) in judged.items():
        if outcome:
            entries.settle(entry, outcome)
            continue
        if verdict is Verdict.RETRY:
            entry.tries += 1
            entry.continued |= entry.stage is Stage.ENTERED and not entry.taken_out
        elif verdict is Verdict.RERUN:
            entries.owe_second_run(entry)
    entries.keep(kept, run.refusal)


def _pause(
    state: QueueState, ending: Ending, blocked_s: float, now: float, delivered: list[Message]
) -> None:
    held = [*state.entries.waiting, *state.entries.delivered]
    for entry in held:
        entry.pauses += 1
    state.entries.note(held)
    state.paused, state.resume_at = ending.reason or "The runtime is blocked.", math.inf
    advice = "The queue is paused, and keeps its messages. /resume tries again."
    if ending.resume_at is not None and blocked_s < _LONGEST_LIMIT_S:
        # A provider that keeps naming a time in the past must not be asked in a tight loop.
        pauses = max((entry.pauses for entry in held), default=1)
        wait_s = max(blocked_s, 2 ** min(pauses - 1, 12))
        state.resume_at = now + wait_s
        when = datetime.fromtimestamp(ending.resume_at + wait_s - blocked_s, UTC)
        state.paused += f"\nThe queue resumes by itself at {when:%Y-%m-%d %H:%M} UTC."
        advice = "Until then it is paused, and keeps its messages. /resume tries sooner."
    routes = routes_of([*delivered, *(entry.message for entry in held)])
    routes = routes or state.work.origin.routes
    state.effects.append(Notify("paused", f"{state.paused}\n{advice}", routes))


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
