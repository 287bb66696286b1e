"""One of several hosts. Its process can be killed, frozen, cut off and drained."""

from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace
from unittest.mock import patch

import trio
from trio._core._run import GLOBAL_RUN_CONTEXT, Runner

from harness import EventsMissed, Harness, HarnessClosed, LoopRuntime, StoreError, Tool
from harness.runtimes.loop.model import AssistantMessage, ToolCall, UserMessage
from tests.simulation.hosts.database import Link
from tests.watching import checks_in_process

LEASE_S = 10
_life = ContextVar("life", default=None)


def patches(world):
    reschedule = Runner.reschedule

    def hold_if_frozen(runner, task, *arguments):
        reschedule(runner, task, *arguments)
        life = task.context.get(_life)
        if life and life.is_frozen:
            life.held.append(runner.runq.pop())

    async def on_a_thread(function, *arguments, **_):
        """Virtual time would run on, without end, while a real thread worked."""
        with trio.CancelScope(shield=True):
            await world.agenda.sleep(world.weather.lag())
        return function(*arguments)

    replacements = {
        "anyio.to_thread.run_sync": on_a_thread,
        "trio._core._run.Runner.reschedule": hold_if_frozen,
        "secrets.token_hex": lambda _: world.new_id("id"),
        "harness.store.postgres.open_store": lambda _: _life.get().link.open_store(),
        "harness.store.postgres.hosts.listen": Link.listen,
    }
    return [*map(patch, replacements, replacements.values()), checks_in_process()]


class Life:
    """One process, and the model as that process reaches it."""

    def __init__(self, world):
        self.name = world.new_id("host")
        self.link = Link(world, self)
        self.agent = self.tasks = None
        self.dead = self.is_frozen = False
        self.cut_until = self.thawed_at = 0
        self.held = []
        self.working = Counter()
        """By session, the model calls and tools that are going."""
        self._world = world
        self._leaving = trio.Event()

    async def live(self):
        async with trio.open_nursery() as self.tasks:
            self.start_soon(self._serve)

    def start_soon(self, function, *arguments):
        async def in_this_process():
            _life.set(self)
            await trio.lowlevel.checkpoint()
            await function(*arguments)

        self._world.agenda.spawn(self.tasks, in_this_process)

    # What befalls it

    def kill(self):
        self._world.note(self.name, "ends")
        self.dead, self.agent = True, None
        self._thaw()
        self._world.agenda.touch(self.tasks.cancel_scope.cancel)

    def freeze(self):
        for_s = self._world.weather.pick(0.3, 0.65, 0.8, 0.95, 1.05, 1.5, 3) * LEASE_S
        self._world.note(self.name, f"freezes for {for_s} s")
        self.is_frozen = True
        self._world.agenda.after(for_s, self._thaw)
        return for_s

    def cut_off(self):
        self._world.note(self.name, "is cut off")
        self.cut_until = self._world.agenda.now + self._world.weather.pick(0.2, 0.8, 3) * LEASE_S

    def drain(self):
        self._world.note(self.name, "drains")
        self._world.agenda.wake(self._leaving)

    def tempt_fate(self):
        """At a commit. Returns for how long its statement is held up."""
        weather, agenda = self._world.weather, self._world.agenda
        if weather.strikes("kill_in_commit"):
            agenda.after(weather.lag(), self.kill)
        elif not self.is_frozen and weather.strikes("freeze_in_commit"):
            return self.freeze()
        elif weather.strikes("late_commit"):
            return weather.pick(0.1, 0.5, 1.5) * LEASE_S
        return 0

    def _thaw(self):
        if self.is_frozen:
            self.is_frozen, self.thawed_at = False, self._world.agenda.now
            self._world.agenda.touch(GLOBAL_RUN_CONTEXT.runner.runq.extend, self.held)
            self.held = []

    # What it does

    async def _serve(self):
        world = self._world
        tool = Tool("work", "Takes a while.", {"type": "object"}, self._use_tool)
        options = {"queue": world.queue, "max_concurrent": world.slots, "tools": [tool]}
        options |= {"drain_s": world.weather.pick(0, 1, 20), "lease_s": LEASE_S}
        with suppress(StoreError):
            async with Harness(LoopRuntime(self), store="postgresql://", **options) as agent:
                self.start_soon(self._listen, agent)
                if not self.dead:
                    self.agent = agent
                await self._leaving.wait()
        self.kill()

    async def _listen(self, agent):
        last = 0
        # A stream that has to read from the store fails while that is away, and is resumed.
        while self.agent is agent:
            with suppress(StoreError, EventsMissed, HarnessClosed):
                async with agent.events(after=last) as events:
                    async for event in events:
                        if event.seq and not self.dead:
                            self._world.judge.hear(self, last, event)
                            last = event.seq
            await trio.sleep(1)

    async def respond(self, request, stream):
        world = self._world
        users = [each for each in request.messages if isinstance(each, UserMessage)]
        texts = [part.text for each in users for part in each.parts]
        if self.dead:
            await trio.sleep_forever()
        session = world.judge.model_reads(SimpleNamespace(user_texts=texts))
        stream.text("Well")
        await self._work(session, world.model_call_s())
        if world.weather.chance(0.2):
            return AssistantMessage(calls=(ToolCall("", "work", f'{{"session": "{session}"}}'),))
        return AssistantMessage(world.new_id("answer"))

    async def _use_tool(self, arguments):
        await self._work(arguments["session"], self._world.weather.pick(0, 0.3, 2, 2, 40))
        return "done"

    async def _work(self, session, for_s):
        self.working[session] += 1
        try:
            self._world.judge.work_begins(self, session)
            await trio.sleep(for_s)
        finally:
            self.working[session] -= 1
