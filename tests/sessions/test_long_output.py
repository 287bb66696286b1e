"""What a runtime reports has a size limit. `benchmarks/stalls.py` has the times."""

import pytest

from harness import Harness
from harness.events import Commentary, DiffUpdated
from harness.queue.text import MAX_OUTPUT_CHARS
from tests.sessions.toy import COMPLETED, Toy, begin

pytestmark = pytest.mark.anyio


async def test_a_diff_past_the_limit_is_clipped_and_says_so_and_a_reply_stays_whole():
    fitting, long = "é" * MAX_OUTPUT_CHARS, "é" * (MAX_OUTPUT_CHARS + 1)

    async def play(run):
        begin(run)
        run.emit(Commentary(text=fitting))
        run.emit(DiffUpdated(diff=long))
        run.reply(long)
        return COMPLETED

    async with Harness(Toy(go=play)) as agent, agent.events("s") as events:
        receipt = await (await agent.submit("s", "go")).wait()
        seen = {}
        while "reply" not in seen:
            event = await anext(events)
            seen[event.type] = event
    assert seen["commentary"].text == fitting
    assert receipt.reply == seen["reply"].text == long
    diff = seen["diff"].diff
    assert len(diff) == MAX_OUTPUT_CHARS
    assert diff.endswith("é\n[The rest is left out: 4,194,305 characters are too many.]")
