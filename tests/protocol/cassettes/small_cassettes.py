"""Small cassettes that a test spells out, and a client that speaks in plain frames."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from protocol import memory_pair
from protocol.cassettes import Recorder

ROOT = Path(__file__).parents[3]
FIXTURES = sorted((ROOT / "fixtures").glob("*.jsonl"))
BURST = ROOT / "fixtures/burst.jsonl"
HEADER = {"cassette": 3, "codex": "0.167.0"}


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def frames_of(path, side):
    return [line[side] for line in lines_of(path) if side in line]


def write(path, *entries, **header):
    """Each entry is `(at_ms, side, frame)`, and may go on with its connection."""
    lines = [
        {"at_ms": at, side: frame, **({"connection": rest[0]} if rest else {})}
        for at, side, frame, *rest in entries
    ]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [HEADER | header, *lines]))
    return path


def ask(id, method, thread="t", **params):
    return {"id": id, "method": method, "params": {"threadId": thread, **params}}


def say(id, method, text, thread="t", **params):
    return ask(id, method, thread, input=[{"type": "text", "text": text}], **params)


def news(method, thread="t", **params):
    return {"method": method, "params": {"threadId": thread, **params}}


def ok(id, **result):
    return {"id": id, "result": result}


class Wire:
    def __init__(self, transport):
        self._transport = transport

    async def send(self, *frames):
        for frame in frames:
            await self._transport.send(json.dumps(frame).encode())

    async def hear(self, seconds=0.5):
        """All that arrives within that much virtual time."""
        heard = []
        with anyio.move_on_after(seconds):
            while True:
                heard += map(json.loads, await self._transport.receive())
        return heard


@asynccontextmanager
async def wire(player):
    async with player.connect() as transport:
        yield Wire(transport)


async def record(path, *exchange, **options):
    """Record `(side, frame)` pairs. Each must reach the other side untouched."""
    near, far = memory_pair()
    async with Recorder(path, **options).wrap(near) as tap:
        for side, frame in exchange:
            data = json.dumps(frame).encode()
            sender, receiver = (tap, far) if side == "client" else (far, tap)
            await sender.send(data)
            assert list(await receiver.receive()) == [data]
    return path
