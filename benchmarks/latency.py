"""How soon a steer is on the wire, and how soon the library has loaded."""

import asyncio
import statistics
import subprocess
import sys
import time

from benchmarks.common import (
    CHECKOUT,
    PACKAGES,
    STANDIN,
    Row,
    check_origin,
    harness_on_standin,
    hold_turns,
    isolated,
)

WINDOW_S = 0.01
SAMPLES = 1000
REQUIRED = {"anyio", "msgspec", "sniffio", "typing_extensions"}
"""What `import harness` may load: anyio brings or looks for the last two."""
STEER_CASES = (
    ("100 silent turns", "hold", False),
    ("100 streaming turns", "flood 100 10000000 1", False),
    ("100 silent turns, durable", "hold", True),
)


def p99(figures):
    return statistics.quantiles(figures, n=100)[-1]


async def steer_delays(text, durable, steers=SAMPLES, pings=SAMPLES):
    """The stand-in notes when it reads each steer, on the clock that both processes share."""
    from harness import QueueSettings

    queue = QueueSettings(debounce_ms=WINDOW_S * 1000)
    async with harness_on_standin(queue=queue, durable=durable) as (agent, _):
        trips, closings = [], []
        for _ in range(pings):
            await asyncio.sleep(WINDOW_S)
            began = time.monotonic()
            await agent.runtime.request("ping")
            trips.append(time.monotonic() - began)
        sessions = await hold_turns(agent, 100, text)
        await asyncio.sleep(0.5)
        for number in range(steers):
            session = sessions[number % 100]
            async with agent.events(session) as events:
                await agent.submit(session, "Steer.")
                event = await anext(events)
                closings.append(event.at + WINDOW_S)
                while not (event.type == "receipt" and event.state == "seen"):
                    event = await anext(events)
        read_at = await agent.runtime.request("bench/steered")
    return trips, [at - closed for at, closed in zip(read_at, closings, strict=True)]


async def official_steer_delay(turns, give_up_s):
    from openai_codex import AsyncCodex, CodexConfig

    async with AsyncCodex(CodexConfig(launch_args_override=STANDIN)) as codex:
        started = [await (await codex.thread_start()).turn("hold") for _ in range(turns)]
        following = [asyncio.create_task(turn.run()) for turn in started]
        await asyncio.sleep(1)
        began, steer = time.monotonic(), asyncio.create_task(started[0].steer("Steer."))
        done, _ = await asyncio.wait([steer], timeout=give_up_s)
        if done:
            took = f"{(time.monotonic() - began) * 1000:.1f} ms"
        else:
            took = f"over {give_up_s} s"
        # Closing needs a worker thread too, and the silent turns may hold them all.
        codex._client._sync.close()
        await asyncio.gather(steer, *following, return_exceptions=True)
    return took


def steer():
    theirs = f"; official {isolated(official_steer_delay, 100, 5)}"
    for name, text, durable in STEER_CASES:
        trips, delays = isolated(steer_delays, text, durable)
        trip, late = statistics.median(trips), p99(delays)
        row = Row(
            f"Window's close to the wire, {name}",
            f"p99 {late * 1e3:.2f} ms, median {statistics.median(delays) * 1e3:.2f} ms; "
            f"idle round trip {trip * 1e3:.2f} ms (p99 {p99(trips) * 1e3:.2f} ms){theirs}",
            f"p99 is {late / trip:.1f} round trips",
        )
        if not durable:  # A durable steer waits for the disk, so it has no target.
            row = row._replace(target="5", met=late / trip <= 5)
        yield row
        theirs = ""


def import_ms(module, tree=None):
    """With `tree`, the module must come from that folder."""
    program = (
        f"import time; t = time.perf_counter(); import {module}; "
        f"print(time.perf_counter() - t, {module}.__file__, end='')"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tree or CHECKOUT, text=True
    )
    seconds, file = output.split(" ", 1)
    if tree is not None:
        check_origin(file, tree)
    return 1000 * float(seconds)


def libraries_loaded():
    program = (
        "import sys; before = set(sys.modules); import harness; print(*set(sys.modules) - before)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=CHECKOUT, text=True)
    names = {module.partition(".")[0] for module in modules.split()}
    return names - sys.stdlib_module_names - set(PACKAGES)


def imports():
    # As after `pip install`, both have their bytecode.
    for module in ("harness", "protocol", "openai_codex"):
        program = (
            f"import compileall, {module} as m; compileall.compile_dir(m.__path__[0], quiet=1)"
        )
        subprocess.run([sys.executable, "-c", program], check=True)
    rounds = [(import_ms("harness"), import_ms("openai_codex")) for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    loaded = libraries_loaded()
    yield Row(
        "`import harness`",
        f"Midturn {ours:.0f} ms; official {theirs:.0f} ms; loads {', '.join(sorted(loaded))}",
        f"{theirs / ours:.1f} times faster",
        "6, and no extra",
        theirs / ours >= 6 and loaded <= REQUIRED,
    )
