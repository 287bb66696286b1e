"""What threads of one server can have of their own, and what lasts for only one turn."""

import sys

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, Json
from harness.testing import Prompt, shell

checks = Checks[CodexUnderTest]()

_MCP_SERVER = """
import json, sys
about = {"name": "atlas", "version": "1"}
hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
tools = {"tools": [{"name": "find", "inputSchema": {"type": "object"}}]}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = {"initialize": hello, "tools/list": tools}.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
_ATLAS = {"command": sys.executable, "args": ["-c", _MCP_SERVER], "required": True}
_WITH_ATLAS = {"mcp_servers": {"atlas": _ATLAS}}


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
