"""Runs that cannot wait for a slot, against the pure state machine."""

from harness.queue import facts, machine
from harness.queue.effects import StartRun, Steer
from harness.queue.entry import Entry
from harness.queue.message import STOPPED, Message
from harness.queue.model import End, Ending, RunKind
from harness.queue.settings import QueueSettings
from harness.queue.state import QueueState
from harness.queue.transitions import Stage
from harness.queue.work import Activity, BackgroundCommand


def test_a_stop_of_all_looks_up_what_was_in_flight_before_it_settles_anything():
    """A `stop` run reads no history, so its end would call a message that was read cancelled."""
    state, kinds = QueueState(lambda: "d2", 200, 20), []
    in_flight = Entry(Message("m1", "Go."), stage=Stage.SENDING, delivery="d1")
    machine.step(state, facts.Restored([in_flight]), 0)
    machine.step(state, facts.Stop(background=True), 0)
    while state.slot:
        assert state.slot.at_once
        effects = machine.step(state, facts.SlotGranted(600), 0)
        kinds += [effect.kind for effect in effects if isinstance(effect, StartRun)]
        machine.step(state, facts.Returned(Ending(End.INTERRUPTED), 0), 0)
        machine.step(state, facts.Ended(), 0)
    assert kinds == [RunKind.RECOVER, RunKind.STOP]


def test_only_a_stop_lets_the_search_for_messages_in_flight_pass_a_full_lane():
    """On a remote Codex their turn may still be going."""

    def restored(**fields):
        state = QueueState(lambda: "d2", 200, 20)
        in_flight = Entry(Message("m1", "Go."), stage=Stage.SEEN, delivery="d1", **fields)
        machine.step(state, facts.Restored([in_flight]), 0)
        return state

    state = restored()
    assert not state.slot.at_once
    machine.step(state, facts.Stop(), 0)
    assert state.slot.at_once
    assert restored(withdrawn=STOPPED).slot.at_once


def test_a_recovery_sends_no_steer_past_one_that_it_has_not_found():
    state = QueueState(lambda: "d3", 200, 20)
    opening = Entry(Message("m1", "Go."), stage=Stage.SENDING, delivery="d1")
    steer = Entry(Message("m2", "Left."), order=1, stage=Stage.SENDING, delivery="d2")
    steps = [facts.Restored([opening, steer]), facts.SlotGranted(600), facts.Entered("d1")]
    for fact in (*steps, facts.Steerable()):
        machine.step(state, fact, 0)
    arrival = facts.Arrived(Message("m3", "Right."), QueueSettings(), steer_now=True)
    assert not any(isinstance(effect, Steer) for effect in machine.step(state, arrival, 0))
    assert any(isinstance(effect, Steer) for effect in machine.step(state, facts.Entered("d2"), 0))


def test_the_next_host_looks_for_a_subagents_commands_and_leaves_the_sessions_own():
    def is_looked_for(command):
        state = QueueState(lambda: "d2", 200, 20)
        machine.step(state, facts.ActivityChanged(Activity(background=(command,))), 0)
        return state.work.stored.busy

    assert is_looked_for(BackgroundCommand("1", "make", subagent="helper"))
    assert not is_looked_for(BackgroundCommand("1", "make"))
