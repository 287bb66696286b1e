"""A harness on a scripted model, on either runtime, with its events collected."""

import functools
import io
import math
import os
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch as replacing

import anyio
import PIL.Image
import trio.testing

from harness import CodexRuntime, Harness, LoopRuntime, QueueSettings, ResponsesModel, Tool
from harness.testing import Call, Gate, ScriptedModel
from harness.validation import checks
from protocol.tasks import background

HOLD = Call("hold")
WAIT_S = 60


def codex_on(model, /, **options):
    defaults = {"sandbox": "workspace-write", "approval_policy": "never"}
    defaults["binary"] = os.environ.get("MIDTURN_TEST_CODEX")  # For a host in a child process.
    return CodexRuntime(home=model.home, cwd=model.cwd, **defaults | options)


def loop_on(model, **options):
    return LoopRuntime(ResponsesModel("scripted", base_url=model.base_url, api_key="x"), **options)


class Watch:
    """Everything that a harness has published."""

    def __init__(self, agent):
        self.agent = agent
        self.events = []
        self.wait_s = WAIT_S
        self._changed = anyio.Event()

    async def collect(self, events):
        async for event in events:
            self.events.append(event)
            self._changed.set()
            self._changed = anyio.Event()

    def all(self, type, **fields):
        return [
            event
            for event in self.events
            if event.type == type and all(getattr(event, k) == v for k, v in fields.items())
        ]

    async def event(self, type, count=1, **fields):
        """Wait for the `count`th such event."""
        with anyio.fail_after(self.wait_s):
            while len(found := self.all(type, **fields)) < count:
                await self._changed.wait()
        return found[count - 1]

    async def reach(self, receipt, state):
        await self.event("receipt", id=receipt.id, state=state)

    async def say(self, text, session="s", **options):
        return await self.agent.submit(session, text, **options)

    async def handed_over(self, *receipts):
        """Wait until Codex has these steers. The loop asks for them at its next boundary."""
        if isinstance(self.agent.runtime, CodexRuntime):
            for receipt in receipts:
                await self.reach(receipt, "sent")

    async def settled(self, *receipts):
        """Wait for the outcomes and their events, and return the states."""
        with anyio.fail_after(self.wait_s):
            for receipt in receipts:
                await self.reach(receipt, (await receipt.wait()).state)
        return [receipt.state for receipt in receipts]


@asynccontextmanager
async def watching(runtime, **options):
    options = {"queue": QueueSettings(debounce_ms=0), "drain_s": 0} | options
    async with watch_of(Harness(runtime, **options)) as watch:
        yield watch


@asynccontextmanager
async def watch_of(agent):
    async with agent, agent.events(after=0) as events, background() as tasks:
        watch = Watch(agent)
        tasks.start_soon(watch.collect, events)
        yield watch


def texts(prompt):
    """What people wrote, without the labels."""
    return [text.rpartition("\n")[2] for text in prompt.user_texts]


@asynccontextmanager
async def scripted_harness(make_runtime, *script, default="OK", **options):
    """The script step `HOLD` calls a tool that runs until `.hold` is released."""
    hold = Gate()

    async def wait(_):
        await hold._hold()
        return "held"

    options["tools"] = [Tool("hold", "Waits.", {"type": "object"}, wait), *options.get("tools", ())]
    async with (
        ScriptedModel(*script, default=default) as model,
        watching(make_runtime(model), **options) as watch,
    ):
        watch.model, watch.hold = model, hold
        yield watch


@asynccontextmanager
async def busy(make_runtime, *script, **options):
    """A harness whose session is in the middle of a tool call, for the message `.first`."""
    async with scripted_harness(make_runtime, HOLD, *script, **options) as watch:
        watch.first = await watch.say("start")
        await watch.hold.reached()
        yield watch


def picture(colour="red", format="PNG"):
    data = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), colour).save(data, format)
    return data.getvalue()


def checks_in_process():
    """Virtual time does not wait for a worker process, so its checks are made in this one."""

    async def check(validator, request):
        return checks.check(request)

    return replacing("harness.validation.validator.Validator._check", check)


def virtual_time(test):
    """Run an async test on a clock that jumps whenever every task waits."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        clock = trio.testing.MockClock(autojump_threshold=0)
        # The clock would also jump while a large commit is on its thread.
        no_thread = replacing("harness.store.sqlite.store._LARGE_COMMIT_CHARS", math.inf)
        with checks_in_process(), no_thread:
            trio.run(functools.partial(test, *args, **kwargs), clock=clock)

    return run


async def eventually(condition):
    """For what announces itself in no other way, such as a file or a process."""
    with anyio.fail_after(WAIT_S):
        while not (value := condition()):
            await anyio.sleep(0.01)
    return value


def processes(matches):
    """The ids of the live processes for whose parent id and command line `matches` is true."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            state, parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
            command = (
                (folder / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
            )
        except OSError:
            continue
        if state != "Z" and matches(int(parent), command):
            found.append(int(folder.name))
    return found


def agent_children():
    """This process's children, other than the workers that check schemas."""
    return processes(lambda parent, line: parent == os.getpid() and checks.__file__ not in line)


def codex_children(pid=None):
    """Those of a host, or of its watchdog."""
    parents = {pid or os.getpid(), *watchdogs(pid)}
    return processes(lambda parent, line: parent in parents and "app-server" in line)


def watchdogs(pid=None):
    host = pid or os.getpid()
    return processes(lambda parent, line: parent == host and "watchdog_process.py" in line)


def patch(path, text):
    """A file edit, in the form that Codex takes through its shell tool."""
    return (
        f"apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch\nEOF"
    )


def script(folder, body):
    """An executable to start in Codex's place."""
    path = folder / "fake-codex"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
