"""Commands, approvals, host tools and the hook that guards tools."""

import json

import anyio

from harness.conformance.bench import Asked, Bench
from harness.conformance.suite import Checks, expect, same
from harness.testing import Call, shell

checks = Checks[Bench]()

_PATCH = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: made\n+text\n*** End Patch\nEOF"


async def _ask(b: Bench, command: str = "touch made", kind: str = "commandExecution") -> Asked:
    await b.new_thread(approvalPolicy="untrusted")
    await b.start("first", shell(command))
    asked = await b.request(f"item/{kind}/requestApproval")
    expect(not b.file("made").exists(), "the tool ran before it was approved")
    return asked


async def _command_is_dead(b: Bench) -> None:
    await b.until(lambda: b.items("commandExecution"), "the command's item/completed")
    b.file("hold").unlink()
    await anyio.sleep(0.3)
    expect(not b.file("done").exists(), "the command ran on")


@checks.add("interrupt.commands")
async def end_commands(b: Bench) -> None:
    """thread/backgroundTerminals/clean ends the commands of an interrupted turn."""
    await b.hold_command()
    await b.interrupt()
    await b.client.request("thread/backgroundTerminals/clean", {"threadId": b.thread})
    await _command_is_dead(b)


@checks.add("interrupt.one-command")
async def end_one_command(b: Bench) -> None:
    """A command that outlives its turn is listed under its item's id, and can be ended alone."""
    await b.hold_command()
    await b.interrupt()
    params, item = {"threadId": b.thread}, b.items("commandExecution", "started")[0]
    for listed in (await b.client.request("thread/backgroundTerminals/list", params))["data"]:
        same("the listed itemId", listed["itemId"], item["id"])
        target = params | {"processId": listed["processId"]}
        await b.client.request("thread/backgroundTerminals/terminate", target)
    await _command_is_dead(b)


@checks.add("approval.accept")
async def accept(b: Bench) -> None:
    """A command waits for its approval, which names it, and then runs."""
    asked = await _ask(b)
    expect("touch made" in asked.request.params["command"], "the request hides the command")
    asked.result = {"decision": "accept"}
    await b.ended()
    expect(b.file("made").exists(), "the approved command did not run")


@checks.add("approval.decline")
async def decline(b: Bench) -> None:
    """A declined command does not run, and the model goes on."""
    (await _ask(b)).result = {"decision": "decline"}
    await b.ended()
    expect(not b.file("made").exists(), "the declined command ran")
    same("its status", [item["status"] for item in b.items("commandExecution")], ["declined"])
    same("tool results in the prompt", len(b.model.prompts[-1].tool_results), 1)


@checks.add("approval.file-change")
async def file_change(b: Bench) -> None:
    """An edit is announced with its paths, waits for its approval, and is then made."""
    asked = await _ask(b, _PATCH, "fileChange")
    items = await b.until(lambda: b.items("fileChange", "started"), "the edit's item")
    same("the request's itemId", asked.request.params["itemId"], items[0]["id"])
    same("the paths", [change["path"] for change in items[0]["changes"]], [str(b.file("made"))])
    asked.result = {"decision": "accept"}
    await b.ended()
    expect(b.file("made").exists(), "the approved edit was not made")


@checks.add("approval.steer")
async def steer(b: Bench) -> None:
    """A steer is accepted while an approval is open, and is seen once that is declined."""
    asked = await _ask(b)
    await b.steer("note")
    asked.result = {"decision": "decline"}
    await b.ended()
    same("the prompt", b.model.prompts[-1].user_texts, ["first", "note"])


@checks.add("approval.withdrawn")
async def withdrawn(b: Bench) -> None:
    """An interrupt withdraws an open approval, and the command does not run."""
    asked = await _ask(b)
    await b.interrupt()
    resolved = await b.until(lambda: b.all("serverRequest/resolved"), "serverRequest/resolved")
    same("the withdrawn ids", [p["requestId"] for p in resolved], [asked.request.id])
    expect(not b.file("made").exists(), "the command ran")


@checks.add("tool.command")
async def command(b: Bench) -> None:
    """A command's item reports its output and its exit code."""
    await b.run("first", shell("sleep 0.2; echo some output; exit 3"))
    item = (await b.until(lambda: b.items("commandExecution"), "the command's item"))[0]
    same("its exit code", item.get("exitCode"), 3)
    expect("some output" in (item.get("aggregatedOutput") or ""), "its output is missing")


@checks.add("tool.host")
async def host_tool(b: Bench) -> None:
    """A tool of the host's is called with its arguments, and the model gets its result."""
    tool = {"name": "look_up", "description": "Look up", "inputSchema": {"type": "object"}}
    await b.new_thread(dynamicTools=[{"type": "function", **tool}])
    await b.start("first", Call("look_up", {"key": 7}))
    asked = await b.request("item/tool/call")
    params = asked.request.params
    same("the call", (params["tool"], params["arguments"]), ("look_up", {"key": 7}))
    asked.result = {"success": True, "contentItems": [{"type": "inputText", "text": "seven"}]}
    await b.ended()
    expect("seven" in "".join(b.model.prompts[-1].tool_results), "the model did not get the result")


@checks.add("tool.guard")
async def guard(b: Bench) -> None:
    """A trusted PreToolUse hook learns the thread, and can stop a command before it starts."""
    hook = {"type": "command", "command": "cat > asked; echo held back >&2; exit 2"}
    hooks = {"hooks": {"PreToolUse": [{"hooks": [hook]}]}}
    (b.model.home / "hooks.json").write_text(json.dumps(hooks))
    await b.restart()
    listed = await b.client.request("hooks/list", {"cwds": [str(b.model.cwd)]})
    state = {
        found["key"]: {"enabled": True, "trusted_hash": found["currentHash"]}
        for entry in listed["data"]
        for found in entry["hooks"]
    }
    await b.new_thread(config={"hooks.state": state})
    prompt = await b.run("first", shell("touch made"))
    expect(not b.file("made").exists(), "the command ran in spite of the hook")
    expect("held back" in "".join(prompt.tool_results), "the model was not told why")
    same("the hook's session_id", json.loads(b.file("asked").read_bytes())["session_id"], b.thread)
