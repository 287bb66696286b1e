"""Hosts that take turns on one state directory. Each has a Codex that outlives its turns."""

import shutil
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from harness import CodexRuntime, Tool
from harness.sessions.journal import StoredTranscript
from harness.testing import ScriptedModel
from tests.watching import texts, watching

USUAL = {"sandbox": "workspace-write", "approval_policy": "never"}


async def _weather(_):
    return "Sunny."


TOOLS = [Tool("weather", "Tells the weather.", {"type": "object"}, _weather)]


def another_home(model, folder):
    folder.mkdir()
    for name in ("config.toml", ".env"):
        shutil.copy(model.home / name, folder)
    return folder


class StaysOpen(CodexRuntime):
    """It is opened by the test, and a harness only borrows it."""

    def open(self, tools):
        return nullcontext()

    def really_open(self):
        return super().open(TOOLS)


class Hosts:
    def __init__(self, model, folder, stack):
        self.model = model
        self.state = folder / "state"
        self.homes = {}
        self.runtimes = {}
        self._folder = folder
        self._stack = stack

    async def add(self, name, home=None, **options):
        if "url" not in options:
            options["home"] = home or another_home(self.model, self._folder / name)
            self.homes[name] = options["home"]
        self.runtimes[name] = StaysOpen(cwd=self.model.cwd, **USUAL | options)
        await self._stack.enter_async_context(self.runtimes[name].really_open())

    @asynccontextmanager
    async def on(self, name, *, state=None, **options):
        runtime = self.runtimes[name]
        async with watching(runtime, state_dir=state or self.state, tools=TOOLS, **options) as r:
            r.model = self.model
            yield r
            for session in ("s", "copy"):
                await runtime.let_go(session)

    async def say(self, name, text, session="s", **options):
        """What people had written in the prompt that answered it."""
        async with self.on(name, **options) as r:
            assert await r.settled(await r.say(text, session)) == ["answered"]
            self.thread = (await r.agent.status(session)).thread
            assert not r.all("notice", code="context_lost")
        return texts(self.model.prompts[-1])

    async def as_if_killed(self, r):
        """The state that a kill would leave now. The harness itself goes on, as if frozen."""
        await r.say("/status")
        return shutil.copytree(self.state, self._folder / "left")


@asynccontextmanager
async def two_hosts(folder, *script, names="ab", **options):
    async with ScriptedModel(*script) as model, AsyncExitStack() as stack:
        hosts = Hosts(model, folder, stack)
        for name in names:
            await hosts.add(name, **options)
        yield hosts


def count_loads(monkeypatch):
    loads, load = [], StoredTranscript.snapshot

    async def counted(self):
        loads.append(await load(self))
        return loads[-1]

    monkeypatch.setattr(StoredTranscript, "snapshot", counted)
    return loads
