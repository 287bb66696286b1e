"""The promise, for several hosts. Delivery is judged as in the trials: by the model's prompts."""

import re
from collections import defaultdict

from tests.trials import chaos


class Judge:
    def __init__(self, world):
        self.sent = []
        self.outcomes = {}
        self.seq = 0
        self._world = world
        self._events = {}
        self._sessions = {}
        self._trails = defaultdict(list)
        self._prompts = []

    def is_sent(self, session, id, mode, topic):
        self.sent.append((session, id, mode, topic))
        self._sessions[id] = session

    def model_reads(self, prompt):
        """Returns its session."""
        self._prompts.append(prompt)
        return self._sessions[re.search(r"<(m\d+)>", "".join(prompt.user_texts))[1]]

    def work_begins(self, life, session):
        """A frozen process cannot stop, but it must in the instant that it wakes."""
        now = self._world.agenda.now
        for other in self._world.lives:
            is_excused = other.dead or other.is_frozen or other.thawed_at == now
            if other is not life and other.working[session] and not is_excused:
                self._world.broken("one run", f"{other.name} and {life.name} work in {session}")

    def hear(self, life, last, event):
        if event.seq != last + 1:
            self._world.broken("events", f"on {life.name}, event {event.seq} follows {last}")
        if event.seq in self._events:
            if self._events[event.seq] != event:
                self._world.broken("events", f"hosts differ on event {event.seq}")
            return
        self._world.note("event", event)
        self._events[event.seq], self.seq = event, event.seq
        if event.type == "receipt" and event.id in self._sessions:
            self._trails[event.id].append(event)
            if event.state.final:
                self.outcomes[event.id] = event

    def at_rest(self, waited):
        """`waited` are the receipts that `wait` returned, on whichever host."""
        broken = self._world.broken
        for receipt in waited:
            if receipt.state != self.outcomes[receipt.id].state:
                broken("one outcome", f"a caller was told that {receipt.id} is {receipt.state}")
        faults, tally = chaos.judge(self.sent, self.outcomes, self._trails, self._prompts)
        for fault in faults + chaos.forgotten(self.outcomes, self._prompts):
            broken("prompts", fault)
        return tally
