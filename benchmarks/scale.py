"""Many sessions, long queues, large frames and long lives."""

import _sqlite3
import asyncio
import ctypes
import inspect
import os
import statistics
import time
import tracemalloc

from benchmarks.common import (
    Row,
    ask,
    harness_on_standin,
    hold_turns,
    in_parallel,
    isolated,
    medians,
    resident_bytes,
)

MIB = 1024 * 1024
TEXT = "Don't edit anything yet, just show me the plan. " * 4


async def idle_cost(count):
    """One event is kept for each session: the default at 100,000, and in proportion below."""
    async with harness_on_standin(keep_events=count) as (agent, _):
        await ask(agent, "warm-up")
        await asyncio.sleep(0.1)
        before = resident_bytes(), len(asyncio.all_tasks()), timers()
        await in_parallel(lambda number: ask(agent, f"telegram:{number}"), count, 50)
        await asyncio.sleep(2)  # The last threads are being released.
        after = resident_bytes(), len(asyncio.all_tasks()), timers()
    return [now - then for now, then in zip(after, before, strict=True)]


def timers():
    return sum(not timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)


def idle():
    size, tasks, timers = isolated(idle_cost, 100_000)
    yield Row(
        "100,000 idle sessions, each after a turn, without a state directory",
        f"{size / MIB:.0f} MiB, {tasks} more tasks, {timers} more timers",
        f"{size / 100_000 / 1024:.2f} KiB each",
        "4 KiB, no task or timer",
        size <= 100_000 * 4096 and max(tasks, timers) < 10,
    )


async def submit_rate(count):
    from harness import QueueSettings

    queue = QueueSettings("followup", cap=count)
    async with harness_on_standin(queue=queue, durable=True) as (agent, _):
        sessions = await hold_turns(agent, 100)
        began = time.perf_counter()
        await in_parallel(lambda n: agent.submit(sessions[n % 100], TEXT), count, 100)
        rate = count / (time.perf_counter() - began)
        assert agent.load().waiting == count
    return rate


def durable():
    [rate] = medians((submit_rate, 10_000))
    yield Row("Durable `submit`, 100 senders", "SQLite", f"{rate:,.0f} a second")


async def many_sessions(agent, size):
    await asyncio.gather(*(ask(agent, f"s{number}") for number in range(size)))


async def long_queue(agent, size):
    await asyncio.gather(*(ask(agent, "s", TEXT, mode="followup") for _ in range(size)))


async def long_history(agent, size):
    for _ in range(size):
        await ask(agent, "s", TEXT, mode="followup")
    async with agent.events("s", after=0) as events:
        while size:
            size -= (await anext(events)).type == "reply"


GROWTH_CASES = (
    ("sessions at once", many_sessions, 500),
    ("messages in one queue", long_queue, 500),
    ("turns of history", long_history, 500),
)


def stored_bytes():
    """All that SQLite holds in this process, by its own count. Python's `sqlite3` hides that."""
    memory_used = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_memory_used
    memory_used.restype = ctypes.c_int64
    used = memory_used()
    assert used, "this build of SQLite does not count its memory"
    return used


async def cost_of(work, size, traced):
    """CPU seconds, or if `traced` the peak of Python's heap plus the size of the store.

    Resident memory would not do: the small case fits in what the process has already.
    """
    from harness import QueueSettings

    async with harness_on_standin(queue=QueueSettings(cap=10_000, debounce_ms=0)) as (agent, _):
        await ask(agent, "warm-up")
        if traced:
            tracemalloc.start()
        stored, began = stored_bytes(), time.process_time()
        await work(agent, size)
        if traced:
            return tracemalloc.get_traced_memory()[1] + stored_bytes() - stored
        return time.process_time() - began


def mean_costs(work, size):
    """Both sizes run equally long, so that a machine's slow spells weigh on them alike."""
    order = ([size] * 5 + [10 * size] + [size] * 5) * 2
    costs = {size: [], 10 * size: []}
    for n in order:
        costs[n].append(isolated(cost_of, work, n, False))
    return map(statistics.mean, costs.values())


def growth():
    for name, work, size in GROWTH_CASES:
        sizes = size, 10 * size
        small_s, large_s = mean_costs(work, size)
        small, large = (isolated(cost_of, work, n, True) for n in sizes)
        yield Row(
            f"From {size:,} to {10 * size:,} {name}",
            f"{small_s:.2f} to {large_s:.2f} s of CPU; {small / MIB:.1f} to {large / MIB:.1f} MiB",
            f"time {large_s / small_s:.1f} times, memory {large / small:.1f}",
            "12",
            max(large_s / small_s, large / small) <= 12,
        )


SOAK_FIGURES = ("MiB of memory", "tasks", "descriptors", "MiB of state")


def soak_retention(count):
    """The soak squeezes days into minutes, so what is kept must run out within its first half."""
    from harness import Harness

    options = {"keep_events": count}
    # Version 0.1.0, which `--against` may measure, keeps receipts by `keep_events`, and no history.
    if "keep_receipts_s" in inspect.signature(Harness).parameters:
        options["keep_receipts_s"] = options["keep_history_s"] = count / 10_000
    return options


async def soak_samples(count):
    from harness import Mode, QueueSettings

    modes, samples = [mode for mode in Mode if mode is not Mode.INTERRUPT], []
    options = {"queue": QueueSettings(debounce_ms=0), **soak_retention(count)}
    async with harness_on_standin(durable=True, **options) as (agent, folder):

        async def follow():
            async with agent.events() as events:
                async for _ in events:
                    pass

        async def send(number):
            await ask(agent, f"s{number % 60}", TEXT, mode=modes[number % len(modes) - number % 2])

        subscriber = asyncio.create_task(follow())
        for _ in range(10):
            await in_parallel(send, count // 10, 100)
            await asyncio.sleep(0.1)
            stored = sum(path.stat().st_size for path in (folder / "state").iterdir())
            descriptors = len(os.listdir("/proc/self/fd"))
            samples.append(
                (resident_bytes() / MIB, len(asyncio.all_tasks()), descriptors, stored / MIB)
            )
    await subscriber
    return samples


def soak():
    samples = isolated(soak_samples, 100_000)
    half, end = samples[4], samples[-1]
    rise = max(b / a for a, b in zip(half, end, strict=True))
    yield Row(
        "Soak: after 50,000 and 100,000 durable messages",
        "; ".join(
            f"{a:.0f} and {b:.0f} {name}"
            for a, b, name in zip(half, end, SOAK_FIGURES, strict=True)
        ),
        f"at most {rise:.2f} times",
        "level: 1.05",
        rise <= 1.05,
    )
