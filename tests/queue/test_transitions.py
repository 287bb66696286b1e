import itertools

import pytest

from harness.queue.entry import Entry
from harness.queue.message import STOPPED, Message, Outcome
from harness.queue.model import RunKind, State
from harness.queue.state import ActiveRun
from harness.queue.transitions import (
    MESSAGE_LIFE,
    PRESENCE,
    RUN_LIFE,
    Change,
    Evidence,
    IllegalTransition,
    Move,
    Phase,
    Presence,
    Stage,
)


def entry(**fields):
    return Entry(Message("m", "text"), **fields)


def run():
    return ActiveRun(RunKind.TURN, None, 1, 1)


def reachable(table, start):
    found = [start]
    for state in found:
        found += set(table[state].values()) - set(found)
    return set(found)


@pytest.mark.parametrize(
    ("table", "states", "steps", "make", "field", "method"),
    [
        (MESSAGE_LIFE, Stage, Move, entry, "stage", Entry.move),
        (PRESENCE, Presence, Evidence, entry, "presence", Entry.learn),
        (RUN_LIFE, Phase, Change, run, "phase", ActiveRun.change),
    ],
    ids=["message", "presence", "run"],
)
def test_every_state_is_reached_and_only_by_the_table(table, states, steps, make, field, method):
    assert reachable(table, getattr(make(), field)) == set(table) == set(states)
    assert {step for row in table.values() for step in row} == set(steps)
    for state, step in itertools.product(states, steps):
        subject = make()
        setattr(subject, field, state)
        if step in table[state]:
            method(subject, step)
        else:
            with pytest.raises(IllegalTransition, match=f"{step}.*{state}"):
                method(subject, step)
        assert getattr(subject, field) is table[state].get(step, state)


def test_a_message_can_be_settled_at_any_stage_and_only_once():
    for stage in set(Stage) - {Stage.SETTLED}:
        settled = entry(stage=stage)
        settled.settle(Outcome(State.FAILED))
        with pytest.raises(IllegalTransition):
            settled.settle(Outcome(State.ANSWERED))
        assert settled.state is State.FAILED
    assert reachable(MESSAGE_LIFE, Stage.SETTLED) == {Stage.SETTLED}


def test_a_message_is_seen_only_after_it_has_entered_and_is_sent_only_while_it_waits():
    def sources(target):
        return {stage for stage, row in MESSAGE_LIFE.items() if target in row.values()}

    assert sources(Stage.SEEN) == {Stage.ENTERED}
    assert sources(Stage.SENDING) == {Stage.WAITING, Stage.RETURNED, Stage.SUSPECT}
    assert sources(Stage.WAITING) == set()


def test_a_run_can_always_end_and_never_steers_again_after_a_stop_or_a_refusal():
    assert all(Phase.ENDED in reachable(RUN_LIFE, phase) for phase in Phase)
    ending = {Phase.STOPPING, Phase.RETURNED, Phase.ENDED}
    assert reachable(RUN_LIFE, Phase.STOPPING) == ending
    assert reachable(RUN_LIFE, Phase.UNSTEERABLE) == ending | {Phase.UNSTEERABLE}
    assert all(Change.STOP in RUN_LIFE[phase] for phase in set(Phase) - ending)


def test_a_doubt_is_never_lifted_and_only_what_is_surely_absent_counts_as_cancelled():
    assert reachable(PRESENCE, Presence.DOUBTFUL).isdisjoint({Presence.ABSENT, Presence.PRESENT})
    for presence in Presence:
        stopped = entry(presence=presence)
        stopped.settle(Outcome(State.CANCELLED, STOPPED))
        assert (stopped.state is State.CANCELLED) == (presence is Presence.ABSENT)
