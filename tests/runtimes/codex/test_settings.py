"""An old session runs under today's settings, judged by its prompts and by the files it writes."""

import json
import re
from contextlib import asynccontextmanager

import pytest

from harness import CodexRuntime
from harness.testing import Fail, ScriptedModel, shell
from tests.watching import codex_children, texts, watching

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]

FULL = {"sandbox": "danger-full-access", "approval_policy": "never"}


@pytest.fixture
async def model(tmp_path):
    async with ScriptedModel() as model:
        model.state, model.config = tmp_path / "state", model.home / "config.toml"
        model.plain = model.config.read_text()
        yield model


@asynccontextmanager
async def host(model, /, **options):
    runtime = CodexRuntime(**{"home": model.home, "cwd": model.cwd} | options)
    async with watching(runtime, state_dir=model.state) as watch:
        yield watch


def configure(model, top="", tables=""):
    model.config.write_text(f"{top}\n{model.plain}\n{tables}\n")


async def answered(r, text, session="s"):
    receipt = await r.say(text, session)
    assert await r.settled(receipt) == ["answered"], receipt.reason


async def writes(r, model, path, session="s"):
    model.add(shell(f"touch {path}"))
    await answered(r, "write", session)
    return (model.cwd / path).exists()


def permissions(prompt):
    """Without the name of the session's own folder of files."""
    told = re.findall(r"<permissions instructions>.*?</permissions", json.dumps(prompt.input))[-1]
    return re.sub(r"/files/[0-9a-f]{20}", "/files/OWN", told)


@pytest.mark.parametrize("today", ["", 'sandbox_mode = "read-only"'], ids=["unset", "file"])
async def test_a_sandbox_that_was_taken_away_is_gone_for_an_old_session(model, today):
    async with host(model, **FULL) as r:
        assert await writes(r, model, "before")
    configure(model, today)
    async with host(model) as r:
        assert not await writes(r, model, "after")
        old = model.prompts[-1]
        await answered(r, "hello", "new")
    assert texts(old) == ["write", "write"]
    assert permissions(old) == permissions(model.prompts[-1])


async def test_what_is_unset_falls_to_the_default_of_a_trusted_project(model):
    async with host(model, sandbox="read-only") as r:
        await answered(r, "hello")
    configure(model, tables=f'[projects."{model.cwd}"]\ntrust_level = "trusted"')
    async with host(model) as r:
        assert await writes(r, model, "inside")


async def test_model_effort_tier_folder_and_roots_that_were_taken_away_are_gone(model, tmp_path):
    extra, other = tmp_path / "extra", tmp_path / "other"
    extra.mkdir()
    other.mkdir()
    closed = {f"sandbox_workspace_write.exclude_{n}": True for n in ("slash_tmp", "tmpdir_env_var")}
    wide = closed | {
        "sandbox_workspace_write.writable_roots": [str(extra)],
        "sandbox_workspace_write.network_access": True,
        "model_reasoning_effort": "high",
        "service_tier": "flex",
    }
    async with host(model, sandbox="workspace-write", model="earlier", config=wide) as r:
        assert await writes(r, model, extra / "before")
    async with host(model, sandbox="workspace-write", cwd=other, config=closed) as r:
        assert not await writes(r, model, extra / "after")
        assert not await writes(r, model, model.cwd / "after")
        assert await writes(r, model, other / "after")
        old = model.prompts[-1]
        await answered(r, "hello", "new")
    new = model.prompts[-1]
    for key in ("model", "reasoning", "service_tier"):
        assert model.prompts[0].body.get(key) != old.body.get(key) == new.body.get(key)
    assert permissions(old) == permissions(new)


@pytest.mark.parametrize("last", ["OK", Fail(500)], ids=["answered", "failed"])
async def test_a_change_to_the_config_file_holds_from_the_next_run(model, last):
    configure(model, 'sandbox_mode = "danger-full-access"')
    async with host(model) as r:
        assert await writes(r, model, "before")
        model.add(last)
        await r.settled(await r.say("between"))
        configure(model, 'model_reasoning_effort = "low"')
        assert not await writes(r, model, "after")
        assert r.agent.runtime.restarts == 0
    assert texts(model.prompts[-1]) == ["write", "between", "write"]
    assert model.prompts[-1].body["reasoning"]["effort"] == "low"


async def test_a_mended_address_is_used_by_the_session_that_failed_on_the_old_one(model):
    async with host(model) as r, ScriptedModel() as other:
        model.add(Fail(500))
        assert await r.settled(await r.say("one")) == ["failed"]
        model.config.write_text(model.plain.replace(model.base_url, other.base_url))
        await answered(r, "two")
    assert [texts(prompt) for prompt in other.prompts] == [["one", "two"]]


async def test_a_broken_config_file_fails_the_run_and_loses_no_history(model):
    async with host(model, **FULL) as r:
        await answered(r, "one")
        configure(model, "sandbox_mode = ")
        refused = await r.say("two")
        assert await r.settled(refused) == ["failed"]
        configure(model)
        await answered(r, "three")
    assert "config" in refused.reason
    assert texts(model.prompts[-1]) == ["one", "three"]


@pytest.mark.parametrize("change", ["renamed", "switched"])
async def test_the_conversation_goes_on_with_another_provider(model, change):
    async with host(model) as r:
        await answered(r, "one")
    today = model.plain.replace('"local"', '"other"').replace(".local]", ".other]")
    if change == "switched":
        today += model.plain[model.plain.index("[model_providers") :]
    model.config.write_text(today)
    async with host(model) as r:
        await answered(r, "two")
        await answered(r, "three")
    assert texts(model.prompts[-1]) == ["one", "two", "three"]
    assert [notice.code for notice in r.all("notice")] == ["provider_changed"]


async def test_a_provider_given_in_config_is_used_and_its_token_is_on_no_command_line(model):
    async with ScriptedModel() as other:
        provider = {"name": "x", "base_url": other.base_url, "experimental_bearer_token": "hush-1"}
        async with host(model, config={"model_provider": "x", "model_providers.x": provider}) as r:
            await answered(r, "one")
            (pid,) = codex_children()
            with open(f"/proc/{pid}/cmdline") as command:
                assert "hush-1" not in command.read()
    assert (len(other.prompts), model.prompts) == (1, [])
    async with host(model) as r:
        await answered(r, "two")
    assert texts(model.prompts[-1]) == ["one", "two"]
