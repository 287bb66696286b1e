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


def is_true(steer, *, was_seen, was_given, copies):
    """`was_given` is about the prompts before the stop, and `copies` about the one after it."""
    if steer.state == "cancelled":
        return not (steer.in_history or was_seen or was_given or copies)
    # One that has entered is `interrupted` even if no call has had it, since later ones will.
    stays = steer.state == "interrupted" and steer.in_history and copies == 1
    return stays and (was_given or not was_seen)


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
            copies = r.model.prompts[-1].count(marker)
            was_seen = bool(r.all("receipt", id=steer.id, state="seen"))
            true = is_true(steer, was_seen=was_seen, was_given=was_given, copies=copies)
            if true and first.state == "interrupted":
                tally[f"{steer.state}, {'seen' if was_seen else 'unseen'}"] += 1
            else:
                tally["wrong"] += 1
                print(f"{number}: {first.state}, {steer}, {was_seen=}, {was_given=}, {copies=}")
            r.model.prompts.clear()
    return tally


if __name__ == "__main__":
    make, count = MAKERS[sys.argv[1]], int(sys.argv[2]) if sys.argv[2:] else 100
    at_the_end = anyio.run(race.trial, count, 0, make)
    print("at a turn's end:", dict(at_the_end), flush=True)
    at_a_stop = anyio.run(stop_trial, make, count)
    print("at a stop:", dict(at_a_stop))
    sys.exit(bool(at_the_end["wrong"] or at_a_stop["wrong"] or at_a_stop["survivors"]))
