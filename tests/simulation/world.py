"""One seed, from an empty disk to rest.

Time is trio's, on a clock that jumps when every task waits. The disk is the real store on an
in-memory database, which outlives a killed host, and no write to it fails or tears. There is one
lane. The search of `/proc`, the scan for changed files and the guard's socket are replaced.

No work is set aside, however many hosts die while they resume it: no work has caused these crashes,
and the judge checks every recovery. A fork takes its source's place once a session uses it, so
nothing can happen in the source afterwards.
"""

from collections import Counter
from contextlib import closing
from random import Random

from harness.store.sqlite.directory import connect
from harness.store.sqlite.migrations import migrate
from tests.simulation.codex import Codex
from tests.simulation.goals import Goals
from tests.simulation.host import Host
from tests.simulation.judge import Judge
from tests.simulation.stage import Result, Stage
from tests.simulation.subagents import Subagents
from tests.simulation.users import Users
from tests.simulation.watch import Watch
from tests.simulation.weather import Weather

MESSAGES_A_SEED = 100
_PATIENCE_S = 8000
"""How long the harness may go without an event while a message waits: over two run time limits."""
_LONGEST_SEED_S = 3 * _PATIENCE_S


class World(Stage):
    def __init__(self, seed, only, disk):
        super().__init__()
        random = Random(seed)
        self._unseen = []
        self.weather = Weather(random, only)
        self.instant_interrupt = self.weather.pick(True, True, False)
        self.phases = self.weather.pick(True, False)
        self.judge = Judge(self)
        self.watch = Watch(self)
        self.codex = Codex(self)
        self.goals, self.subagents = Goals(self), Subagents(self)
        self.host = Host(self, disk)
        self.users = Users(self, random, MESSAGES_A_SEED)
        self.note("setup", (sorted(self.weather.names), self.host.queue))

    def play(self, tasks):
        self.agenda.after(10, self._look, -1, 0)
        tasks.start_soon(self.host.keep_running)

    def end(self):
        self.host.crash()

    # A scenario takes these two over.

    def reaches_codex(self, wire, frame):
        wire.server.hear(wire, frame)

    def call_model(self, turn):
        return turn.call_model()

    def _look(self, seq, since):
        judge, agent, now = self.judge, self.host.agent, self.agenda.now
        if judge.seq != seq:
            seq, since = judge.seq, now
        at_rest = agent and self.users.done and not judge.unsettled
        at_rest = at_rest and not agent.load().active_sessions
        if agent:
            self.watch.look()
        # At one look, news of a turn may still be on its way. At the next, it has arrived.
        earlier, self._unseen = self._unseen, self.watch.unseen_turns() if at_rest else []
        if earlier and self._unseen:
            return self.broken("unseen", f"the harness is idle, and {self._unseen[0]} goes on")
        too_long = now - since > _PATIENCE_S or now > _LONGEST_SEED_S
        if too_long or (at_rest and not self._unseen and now > since):
            judge.at_rest(agent and agent.load(), self.codex.threads.values())
            self.watch.check_replies()
            return self.finish()
        self.users.resume_paused()
        return self.agenda.after(10, self._look, seq, since)


def simulate(seed, only=None, make_world=World):
    """`only` names the hazards and traits to use, in place of the seed's own choice."""
    with closing(connect(":memory:")) as disk:
        migrate(disk)
        world = make_world(seed, only, disk)
        world.run(seed, world.host.patches())
    letters = world.judge.letters.values()
    counts = Counter(f"outcome {letter.outcome.state}" for letter in letters if letter.outcome)
    counts.update({f"hazard {name}": count for name, count in world.weather.struck.items()})
    counts.update(seeds=1, messages=len(letters), virtual_s=round(world.agenda.now))
    for thread in world.codex.threads.values():
        counts.update(f"turns begun by {turn.starter}" for turn in thread.turns)
    return Result(seed, only, world.check, world.failure, counts, world.trace)
