"""The tool guard, on the real binary. `test_trials.py` has it stop writes and edits."""

import functools
import json
import logging
import shlex
from contextlib import asynccontextmanager

import anyio
import pytest

from harness import CodexRuntime, Harness, QueueSettings, StartupError, Tool
from harness.runtimes import SKIPPED
from harness.runtimes.codex.guard import UNREACHABLE, open_guard
from harness.testing import Call, Gate, ScriptedModel, shell
from protocol.cassettes import Player, ReplayMismatch
from tests.watching import HOLD, WAIT_S, codex_on, scripted_harness, texts, watching

pytestmark = pytest.mark.anyio

guarded = functools.partial(codex_on, guard=True)
LONG_WINDOW = QueueSettings(debounce_ms=600_000)
NOTE = Tool("note", "Takes a note.", {"type": "object"}, lambda _: "Noted.")


async def test_it_is_off_by_default_and_lets_tools_run_when_no_steer_waits():
    for runtime, mode in ((codex_on, "steer"), (guarded, "followup")):
        gate = Gate()
        async with scripted_harness(runtime, [gate, shell("touch made")], queue=LONG_WINDOW) as r:
            first = await r.say("start")
            await gate.reached()
            await r.say("don't", mode=mode)
            gate.release()
            await r.settled(first)
            assert (r.model.cwd / "made").exists()


async def test_a_host_tool_is_skipped_and_the_model_reads_the_message_next():
    gate = Gate()
    async with scripted_harness(guarded, [gate, HOLD], queue=LONG_WINDOW) as r:
        await r.say("start")
        await gate.reached()
        dont = await r.say("don't")
        gate.release()
        await r.settled(dont)
    assert [tool.status for tool in r.all("tool.ended")] == ["skipped"]
    assert SKIPPED in r.model.prompts[1].tool_results[0]
    assert texts(r.model.prompts[1]) == ["start", "don't"]


async def test_an_open_approval_yields_to_a_steer():
    runtime = functools.partial(guarded, approval_policy="untrusted")
    async with scripted_harness(runtime, shell("touch made"), queue=LONG_WINDOW) as r:
        await r.say("start")
        await r.event("approval.requested")
        await r.settled(await r.say("don't"))
        assert not (r.model.cwd / "made").exists()
    assert [event.outcome for event in r.all("approval.resolved")] == ["skipped"]
    assert texts(r.model.prompts[1]) == ["start", "don't"]


async def test_the_users_hooks_and_files_stay_as_they_are():
    async with ScriptedModel(shell("true"), "Done.", shell("true")) as model:
        ran = model.cwd / "ran"
        hook = {"type": "command", "command": f"touch {ran}"}
        hooks, config = model.home / "hooks.json", model.home / "config.toml"
        hooks.write_text(json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
        # Codex itself adds a folder that it has not met to the file.
        config.write_text(
            f'{config.read_text()}[projects."{model.cwd}"]\ntrust_level = "trusted"\n'
        )
        for trusted in (False, True):
            before = hooks.read_text(), config.read_text()
            async with watching(guarded(model)) as r:
                await r.settled(await r.say("start"))
                listed = await r.agent.runtime.request("hooks/list", {"cwds": [str(model.cwd)]})
            assert (ran.exists(), (hooks.read_text(), config.read_text())) == (trusted, before)
            [theirs] = [h for h in listed["data"][0]["hooks"] if h["command"] == hook["command"]]
            trust = f'[hooks.state."{theirs["key"]}"]\ntrusted_hash = "{theirs["currentHash"]}"\n'
            config.write_text(before[1] + trust)


async def test_the_hook_blocks_unless_the_harness_says_go():
    async def must_skip(call):
        return call.tool_name == "skip"

    async def hook(question):
        command = shlex.split(guard.command)
        done = await anyio.run_process(command, input=question, env=guard.env, check=False)
        return done.returncode, done.stderr.decode().strip()

    async with open_guard(must_skip) as guard:
        assert await hook(b'{"tool_name": "other"}') == (0, "")
        assert await hook(b'{"tool_name": "skip"}') == (2, SKIPPED)
        assert await hook(b"not json") == (2, UNREACHABLE)
    assert await hook(b'{"tool_name": "other"}') == (2, UNREACHABLE)


async def test_codex_starts_no_tool_while_the_harness_cannot_be_reached(monkeypatch):
    @asynccontextmanager
    async def unreachable(must_skip):
        async with open_guard(must_skip) as guard:
            pass
        yield guard

    monkeypatch.setattr("harness.runtimes.codex.server.open_guard", unreachable)
    more_than_a_pipe_holds = "x" * 100_000
    async with scripted_harness(guarded, shell(f"touch made # {more_than_a_pipe_holds}")) as r:
        await r.settled(await r.say("start"))
        assert not (r.model.cwd / "made").exists()
    assert UNREACHABLE.rstrip(".") in r.model.prompts[1].tool_results[0]


async def test_it_refuses_to_start_where_it_cannot_be_installed():
    async with ScriptedModel() as model:
        config = model.home / "config.toml"
        config.write_text(config.read_text().replace("[features]", "[features]\nhooks = false"))
        for runtime in (guarded(model), CodexRuntime(url=f"unix://{model.cwd}/sock", guard=True)):
            with pytest.raises(StartupError, match="cannot be installed"):
                async with Harness(runtime):
                    pass


async def test_a_thread_whose_hook_codex_does_not_trust_gets_no_input(monkeypatch):
    monkeypatch.setattr("harness.runtimes.codex.guard._hash_of", lambda _: "sha256:another")
    async with scripted_harness(guarded, shell("touch made")) as r:
        receipt = await r.say("start")
        assert await r.settled(receipt) == ["failed"]
    assert "the tool guard cannot be installed" in receipt.reason
    assert r.model.prompts == []


async def test_the_secret_is_in_no_frame_log_or_prompt(tmp_path, caplog, monkeypatch):
    @asynccontextmanager
    async def noted(must_skip):
        async with open_guard(must_skip) as guard:
            secrets.append(guard.env["MIDTURN_HOOK_SECRET"])
            yield guard

    secrets, frames, cassette = [], [], tmp_path / "guarded.jsonl"
    monkeypatch.setattr("harness.runtimes.codex.server.open_guard", noted)
    caplog.set_level(logging.DEBUG, "midturn")
    runtime = functools.partial(guarded, record=cassette, on_notification=frames.append)
    async with scripted_harness(runtime, shell("env | grep MIDTURN_")) as r:
        await r.settled(await r.say("start"))
    [printed] = r.model.prompts[1].tool_results
    assert "MIDTURN_HOOK_PORT" in printed
    heard = str([frame.params for frame in frames])
    assert secrets[0] not in f"{printed} {heard} {cassette.read_text()} {caplog.text}"


async def dont(runtime, gate=None, say_it=True):
    """One tool runs. The message comes late, so that a replay's next tool would overtake it."""
    async with watching(runtime, queue=LONG_WINDOW, tools=[NOTE]) as r:
        receipts = [await r.say("start")]
        await r.event("tool.ended")
        await (gate.reached() if gate else anyio.sleep(0.2))
        if say_it:
            receipts.append(await r.say("don't"))
        if gate:
            gate.release()
        await r.settled(*receipts)
    return [(tool.name, tool.status) for tool in r.all("tool.ended")], receipts[-1].reply


@pytest.mark.parametrize(
    ("tool", "name", "hook_sees_it"),
    [(shell("touch made"), "shell", True), (Call("note"), "note", False)],
)
async def test_a_replay_skips_the_tools_that_were_skipped(
    tool, name, hook_sees_it, tmp_path, monkeypatch
):
    async def go(router, call):
        return False

    if not hook_sees_it:  # So it is when a message comes between the hook and a host tool's call.
        monkeypatch.setattr("harness.runtimes.codex.router.Router.must_skip", go)
    gate, path = Gate(), tmp_path / "c.jsonl"
    async with ScriptedModel(shell("true"), [gate, tool], "I won't.") as model:
        seen = await dont(guarded(model, record=path), gate)
    assert seen == ([("shell", "completed"), (name, "skipped")], "I won't.")
    assert "/dev/tcp" not in path.read_text()

    def replay(patience_s=WAIT_S, guard=True):
        player = Player(path, patience_s=patience_s)
        options = {"sandbox": "workspace-write", "approval_policy": "never", "guard": guard}
        return CodexRuntime(replay=player, binary="/no/codex", cwd="/no/folder", **options)

    assert await dont(replay()) == seen
    with pytest.raises(ReplayMismatch, match="midturn-guard"):
        await dont(replay(guard=False))
    with pytest.raises(ReplayMismatch, match="was not sent"):
        await dont(replay(patience_s=0.3), say_it=False)
