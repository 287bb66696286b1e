"""Sends "don't" just before a write or an edit: `python -m tests.trials.guard [COUNT]`."""

import functools
import statistics
import sys
from collections import Counter

import anyio

from harness import QueueSettings
from harness.runtimes import SKIPPED
from harness.testing import Gate, shell
from tests.watching import codex_on, patch, scripted_harness


async def trial(count, guard=True):
    """The quiet window is a minute long, so only the guard can get the message through in time."""
    tally, hook_ms = Counter(), []

    def time_hook(notification):
        if notification.method == "hook/completed":
            hook_ms.append(notification.params["run"]["durationMs"])

    runtime = functools.partial(codex_on, guard=guard, on_notification=time_hook)
    async with scripted_harness(
        runtime, queue=QueueSettings(debounce_ms=60_000 if guard else 0)
    ) as r:
        for number in range(count):
            name, session, gate = f"file{number}", f"s{number // 10}", Gate()
            r.model.add([gate, shell(patch(name, "x") if number % 2 else f"echo x > {name}")])
            first = await r.say("Write it.", session)
            await gate.reached()
            dont = await r.say(f"Don't write {name}.", session)
            gate.release()
            await r.settled(first, dont)
            prompt = r.model.prompts[-1]
            told = prompt.count(f"write {name}.") == 1 and SKIPPED.rstrip(".") in "".join(
                prompt.tool_results[-1:]
            )
            tally[
                "written" if (r.model.cwd / name).exists() else "prevented" if told else "other"
            ] += 1
    return tally, hook_ms


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    result, times = anyio.run(trial, count)
    print(dict(result), f"hook: median {statistics.median(times)} ms, longest {max(times)} ms")
    sys.exit(result["prevented"] != count)
