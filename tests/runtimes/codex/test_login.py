"""A new login holds with no restart of the host, judged by the key that the provider receives."""

import base64
import logging
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from harness import QueueSettings
from harness.gateway.metrics import Metrics
from harness.gateway.streams import Slots
from harness.testing import Fail, Gate
from tests.runtimes.codex.logins import model_with_login, store_account, store_key, tokens
from tests.watching import codex_children, codex_on, eventually, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

OLD, NEW = "made-up-old", "made-up-new"


@pytest.fixture
async def model(monkeypatch):
    async with model_with_login(monkeypatch) as model:
        yield model


def host(model, **options):
    return watching(codex_on(model, **options), queue=QueueSettings("followup", debounce_ms=0))


async def pause(r, model):
    """Have the old login refused, and return a message that waits behind the pause."""
    model.revoked.add(OLD)
    model.add([gate := Gate(), Fail(401, "this key has been revoked")])
    refused = await r.say("one")
    await gate.reached()
    waiting = await r.say("two")
    gate.release()
    assert await r.settled(refused) == ["failed"]
    return waiting


def paused_sessions(r):
    lines = generate_latest(Metrics(r.agent, Slots(1)).registry).decode().splitlines()
    return float(dict(line.rsplit(" ", 1) for line in lines)["midturn_paused_sessions"])


@pytest.mark.parametrize(
    ("store", "restarts"),
    [(store_key, 0), (lambda model, token: store_account(model, "same", token), 1)],
    ids=["key", "chatgpt"],
)
async def test_a_pause_names_the_remedy_and_a_new_login_mends_it(model, store, restarts, caplog):
    caplog.set_level(logging.DEBUG, "midturn")
    store(model, OLD)
    async with host(model) as r:
        waiting = await pause(r, model)
        assert "`midturn login`" in (await r.event("notice", code="paused")).text
        assert "`midturn login`" in (await r.say("/status")).reply
        assert paused_sessions(r) == 1
        store(model, NEW)
        await r.say("/resume")
        assert await r.settled(waiting) == ["answered"], waiting.reason
        assert (paused_sessions(r), r.agent.runtime.restarts) == (0, restarts)
    assert (set(model.keys[:-1]), model.keys[-1]) == ({OLD}, NEW)
    assert texts(model.prompts[-1]) == ["one", "two"]
    assert NEW not in caplog.text + repr(r.events)


async def test_a_token_that_codex_has_renewed_itself_restarts_nothing(model):
    store_account(model, "same", OLD)
    model.issuer.answers["/renew"] = 200, tokens("same", NEW)
    async with host(model) as r:
        model.revoked.add(OLD)
        for text in ("one", "two"):
            assert await r.settled(await r.say(text)) == ["answered"]
        assert NEW in (model.home / "auth.json").read_text()
        assert (model.keys[-2:], r.agent.runtime.restarts) == ([NEW, NEW], 0)


async def test_a_password_in_a_providers_url_is_used_and_is_on_no_command_line(model):
    provider = {"name": "x", "base_url": model.base_url.replace("//", "//someone:hush-1@")}
    async with host(model, config={"model_provider": "x", "model_providers.x": provider}) as r:
        assert await r.settled(await r.say("one")) == ["answered"]
        (pid,) = codex_children()
        assert "hush-1" not in Path(f"/proc/{pid}/cmdline").read_text()
    assert model.keys == [f"Basic {base64.b64encode(b'someone:hush-1').decode()}"]


async def test_a_new_key_waits_for_other_runs_whose_model_calls_it_would_fail(model, caplog):
    store_key(model, OLD)
    model.add([gate := Gate(), "held"])
    async with host(model, restart_wait_s=0) as r:
        other = await r.say("other", "other")
        await gate.reached()
        store_key(model, NEW)
        waiting = await r.say("one")
        await eventually(lambda: "the login has changed" in caplog.text or model.keys[1:])
        gate.release()
        assert await r.settled(other, waiting) == ["answered", "answered"]
    assert model.keys == [OLD, NEW]


async def test_a_recording_never_holds_the_new_key(model, tmp_path):
    store_key(model, OLD)
    async with host(model, record=tmp_path / "cassette.jsonl") as r:
        store_key(model, NEW)
        await r.settled(await r.say("one"))
    assert model.keys == [NEW]
    assert NEW not in (tmp_path / "cassette.jsonl").read_text()


async def test_a_file_that_is_being_written_is_no_change_and_one_that_is_gone_is(model):
    store_key(model, OLD)
    async with host(model) as r:
        for text in ("", '{"OPENAI_API'):
            (model.home / "auth.json").write_text(text)
            await r.settled(await r.say("one"))
        (model.home / "auth.json").unlink()
        await r.settled(await r.say("two"))
    assert model.keys == [OLD, OLD, ""]
