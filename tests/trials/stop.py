"""Stops turns and reviews at random moments: `python -m tests.trials.stop [COUNT]`."""

import random
import sys
import uuid
from collections import Counter

import anyio

from harness.testing import shell
from tests.watching import codex_on, processes, scripted_harness


async def trial(count, seed=0):
    """Count the commands that were still alive a moment after their run was stopped."""
    rng, tally, aim_s = random.Random(seed), Counter(), 0.1
    marker = f"midturn-{uuid.uuid4().hex}"
    command = shell(f"sleep 20; : {marker}")
    async with scripted_harness(codex_on, default=command) as r:
        for number in range(count):
            session, review = f"s{number // 5}", number % 4 == 3
            if number % 5 == 0:  # A stop during the first load would only cancel the message.
                r.model.add("Ready.")
                await r.settled(await r.say("Hello.", session))
            tools = len(r.all("tool.started"))
            receipt = await (r.agent.review(session, "Look.") if review else r.say("Go.", session))
            await anyio.sleep(aim_s * rng.uniform(0, 2))
            started = len(r.all("tool.started")) > tools
            aim_s *= 0.9 if started else 1.1
            for _ in range(rng.randint(1, 3)):
                await r.say("/stop", session)
            await r.settled(receipt)
            tally[f"{receipt.state} {'during' if started else 'before'} its command"] += 1
            with anyio.move_on_after(5):
                while processes(lambda _, line: marker in line):
                    await anyio.sleep(0.05)
            if processes(lambda _, line: marker in line):
                tally[f"survivors of a {'review' if review else 'turn'}"] += 1
                break
        tally["restarts"] = r.agent.runtime.restarts
    return tally


if __name__ == "__main__":
    result = anyio.run(trial, int(sys.argv[1]) if sys.argv[1:] else 100)
    print(dict(result))
    sys.exit(any("survivors" in key for key in result))
