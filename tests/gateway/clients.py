"""Real servers on loopback, in this process or as `midturn serve`, and clients for them."""

import json
import os
import re
import sys
from contextlib import asynccontextmanager, suppress
from subprocess import STDOUT
from urllib.parse import quote

import anyio
import httpx
from httpx_sse import aconnect_sse

from harness.gateway import Gateway
from harness.gateway.server import address_of, listen, serving
from tests.watching import WAIT_S, loop_on, scripted_harness

TOKEN = "a-token-for-tests"
SERVE = [sys.executable, "-m", "harness.cli", "serve"]


def at(session, rest):
    return f"/v1/sessions/{quote(session, safe='')}/{rest}"


class Stream:
    """An open event stream, and all that has been read from it."""

    def __init__(self, frames):
        self._frames = frames
        self.events = []
        self.last_id = None

    async def _read(self):
        async for frame in self._frames:
            self.events.append(json.loads(frame.data))
            self.last_id = frame.id
            return self.events[-1]
        return None

    async def until(self, type, **fields):
        with anyio.fail_after(WAIT_S):
            while event := await self._read():
                if event["type"] == type and fields.items() <= event.items():
                    return event
        raise AssertionError(f"the stream ended with no {type} {fields}: {self.events}")

    async def to_the_end(self):
        with anyio.fail_after(WAIT_S):
            while await self._read():
                pass

    def stored(self):
        return [event for event in self.events if event["seq"]]


class Client(httpx.AsyncClient):
    def __init__(self, url, token=TOKEN):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=WAIT_S, trust_env=False)

    async def say(self, text, session="s", wait_s=0, **fields):
        body = {"text": text, **fields}
        answer = await self.post(at(session, "messages"), json=body, params={"wait_s": wait_s})
        assert answer.status_code == (200 if wait_s else 202), answer.text
        return answer.json()

    async def outcome(self, receipt):
        path = at(receipt["session"], f"messages/{quote(receipt['id'], safe='')}")
        return (await self.get(path, params={"wait_s": WAIT_S})).json()

    async def metrics(self):
        lines = (await self.get("/metrics")).text.splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    async def open_streams_reach(self, count):
        with anyio.fail_after(WAIT_S):
            while (await self.metrics())["midturn_open_streams"] != count:
                await anyio.sleep(0.01)

    @asynccontextmanager
    async def follow(self, path="/v1/sessions/s/events", last_id=None):
        headers = {"last-event-id": str(last_id)} if last_id else {}
        async with aconnect_sse(self, "GET", path, headers=headers) as source:
            assert source.response.status_code == 200, await source.response.aread()
            frames = source.aiter_sse()
            try:
                yield Stream(frames)
            finally:
                await frames.aclose()


def refusal(answer):
    """The status and the code, from the one shape that every error has."""
    assert answer.headers["content-type"] == "application/json"
    (error,) = answer.json().values()
    assert answer.json() == {"error": error} and error["message"]
    return answer.status_code, error["code"]


@asynccontextmanager
async def on_loopback(app):
    with listen("127.0.0.1", 0) as listener:
        url = address_of(listener)
        async with serving(app, listener):
            yield url


@asynccontextmanager
async def site(*script, runtime=loop_on, max_streams=8, token_dir=None, **options):
    """A harness behind a gateway: `.url`, and the client `.http`."""
    async with (
        scripted_harness(runtime, *script, **options) as watch,
        Gateway(watch.agent, token=TOKEN, max_streams=max_streams, token_dir=token_dir) as gateway,
        on_loopback(gateway) as watch.url,
        Client(watch.url) as watch.http,
    ):
        yield watch


def environment(folder, token=TOKEN):
    """Keeps a server's default state directory inside `folder`."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MIDTURN_")}
    own = {"HOME": str(folder), "XDG_STATE_HOME": str(folder / "state")}
    own["MIDTURN_LOG_LEVEL"] = "warning"
    if binary := os.environ.get("MIDTURN_TEST_CODEX"):
        own["MIDTURN_CODEX"] = binary
    return inherited | own | ({} if token is None else {"MIDTURN_TOKEN": token})


class Served:
    """A `midturn serve` process, and what it has printed."""

    def __init__(self, process):
        self.process = process
        self.output = ""

    async def printed(self, pattern):
        with anyio.fail_after(WAIT_S):
            while not (found := re.search(pattern, self.output)):
                try:
                    self.output += (await self.process.stdout.receive()).decode()
                except anyio.EndOfStream:
                    raise AssertionError(f"it ended without {pattern}: {self.output}") from None
        return found[1]

    async def exit_status(self):
        with anyio.fail_after(WAIT_S):
            async for chunk in self.process.stdout:
                self.output += chunk.decode()
            return await self.process.wait()


@asynccontextmanager
async def served(folder, *flags, token=TOKEN, port=0, variables=None):
    command = [*SERVE, "--port", str(port), *map(str, flags)]
    env = environment(folder, token) | (variables or {})
    async with await anyio.open_process(command, env=env, cwd=folder, stderr=STDOUT) as process:
        server = Served(process)
        try:
            server.url = await server.printed(r"console at (\S+)\n")
            async with Client(server.url, token) as server.http:
                yield server
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            await server.exit_status()


def flags_for(model, folder, drain_s=0):
    """Flags for the real Codex on `model`, which outlives the server."""
    path = folder / "midturn.toml"
    path.write_text(f"[limits]\ndrain_s = {drain_s}\n[codex]\nhome = '{model.home}'\n")
    policy = "--sandbox", "workspace-write", "--approval-policy", "on-request"
    return "--config", path, "--cwd", model.cwd, "--debounce", "0", *policy
