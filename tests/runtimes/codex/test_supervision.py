"""Killing the real binary."""

import functools
import os
import shutil
import signal

import pytest

from harness import CodexRuntime, Harness, StartupError
from harness.testing import shell
from protocol import find_codex
from tests.watching import (
    busy,
    codex_children,
    codex_on,
    eventually,
    script,
    scripted_harness,
    texts,
)

pytestmark = pytest.mark.anyio


async def kill(r, signal=signal.SIGKILL):
    [pid] = codex_children()
    os.kill(pid, signal)
    await eventually(lambda: r.agent.runtime.restarts and pid not in codex_children())


async def test_after_a_kill_a_buffered_steer_is_delivered_again_in_the_same_sandbox():
    runtime = functools.partial(codex_on, sandbox="read-only")
    async with busy(runtime, shell("touch made")) as r:
        steer = await r.say("steer")
        await r.reach(steer, "sent")
        await kill(r)
        await r.settled(r.first, steer)
        assert not (r.model.cwd / "made").exists()
    assert (steer.state, steer.redelivered, steer.fallback) == ("answered", True, "runtime_lost")
    assert (r.first.state, r.first.code) == ("failed", "runtime_lost")
    assert texts(r.model.prompts[-1]) == ["start", "steer"]
    assert "Read-only file system" in r.model.prompts[-1].tool_results[-1]


@pytest.mark.slow
async def test_a_frozen_server_fails_its_probe_and_is_replaced():
    async with scripted_harness(functools.partial(codex_on, probe_s=0.1)) as r:
        await r.settled(await r.say("A"))
        r.agent.runtime._servers._servers[0].supervisor.current.connection._timeout_s = 0.1
        await kill(r, signal.SIGSTOP)
        assert await r.settled(await r.say("B")) == ["answered"]
    assert texts(r.model.prompts[-1]) == ["A", "B"]


async def test_a_thread_that_is_gone_is_replaced_with_a_notice():
    async with scripted_harness(codex_on) as r:
        await r.settled(await r.say("A"))
        shutil.rmtree(r.model.home / "sessions")
        await kill(r)
        assert await r.settled(await r.say("B")) == ["answered"]
    assert [notice.code for notice in r.all("notice")] == ["context_lost"]
    assert texts(r.model.prompts[-1]) == ["B"]


async def test_a_crash_loop_ends_in_an_error_with_stderr_and_a_later_message_tries_again(tmp_path):
    broken = tmp_path / "broken"
    body = f'[ -e {broken} ] && {{ echo out of cheese >&2; exit 1; }}; exec {find_codex()} "$@"'
    async with scripted_harness(functools.partial(codex_on, binary=script(tmp_path, body))) as r:
        broken.touch()
        await kill(r)
        first = await r.say("A")
        assert await r.settled(first) == ["failed"]
        broken.unlink()
        assert await r.settled(await r.say("B")) == ["answered"]
    assert "5 times in a row" in first.reason and "out of cheese" in first.reason
    assert codex_children() == []


async def test_a_server_that_cannot_start_is_an_error_at_once(tmp_path):
    for options, named in (
        ({"binary": script(tmp_path, "echo bad config >&2; exit 1")}, "bad config"),
        ({"binary": tmp_path / "absent"}, "absent"),
        ({"cwd": tmp_path / "nowhere"}, "nowhere"),
    ):
        with pytest.raises(StartupError, match=named):
            async with Harness(CodexRuntime(**options)):
                pass
