"""Aims interrupts at the instant in which a steer enters, and stalls Codex as a busy machine does.

python -m tests.trials.overtaken [COUNT]
"""

import os
import random
import signal
import sys
from collections import Counter

import anyio

from harness.testing import Pause
from tests.watching import codex_children, codex_on, scripted_harness

_PAST_THE_GRACE_S = 0.11


async def trial(count, seed=0):
    """Count the steers by their outcome, and by whether the next prompt held them."""
    rng, tally, aim_s = random.Random(seed), Counter(), 0.02

    def respond(prompt):
        if prompt.user_texts[-1].endswith("Newer."):
            return "Done."
        return ["Working.", Pause()]

    async with scripted_harness(codex_on, default=respond) as r:
        [codex] = codex_children()
        for number in range(count):
            session, marker = f"s{number // 10}", f"<steer {number}>"
            await r.reach(await r.say("Work.", session), "seen")
            steer = await r.say(marker, session)
            await r.reach(steer, "sent")
            await anyio.sleep(aim_s * rng.uniform(0.3, 1.7))
            newer = await r.say("Newer.", session, mode="interrupt")
            for _ in range(3):
                await anyio.sleep(rng.uniform(0.0005, 0.003))
                os.kill(codex, signal.SIGSTOP)
                try:
                    await anyio.sleep(_PAST_THE_GRACE_S)
                finally:
                    os.kill(codex, signal.SIGCONT)
            await r.settled(steer, newer)
            copies = r.model.prompts[-1].count(marker)
            aim_s *= 0.85 if copies else 1.15
            tally[f"{steer.state}, in the prompt {copies} times"] += 1
            tally["without an echo"] += "left no record" in steer.reason
            tally["wrong"] += copies != (steer.state == "interrupted")
    return tally


if __name__ == "__main__":
    result = anyio.run(trial, int(sys.argv[1]) if sys.argv[1:] else 100)
    print(dict(result))
    sys.exit(bool(result["wrong"]))
