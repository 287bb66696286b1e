"""A host in a process of its own, which a test can kill, freeze and drain.

It submits each line of its input, and drains at the input's end. Its output is one JSON pair a
line, and tells of each frame for Codex before that is sent.
"""

import ctypes
import json
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from harness import CodexRuntime, Harness, Profile, QueueSettings, StoreError, Tool
from protocol import find_codex
from protocol.tasks import background
from protocol.transports.stdio import _Child
from protocol.transports.websocket import _Socket
from tests.agents import MAKERS
from tests.watching import WAIT_S, eventually


class HostProcess:
    def __init__(self, process):
        self.pid = process.pid
        self.told = []
        self._process = process

    def all(self, kind):
        return [value for each, value in self.told if each == kind]

    async def send(self, text, session="s", **options):
        """The text is the message's id as well."""
        await self._process.stdin.send(json.dumps([session, text, options]).encode() + b"\n")

    async def say(self, text, session="s", **options):
        """Returns once it is stored."""
        await self.send(text, session, **options)
        await eventually(lambda: text in self.all("stored"))

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def freeze_group(self):
        os.killpg(self.pid, signal.SIGSTOP)

    def hold_the_gil(self):
        self._process.send_signal(signal.SIGUSR1)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    async def kill(self):
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    async def drain(self):
        await self._process.stdin.aclose()

    async def exited(self):
        with anyio.fail_after(WAIT_S):
            assert await self._process.wait() == 0

    async def listen(self):
        lines = BufferedByteReceiveStream(self._process.stdout)
        with suppress(anyio.IncompleteRead):
            while True:
                self.told.append(json.loads(await lines.receive_until(b"\n", 1 << 20)))


@asynccontextmanager
async def host_process(backend, codex, **options):
    """`codex` holds the arguments of its runtime, and `options` those of its harness.

    For another agent, it has the name as `agent`, and the model's `base_url`, `home` and `cwd`.
    """
    if not codex.keys() & {"url", "agent", "binary"}:
        codex = codex | {"binary": find_codex()}
    arguments = json.dumps([backend, codex, options], default=str)
    command, root = [sys.executable, "-m", __name__, arguments], Path(__file__).parents[2]
    process = await anyio.open_process(command, cwd=root, stderr=None, start_new_session=True)
    async with process:
        host = HostProcess(process)
        try:
            async with background() as tasks:
                tasks.start_soon(host.listen)
                [host.name] = await eventually(lambda: host.all("joined"))
                yield host
        finally:
            with anyio.CancelScope(shield=True):
                await host.kill()


def _tell(kind, value):
    print(json.dumps([kind, value]), flush=True)


def _tell_frames(transport):
    send = transport.send

    async def tell_and_send(self, frame):
        _tell("frame", json.loads(frame))
        await send(self, frame)

    transport.send = tell_and_send


async def _hold(_):
    _tell("tool", "hold")
    await anyio.sleep_forever()


async def _submit(agent, session, text, options):
    """A host that has just thawed refuses calls until it has joined again."""
    with anyio.fail_after(WAIT_S):
        while True:
            try:
                return await agent.submit(session, text, message_id=text, **options)
            except StoreError:
                await anyio.sleep(0.05)


def _hold_the_gil(*_):
    """A call through `PyDLL` keeps the GIL. SIGCONT ends it."""
    ctypes.PyDLL(None).pause()


def runtime_of(codex):
    if "agent" not in codex:
        return CodexRuntime(**codex)
    folders = {name: Path(codex[name]) for name in ("home", "cwd")}
    return MAKERS[codex["agent"]](SimpleNamespace(base_url=codex["base_url"], **folders))


async def _tell_ends(agent):
    async with agent.events(after=0) as events:
        async for event in events:
            if event.type == "run.ended":
                _tell("run ended", event.run)


async def _serve(codex, options):
    profiles = options.get("profiles", {})
    options["profiles"] = {name: Profile(**each) for name, each in profiles.items()}
    options = {"queue": QueueSettings(debounce_ms=0), "drain_s": WAIT_S} | options
    tools = [Tool("hold", "Waits.", {"type": "object"}, _hold)]
    async with (
        Harness(runtime_of(codex), tools=tools, **options) as agent,
        background() as tasks,
    ):
        if "store" not in options:  # No other host can hear its events.
            tasks.start_soon(_tell_ends, agent)
        _tell("joined", agent.load().host)
        async for line in anyio.wrap_file(sys.stdin):
            session, text, options = json.loads(line)
            await _submit(agent, session, text, options)
            _tell("stored", text)


if __name__ == "__main__":
    backend, *arguments = json.loads(sys.argv[1])
    signal.signal(signal.SIGUSR1, _hold_the_gil)
    signal.signal(signal.SIGCONT, lambda *_: None)
    _tell_frames(_Child)
    _tell_frames(_Socket)
    anyio.run(_serve, *arguments, backend=backend)
