"""What happens in the middle of a turn on the real Codex, judged through the public API."""

import pytest

from harness.testing import Gate, shell
from tests.watching import codex_on, scripted_harness

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def answered(r, text):
    receipt = await r.say(text)
    assert await r.settled(receipt) == ["answered"], receipt.reason


# A command that outlives its run

# It ends with its folder at the latest.
SERVE = shell("touch serving; while [ -e serving ]; do sleep 0.1; done", yield_time_ms=250)


async def test_a_command_that_is_left_running_is_not_called_cancelled():
    async with scripted_harness(codex_on, SERVE, "serving") as r:
        await answered(r, "start the server")
        ended = await r.event("run.ended")
        [command] = (await r.agent.status("s")).background
    [tool] = r.all("tool.ended")
    assert (tool.status, tool.call, tool.run) == ("left_running", command.id, ended.run)


async def test_a_stop_cancels_its_own_runs_command_beside_one_that_was_left_running():
    gate = Gate()
    async with scripted_harness(codex_on, SERVE, "serving", SERVE, gate) as r:
        await answered(r, "start the server")
        await r.say("start another")
        await gate.reached()
        await r.agent.stop("s")
        await r.event("run.ended", 2)
        assert len((await r.agent.status("s")).background) == 1
    assert [event.status for event in r.all("tool.ended")] == ["left_running", "cancelled"]
