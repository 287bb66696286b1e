"""What an operator learns of Codex's life, and what nobody must."""

import functools
import logging
import os
import re
import shutil
import signal

import anyio
import pytest

from protocol import find_codex
from tests.puppet import puppeted
from tests.watching import (
    codex_children,
    codex_on,
    eventually,
    script,
    scripted_harness,
    virtual_time,
)


def logged(caplog, level):
    records = [r for r in caplog.records if r.name == "midturn.codex" and r.levelname == level]
    return [record.getMessage() for record in records]


@pytest.mark.anyio
async def test_start_loss_giving_up_and_restart_are_logged_without_secrets(
    caplog, tmp_path, monkeypatch
):
    caplog.set_level(logging.DEBUG, "midturn")
    monkeypatch.setenv("VENDOR_API_KEY", "hush-in-the-environment")
    broken = tmp_path / "broken"
    words = "out of cheese $VENDOR_API_KEY Bearer hush-hush-1 https://ann:hush@proxy.test"
    body = f'[ -e {broken} ] && {{ echo {words} >&2; exit 1; }}; exec {find_codex()} "$@"'
    async with scripted_harness(functools.partial(codex_on, binary=script(tmp_path, body))) as r:
        await r.settled(await r.say("private words"))
        [pid] = codex_children()
        broken.touch()
        shutil.rmtree(r.model.home / "sessions")
        os.kill(pid, signal.SIGKILL)
        await eventually(lambda: r.agent.runtime.restarts)
        failed = await r.say("private words")
        assert await r.settled(failed) == ["failed"]
        broken.unlink()
        assert await r.settled(await r.say("private words")) == ["answered"]
    first, *_, again = logged(caplog, "INFO")
    assert re.fullmatch(rf"Codex \d+\.\d+\S+ \(pid {pid}\) is ready", first)
    assert re.fullmatch(r"Codex \S+ \(pid \d+\) is back, at restart \d+", again)
    killed, *_, crashed, gave_up, thread_lost = logged(caplog, "WARNING")
    assert killed.startswith("lost Codex: Codex exited with status -9")
    assert "out of cheese [redacted]" in crashed and "out of cheese" in failed.reason
    assert thread_lost.startswith("session 's' lost thread ")
    assert gave_up.startswith("gave up on Codex after 5 failures")
    assert "hush" not in caplog.text + failed.reason
    assert not [r for r in caplog.records if r.levelname != "DEBUG" and "private" in r.getMessage()]


@virtual_time
async def test_a_released_thread_is_logged(caplog):
    caplog.set_level(logging.INFO, "midturn")
    async with puppeted({"idle_s": 10}) as r:
        receipt = await r.say("A")
        turn = await r.codex.turn()
        await turn.answer()
        await r.settled(receipt)
        await anyio.sleep(20)
    assert logged(caplog, "INFO")[-1] == f"released idle thread {turn.thread}"


@virtual_time
async def test_a_runs_reason_holds_no_secret_that_the_runtime_was_given():
    config = {"model_providers.own.experimental_bearer_token": "hush-in-config"}
    async with puppeted({"url": "ws://localhost:1", "token": "hush-token", "config": config}) as r:
        receipt = await r.say("A")
        turn = await r.codex.turn()
        await turn.say("Trying.")
        await turn.end("failed", error={"message": "neither hush-token nor hush-in-config fits"})
        assert await r.settled(receipt) == ["failed"]
    assert "neither [redacted] nor [redacted] fits" in receipt.reason
