"""What it costs a host to take large messages into one run, and to recover that run after a kill.

The real Codex and the scripted model run in other processes, and neither is counted.
"""

import asyncio
import json
import os
import random
import resource
import shlex
import signal
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from benchmarks.common import MIB, Row, ask, isolated, watch_peak

PICTURE_BYTES = 20_000_000
COUNTS = (1, 11)
"""Of messages. Each is 27 MB in the conversation, which holds its picture in base64."""
CAP_BYTES = 1024 * MIB
WAIT_S = 600


def write_picture(path):
    """A small PNG with a large chunk of its own, so that no time goes into scaling it down."""
    from PIL import Image, PngImagePlugin

    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"paDd", random.Random(1).randbytes(PICTURE_BYTES))
    Image.new("RGB", (64, 64), "red").save(path, pnginfo=chunks)


def write_launcher(path):
    """Codex must not inherit the host's cap."""
    from protocol import find_codex

    codex = shlex.quote(str(find_codex()))
    path.write_text(f'#!/bin/sh\nulimit -S -d unlimited\nexec {codex} "$@"\n')
    path.chmod(0o755)


def harness(folder, home, cwd, released):
    from harness import CodexRuntime, Harness, QueueSettings, Tool

    async def hold(_):
        await released.wait()
        return "held"

    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, resource.RLIM_INFINITY))
    return Harness(
        CodexRuntime(binary=folder / "codex", home=home, cwd=cwd),
        tools=[Tool("hold", "Waits.", {"type": "object"}, hold)],
        queue=QueueSettings(debounce_ms=0),
        state_dir=folder / "state",
    )


@asynccontextmanager
async def measured():
    """Gives the rise in memory, and the most CPU time that the event loop spent in one go."""
    figures = {"stall_s": 0}

    async def tick():
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            figures["stall_s"] = max(figures["stall_s"], time.thread_time() - before)

    rise, ticking = watch_peak(), asyncio.create_task(tick())
    yield figures
    ticking.cancel()
    figures["bytes"] = rise()


async def until(condition):
    async with asyncio.timeout(WAIT_S):
        while not condition():
            await asyncio.sleep(0.02)


async def first_host(folder, home, cwd, count):
    """It is killed once the model has been given all the pictures."""
    released = asyncio.Event()
    async with harness(folder, home, cwd, released) as agent:
        first = await agent.submit("large", "Hold.")
        await until(lambda: first.state == "seen")
        async with measured() as figures:
            steers = [
                await agent.submit(
                    "large", "Look.", message_id=f"m{n}", images=[folder / "picture.png"]
                )
                for n in range(count)
            ]
            await until(lambda: all(steer.state == "sent" for steer in steers))
            released.set()
            await until((folder / "asked").exists)
            await ask(agent, "other")  # Its frames come after the echoes.
        (folder / "figures").write_text(json.dumps(figures))
        os.kill(os.getpid(), signal.SIGKILL)


async def second_host(folder, home, cwd, count):
    agent = harness(folder, home, cwd, asyncio.Event())
    async with measured() as figures, agent, asyncio.timeout(WAIT_S):
        other = asyncio.create_task(ask(agent, "other"))
        await asyncio.sleep(0.01)
        figures["stall_s"] = 0  # So far it was the start-up, with its imports.
        steers = [await agent.receipt("large", f"m{n}") for n in range(count)]
        figures["status_s"] = 0
        while not all(steer.state.final for steer in steers):
            began = time.monotonic()
            await asyncio.sleep(0.01)
            await agent.status("other")
            figures["status_s"] = max(figures["status_s"], time.monotonic() - began - 0.01)
        await other
        outcomes = [(steer.state, steer.reason, steer.redelivered) for steer in steers]
        assert outcomes == [("answered", None, False)] * count, outcomes
        assert agent.runtime.restarts == 0
    return figures


async def killed_and_recovered(count, tree=None):
    from harness.testing import Call, Pause, ScriptedModel

    def respond(prompt):
        if "Hold." not in prompt.user_texts[0]:
            return "Hello."
        if not prompt.images:
            return Call("hold")
        assert len(prompt.images) == count
        if (folder / "asked").exists():
            return "Done."
        (folder / "asked").touch()
        return Pause()

    # Not the system's temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as name:
        folder = Path(name).absolute()
        write_picture(folder / "picture.png")
        write_launcher(folder / "codex")
        async with ScriptedModel(default=respond) as model:
            arguments = folder, model.home, model.cwd, count
            with suppress(BrokenProcessPool):
                await asyncio.to_thread(isolated, first_host, *arguments, tree=tree)
            taking = json.loads((folder / "figures").read_text())
            return taking, await asyncio.to_thread(isolated, second_host, *arguments, tree=tree)


def memory_row(measure, small, large):
    figures = f"{small['bytes'] / MIB:.0f} and {large['bytes'] / MIB:.0f} MiB more"
    return Row(measure, figures, f"{large['bytes'] / small['bytes']:.1f} times")


def recovery():
    taking, recovering = zip(*(asyncio.run(killed_and_recovered(n)) for n in COUNTS), strict=True)
    sizes = " and ".join(f"{count * PICTURE_BYTES * 4 / 3e6:.0f}" for count in COUNTS)
    yield memory_row(f"Pictures of {sizes} MB steer one run, in a burst", *taking)
    recovered = memory_row("That run is recovered after a kill", *recovering)
    yield recovered._replace(target="200 MiB", met=recovering[-1]["bytes"] < 200 * MIB)
    status_s = max(each["status_s"] for each in recovering)
    yield Row(
        "The slowest `status` of another session during the recovery",
        f"{status_s * 1000:.0f} ms",
        "",
        "1 s",
        status_s < 1,
    )
    stall_s = max(each["stall_s"] for each in (*taking, *recovering))
    yield Row(
        "The event loop's longest stretch of CPU time in all of that, after start-up",
        f"{stall_s * 1000:.0f} ms",
        "",
        "100 ms",
        stall_s < 0.1,
    )
