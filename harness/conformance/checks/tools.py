"""Commands, also those left running, approvals, host tools and the hook that guards tools."""

import json

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, Json, OpenRequest
from harness.runtimes.codex.guard import Guard
from harness.testing import Call, shell

checks = Checks[CodexUnderTest]()

_PATCH = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: made\n+text\n*** End Patch\nEOF"


async def _ask(
    codex: CodexUnderTest, command: str = "touch made", kind: str = "commandExecution"
) -> OpenRequest:
    await codex.new_thread(approvalPolicy="untrusted")
    await codex.start("first", shell(command))
    asked = await codex.request(f"item/{kind}/requestApproval")
    expect(not codex.file("made").exists(), "the tool ran before it was approved")
    return asked


@checks.add("interrupt.commands")
async def end_commands(codex: CodexUnderTest) -> None:
    """thread/backgroundTerminals/clean ends the commands of an interrupted turn."""
    await codex.hold_command()
    await codex.interrupt()
    await codex.call("thread/backgroundTerminals/clean")
    await codex.expect_command_ended()


@checks.add("interrupt.one-command")
async def end_one_command(codex: CodexUnderTest) -> None:
    """A command that outlives its turn is listed under its item's id, and can be ended alone."""
    await codex.hold_command()
    await codex.interrupt()
    params, item = {"threadId": codex.thread}, codex.items("commandExecution", "started")[0]
    for listed in (await codex.client.request("thread/backgroundTerminals/list", params))["data"]:
        same("the listed itemId", listed["itemId"], item["id"])
        target = params | {"processId": listed["processId"]}
        await codex.client.request("thread/backgroundTerminals/terminate", target)
    await codex.expect_command_ended()


@checks.add("approval.accept")
async def accept(codex: CodexUnderTest) -> None:
    """A command waits for its approval, which names it, and then runs."""
    asked = await _ask(codex)
    expect("touch made" in asked.request.params["command"], "the request hides the command")
    asked.result = {"decision": "accept"}
    await codex.ended()
    expect(codex.file("made").exists(), "the approved command did not run")


@checks.add("approval.decline")
async def decline(codex: CodexUnderTest) -> None:
    """A declined command does not run, and the model goes on."""
    (await _ask(codex)).result = {"decision": "decline"}
    await codex.ended()
    expect(not codex.file("made").exists(), "the declined command ran")
    same("its status", [item["status"] for item in codex.items("commandExecution")], ["declined"])
    same("tool results in the prompt", len(codex.model.prompts[-1].tool_results), 1)


@checks.add("approval.file-change")
async def file_change(codex: CodexUnderTest) -> None:
    """An edit is announced with its paths, waits for its approval, and is then made."""
    asked = await _ask(codex, _PATCH, "fileChange")
    items = await codex.until(lambda: codex.items("fileChange", "started"), "the edit's item")
    same("the request's itemId", asked.request.params["itemId"], items[0]["id"])
    same("the paths", [change["path"] for change in items[0]["changes"]], [str(codex.file("made"))])
    asked.result = {"decision": "accept"}
    await codex.ended()
    expect(codex.file("made").exists(), "the approved edit was not made")


@checks.add("approval.steer")
async def steer(codex: CodexUnderTest) -> None:
    """A steer is accepted while an approval is open, and is seen once that is declined."""
    asked = await _ask(codex)
    await codex.steer("note")
    asked.result = {"decision": "decline"}
    await codex.ended()
    same("the prompt", codex.model.prompts[-1].user_texts, ["first", "note"])


@checks.add("approval.withdrawn")
async def withdrawn(codex: CodexUnderTest) -> None:
    """An interrupt withdraws an open approval, and the command does not run."""
    asked = await _ask(codex)
    await codex.interrupt()
    resolved = await codex.until(
        lambda: codex.all("serverRequest/resolved"), "serverRequest/resolved"
    )
    same("the withdrawn ids", [p["requestId"] for p in resolved], [asked.request.id])
    expect(not codex.file("made").exists(), "the command ran")


@checks.add("tool.command")
async def command(codex: CodexUnderTest) -> None:
    """A command's item reports its output and its exit code."""
    await codex.run("first", shell("sleep 0.2; echo some output; exit 3"))
    item = (await codex.until(lambda: codex.items("commandExecution"), "the command's item"))[0]
    same("its exit code", item.get("exitCode"), 3)
    expect("some output" in (item.get("aggregatedOutput") or ""), "its output is missing")


@checks.add("tool.host")
async def host_tool(codex: CodexUnderTest) -> None:
    """A tool of the host's is called with its arguments, and the model gets its result."""
    tool = {"name": "look_up", "description": "Look up", "inputSchema": {"type": "object"}}
    await codex.new_thread(dynamicTools=[{"type": "function", **tool}])
    await codex.start("first", Call("look_up", {"key": 7}))
    asked = await codex.request("item/tool/call")
    params = asked.request.params
    same("the call", (params["tool"], params["arguments"]), ("look_up", {"key": 7}))
    asked.result = {"success": True, "contentItems": [{"type": "inputText", "text": "seven"}]}
    await codex.ended()
    expect(
        "seven" in "".join(codex.model.prompts[-1].tool_results), "the model did not get the result"
    )


@checks.add("tool.guard")
async def guard(codex: CodexUnderTest) -> None:
    """A thread's own PreToolUse hook is trusted, learns the thread, and can stop a command."""
    hook = Guard("cat > asked; echo held back >&2; exit 2")
    await codex.new_thread(config=hook.config)
    is_installed = await hook.is_installed(codex.client, codex.thread)
    prompt = await codex.run("first", shell("touch made"))
    expect(not codex.file("made").exists(), "the command ran in spite of the hook")
    expect(is_installed, "hooks/list does not show the hook as enabled and trusted")
    expect("held back" in "".join(prompt.tool_results), "the model was not told why")
    same(
        "the hook's session_id",
        json.loads(codex.file("asked").read_bytes())["session_id"],
        codex.thread,
    )


def _command(name: str) -> str:
    """It runs until the file `name` is removed."""
    return f"while [ -e {name} ]; do sleep 0.05; done"


async def _leave_running(codex: CodexUnderTest, *names: str) -> None:
    for name in names:
        codex.file(name).touch()
    await codex.run("first", [shell(_command(name), yield_time_ms=250) for name in names])


async def _running(codex: CodexUnderTest) -> list[Json]:
    """Read one command a page."""
    found: list[Json] = []
    cursor = None
    while True:
        page = await codex.call("thread/backgroundTerminals/list", limit=1, cursor=cursor)
        found += page["data"]
        cursor = page.get("nextCursor")
        if not cursor:
            return found


@checks.add("background.listed")
async def listed(codex: CodexUnderTest) -> None:
    """Commands that outlive a completed turn are listed in pages, with their text and folder."""
    await _leave_running(codex, "a", "b")
    found = sorted((each["command"], each["cwd"]) for each in await _running(codex))
    same("the commands", found, [(_command(name), str(codex.model.cwd)) for name in "ab"])


@checks.add("background.terminate")
async def terminate(codex: CodexUnderTest) -> None:
    """Terminating one such command completes its item, and leaves the others running."""
    await _leave_running(codex, "a", "b")
    ended, kept = await _running(codex)
    await codex.call("thread/backgroundTerminals/terminate", processId=ended["processId"])
    left = [each["itemId"] for each in await _running(codex)]
    same("the commands that are left", left, [kept["itemId"]])
    items = await codex.until(lambda: codex.items("commandExecution"), "the command's end")
    same("the completed items", [item["id"] for item in items], [ended["itemId"]])


@checks.add("background.ends")
async def ends(codex: CodexUnderTest) -> None:
    """One that ends by itself completes its item, leaves the list, and starts no turn."""
    await _leave_running(codex, "a")
    expect(not codex.items("commandExecution"), "its item completed while it ran")
    codex.file("a").unlink()
    items = await codex.until(lambda: codex.items("commandExecution"), "the command's end")
    same("its exit code", items[0].get("exitCode"), 0)
    await codex.settle()
    same("the commands that are left", await _running(codex), [])
    same("turns", len(codex.all("turn/started")), 1)
