"""Warnings, retries and limits reach the chat once, and without secrets."""

import functools
import logging
import socket
import time
from datetime import datetime
from pathlib import PurePath

import msgspec
import pytest

from harness.queue.model import End
from harness.runtimes.codex import notices
from harness.runtimes.codex.family.runner import Runner
from harness.runtimes.codex.family.turn import ending_of
from harness.runtimes.codex.notices import CodexWarning, PendingWarnings
from harness.testing import Fail, Gate, Say, ScriptedModel
from protocol.messages import Turn, TurnError
from tests.puppet import puppeted
from tests.runtimes.codex.provider import configure, send_headers
from tests.watching import codex_on, scripted_harness, virtual_time, watching

NOON = datetime(2030, 3, 1, 12).timestamp()


def told(watch):
    return [(notice.session, notice.code) for notice in watch.all("notice")]


def warned(caplog, text):
    return [record.levelno for record in caplog.records if text in record.getMessage()]


async def chat(watch, *sessions):
    for session in sessions:
        assert await watch.settled(await watch.say("hello", session)) == ["answered"]


@pytest.fixture
def endings(monkeypatch):
    """What each turn's driver says of its end."""
    found, carry_out = [], Runner._drive

    async def spy(*arguments):
        found.append(await carry_out(*arguments))
        return found[-1]

    monkeypatch.setattr(Runner, "_drive", spy)
    return found


@pytest.mark.anyio
async def test_a_healthy_codex_on_a_model_that_it_does_not_know_is_quiet(caplog):
    caplog.set_level(logging.INFO, "midturn")
    async with scripted_harness(codex_on) as r:
        await chat(r, "a", "a")
    assert (told(r), warned(caplog, "Model metadata")) == ([], [logging.INFO])


@pytest.mark.anyio
async def test_each_session_hears_once_of_an_mcp_server_that_does_not_start(caplog, tmp_path):
    config = {"mcp_servers.files": {"command": str(tmp_path / "missing")}}
    async with scripted_harness(functools.partial(codex_on, config=config)) as r:
        await chat(r, "a", "a", "b")
        await r.event("notice", session="b")
    assert told(r) == [("a", "mcp_failed"), ("b", "mcp_failed")]
    assert "files" in r.all("notice")[0].text
    assert warned(caplog, "mcp_failed") == [logging.WARNING] * 2


@pytest.mark.anyio
async def test_each_session_hears_once_of_a_warning_at_start_up(caplog):
    async with ScriptedModel() as model:
        configure(model, 'model = "scripted"', 'model = "scripted"\nmodle = "typo"')
        async with watching(codex_on(model)) as r:
            await chat(r, "a", "a", "b")
    assert told(r) == [("a", "config_warning"), ("b", "config_warning")]
    assert "modle" in r.all("notice")[0].text
    assert set(warned(caplog, "modle")) == {logging.WARNING}


@pytest.mark.anyio
async def test_a_rerouted_model_is_one_notice(caplog, monkeypatch):
    send_headers(monkeypatch, {"openai-model": "fallback"})
    async with scripted_harness(codex_on) as r:
        await chat(r, "a", "a")
    assert told(r) == [("a", "model_rerouted")]
    assert warned(caplog, "scripted to fallback") == [logging.WARNING]


@pytest.mark.anyio
async def test_an_unreachable_model_is_told_and_shown_in_the_status():
    async with ScriptedModel() as model:
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            configure(model, model.base_url, f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
            async with watching(codex_on(model)) as r:
                await r.say("hello")
                assert "Connection failed" in (await r.event("notice")).text
                assert (await r.agent.status("s")).retrying


@pytest.mark.anyio
async def test_retrying_ends_when_the_model_answers():
    gate, cut = Gate(), [Say("", "commentary"), Fail(500)]
    async with ScriptedModel(cut, cut, Say("back again", gate=gate)) as model:
        configure(model, "stream_max_retries = 0", "stream_max_retries = 2")
        async with watching(codex_on(model)) as r:
            message = await r.say("hello")
            await r.event("text.delta")
            assert not (await r.agent.status("s")).retrying
            gate.release()
            await r.settled(message)
    assert (message.reply, len(told(r))) == ("back again", 1)


@virtual_time
async def test_secrets_are_taken_out_of_notices_and_the_log(caplog):
    secret = "sk-0123456789abcdef"
    async with puppeted() as r:
        message = await r.say("start")
        turn = await r.codex.turn()
        await turn.notify("warning", message=f"bad key {secret}")
        await turn.notify("error", willRetry=True, error={"message": f"no use for {secret}"})
        await turn.answer()
        await r.settled(message)
    said = " ".join(notice.text for notice in r.all("notice"))
    assert (said.count("[redacted]"), caplog.text.count("[redacted]")) == (2, 2)
    assert secret not in said + caplog.text


@virtual_time
async def test_a_malformed_warning_does_no_harm():
    async with puppeted() as r:
        message = await r.say("start")
        turn = await r.codex.turn()
        for params in (None, [], {}, {"message": ["x"]}, {"message": "x", "threadId": []}):
            await r.codex.send(method="warning", params=params)
        await turn.answer()
        assert await r.settled(message) == ["answered"]
        assert (told(r), r.agent.runtime.restarts) == ([], 0)


@virtual_time
async def test_a_lost_servers_warning_is_not_told_to_later_sessions():
    async with puppeted() as r:
        await r.codex.send(method="configWarning", params={"summary": "since mended"})
        r.codex.crash()
        message = await r.say("start")
        await (await r.codex.turn()).answer()
        await r.settled(message)
    assert told(r) == []


@pytest.mark.parametrize(
    ("event", "kind", "code"),
    [
        ("preToolUse", "feedback", None),
        ("userPromptSubmit", "feedback", "hook"),
        ("stop", "error", "hook"),
    ],
)
def test_a_hook_is_heard_unless_it_speaks_to_the_model(event, kind, code):
    run = {"eventName": event, "entries": [{"kind": kind, "text": "no"}]}
    assert getattr(notices.read_warning("hook/completed", {"run": run}), "code", None) == code


def test_what_is_kept_for_threads_has_a_bound(monkeypatch):
    monkeypatch.setattr(notices, "MAX_THREADS", 2)
    board = PendingWarnings()
    for thread in "abc":
        for number in range(100):
            board.add(thread, CodexWarning("codex_warning", str(number)))
    assert [len(board.take(thread)) for thread in "abcc"] == [0, 32, 32, 0]


@pytest.mark.parametrize(
    ("info", "end"),
    [
        ("projectSpendLimitExceeded", End.BLOCKED),
        ("organizationSpendLimitExceeded", End.BLOCKED),
        ("apiKeySpendLimitExceeded", End.BLOCKED),
        ({"httpConnectionFailed": {"httpStatusCode": 401}}, End.BLOCKED),
        ({"httpConnectionFailed": {"httpStatusCode": 500}}, End.FAILED),
        ("unheardOf", End.FAILED),
        ({}, End.FAILED),
    ],
)
def test_an_error_blocks_if_every_message_would_meet_it(info, end):
    assert ending_of(Turn("t", "failed", TurnError("no", info))).status is end


@pytest.mark.anyio
async def test_a_spend_limit_pauses_the_queue():
    gate = Gate()
    limit = Fail(429, code="project_spend_limit_exceeded")
    async with scripted_harness(codex_on, [gate, limit]) as r:
        await r.say("first")
        await gate.reached()
        await r.say("second", mode="followup")
        gate.release()
        await r.event("run.ended")
        status = await r.agent.status("s")
        assert (bool(status.paused), len(status.waiting), len(r.model.prompts)) == (True, 1, 1)


@pytest.mark.parametrize(
    ("words", "reset"),
    [
        ("Try again at 6:04 PM.", datetime(2030, 3, 1, 18, 5)),
        ("Try again at 12:00 PM.", datetime(2030, 3, 1, 12, 1)),
        ("Upgrade, or try again at Mar 2nd, 2030 12:59 AM.", datetime(2030, 3, 2, 1)),
        ("Try again at 9:00 AM.", None),
        ("Try again at Feb 31st, 2031 9:00 AM.", None),
        ("Try again later.", None),
    ],
)
def test_the_reset_time_in_a_text(words, reset):
    assert notices.reset_in_text(words, NOON) == (reset and reset.timestamp())


@pytest.mark.parametrize(("used", "reset"), [((100, 100), 900), ((100, 7), 60), ((99, 7), None)])
def test_the_reset_time_is_that_of_the_last_window_that_is_used_up(used, reset):
    windows = {
        "primary": {"usedPercent": used[0], "resetsAt": 60},
        "secondary": {"usedPercent": used[1], "resetsAt": 900},
    }
    reported = msgspec.convert({"rateLimits": windows}, notices.RateLimits)
    assert notices.reset_of_windows(reported, now=0) == reset
    assert notices.reset_of_windows(reported, now=1000) is None


@pytest.mark.anyio
@pytest.mark.parametrize(("headers", "late_s"), [(True, 0), (False, 30)], ids=["headers", "body"])
async def test_a_usage_limit_says_when_it_ends(monkeypatch, endings, headers, late_s):
    reset = int(time.time()) // 60 * 60 + 2 * 86_400 + 30
    if headers:
        window = {"x-codex-primary-used-percent": "100", "x-codex-primary-reset-at": str(reset)}
        send_headers(monkeypatch, window)
    limit = Fail(429, code="usage_limit_reached", resets_at=reset)
    async with scripted_harness(codex_on, limit) as r:
        await r.say("hello")
        await r.event("run.ended")
    assert [(each.status, each.resume_at) for each in endings] == [(End.BLOCKED, reset + late_s)]


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("at /etc/codex/config.toml:3:1: bad", "at …/config.toml:3:1: bad"),
        ("`/srv/my bot/home/rules/a.rules` (/srv/my bot/b)", "`…/a.rules` (…/b)"),
        ("no /srv/my bot/home here", "no …/home here"),
        (r"in C:\Users\bot\config.toml", "in …/config.toml"),
        ("unix:///run/bot/codex.sock", "unix://…/codex.sock"),
        ("https://example.com/v1/responses, http://[::1]/v1/x", None),
        ("POST /v1/responses failed at https://example.com/b-/c/d?next=/e/f", None),
        ("send /new or /stop, and/or see src/a/b.py, ./a/b or ~/a/b", None),
    ],
)
def test_a_chat_reads_only_the_last_name_of_a_path(said, shown):
    assert notices.without_paths(said, [PurePath("/srv/my bot/home")]) == (shown or said)
