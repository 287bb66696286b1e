"""Random arrivals, refusals, losses and endings against the pure state machine.

`World` plays the runtime, and keeps the truth: which texts entered the history, and were seen.
"""

import itertools
import math
import re
from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from harness import Drop, Fallback, Mode, QueueSettings, Route
from harness.queue import facts, machine
from harness.queue.effects import Hand, Interrupt, Record, StartRun, Steer, TakeOut
from harness.queue.message import Kind, Message
from harness.queue.model import End, Ending, RunKind
from harness.queue.state import QueueState, Reach

pytestmark = pytest.mark.slow

ROUTES = [None, Route(thread="1"), Route(thread="2")]
STEERS = {"lead": ["guest"]}
TEAMS = [[None], ["lead", "guest", "other"]]
running = precondition(lambda world: world.running)


class World(RuleBasedStateMachine):
    @initialize(
        mode=st.sampled_from(Mode),
        debounce_ms=st.sampled_from([0, 500]),
        cap=st.sampled_from([1, 3, 20]),
        drop=st.sampled_from(Drop),
        pushed=st.booleans(),
        team=st.sampled_from(TEAMS),
    )
    def open(self, mode, debounce_ms, cap, drop, pushed, team):
        ids = itertools.count()
        self.settings = {"mode": mode, "debounce_ms": debounce_ms, "cap": cap, "drop": drop}
        reach = Reach({role: STEERS.get(role, ()) for role in team if role})
        self.state = QueueState(lambda: f"d{next(ids)}", 200, cap, reach=reach)
        self.team, self.run_role, self.actor, self.texts = team, None, None, {}
        self.passing, self.entered = set(), []
        self.copies = {}
        """By delivery, the messages that stand in the history."""
        self.pushed, self.now = pushed, 0.0
        self.running, self.interrupted = None, False
        self.unanswered, self.buffered = None, []
        self.arrivals, self.outcomes, self.read = {}, {}, set()

    @property
    def history(self):
        return [id for ids in self.copies.values() for id in ids]

    def act(self, role, fact):
        self.actor = role
        self.tell(fact)
        self.actor = None

    def check_reach(self, role, owner):
        assert role in (None, owner) or owner in STEERS.get(role, ()), f"{role} reached {owner}"

    def check_roles_in(self, delivery):
        """Any mention counts, such as a preview in a summary."""
        for id in re.findall(r"<(m\d+)>", " ".join(part.text for part in delivery.parts)):
            self.check_reach(self.arrivals[id][2], self.run_role)

    def tell(self, fact):
        for effect in machine.step(self.state, fact, self.now):
            match effect:
                case Record(entry) if entry.kind is not Kind.SUMMARY:
                    assert entry.id not in self.outcomes, "changed after its outcome"
                    if entry.outcome:
                        self.outcomes[entry.id] = entry
                        self.check_reach(self.actor, entry.role)
                case StartRun(kind, opening, origin):
                    assert not self.running, "two runs at once"
                    self.run_role = origin.role
                    for entry in self.state.entries.delivered:
                        self.check_reach(entry.role, self.run_role)
                    if opening:
                        self.check_roles_in(opening.delivery)
                        assert {self.arrivals[id][2] for id in opening.messages} <= {origin.role}
                    self.running, self.interrupted = kind, False
                    self.buffered = [opening.delivery] if opening else []
                case TakeOut(deliveries):
                    for each in deliveries:
                        self.copies.pop(each.id, None)
                case Steer(handover):
                    assert self.running is RunKind.TURN and not self.interrupted
                    assert not self.unanswered, "the last steer has not been acknowledged"
                    self.unanswered = handover.delivery
                    self.check_roles_in(handover.delivery)
                case Hand(handover):
                    self.buffered.append(handover.delivery)
                    self.check_roles_in(handover.delivery)
                case Interrupt():
                    assert self.running and not self.interrupted
                    self.interrupted = True
                    self.check_reach(self.actor, self.run_role)

    @rule(
        count=st.integers(1, 4),
        own_mode=st.none() | st.sampled_from(Mode),
        route=st.sampled_from(ROUTES),
        kind=st.sampled_from([Kind.CHAT] * 6 + [Kind.REVIEW, Kind.COMPACT]),
        steer_now=st.sampled_from([False, False, True]),
        data=st.data(),
    )
    def arrive(self, count, own_mode, route, kind, steer_now, data):
        role = data.draw(st.sampled_from(self.team))
        queue = QueueSettings(**self.settings | ({"mode": own_mode} if own_mode else {}))
        for _ in range(count if kind is Kind.CHAT else 1):
            id = f"m{len(self.arrivals)}"
            self.arrivals[id] = queue.mode if kind is Kind.CHAT else kind, route, role
            self.texts[id] = f"<{id}>"
            message = Message(id, f"<{id}>", route=route, kind=kind, role=role)
            self.act(role, facts.Arrived(message, queue, steer_now))
            is_barred = self.state.entries.waiting.get(id) and queue.mode is Mode.INTERRUPT
            if steer_now or (is_barred and role):
                self.passing.add(id)

    @precondition(lambda world: world.arrivals)
    @rule(promote=st.booleans(), data=st.data())
    def amend(self, promote, data):
        id = data.draw(st.sampled_from(list(self.arrivals)))
        if promote:
            self.passing.add(id)
            self.tell(facts.Promote(id))
            return
        text = f"edited {self.texts[id]}"
        if self.state.entries.editable(id):
            self.texts[id] = text
        self.tell(facts.Edit(id, text))

    @rule(seconds=st.sampled_from([0.1, 0.6, 3, 1000]))
    def wait(self, seconds):
        self.now += seconds
        self.tell(facts.Tick())

    @rule(stop=st.booleans(), data=st.data())
    def withdraw(self, stop, data):
        if stop:
            role = data.draw(st.sampled_from([None, *self.team]))
            self.act(role, facts.Stop(role=role))
        elif self.arrivals:
            self.tell(facts.Cancel(data.draw(st.sampled_from(list(self.arrivals)))))

    @precondition(lambda world: world.state.slot)
    @rule()
    def grant_slot(self):
        self.tell(facts.SlotGranted(600))
        if self.pushed:
            self.tell(facts.Steerable())

    @precondition(lambda world: world.unanswered)
    @rule(refusal=st.sampled_from([None, None, Fallback.TURN_ENDED, Fallback.COMPACT]))
    def answer_steer(self, refusal):
        delivery, self.unanswered = self.unanswered, None
        if refusal:
            self.tell(facts.Refused(delivery.id, refusal))
        else:
            self.buffered.append(delivery)
            self.tell(facts.Accepted(delivery.id))

    @running
    @rule(output=st.booleans())
    def reach_boundary(self, output):
        if not self.pushed:
            self.tell(facts.AtBoundary())
        while self.buffered:
            delivery = self.buffered.pop(0)
            for part in delivery.parts:
                found = re.search(r"(?:\A|\n)((?:edited )*<(m\d+)>)\Z", part.text)
                if found:
                    assert found[1] == self.texts[found[2]], "an edit had two results"
                    self.entered.append(found[2])
                    self.copies.setdefault(delivery.id, []).append(found[2])
            self.tell(facts.Entered(delivery.id))
        if output:
            self.read.update(self.history)
            self.tell(facts.Seen())
            self.tell(facts.Replied("answer"))

    @running
    @rule(status=st.sampled_from([End.COMPLETED, End.FAILED, End.BLOCKED, End.LOST]))
    def end(self, status):
        """Whatever is still buffered is lost without a word."""
        if self.interrupted and status is End.FAILED:
            status = End.INTERRUPTED
        self.running, self.unanswered, self.buffered = None, None, []
        self.tell(facts.Returned(Ending(status, "why")))
        self.tell(facts.Ended())

    @invariant()
    def something_will_move_whatever_waits(self):
        state = self.state
        if len(self.outcomes) < len(self.arrivals):
            assert self.running or state.slot or state.paused or state.timer_at < math.inf
        assert state.timer_at > self.now

    @invariant()
    def only_backlog_delivers_twice(self):
        for id, copies in Counter(self.history).items():
            mode = self.arrivals[id][0]
            # A review's instructions are a run, not a message in the history.
            assert isinstance(mode, Kind) or copies <= 1 + (mode is Mode.STEER_BACKLOG)

    @invariant()
    def one_mode_and_route_keep_their_order(self):
        """Those of one role, that is, and none that was told to pass."""
        groups = defaultdict(list)
        for id in dict.fromkeys(id for id in self.entered if id not in self.passing):
            groups[self.arrivals[id]].append(int(id[1:]))
        assert all(numbers == sorted(numbers) for numbers in groups.values())

    @invariant()
    def outcomes_are_true(self):
        for id, entry in self.outcomes.items():
            assert entry.in_history == (id in self.history)
            if entry.state == "answered":
                assert id in self.read and entry.reply == "answer"
            if entry.state in ("cancelled", "dropped", "summarized", "rejected"):
                assert id not in self.entered

    @invariant()
    def nothing_stands_unanswered_for_another_role(self):
        """Of these roles, none steers all the others."""
        for id, entry in self.outcomes.items():
            if entry.role and entry.kind is not Kind.COMPACT and id in self.history:
                assert id in self.read

    def teardown(self):
        """A healthy runtime then gives every message its outcome."""
        if not hasattr(self, "state"):
            return
        for _ in range(3 * len(self.arrivals) + 3):
            if self.running:
                self.reach_boundary(output=True)
                self.end(End.COMPLETED)
            self.tell(facts.Resume())
            self.wait(3)
            if self.state.slot:
                self.grant_slot()
        assert self.state.idle and self.outcomes.keys() == self.arrivals.keys()
        self.only_backlog_delivers_twice()
        self.one_mode_and_route_keep_their_order()
        self.outcomes_are_true()


TestWorld = World.TestCase
TestWorld.settings = settings(max_examples=500, stateful_step_count=40)
