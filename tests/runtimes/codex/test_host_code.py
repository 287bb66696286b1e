"""A host's mistakes with the runtime harm nothing else."""

import asyncio

import pytest

from harness import CodexRuntime, Harness, StartupError
from tests.puppet import puppeted
from tests.watching import virtual_time, watching


async def answered(watch, codex):
    receipt = await watch.say("A")
    await (await codex.turn()).answer()
    return await watch.settled(receipt) == ["answered"]


@pytest.mark.parametrize("error", [ValueError, SystemExit, GeneratorExit, asyncio.CancelledError])
@virtual_time
async def test_whatever_the_observer_raises_is_logged_and_the_run_goes_on(error, caplog):
    def observe(notification):
        raise error

    async with puppeted({"on_notification": observe}) as r:
        assert await answered(r, r.codex)
        assert r.codex.connections == 1
    assert "on_notification raised on turn/started" in caplog.text


@virtual_time
async def test_a_runtime_serves_one_harness_at_a_time_and_another_afterwards():
    async with puppeted() as outer:
        runtime = CodexRuntime()
        async with watching(runtime) as first:
            for _ in range(2):
                with pytest.raises(StartupError, match="open already"):
                    async with Harness(runtime):
                        pass
            assert await answered(first, outer.codex)
        async with watching(runtime) as later:
            assert await answered(later, outer.codex)


@pytest.mark.anyio
async def test_a_runtime_that_failed_to_open_can_be_tried_again(tmp_path):
    runtime = CodexRuntime(binary=tmp_path / "absent")
    for _ in range(2):
        with pytest.raises(StartupError, match="no Codex executable"):
            async with Harness(runtime):
                pass
