"""The real PostgreSQL in virtual time. Each statement takes effect at one instant."""

import math
import os
from contextlib import asynccontextmanager, contextmanager

import trio

from harness.errors import StoreError
from harness.store.hosts import StoreAway
from harness.store.postgres.address import Address
from harness.store.postgres.database import Database, Track, connect
from harness.store.postgres.migrations import migrate
from harness.store.postgres.store import PostgresStore
from tests.cluster.audit import start_audit
from tests.postgres import run

_CLOCK = """CREATE OR REPLACE FUNCTION midturn.clock() RETURNS float8 LANGUAGE sql
    RETURN current_setting('simulated.now')::float8"""


@contextmanager
def fresh_database(server_url, edits):
    """Gives a URL and a connection. `edits` are replacements in the function `midturn.commit`."""
    name = f"simulated_{os.getpid()}"
    if not run(server_url, "SELECT FROM pg_database WHERE datname = %s", name):
        run(server_url, f"CREATE DATABASE {name}")
    url = f"{server_url.rpartition('/')[0]}/{name}"
    with connect(Address(url)) as connection:
        connection.execute("DROP SCHEMA IF EXISTS midturn CASCADE")
        migrate(connection)
        [(source,)] = connection.execute("SELECT pg_get_functiondef('midturn.commit'::regproc)")
        for old, new in edits:
            assert source.count(old) == 1, f"midturn.commit no longer has {old!r}"
            source = source.replace(old, new)
        connection.execute(source)
        connection.execute(_CLOCK)
        connection.execute("LISTEN midturn")
        start_audit(url)
        yield url, connection


class Server:
    """Stands where the pool would, so that all hosts share one connection."""

    def __init__(self, world, url, connection):
        self.address = Address(url)
        self.away_until = 0
        self.listeners = {}
        self._world, self._connection = world, connection
        self._clock = None
        connection.add_notify_handler(self._pass_on)

    def getconn(self):
        now = self._world.agenda.now
        if now != self._clock:
            self._connection.execute(f"SET simulated.now = {now!r}")
            self._clock = now
        return self._connection

    def putconn(self, _):
        pass

    def restart(self, away_s):
        """A crash also loses what was committed without waiting for the disk."""
        self.away_until = self._world.agenda.now + away_s
        self._connection.execute("TRUNCATE midturn.deltas")
        if self._world.weather.pick(True, False):
            self._connection.execute("DELETE FROM midturn.calls WHERE answer IS NULL")

    def _pass_on(self, hint):
        world = self._world
        for hear, link in self.listeners.items():
            if link.is_up() and not world.weather.strikes("lost_hint"):
                world.agenda.after(world.weather.lag(), hear, hint.payload)


class Link(Database):
    """One process's way to the server."""

    def __init__(self, world, life):
        super().__init__(world.server.address, world.server)
        self._world, self._life = world, life

    def is_up(self):
        return self._world.agenda.now >= max(self._world.server.away_until, self._life.cut_until)

    async def rows_once(self, query, *values, track=Track.OTHER):
        agenda, weather = self._world.agenda, self._world.weather
        done, results = trio.Event(), []

        def arrive():
            outcome = StoreAway("the database cannot be reached")
            if self.is_up():
                try:
                    rows = self._execute(query, values)
                    if not weather.strikes("lost_answer"):
                        outcome = rows
                except StoreError as error:
                    outcome = error
            results.append(outcome)
            agenda.after(weather.lag() if self.is_up() else 1, agenda.wake, done)

        async with self._limits[track]:
            if self._life.dead:
                raise StoreError("the host is dead")
            delay_s = weather.lag()
            if track is Track.COMMIT:
                # A thread that is frozen after the host's last check sends its statement later.
                delay_s += self._life.tempt_fate()
            agenda.after(delay_s, arrive)
            await done.wait()
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]

    @asynccontextmanager
    async def open_store(self):
        yield PostgresStore(self, "simulated")

    @asynccontextmanager
    async def listen(self):
        agenda, server = self._world.agenda, self._world.server
        sender, topics = trio.open_memory_channel(math.inf)

        def hear(topic):
            if hear in server.listeners:
                agenda.touch(sender.send_nowait, topic)

        server.listeners[hear] = self
        try:
            yield topics
        finally:
            del server.listeners[hear]
