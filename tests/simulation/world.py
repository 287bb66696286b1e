"""One seed, from an empty disk to rest."""

import itertools
import logging
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from random import Random
from unittest.mock import patch

import trio

from harness.store.sqlite.directory import connect
from harness.store.sqlite.migrations import migrate
from tests.simulation.agenda import Agenda
from tests.simulation.codex import Codex
from tests.simulation.goals import Goals
from tests.simulation.host import Host
from tests.simulation.judge import Judge
from tests.simulation.subagents import Subagents
from tests.simulation.users import Users
from tests.simulation.watch import Watch
from tests.simulation.weather import Weather

MESSAGES_A_SEED = 100
_PATIENCE_S = 8000
"""How long the harness may go without an event while a message waits: over two run time limits."""
_LONGEST_SEED_S = 3 * _PATIENCE_S


@dataclass
class Result:
    seed: int
    only: list | None
    check: str | None
    failure: str | None
    counts: Counter
    trace: list

    def describe(self):
        only = "" if self.only is None else f" --only={','.join(self.only)}"
        command = f"python -m tests.simulation --seed {self.seed}{only}"
        return f"{self.check}: {self.failure}\n  to reproduce: {command}"


class _Errors(logging.Handler):
    """The harness logs an error only for a fault of its own."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.broken("exception", self.format(record))


class World:
    def __init__(self, seed, only, disk):
        random = Random(seed)
        self.check = self.failure = None
        self.trace = []
        self._unseen = []
        self._ids = itertools.count(1)
        self._over = trio.Event()
        self.agenda = Agenda(self.raised)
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

    def new_id(self, kind):
        return f"{kind}-{next(self._ids)}"

    def note(self, source, what):
        if not self.check:
            self.trace.append((self.agenda.now, source, what))

    def broken(self, check, text):
        if not self.check:
            self.check, self.failure = check, text
            self.agenda.wake(self._over)

    def raised(self, error):
        self.broken("exception", "".join(traceback.format_exception(error)))

    async def run(self):
        self.agenda.after(10, self._look, -1, 0)
        try:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(self.host.keep_running)
                await self._over.wait()
                self.host.crash()
                tasks.cancel_scope.cancel()
        finally:
            self.agenda.clear()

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
            return self.agenda.wake(self._over)
        self.users.resume_paused()
        return self.agenda.after(10, self._look, seq, since)


def simulate(seed, only=None):
    """`only` names the hazards and traits to use, in place of the seed's own choice."""
    with ExitStack() as stack:
        disk = stack.enter_context(closing(connect(":memory:")))
        migrate(disk)
        world = World(seed, only, disk)
        log = logging.getLogger("midturn")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        for replacement in (
            *world.host.patches(),
            patch.multiple(log, handlers=[_Errors(world)], propagate=False),
            # The switch that trio keeps for Hypothesis: tasks run in an order drawn from `_r`.
            patch.multiple(
                "trio._core._run", _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=Random(seed)
            ),
        ):
            stack.enter_context(replacement)
        try:
            trio.run(world.run, clock=world.agenda)
        except Exception as error:
            world.raised(error)
    letters = world.judge.letters.values()
    counts = Counter(f"outcome {letter.outcome.state}" for letter in letters if letter.outcome)
    counts.update({f"hazard {name}": count for name, count in world.weather.struck.items()})
    counts.update(seeds=1, messages=len(letters), virtual_s=round(world.agenda.now))
    for thread in world.codex.threads.values():
        counts.update(f"turns begun by {turn.starter}" for turn in thread.turns)
    return Result(seed, only, world.check, world.failure, counts, world.trace)
