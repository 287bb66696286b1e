"""Runs each measurement in a process of its own, so that none inherits another's memory."""

import asyncio
import gc
import importlib
import multiprocessing
import re
import resource
import shlex
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

STANDIN = (sys.executable, str(Path(__file__).with_name("standin.py")))
CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = ("harness", "protocol")
REPEATS = 5
MIB = 1024 * 1024
CAP_BYTES = 2048 * MIB


class Row(NamedTuple):
    measure: str
    figures: str
    ratio: str
    target: str = ""
    met: bool | None = None


def isolated(function, *arguments, tree=None):
    """With `tree`, Midturn is imported from that folder. The measuring code is always this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, function, arguments, tree).result()


def _run(function, arguments, tree):
    if tree is not None:
        sys.path.insert(0, str(tree))
        for package in PACKAGES:
            check_origin(importlib.import_module(package).__file__, tree)
    return asyncio.run(function(*arguments))


def check_origin(file, tree):
    assert Path(file).resolve().parents[1] == tree, f"{file} was imported, which is not of {tree}"


def medians(*calls, repeats=REPEATS):
    """The rivals take turns, so that a change in the machine's speed meets them all."""
    rounds = [[isolated(*call) for call in calls] for _ in range(repeats)]
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


@asynccontextmanager
async def harness_on_standin(*, durable=False, on_notification=None, **options):
    from harness import CodexRuntime, Harness

    # Not the system's temporary folder, which may be in memory and so need no syncing.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as name:
        folder = Path(name)
        binary = folder / "codex"
        binary.write_text(f"#!/bin/sh\nexec {shlex.join(STANDIN)}\n")
        binary.chmod(0o755)
        runtime = CodexRuntime(binary=binary, cwd=folder, on_notification=on_notification)
        options = {"max_concurrent": 200, "drain_s": 0} | options
        if durable:
            options["state_dir"] = folder / "state"
        async with Harness(runtime, **options) as agent:
            yield agent, folder


async def hold_turns(agent, count, text="hold"):
    """Open turns that stay open, and return their sessions."""
    sessions = [f"s{number}" for number in range(count)]
    async with agent.events() as events:
        for session in sessions:
            await agent.submit(session, text)
        while count:
            event = await anext(events)
            count -= event.type == "receipt" and event.state == "seen"
    return sessions


async def in_parallel(work, count, workers):
    numbers = iter(range(count))

    async def worker():
        for number in numbers:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(workers)))


async def ask(agent, session, text="Hello.", **options):
    receipt = await (await agent.submit(session, text, **options)).wait()
    assert receipt.state == "answered", receipt


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))


def watch_peak():
    """Gives a function that tells by how much resident memory has risen at most, from now on."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")

    def rise():
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        return int(peak_kib) * 1024 - before

    return rise
