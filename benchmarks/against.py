"""Midturn's own figure behind each row, on an earlier revision and on this checkout.

Both trees are measured by this checkout's benchmark code, in this environment. They take turns, so
that a change in the machine's speed meets them alike. Every figure is a cost: less is better.
"""

import asyncio
import compileall
import math
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import deltas, inputs, latency, real, scale, serving
from benchmarks.common import CHECKOUT, PACKAGES, isolated

LEGEND = """
A figure is the median of its rounds, and less is better. A spread is the range of one tree's
rounds, as a share of their median. A change is named if it is over 1% and the two ranges do not
overlap. Chance alone parts the ranges of one row in 3 at 2 rounds, one in 10 at 3, and one in 126
at 5, so measure such a row again with more --rounds. Most sizes are below the full table's."""


class Case(NamedTuple):
    title: str
    """`{size}` stands for the size."""
    measure: Callable[[Path, int], dict[str, float]]
    """Takes a tree and the size, and gives each figure under its unit."""
    size: int
    rounds: int


def delta_cost(turns, pace_ms, tree, size):
    return {"µs": isolated(deltas.midturn, turns, size, pace_ms, tree=tree)}


def steer_delay(text, durable, tree, size):
    _, delays = isolated(latency.steer_delays, text, durable, size, 0, tree=tree)
    return {"median ms": statistics.median(delays) * 1e3, "p99 ms": latency.p99(delays) * 1e3}


def import_time(tree, _):
    return {"ms": latency.import_ms("harness", tree)}


def idle_cost(tree, size):
    memory, tasks, timers = isolated(scale.idle_cost, size, tree=tree)
    return {"KiB each": memory / size / 1024, "more tasks and timers": tasks + timers}


def submit_time(tree, size):
    return {"µs each": 1e6 / isolated(scale.submit_rate, size, tree=tree)}


def time_growth(work, tree, size):
    small, large = (isolated(scale.cost_of, work, n, False, tree=tree) for n in (size // 10, size))
    return {"s of CPU": large, "times the CPU of a tenth": large / small}


def memory_growth(work, tree, size):
    small, large = (isolated(scale.cost_of, work, n, True, tree=tree) for n in (size // 10, size))
    return {"MiB": large / scale.MIB, "times the memory of a tenth": large / small}


def growth_cases():
    for name, work, small in scale.GROWTH_CASES:
        yield Case(f"{{size:,}} {name}", partial(time_growth, work), 4 * small, 3)
        # Tracing the heap is slow, and its figures hardly vary.
        yield Case(f"{{size:,}} {name}", partial(memory_growth, work), 2 * small, 2)


def soak_levels(tree, size):
    samples = isolated(scale.soak_samples, size, tree=tree)
    half, end = samples[4], samples[-1]
    figures = dict(zip(scale.SOAK_FIGURES, end, strict=True))
    figures["times the level at half, at most"] = max(b / a for a, b in zip(half, end, strict=True))
    return figures


def real_cost(tree, size):
    ours, codex = asyncio.run(real.with_model(size, tree))
    return {"s of Midturn's CPU": ours, "s of Codex's CPU": codex}


def refusal_cost(tree, _):
    return {"MiB": isolated(serving.refusal_cost, "images", b'"ab"', tree=tree) / scale.MIB}


def stall_cost(cost, tree, size):
    return {"MiB": isolated(cost, size, tree=tree) / scale.MIB}


def image_cost(tree, size):
    data = isolated(inputs.plain_image, "WEBP", size, {"lossless": True})
    return {"MiB": isolated(inputs.images_cost, [data], tree=tree) / scale.MIB}


def diffs_cost(tree, size):
    return {"MB": isolated(inputs.diffs_cost, size, tree=tree) / 1e6}


CASES = {
    "flood": [
        Case("CPU a delta, {size:,} in one turn", partial(delta_cost, 1, 0), 100_000, 7),
        Case("CPU a delta, {size:,} over 200 turns", partial(delta_cost, 200, 0), 100_000, 7),
    ],
    "paced": [Case("CPU a delta, {size:,} at 1 ms apart", partial(delta_cost, 1, 1), 1500, 5)],
    "steer": [
        Case(f"{{size:,}} steers to the wire, {name}", partial(steer_delay, text, durable), 300, 3)
        for name, text, durable in latency.STEER_CASES
    ],
    "imports": [Case("`import harness`", import_time, 1, 15)],
    "idle": [Case("{size:,} idle sessions", idle_cost, 4000, 3)],
    "durable": [Case("{size:,} durable `submit`, 100 senders", submit_time, 10_000, 5)],
    "growth": list(growth_cases()),
    "soak": [Case("Soak of {size:,} durable messages", soak_levels, 5000, 2)],
    "bodies": [Case("Refusing a 30 MB body of short strings", refusal_cost, 1, 2)],
    "stalled": [
        Case("{size:,} stalled replays", partial(stall_cost, serving.replay_cost), 30, 2),
        Case("{size:,} stalled streams", partial(stall_cost, serving.live_cost), 300, 2),
    ],
    "images": [Case("Ten WebPs of {size:,} pixels a side at once", image_cost, 2500, 2)],
    "diffs": [Case("Stored diffs of {size:,} edits", diffs_cost, 100, 2)],
    "real": [Case("{size:,} sessions on the real Codex", real_cost, 20, 3)],
}
"""The other measures need what version 0.1.0 does not have."""


@contextmanager
def unpacked(revision):
    git = ["git", "archive", "--end-of-options", revision, *PACKAGES]
    archive = subprocess.run(git, cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"cannot unpack {revision}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory(prefix="midturn-bench-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder).resolve()


def take_turns(case, trees, rounds):
    """For each unit, the figures of each tree. Each tree goes first in every other round."""
    figures = defaultdict(lambda: {tree: [] for tree in trees})
    order = list(trees)
    for _ in range(rounds):
        for tree in order:
            for unit, figure in case.measure(tree, case.size).items():
                figures[unit][tree].append(figure)
        order.reverse()
    return figures


def share(part, whole, form):
    if whole == 0:
        return "-"
    return format(part / whole, form)


def spread(figures):
    return share(max(figures) - min(figures), abs(statistics.median(figures)), ".0%")


def change(then, now):
    if math.isclose(statistics.median(then), statistics.median(now), rel_tol=0.01):
        return ""
    if min(now) > max(then):
        return "**worse**"
    if max(now) < min(then):
        return "better"
    return ""


def cells(then, now):
    before, after = statistics.median(then), statistics.median(now)
    spreads = f"{spread(then)}, {spread(now)}"
    return (
        f"{before:,.2f}",
        f"{after:,.2f}",
        share(after, before, ".2f"),
        spreads,
        change(then, now),
    )


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_case(case, earlier, rounds):
    title = case.title.format(size=case.size)
    for unit, figures in take_turns(case, (earlier, CHECKOUT), rounds).items():
        print_row(f"{title}: {unit}", str(rounds), *cells(figures[earlier], figures[CHECKOUT]))


def print_table(revision, names, rounds=None):
    with unpacked(revision) as earlier:
        # As after `pip install`, both have their bytecode.
        for package in PACKAGES:
            compileall.compile_dir(earlier / package, quiet=1)
            compileall.compile_dir(CHECKOUT / package, quiet=1)
        heads = ("Measure", "Rounds", revision, "Now", "Ratio", "Spread then, now", "Change")
        print_row(*heads)
        print_row(*["---"] * len(heads))
        for name in names:
            for case in CASES.get(name, ()):
                print_case(case, earlier, rounds or case.rounds)
    print(LEGEND)
