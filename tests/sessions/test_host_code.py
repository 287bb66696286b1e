"""On asyncio, a user's code can raise a cancellation that is none of ours."""

import asyncio
import functools

import pytest

from harness import Tool
from harness.testing import Call
from tests.watching import loop_on, scripted_harness

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def await_cancelled(*_):
    future = asyncio.Future()
    future.cancel()
    await future


async def test_in_a_tool_it_is_an_error_result(runtime):
    async with scripted_harness(
        runtime, Call("stray"), tools=[Tool("stray", "", {}, await_cancelled)]
    ) as r:
        assert await r.settled(await r.say("Go.")) == ["answered"]
    assert "awaited something that was cancelled" in r.model.prompts[1].tool_results[0]


@pytest.mark.parametrize(
    ("hook", "state"),
    [("before_tool", "answered"), ("after_tool", "answered"), ("follow_up", "failed")],
)
async def test_in_a_hook_it_is_an_exception_like_any_other(hook, state):
    async with scripted_harness(
        functools.partial(loop_on, **{hook: await_cancelled}), Call("hold")
    ) as r:
        r.hold.release()
        assert await r.settled(await r.say("Go.")) == [state]


async def test_in_a_runtime_it_fails_that_run_alone():
    async with scripted_harness(loop_on) as r:
        r.agent.runtime.run = await_cancelled
        assert await r.settled(await r.say("Go.")) == ["failed"]
        del r.agent.runtime.run
        assert await r.settled(await r.say("Again.")) == ["answered"]
