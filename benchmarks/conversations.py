"""A large conversation on the real Codex and PostgreSQL: copied, forked, moved and recovered."""

import asyncio
import base64
import io
import multiprocessing
import os
import resource
import shlex
import shutil
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.common import MIB, Row, ask, isolated, watch_peak

SIZES_MB = (30, 300)
TARGET_BYTES = 200 * MIB
TARGET_WAIT_S = 1
CAP_BYTES = 768 * MIB
SLOW_S = 600


def cap_host_memory():
    """Only the soft limit, which Codex's wrapper lifts: Codex holds all that it tells the model."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, resource.RLIM_INFINITY))


def noise():
    """A picture of about 4 MB."""
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (1100, 1100), os.urandom(3 * 1100 * 1100)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def harness_at(folder, home, **options):
    from harness import CodexRuntime, Harness

    runtime = CodexRuntime(
        binary=folder / "codex", home=folder / home, cwd=folder / "work", request_timeout_s=SLOW_S
    )
    return Harness(runtime, state_dir=folder / "state", **options)


def rollout_bytes(home):
    return sum(path.stat().st_size for path in home.rglob("rollout-*.jsonl"))


async def talk(folder, size_mb):
    async with harness_at(folder, "a") as agent:
        while rollout_bytes(folder / "a") < size_mb * 0.95e6:
            await ask(agent, "s", "Look.", images=[noise() for _ in range(3)])
    return rollout_bytes(folder / "a")


@asynccontextmanager
async def measured(folder, home, url, figures):
    """Adds the rise in memory, and another session's longest waits for `status` and a commit."""
    status_s, commit_s = [0], [0]

    async def time_calls(waits, call):
        while True:
            due = time.perf_counter() + 0.05
            await asyncio.sleep(0.05)
            await call()
            waits.append(time.perf_counter() - due)

    cap_host_memory()
    async with harness_at(folder, home, store=url) as agent, asyncio.TaskGroup() as tasks:
        rise = watch_peak()
        bystanders = [
            tasks.create_task(time_calls(status_s, lambda: agent.status("other"))),
            tasks.create_task(time_calls(commit_s, lambda: agent.submit("another", "/status"))),
        ]
        yield agent
        for task in bystanders:
            task.cancel()
        figures += rise(), max(status_s), max(commit_s)


async def copy(folder, url):
    from harness.store.postgres.copying import copy_state

    cap_host_memory()
    rise = watch_peak()
    copy_state(folder / "state", url)
    return [rise(), 0, 0]


async def run(folder, url, home, session):
    async with measured(folder, home, url, figures := []) as agent:
        await ask(agent, session)
    return figures


async def fork(folder, url):
    async with measured(folder, "a", url, figures := []) as agent:
        await agent.fork("s", "fork")
    return figures


async def hang(folder, url):
    async with harness_at(folder, "a", store=url) as agent:
        await agent.submit("s", "Hang.", message_id="hang")
        await asyncio.sleep(SLOW_S)


def doomed_host(folder, url):
    asyncio.run(hang(folder, url))


async def recover(folder, url):
    from tests.postgres import run

    async with measured(folder, "b", url, figures := []) as agent:
        query = "UPDATE midturn.hosts SET expires_at = 0 WHERE name <> %s"
        await asyncio.to_thread(run, url, query, agent.load().host)
        receipt = await (await agent.receipt("s", "hang")).wait()
        assert receipt.state == "answered", receipt
    return figures


async def all_steps(folder, url, size_mb):
    """The scripted model stays in this process, and each step is a host in a new one."""
    from harness.testing import Pause, ScriptedModel
    from protocol import find_codex

    hangs = asyncio.Event()
    pictures = []

    def answer(prompt):
        pictures.append(sum(part["type"] == "input_image" for part in parts_of(prompt)))
        model.prompts.clear()
        if not hangs.is_set() and any(part.get("text") == "Hang." for part in parts_of(prompt)):
            hangs.set()
            return Pause()
        return "Seen."

    async def step(function, *arguments):
        return await asyncio.to_thread(isolated, function, folder, *arguments)

    async with ScriptedModel(default=answer) as model:
        for home in ("a", "b"):
            shutil.copytree(model.home, folder / home)
        (folder / "work").mkdir()
        wrapper = f'#!/bin/sh\nulimit -d unlimited\nexec {shlex.quote(str(find_codex()))} "$@"\n'
        (folder / "codex").write_text(wrapper)
        (folder / "codex").chmod(0o755)
        size = await step(talk, size_mb)
        del pictures[:-1]
        figures = {
            "`store copy`": await step(copy, url),
            "the first run after it": await step(run, url, "a", "s"),
            "a fork": await step(fork, url),
            "the fork's first run, on another host": await step(run, url, "b", "fork"),
        }
        host = multiprocessing.get_context("spawn").Process(target=doomed_host, args=(folder, url))
        host.start()
        try:
            await asyncio.wait_for(hangs.wait(), SLOW_S)
        finally:
            host.kill()
            host.join()
        figures["a recovery on another host"] = await step(recover, url)
    assert len(set(pictures)) == 1 and pictures[0], f"the model lost pictures: {pictures}"
    return size, figures


def parts_of(prompt):
    return [part for item in prompt.input for part in item.get("content") or ()]


def measure(size_mb):
    from tests.postgres import throwaway_server

    with (
        throwaway_server(fsync="on") as server,
        tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as name,
    ):
        return asyncio.run(all_steps(Path(name).resolve(), server.url(), size_mb))


def conversations(sizes_mb=SIZES_MB):
    (small_size, small), (large_size, large) = map(measure, sizes_mb)
    for name, (rise, status_s, commit_s) in large.items():
        figures = f"{small[name][0] / MIB:.0f} and {rise / MIB:.0f} MiB more"
        if status_s:
            figures += f"; others wait {status_s:.2f} s for `status`, {commit_s:.2f} s for a commit"
        yield Row(
            f"A conversation of {small_size / 1e6:.0f} and of {large_size / 1e6:.0f} MB: {name}",
            figures,
            f"{rise / large_size:.0%} of the larger",
            "200 MiB, and 1 s for `status`",
            rise < TARGET_BYTES and status_s < TARGET_WAIT_S,
        )
