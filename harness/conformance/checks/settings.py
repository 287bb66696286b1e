"""Which settings are in force for a thread or for one turn, and how they are changed."""

import json
import re
import sys

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, Json
from harness.testing import Prompt, shell

checks = Checks[CodexUnderTest]()

_STRICTER = {"model": "other", "sandbox": "read-only", "approvalPolicy": "untrusted"}


def _sandbox(prompt: Prompt) -> list[str]:
    """What the model was last told. Many CI containers cannot run a sandbox to try it out."""
    return re.findall(r"`sandbox_mode` is `([\w-]+)`", json.dumps(prompt.input))[-1:]


def _reported(reply: Json) -> tuple[str, str, object]:
    return reply["model"], reply["sandbox"]["type"], reply["approvalPolicy"]


async def _expect_stricter(codex: CodexUnderTest) -> None:
    """The model has been scripted to call the shell in the turn that has just been started."""
    await codex.until(lambda: codex.model.prompts[1:], "a call to the model")
    same("the model", codex.model.prompts[1].body["model"], "other")
    same("the sandbox", _sandbox(codex.model.prompts[1]), ["read-only"])
    await codex.request("item/commandExecution/requestApproval")


async def _expect_resume_to_override(codex: CodexUnderTest) -> None:
    await codex.client.resume_thread(codex.thread, **_STRICTER)
    await codex.start("second", shell("touch made"))
    await _expect_stricter(codex)


@checks.add("settings.turn")
async def turn(codex: CodexUnderTest) -> None:
    """The model, sandbox and approval policy in turn/start take effect in that turn."""
    await codex.run("first")
    codex.model.add(shell("touch made"))
    stricter = {"sandboxPolicy": {"type": "readOnly"}, "approvalPolicy": "untrusted"}
    started = await codex.call(
        "turn/start", input=[{"type": "text", "text": "second"}], model="other", **stricter
    )
    codex.turn = started["turn"]["id"]
    await _expect_stricter(codex)


@checks.add("settings.resume")
async def resume(codex: CodexUnderTest) -> None:
    """Those in thread/resume take effect on a thread that is not loaded."""
    await codex.run("first")
    await codex.restart()
    await _expect_resume_to_override(codex)


@checks.add("settings.resubscribe")
async def resubscribe(codex: CodexUnderTest) -> None:
    """They take effect on a loaded thread too, after thread/unsubscribe."""
    await codex.run("first")
    await codex.call("thread/unsubscribe")
    await _expect_resume_to_override(codex)


@checks.add("settings.config-read")
async def config_read(codex: CodexUnderTest) -> None:
    """config/read gives config.toml as it is now, not as it was when the server started."""
    await codex.new_thread()
    today = {"model": "today", "sandbox_mode": "read-only", "approval_policy": "on-request"}
    lines = [f'{key} = "{value}"' for key, value in today.items()]
    codex.configure('model = "scripted"', "\n".join(lines))
    config = (await codex.client.request("config/read", {"cwd": str(codex.model.cwd)}))["config"]
    same("the settings", {key: config.get(key) for key in today}, today)


@checks.add("settings.ephemeral")
async def ephemeral(codex: CodexUnderTest) -> None:
    """An ephemeral thread reports config.toml as it is now, calls no model, and is not stored."""
    await codex.new_thread()
    today = 'model = "today"\nsandbox_mode = "danger-full-access"\napproval_policy = "never"'
    codex.configure('model = "scripted"', today)
    params = {"cwd": str(codex.model.cwd), "ephemeral": True}
    reply = await codex.client.request("thread/start", params)
    same("the settings", _reported(reply), ("today", "dangerFullAccess", "never"))
    same("the path of its file", reply["thread"].get("path"), None)
    codex.thread = reply["thread"]["id"]
    await codex.call("thread/unsubscribe")
    await codex.settle()
    same("calls to the model", len(codex.model.prompts), 0)


@checks.add("settings.reported")
async def reported(codex: CodexUnderTest) -> None:
    """The reply to thread/resume gives the settings in force, whether or not it changed them."""
    await codex.run("first")
    reply = await codex.call("thread/resume", excludeTurns=True, **_STRICTER)
    same("the reported model", reply["model"], (await codex.run("second")).body["model"])
    await codex.restart()
    reply = await codex.call("thread/resume", excludeTurns=True, **_STRICTER)
    same("the settings", _reported(reply), ("other", "readOnly", "untrusted"))


@checks.add("quirk.settings-stick")
async def settings_stick(codex: CodexUnderTest) -> bool:
    """A resume that names no model restores the thread's last one, not the one in config.toml."""
    await codex.new_thread(model="earlier")
    await codex.run("first")
    await codex.restart()
    await codex.client.resume_thread(codex.thread)
    return bool((await codex.run("second")).body["model"] == "earlier")


@checks.add("quirk.resume-ignored")
async def resume_ignored(codex: CodexUnderTest) -> bool:
    """The settings in thread/resume are silently ignored while the thread is subscribed."""
    await codex.run("first")
    await codex.client.resume_thread(codex.thread, model="other")
    return bool((await codex.run("second")).body["model"] != "other")


_MCP_PROGRAM = """
import json, sys
about = {"name": "atlas", "version": "1"}
hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
tools = {"tools": [{"name": "find", "inputSchema": {"type": "object"}}]}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = {"initialize": hello, "tools/list": tools}.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
MCP_SERVER = {"command": sys.executable, "args": ["-c", _MCP_PROGRAM], "required": True}
"""The settings of an MCP server with one tool, which does nothing."""
_WITH_ATLAS = {"mcp_servers": {"atlas": MCP_SERVER}}


def _has_atlas(prompt: Prompt) -> bool:
    return "mcp__atlas" in str(prompt.body["tools"])


async def _load_again(codex: CodexUnderTest, **settings: Json | str) -> None:
    await codex.call("thread/unsubscribe")
    await codex.client.resume_thread(codex.thread, **settings)


@checks.add("settings.per-thread")
async def per_thread(codex: CodexUnderTest) -> None:
    """A thread's instructions and MCP servers reach its model, and no other thread's."""
    found = []
    for own in ({"developerInstructions": "Use pnpm.", "config": _WITH_ATLAS}, {}):
        await codex.new_thread(**own)
        prompt = await codex.run("first")
        found.append(("Use pnpm." in str(prompt.input), _has_atlas(prompt)))
    same("which has the instructions and the server", found, [(True, True), (False, False)])


@checks.add("settings.config")
async def config(codex: CodexUnderTest) -> None:
    """The config in thread/resume replaces the thread's: an MCP server comes, and goes again."""
    await codex.run("first")
    await _load_again(codex, config=_WITH_ATLAS)
    expect(_has_atlas(await codex.run("second")), "the server is not offered")
    await _load_again(codex, config={})
    expect(not _has_atlas(await codex.run("third")), "the server is still offered")


@checks.add("settings.folder")
async def folder(codex: CodexUnderTest) -> None:
    """After a thread/resume with another cwd, commands run there."""
    await codex.run("first")
    codex.file("moved").mkdir()
    await _load_again(codex, cwd=str(codex.file("moved")), sandbox="danger-full-access")
    await codex.run("second", shell("touch made"))
    expect(codex.file("moved/made").exists(), "the command did not run in the new folder")


@checks.add("settings.review")
async def review(codex: CodexUnderTest) -> None:
    """A review has the sandbox that its thread was last loaded with."""
    await codex.run("first")
    await _load_again(codex, sandbox="read-only")
    codex.model.add(shell("touch made"))
    codex.turn = (await codex.client.start_review(codex.thread, "look closely")).id
    await codex.ended()
    expect(codex.model.prompts[-1].tool_results, "the review called no tool")
    expect(not codex.file("made").exists(), "the review wrote a file")


@checks.add("turn.output-schema")
async def output_schema(codex: CodexUnderTest) -> None:
    """The outputSchema in turn/start reaches the model, in that turn only."""
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    await codex.new_thread()
    codex.turn = (await codex.client.start_turn(codex.thread, "first", outputSchema=schema)).id
    await codex.ended()
    await codex.run("second")
    formats = [(prompt.body.get("text") or {}).get("format", {}) for prompt in codex.model.prompts]
    same("the schemas", [each.get("schema") for each in formats], [schema, None])


@checks.add("approval.once")
async def once(codex: CodexUnderTest) -> None:
    """A command that was accepted is asked about again in the next turn."""
    await codex.new_thread(approvalPolicy="untrusted")
    for text in ("first", "second"):
        codex.requests.clear()
        await codex.start(text, shell("touch made"))
        asked = await codex.request("item/commandExecution/requestApproval")
        asked.result = {"decision": "accept"}
        await codex.ended()
