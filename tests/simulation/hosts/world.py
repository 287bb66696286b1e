"""One seed of several hosts on one database, from an empty schema to rest.

Two or three real hosts run the loop on the real PostgreSQL, so the fence under test is the SQL that
ships. Senders go round robin, and try the next host under the same id after 3 s. A seed fixes the
setup, but its course can differ between runs.

A freeze lasts 0.3 to 3 leases. A restart of the database loses what was not synced. `lost_answer`
is a statement that takes effect unheard, and `lost_hint` a lost `NOTIFY`.
"""

import itertools
from collections import Counter
from contextlib import suppress
from random import Random

import trio

from harness import HarnessClosed, Mode, QueueSettings, Route, StoreError
from tests.cluster.audit import trespasses
from tests.simulation.hosts.database import Server, fresh_database
from tests.simulation.hosts.host import LEASE_S, Life, patches
from tests.simulation.hosts.judge import Judge
from tests.simulation.hosts.safeguards import SQL_EDITS
from tests.simulation.stage import Result, Stage
from tests.simulation.weather import Weather
from tests.trials.chaos import MODES

HAZARDS = {
    # At each message.
    "kill": 0.012,
    "freeze": 0.012,
    "cut_off": 0.008,
    "drain": 0.012,
    "database_restart": 0.005,
    # At each commit.
    "kill_in_commit": 0.002,
    "freeze_in_commit": 0.003,
    "late_commit": 0.003,
    # At each statement, or hint.
    "lost_answer": 0.004,
    "lost_hint": 0.1,
}
MESSAGES_A_SEED = 200
_PATIENCE_S = 30 * LEASE_S


class World(Stage):
    def __init__(self, seed, only, url, connection):
        super().__init__()
        random = Random(seed)
        if only is None:
            only = [name for name in HAZARDS if random.random() < 0.5]
        self.weather = Weather(random, only, HAZARDS)
        pick = self.weather.pick
        self.server, self.judge = Server(self, url, connection), Judge(self)
        self.queue = QueueSettings(debounce_ms=pick(0, 50, 500), cap=pick(3, 20))
        self.slots = pick(1, 2, 8)
        self.lives = [None] * pick(2, 3, 3)
        self.tally = Counter()
        self._sessions = pick(4, 8, 20)
        self._gaps_s = pick((0, 0, 0.05, 0.6), (0, 0.1, 0.7, 2), (0, 0.1, 1, 1, 3, 3, 35))
        self._numbers, self._turns = itertools.count(), itertools.count()
        self._waited = []
        self.note("setup", (sorted(self.weather.names), self.queue))

    def play(self, tasks):
        for place in range(len(self.lives)):
            tasks.start_soon(self._keep_running, place)
        tasks.start_soon(self._use)
        self.agenda.after(_PATIENCE_S, self._look, 0)

    def end(self):
        for life in self.lives:
            life.kill()

    def model_call_s(self):
        return self.weather.pick(0, 0.1, 0.5, 2)

    async def _keep_running(self, place):
        while True:
            self.lives[place] = life = Life(self)
            await life.live()
            await self.agenda.sleep(self.weather.pick(0.1, 2, 15))

    def _look(self, seq):
        if self.judge.seq == seq:
            waiting = [id for _, id, *_ in self.judge.sent if id not in self.judge.outcomes]
            self.broken("stuck", f"nothing happens, and {waiting} have no outcome")
        self.agenda.after(_PATIENCE_S, self._look, self.judge.seq)

    async def _use(self):
        sessions = [f"s{number}" for number in range(self._sessions)]
        await self.agenda.sleep(1)
        async with trio.open_nursery() as people:
            for session in sessions:
                people.start_soon(self._chat, session, MESSAGES_A_SEED // len(sessions))
        await self._come_to_rest(sessions)

    async def _come_to_rest(self, sessions):
        self.weather.clear()
        await self._all_settled()
        # One more each, whose prompt must hold the whole conversation.
        for session in sessions:
            await self._send(session, Mode.FOLLOWUP)
        await self._all_settled()
        self.tally = self.judge.at_rest(self._waited)
        self.finish()

    async def _all_settled(self):
        while len(self.judge.outcomes) < len(self.judge.sent):
            await self.agenda.sleep(1)

    async def _chat(self, session, count):
        for _ in range(count):
            await self.agenda.sleep(self.weather.pick(*self._gaps_s))
            self.agenda.after(self.weather.lag(), self._strike)
            if self.weather.chance(0.03):
                await self._on_next_host(lambda agent: agent.stop(session))
            await self._send(session, self.weather.pick(*MODES))

    def _strike(self):
        life = self.weather.pick(*self.lives)
        for name in ("kill", "freeze", "cut_off", "drain"):
            if life.agent and not life.is_frozen and self.weather.strikes(name):
                getattr(life, name)()
        if self.weather.strikes("database_restart"):
            self.note("store", "restarts")
            self.server.restart(self.weather.pick(0.1, 0.5, 1.5, 6) * LEASE_S)

    async def _send(self, session, mode):
        """As a gateway does: under the same id, to one host after another, until one takes it."""
        id, topic = f"m{next(self._numbers)}", self.weather.pick(*"aab")
        self.judge.is_sent(session, id, mode, topic)
        self.note("user", (session, id, mode, topic))

        async def submit(agent):
            options = {"message_id": id, "mode": mode, "route": Route(thread=topic)}
            return await agent.submit(session, f"<{id}>", **options)

        async def wait():
            with suppress(StoreError, HarnessClosed):
                self._waited.append(await receipt.wait())

        while True:
            life, receipt = await self._on_next_host(submit)
            if receipt and (receipt.state, receipt.code) != ("rejected", "shutdown"):
                break
            await self.agenda.sleep(0.3)
        if not life.dead:
            life.start_soon(wait)

    async def _on_next_host(self, function):
        """Gives the host, and its answer if that came in time. The call is not called off."""
        life, done, answers = self.lives[next(self._turns) % len(self.lives)], trio.Event(), [None]

        async def call(agent):
            with suppress(StoreError, HarnessClosed):
                answers.append(await function(agent))
            done.set()

        if life.agent:
            life.start_soon(call, life.agent)
            with trio.move_on_after(3):
                await done.wait()
        return life, None if life.dead else answers[-1]


class CutOffAtWork(World):
    """A script for what few seeds meet: a model call outlasts the lease of a host that is cut off,
    and another host has a message for that session."""

    def model_call_s(self):
        return 3 * LEASE_S

    async def _use(self):
        await self.agenda.sleep(1)
        await self._send("s", Mode.FOLLOWUP)
        while not (working := [life for life in self.lives if life.working["s"]]):
            await self.agenda.sleep(0.1)
        working[0].cut_until = self.agenda.now + 3 * LEASE_S
        await self._send("s", Mode.FOLLOWUP)
        await self._come_to_rest(["s"])


def simulate(server_url, seed, only=None, without=None, make_world=World):
    with fresh_database(server_url, SQL_EDITS.get(without, ())) as (url, connection):
        world = make_world(seed, only, url, connection)
        world.run(seed, patches(world))
        if found := trespasses(url):
            world.check, world.failure = "one owner", found[0]
    counts = Counter({f"outcome {name}": count for name, count in world.tally.items()})
    counts.update({f"hazard {name}": count for name, count in world.weather.struck.items()})
    counts.update(seeds=1, messages=len(world.judge.sent), virtual_s=round(world.agenda.now))
    return Result(seed, only, world.check, world.failure, counts, world.trace)
