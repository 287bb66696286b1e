"""Starting Codex and loading threads on it, each case judged through the public API."""

import functools
import logging
import sys
from unittest import mock

import anyio
import pytest

from harness import CodexRuntime, Harness, QueueSettings, StartupError
from harness.conformance.checks.settings import _MCP_PROGRAM
from harness.runtimes.codex import agents_md
from harness.testing import Fail, Gate, ScriptedModel, shell
from protocol import CodexClient
from protocol.transports.base import MAX_FRAME_BYTES
from tests.runtimes.codex.logins import model_with_login, store_account, store_key
from tests.runtimes.codex.provider import configure
from tests.runtimes.remote.network import remote
from tests.watching import codex_on, eventually, scripted_harness, texts, watching

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]

# It ends with its folder at the latest.
SERVE = shell("touch serving; while [ -e serving ]; do sleep 0.1; done", yield_time_ms=250)

SLOW_MCP_SERVER = f"""
import os, sys, time
print("started", file=open(sys.argv[1], "a"), flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.02)
{_MCP_PROGRAM}"""


async def answered(r, text):
    receipt = await r.say(text)
    assert await r.settled(receipt) == ["answered"], receipt.reason


def stand_in(folder, version):
    """A Codex that only tells its version and shakes hands. It notes its arguments in `args`."""
    hello = f'{{"id":1,"result":{{"userAgent":"midturn/{version} (Linux)"}}}}'
    path = folder / "codex"
    path.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec echo codex-cli {version}\n'
        f"echo \"$@\" > {folder}/args; read -r request; echo '{hello}'; cat > /dev/null\n"
    )
    path.chmod(0o755)
    return path


async def test_a_codex_that_is_too_old_is_refused_at_start_up(tmp_path):
    remedy = "Codex 0.166.9 is too old: Midturn needs 0.167.0 or later. Upgrade it"
    with pytest.raises(StartupError, match=remedy):
        async with Harness(CodexRuntime(binary=stand_in(tmp_path, "0.166.9"), cwd=tmp_path)):
            pass


@pytest.mark.parametrize(
    ("version", "args"),
    [("0.167.0", 'app-server --config=model_provider="own"'), ("0.177.3", "app-server")],
)
async def test_only_an_older_codex_gets_the_provider_on_its_command_line(tmp_path, version, args):
    binary = stand_in(tmp_path, version)
    async with Harness(CodexRuntime(binary=binary, cwd=tmp_path, config={"model_provider": "own"})):
        assert (tmp_path / "args").read_text().strip() == args


@pytest.mark.parametrize("file", ["config.toml", "hooks.json", "rules/own.rules"])
async def test_a_warning_about_codexs_files_names_their_path_only_in_the_log(file, caplog):
    caplog.set_level(logging.WARNING, "midturn")
    async with ScriptedModel() as model:
        path = model.home / file
        if file == "config.toml":
            configure(model, 'model = "scripted"', 'model = "scripted"\nmodle = "typo"')
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text("broken(")
        async with watching(codex_on(model)) as r:
            await answered(r, "hello")
            await r.event("notice")
    assert str(path) in caplog.text
    assert [notice.text for notice in r.all("notice") if str(model.home) in notice.text] == []


async def test_a_failed_run_names_the_path_of_a_broken_config_only_in_the_log(caplog):
    async with ScriptedModel() as model, watching(codex_on(model)) as r:
        (model.home / "config.toml").write_text("broken(")
        receipt = await r.say("hello")
        assert await r.settled(receipt) == ["failed"]
        await r.event("run.ended")
    assert "…/config.toml" in receipt.reason
    assert str(model.home) not in repr(r.events)
    assert str(model.home / "config.toml") in caplog.text


@pytest.mark.parametrize(
    "store",
    [
        store_key,
        lambda model, token: store_account(model, "same", token),
        lambda model, token: store_account(model, token, token),
    ],
    ids=["key", "same-account", "another-account"],
)
async def test_a_login_that_is_renewed_during_the_refused_call_pauses_nothing(store, monkeypatch):
    async with model_with_login(monkeypatch) as model:
        store(model, "made-up-old")
        model.revoked.add("made-up-old")
        gate = Gate()
        model.add([gate, Fail(401, "this key has been revoked")])
        async with watching(codex_on(model), queue=QueueSettings("followup", debounce_ms=0)) as r:
            first = await r.say("one")
            await gate.reached()
            second = await r.say("two")
            store(model, "made-up-new")
            gate.release()
            await r.event("run.ended")
            assert not (await r.agent.status("s")).paused
            assert await r.settled(first, second) == ["answered", "answered"]
    assert model.keys[-1] == "made-up-new"
    assert texts(model.prompts[-1]) == ["one", "two"]


def slow_server(folder, **settings):
    """It notes each of its starts in `starts`, and answers once the file `ready` exists."""
    args = ["-c", SLOW_MCP_SERVER, str(folder / "starts"), str(folder / "ready")]
    atlas = {"command": sys.executable, "args": args, "required": True, "startup_timeout_sec": 60}
    return {"config": {"mcp_servers.atlas": atlas | settings}, "request_timeout_s": 2}


async def test_a_required_mcp_server_may_take_longer_than_a_request(tmp_path):
    async with scripted_harness(functools.partial(codex_on, **slow_server(tmp_path))) as r:
        receipt = await r.say("hello")
        notice = await r.event("notice", code="mcp_starting")
        await anyio.sleep(1.5)  # The notice comes at half of the request's own deadline.
        (tmp_path / "ready").touch()
        assert await r.settled(receipt) == ["answered"]
    assert (tmp_path / "starts").read_text().split() == ["started"]
    assert "mcp__atlas" in str(r.model.prompts[0].body["tools"])
    assert (r.all("notice"), "atlas" in notice.text) == ([notice], True)


async def test_a_required_mcp_server_that_never_starts_is_named_and_not_asked_for_again(tmp_path):
    options = slow_server(tmp_path, startup_timeout_sec=2)
    async with scripted_harness(functools.partial(codex_on, **options)) as r:
        receipt = await r.say("hello")
        assert await r.settled(receipt) == ["failed"]
    assert "failed to initialize: atlas" in receipt.reason
    assert [notice.code for notice in r.all("notice")].count("mcp_starting") == 1
    # Codex 0.177 tries twice by itself.
    assert len((tmp_path / "starts").read_text().split()) <= 2


@pytest.mark.parametrize("earlier", [[], ["first"]], ids=["start", "resume"])
async def test_a_stop_ends_the_wait_for_an_mcp_server(tmp_path, earlier):
    stored = {"state_dir": tmp_path / "state"}
    async with ScriptedModel() as model:
        for text in earlier:
            async with watching(codex_on(model), **stored) as r:
                await answered(r, text)
        runtime = codex_on(model, **slow_server(tmp_path))
        async with watching(runtime, **stored) as r:
            stopped = await r.say("stopped")
            await r.event("notice", code="mcp_starting")
            await eventually((tmp_path / "starts").exists)
            await r.say("/stop")
            assert await r.settled(stopped) == ["cancelled"]
            assert (tmp_path / "starts").read_text().split() == ["started"]
            following = await r.say("next")
            await r.event("notice", 2, code="mcp_starting")
            (tmp_path / "ready").touch()
            assert await r.settled(following) == ["answered"], following.reason
    assert texts(model.prompts[-1]) == [*earlier, "next"]


def instructions(prompt):
    parts = [part.get("text", "") for item in prompt.input for part in item.get("content") or ()]
    return [text for text in parts if text.startswith("# AGENTS.md")]


async def commands_running(r):
    thread = {"threadId": (await r.agent.status("s")).thread}
    return len((await r.agent.runtime.request("thread/backgroundTerminals/list", thread))["data"])


@pytest.mark.parametrize("script", [(), (SERVE, "serving")], ids=["idle", "serving"])
@pytest.mark.parametrize(
    ("before", "after"),
    [("Use npm.", "Use yarn."), ("", "Use yarn."), ("Use npm.", "")],
    ids=["edited", "created", "deleted"],
)
async def test_a_change_of_agents_md_holds_from_the_next_message(before, after, script):
    async with scripted_harness(codex_on, *script) as r:
        path = r.model.cwd / "AGENTS.md"
        if before:
            path.write_text(before)
        await answered(r, "first")
        if after:
            path.write_text(after)
        else:
            path.unlink()
        await answered(r, "second")
        await answered(r, "third")
        assert await commands_running(r) == bool(script)
        history = await r.agent.history("s")
    told = instructions(r.model.prompts[-2])
    assert (after or "no longer apply") in told[-1]
    assert len(told) == 1 + bool(before)
    assert instructions(r.model.prompts[-1]) == told
    assert [item.text for item in history if item.kind == "message"] == ["first", "second", "third"]


async def test_a_link_in_place_of_agents_md_does_not_reveal_a_denied_file(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("swordfish")
    profile = {"extends": ":workspace", "filesystem": {str(secret): "none"}}
    config = {"default_permissions": "own", "permissions": {"own": profile}}
    runtime = functools.partial(codex_on, sandbox=None, config=config)
    async with scripted_harness(runtime, SERVE, "serving") as r:
        path = r.model.cwd / "AGENTS.md"
        path.write_text("Use npm.")
        await answered(r, "first")
        path.write_text("Use yarn.")
        read = agents_md.read_without_links

        def swap_and_read(*arguments):
            path.unlink()
            path.symlink_to(secret)
            return read(*arguments)

        with mock.patch.object(agents_md, "read_without_links", swap_and_read):
            await answered(r, "second")
        assert path.is_symlink()
        path.unlink()
        path.write_text("Use pnpm.")
        await answered(r, "third")
        assert await commands_running(r) == 1
    assert "swordfish" not in str(instructions(r.model.prompts[-1]))
    assert "Use pnpm." in instructions(r.model.prompts[-1])[-1]


async def test_an_agents_md_too_large_for_a_frame_fails_no_run():
    async with scripted_harness(codex_on, SERVE, "serving") as r:
        await answered(r, "first")
        with open(r.model.cwd / "AGENTS.md", "w") as file:
            file.write("Use yarn.")
            file.truncate(MAX_FRAME_BYTES)
        await answered(r, "second")
        await answered(r, "third")
    assert "Use yarn." in instructions(r.model.prompts[-1])[-1]


async def test_a_compaction_does_not_bring_the_old_agents_md_back():
    async with scripted_harness(codex_on, SERVE, "serving") as r:
        (r.model.cwd / "AGENTS.md").write_text("Use npm.")
        await answered(r, "first")
        (r.model.cwd / "AGENTS.md").write_text("Use yarn.")
        await answered(r, "second")
        await r.settled(await r.say("/compact"))
        await answered(r, "third")
        assert await commands_running(r) == 1
    assert "Use yarn." in instructions(r.model.prompts[-1])[-1]


async def test_an_agents_md_that_is_changed_back_holds_after_a_restart(tmp_path):
    async with ScriptedModel(SERVE, "serving") as model:
        path = model.cwd / "AGENTS.md"
        path.write_text("Use npm.")
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await answered(r, "first")
            path.write_text("Use yarn.")
            await answered(r, "second")
        path.write_text("Use npm.")
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await answered(r, "third")
    assert "Use npm." in instructions(model.prompts[-1])[-1]


@pytest.mark.parametrize("script", [(), (SERVE, "serving")], ids=["idle", "serving"])
async def test_a_remote_agents_md_is_watched_without_a_request_for_each_turn(script, monkeypatch):
    async def noting(client, method, *arguments, **options):
        asked.append(method)
        return await request(client, method, *arguments, **options)

    asked, heard, request = [], [], CodexClient.request
    monkeypatch.setattr(CodexClient, "request", noting)
    async with remote(*script, on_notification=lambda frame: heard.append(frame.method)) as r:
        await answered(r, "first")
        asked.clear()
        await answered(r, "second")
        assert [method for method in asked if method.startswith("fs/")] == []
        for rule in ("Use npm.", "Use yarn."):
            heard.clear()
            (r.model.cwd / "AGENTS.md").write_text(rule)
            await eventually(lambda: "fs/changed" in heard)
            await answered(r, rule)
            assert rule in instructions(r.model.prompts[-1])[-1]
        assert await commands_running(r) == bool(script)
