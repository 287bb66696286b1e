"""What can go wrong in one seed, and how often. Each seed gets only some of the hazards, since
one that is always on hides the faults that need a quiet stretch.

Hazards, which stop with the last message:

- stall: one direction of the connection stands still for up to 3 s.
- overload: a request is turned away with -32001.
- lost_request, lost_reply: a request gets no reply. It had no effect, or it had.
- model_error, usage_limit, model_hangs: a model call fails, meets a limit, or never answers.
- codex_crash, crash_in_echo: Codex dies between any two steps, or while it records a message.
- failed_launch: Codex does not start, up to six times in a row.
- silence, disconnect: the connection carries nothing more, or is cut.
- outsider, neighbour: another client compacts one of the threads, or starts a turn on it.
- host_crash, restart: the host is killed, also during a commit, or shuts down in good order.
- late_request: an old connection's request arrives once a new connection is open.

Traits:

- remote: Codex outlives its connections.
- guard, goals, subagents: the tool guard is on; there are goals; the model spawns subagents.
- roles: each message is a lead's, a member's or a guest's. Each steers the ones after it.
- junk: many messages are oversized or refused.
- crowd: 140 sessions begin at the same instant.
"""

from copy import copy

HAZARDS = {
    # The chance at each opportunity, before the seed scales it.
    "stall": 0.01,
    "overload": 0.04,
    "lost_request": 0.01,
    "lost_reply": 0.015,
    "model_error": 0.08,
    "usage_limit": 0.04,
    "model_hangs": 0.03,
    "codex_crash": 0.004,
    "crash_in_echo": 0.02,
    "failed_launch": 0.3,
    "silence": 0.002,
    "outsider": 0.004,
    "disconnect": 0.004,
    "host_crash": 0.004,
    "restart": 0.02,
    "neighbour": 0.01,
}
TRAITS = ("remote", "guard", "crowd", "junk", "goals", "subagents", "roles")
_OWN_WORK = ("goals", "subagents", "neighbour")
BEYOND_THE_PROMISE = ("late_request",)
"""No seed chooses these, since no client could keep the promise under them."""
CALM = {"neighbour", *TRAITS}
"""Under these alone, nothing is late or lost."""
HARMLESS = {"stall", "overload", *CALM}
"""Under these alone, no message may fail."""


class Weather:
    def __init__(self, random, only=None, hazards=HAZARDS):
        """`only` names the hazards and traits to use, in place of the seed's own choice."""
        share = random.choice((0, 0.15, 0.15, 0.3, 0.6))
        chosen = {name for name in HAZARDS if name not in _OWN_WORK and random.random() < share}
        traits = ("", "remote", "guard", "junk", "crowd")
        chosen |= set(random.choices(traits, (50, 25, 19, 5, 1))) - {""}
        chosen |= {name for name in _OWN_WORK if random.random() < 0.4}
        # From a copy, which leaves the seed's other draws as they are.
        if copy(random).random() < 0.3:
            chosen.add("roles")
        self.names = chosen if only is None else set(only)
        scales = {name: random.choice((0.3, 1, 2.5)) for name in hazards}
        self._chances = {n: hazards[n] * scales[n] for n in hazards if n in self.names}
        self._random = random.random
        self.lags = random.choice(
            ((0, 0, 0, 0.001), (0, 0, 0.001, 0.002, 0.01), (0, 0.001, 0.01, 0.05, 0.2))
        )
        self.struck = dict.fromkeys(self._chances, 0)

    def __contains__(self, name):
        return name in self.names

    def strikes(self, name):
        if name in self._chances and self._random() < self._chances[name]:
            self.struck[name] += 1
            return True
        return False

    def clear(self):
        self._chances = {}

    def pick(self, *choices):
        return choices[int(self._random() * len(choices))]

    def chance(self, probability):
        return self._random() < probability

    def lag(self):
        """How long a thing takes that takes no time to speak of."""
        return self.lags[int(self._random() * len(self.lags))]
