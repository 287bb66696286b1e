"""Aims steers at a turn's end, and at a stop: `python -m tests.trials.agents AGENT [COUNT]`."""

import random
import sys
import uuid
from collections import Counter

import anyio

from harness.testing import Pause
from tests.agents import MAKERS, run_command
from tests.trials import race
from tests.watching import processes, scripted_harness

# A cancelled message is in the history, unread, if it had entered when the stop came.
TRUE_OUTCOMES = {("cancelled", False, 0), ("cancelled", True, 1), ("interrupted", True, 1)}


async def stop_trial(make_runtime, count, seed=0):
    """Steer a run that calls one short command after another, and stop it at about that moment.

    The next prompt shows what is in the history. Each command leaves a process behind.
    """
    rng, tally, aim_s = random.Random(seed), Counter(), 0.1
    mark = f"midturn-{uuid.uuid4().hex}"
    command = run_command(f"sh -c 'sleep 60; :' {mark} >/dev/null 2>&1 & sleep 0.05")
    async with scripted_harness(make_runtime) as r:
        for number in range(count):
            session, marker = f"s{number // 10}", f"<steer {number}>"
            r.model.default = lambda prompt: [Pause(0.03), command(prompt)]
            first = await r.say("Go.", session)
            await r.reach(first, "seen")
            await anyio.sleep(rng.uniform(0, 0.1))
            steer = await r.say(marker, session)
            await anyio.sleep(aim_s * rng.uniform(0, 2))
            await r.say("/stop", session)
            await r.settled(first, steer)
            was_given = any(prompt.count(marker) for prompt in r.model.prompts)
            aim_s *= 0.8 if steer.in_history else 1.2
            with anyio.move_on_after(5):
                while processes(lambda _, line: mark in line):
                    await anyio.sleep(0.05)
            tally["survivors"] += len(processes(lambda _, line: mark in line))

            r.model.default = "OK"
            await r.settled(await r.say("What now?", session))
            outcome = str(steer.state), steer.in_history, r.model.prompts[-1].count(marker)
            seen_falsely = steer.state == "interrupted" and not was_given
            if outcome not in TRUE_OUTCOMES or seen_falsely or first.state != "interrupted":
                tally["wrong"] += 1
            tally["{}, in_history={}, copies={}".format(*outcome)] += 1
            r.model.prompts.clear()
    return tally


if __name__ == "__main__":
    make, count = MAKERS[sys.argv[1]], int(sys.argv[2]) if sys.argv[2:] else 100
    at_the_end = anyio.run(race.trial, count, 0, make)
    print("at a turn's end:", dict(at_the_end), flush=True)
    at_a_stop = anyio.run(stop_trial, make, count)
    print("at a stop:", dict(at_a_stop))
    sys.exit(bool(at_the_end["wrong"] or at_a_stop["wrong"] or at_a_stop["survivors"]))
