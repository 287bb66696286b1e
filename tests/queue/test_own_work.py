"""Runs that cannot wait for a slot, against the pure state machine."""

from harness.queue import facts, machine
from harness.queue.effects import StartRun
from harness.queue.entry import Entry
from harness.queue.message import Message
from harness.queue.model import End, Ending, RunKind
from harness.queue.state import QueueState
from harness.queue.transitions import Stage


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
