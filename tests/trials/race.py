"""Aims steers at the last milliseconds of real turns: `python -m tests.trials.race [COUNT]`."""

import random
import re
import sys
from collections import Counter

import anyio

from harness.testing import Gate
from tests.watching import codex_on, scripted_harness

_HEAD_START_S = 0.02
"""Some agents end a turn faster than a steer travels, so the steer may have to leave first."""


async def _release_soon(gate):
    await anyio.sleep(_HEAD_START_S)
    gate.release()


async def trial(count, seed=0, make_runtime=codex_on):
    """Count how each steer got through, and how often it stands in the prompt that answered it."""
    rng, tally, aim_s = random.Random(seed), Counter(), _HEAD_START_S
    async with scripted_harness(make_runtime) as r:
        for number in range(count):
            session, marker, gate = f"s{number // 10}", f"<steer {number}>", Gate()
            r.model.add(["Done.", gate])
            runs = len(r.all("run.started"))
            first = await r.say("Work.", session)
            await gate.reached()
            await r.reach(first, "seen")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_release_soon, gate)
                await anyio.sleep(aim_s * rng.uniform(0.8, 1.2))
                steer = await r.say(marker, session)
            await r.settled(first, steer)
            continued = steer.via == "steer" and len(r.all("run.started")) - runs > 1
            tally["continuation" if continued else str(steer.via)] += 1
            # Home in on the end of the turn: later after a hit, earlier after a miss.
            aim_s *= 1 if continued else 1.1 if steer.via == "steer" else 0.9
            copies = r.model.prompts[-1].count(marker)
            tally["once" if copies == 1 and steer.state == "answered" else "wrong"] += 1
        for prompt in r.model.prompts:
            markers = re.findall(r"<steer \d+>", "".join(prompt.user_texts))
            tally["wrong"] += len(markers) != len(set(markers))
    return tally


if __name__ == "__main__":
    result = anyio.run(trial, int(sys.argv[1]) if sys.argv[1:] else 300)
    print(dict(result))
    sys.exit(bool(result["wrong"]))
