"""The client's CPU time for each streamed delta, from the first to the last."""

import asyncio
import json
import os
import subprocess
import time

import msgspec

from benchmarks.common import STANDIN, Row, harness_on_standin, hold_turns, medians
from benchmarks.standin import DELTA, WORD


class Params(msgspec.Struct):
    delta: str = ""


class Frame(msgspec.Struct):
    method: str = ""
    params: Params = msgspec.field(default_factory=Params)


decode = msgspec.json.Decoder(Frame).decode


class Meter:
    def __init__(self, deltas):
        self.deltas, self.owed_chars = deltas, deltas * len(WORD)
        self.began, self.cost_us = time.process_time(), None

    def stop(self):
        assert self.owed_chars == 0
        self.cost_us = (time.process_time() - self.began) / self.deltas * 1e6
        return self.cost_us


async def midturn(turns, deltas, pace_ms):
    async with harness_on_standin() as (agent, _):
        await hold_turns(agent, turns, f"flood {turns} {deltas} {pace_ms}")
        meter = Meter(deltas)
        async with agent.events() as events:
            async for event in events:
                if event.type == "text.delta":
                    meter.owed_chars -= len(event.text)
                    if not meter.owed_chars:
                        return meter.stop()
    raise AssertionError("the harness closed early")


async def official(turns, deltas, pace_ms):
    from openai_codex import AsyncCodex, CodexConfig

    async def follow(turn):
        async for event in turn.stream():
            if event.method == DELTA:
                meter.owed_chars -= len(event.payload.delta)
                if not meter.owed_chars:
                    meter.stop()

    async with AsyncCodex(CodexConfig(launch_args_override=STANDIN)) as codex:
        threads = [await codex.thread_start() for _ in range(turns)]
        started = [await thread.turn(f"flood {turns} {deltas} {pace_ms}") for thread in threads]
        meter = Meter(deltas)
        await asyncio.gather(*map(follow, started))
        return meter.cost_us


def order(deltas, pace_ms):
    params = {"threadId": "t" * 36, "input": [{"text": f"flood 1 {deltas} {pace_ms}"}]}
    return json.dumps({"id": 1, "method": "turn/start", "params": params}).encode() + b"\n"


async def floor(_, deltas, pace_ms):
    """Read, split and decode, with no event loop and nobody to tell."""
    with subprocess.Popen(STANDIN, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        os.write(server.stdin.fileno(), order(deltas, pace_ms))
        meter, rest = Meter(deltas), b""
        while meter.owed_chars:
            *lines, rest = (rest + os.read(server.stdout.fileno(), 1 << 18)).split(b"\n")
            for line in lines:
                meter.owed_chars -= len(decode(line).params.delta)
        return meter.stop()


async def bare_asyncio(_, deltas, pace_ms):
    """One task reads and decodes, and nobody is told."""
    pipe = subprocess.PIPE
    server = await asyncio.create_subprocess_exec(*STANDIN, stdin=pipe, stdout=pipe)
    server.stdin.write(order(deltas, pace_ms))
    meter = Meter(deltas)
    while meter.owed_chars:
        meter.owed_chars -= len(decode(await server.stdout.readline()).params.delta)
    cost = meter.stop()
    server.stdin.close()
    await server.wait()
    return cost


def flood():
    one = 1, 100_000, 0
    ours, least = medians((midturn, *one), (floor, *one), repeats=9)
    [theirs] = medians((official, *one), repeats=3)
    yield Row(
        "CPU a delta, 100,000 in one turn",
        f"Midturn {ours:.1f} µs; official {theirs:.0f} µs",
        f"{theirs / ours:.0f} times less",
        "60 times less",
        theirs / ours >= 60,
    )
    yield Row(
        "The same against the floor",
        f"Midturn {ours:.1f} µs; floor {least:.1f} µs",
        f"{ours / least:.1f} times the floor",
        "2",
        ours / least <= 2,
    )


def paced():
    ours, bare, theirs = medians(
        *((rival, 1, 3000, 1) for rival in (midturn, bare_asyncio, official)), repeats=3
    )
    yield Row(
        "CPU a delta, 1 ms apart",
        f"Midturn {ours:.0f} µs; official {theirs:.0f} µs; bare asyncio {bare:.0f} µs",
        f"{ours / bare:.2f} times bare asyncio",
        "1.75",
        ours / bare <= 1.75,
    )
