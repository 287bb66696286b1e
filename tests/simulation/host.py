"""The process that runs the real `Harness`. It can be killed, and its disk outlives it."""

import math
from contextlib import asynccontextmanager
from unittest.mock import patch

import trio

from harness import CodexRuntime, Drop, Harness, Mode, QueueSettings, StartupError, Tool
from harness.runtimes.codex.guard import Guard, HookCall
from harness.store.sqlite import SqliteStore
from harness.store.sqlite.connections import FileConnection, MemoryConnection
from protocol import ConnectionClosed
from tests.simulation.codex import MAX_INPUT_CHARS
from tests.simulation.roles import ROLES
from tests.watching import checks_in_process


class _Runtime(CodexRuntime):
    """Tells the judge when a run begins and returns, and changes nothing else."""

    max_input_chars = MAX_INPUT_CHARS

    async def run(self, run):
        judge, life = self.judge, self.life
        if not life.dead:
            judge.run_begins(run)
        ending = await super().run(run)
        if not life.dead:
            judge.run_returns(run, ending)
        return ending


class _Life:
    """One process. Once it is dead, nothing that its tasks still do reaches the outside."""

    def __init__(self):
        self.dead = False
        self.over = trio.Event()
        self.wires = []
        self.tasks = self.must_skip = None


class Host:
    def __init__(self, world, disk):
        self.agent = None
        self.disk = disk
        self._world, self._weather = world, world.weather
        self._life = None
        self._fuse = 0
        pick = world.weather.pick
        self.queue = QueueSettings(
            mode=pick(Mode.STEER, *Mode),
            debounce_ms=pick(0, 50, 500, 500),
            cap=pick(1, 3, 20, 20),
            drop=pick(*Drop),
        )
        self.max_concurrent = 200 if "crowd" in self._weather else pick(1, 2, 8)
        self._durable = bool({"host_crash", "restart"} & self._weather.names) or pick(True, False)
        self._tool = Tool("work", "Takes a while.", {"type": "object"}, self._work)

    def patches(self):
        """Everything of the harness that would reach outside the process."""
        replacements = {
            "anyio.to_thread.run_sync": self._on_a_thread,
            "secrets.token_hex": lambda _: self._world.new_id("id"),
            # Its crashes come in bursts that no work has caused, and every recovery is judged.
            "harness.sessions.registry.MAX_FAILED_RECOVERIES": math.inf,
            "harness.host.sole.open_store": self._open_store,
            "harness.sessions.run_output.changed_since": lambda *_: [],
            "harness.runtimes.codex.launch.Launcher.connection": self._connection,
            "harness.runtimes.codex.server.open_guard": self._open_guard,
            "harness.runtimes.codex.family.owner.now_ticks": lambda: self._world.agenda.now,
            "harness.runtimes.codex.family.owner.find_orphans": lambda *_: [],
            "harness.runtimes.codex.family.owner.end_orphans": self._end_orphans,
        }
        return [*map(patch, replacements, replacements.values()), checks_in_process()]

    async def keep_running(self):
        while True:
            self._life = life = _Life()
            try:
                async with trio.open_nursery() as life.tasks:
                    life.tasks.start_soon(self._live, life)
                    await life.over.wait()
                    if life.dead:
                        life.tasks.cancel_scope.cancel()
            finally:
                self.crash()
            await self._world.agenda.sleep(self._weather.pick(0, 0.05, 2))

    def start_soon(self, function, *arguments):
        self._world.agenda.spawn(self._life.tasks, function, *arguments)

    def crash(self):
        life = self._life
        if not life.dead:
            self._world.note("host", "ends")
            life.dead, self.agent = True, None
            for wire in life.wires:
                wire.close()
            self._world.judge.host_ends()
            self._world.agenda.wake(life.over)

    def crash_at_a_next_commit(self):
        self._fuse = self._weather.pick(2, 2, 4)

    def restart(self):
        """Leave the harness in good order, and open another."""
        self._world.note("host", "shuts down")
        self.agent = None
        self._world.agenda.wake(self._life.over)

    def ask_guard(self, thread, hear):
        life, agenda = self._life, self._world.agenda

        def answer(blocked):
            if not answered:
                answered.append(blocked)
                hear(blocked)

        async def ask():
            agenda.after(self._weather.lag(), answer, await life.must_skip(HookCall(thread)))

        answered = []
        agenda.after(30, answer, True)
        if life.must_skip and not life.dead:
            self.start_soon(ask)

    async def _live(self, life):
        world, weather = self._world, self._weather
        runtime = _Runtime(
            url="ws://simulated.invalid" if "remote" in weather else None,
            guard="guard" in weather,
            idle_s=weather.pick(2, 600),
        )
        runtime.judge, runtime.life = world.judge, life
        harness = Harness(
            runtime,
            queue=self.queue,
            channels={"sms": {"debounce_ms": 1500}},
            state_dir="simulated" if self._durable else None,
            max_concurrent=self.max_concurrent,
            tools=[self._tool],
            roles=ROLES if "roles" in weather else None,
            run_timeout_s=weather.pick(60, 400) if "model_hangs" in weather else 3600,
            approval_timeout_s=20,
            drain_s=weather.pick(0, 1, 5),
        )
        try:
            async with harness as agent:
                await life.tasks.start(self._listen, agent, life)
                if not life.dead:
                    self.agent = agent
                    world.users.host_is_up()
                await life.over.wait()
        except StartupError:
            world.note("host", "cannot start")
        self.crash()
        life.tasks.cancel_scope.cancel()

    async def _listen(self, agent, life, task_status):
        judge, users = self._world.judge, self._world.users
        async with agent.events(after=judge.seq) as events:
            task_status.started()
            async for event in events:
                if life.dead:
                    return
                judge.hear(event)
                if event.type == "approval.requested":
                    users.consider(event)

    async def _work(self, arguments):
        running = self._world.judge.host_tools
        running[arguments["turn"]] += 1
        try:
            await self._world.agenda.sleep(self._weather.pick(0, 0.3, 2, 15))
        finally:
            running[arguments["turn"]] -= 1
        return "done"

    async def _on_a_thread(self, function, *arguments, **_):
        """The work takes effect at one instant, and its caller learns of it at a later one."""
        agenda, life, done, results = self._world.agenda, self._life, trio.Event(), []

        def work():
            self._tempt_fate(life)
            try:
                results.append(function(*arguments))
            except Exception as error:
                results.append(error)
            self._tempt_fate(life)
            agenda.after(self._weather.lag(), agenda.wake, done)

        await trio.lowlevel.checkpoint_if_cancelled()
        agenda.after(self._weather.lag(), work)
        with trio.CancelScope(shield=True):
            await done.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]

    def _tempt_fate(self, life):
        self._fuse -= 1
        if not life.dead and (self._fuse == 0 or self._weather.strikes("host_crash")):
            self.crash()

    @asynccontextmanager
    async def _open_store(self, state_dir):
        reader = writer = MemoryConnection(self.disk)
        if state_dir:
            reader, writer = FileConnection(self.disk, "disk"), FileConnection(self.disk, "disk")
        store, life = await SqliteStore(reader, writer, None).start(), self._life
        commit = store._commit
        store._commit = lambda *arguments: None if life.dead else commit(*arguments)
        yield store

    @asynccontextmanager
    async def _connection(self, *_):
        life = self._life
        await self._world.agenda.sleep(self._weather.pick(0.01, 0.2))
        # The real transport waits for its Codex to exit, so one host never has two.
        while "remote" not in self._weather and life.wires and life.wires[-1].server.alive:
            await self._world.agenda.sleep(0.1)
        if life.dead:
            raise ConnectionClosed("the host is dead")
        wire = self._world.codex.connect()
        life.wires.append(wire)
        try:
            yield wire
        finally:
            wire.close()

    @asynccontextmanager
    async def _open_guard(self, must_skip):
        self._life.must_skip = must_skip
        yield Guard("guard")

    def _end_orphans(self, threads, since):
        """Only what Codex does not list, so that this cannot cover for a missing request."""
        for command in [
            c for thread in threads for c in self._world.codex.threads[thread].commands
        ]:
            if command.began >= since and not (command.listed or self._life.dead):
                command.end("failed")
