"""Cutting a thread's history, adding to it, copying it, and putting it away."""

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, refused
from harness.runtimes.codex.threads import HAS_COPIES, NO_SUCH_THREAD
from harness.testing import Fail
from protocol import RpcError, ThreadGone

checks = Checks[CodexUnderTest]()


async def _answer_and_fail(codex: CodexUnderTest) -> None:
    await codex.run("first")
    await codex.start("second", Fail(400))
    await codex.ended("failed")


@checks.add("history.revert")
async def revert(codex: CodexUnderTest) -> None:
    """thread/revert takes a failed turn out for good, and keeps the turns before it."""
    await _answer_and_fail(codex)
    with codex.since(0, 154, 0):
        expect(("ClientRequest", "thread/revert") in codex.target.schema.frames, "no thread/revert")
    await codex.call("thread/revert", beforeTurnId=codex.turn)
    same("the prompt", (await codex.run("third")).user_texts, ["first", "third"])
    await codex.restart()
    await codex.client.resume_thread(codex.thread)
    same("the prompt after a restart", (await codex.run([])).user_texts, ["first", "third"])


@checks.add("history.inject")
async def inject(codex: CodexUnderTest) -> None:
    """Items given to thread/inject_items start no turn, and are in the next prompt."""
    await codex.run("first")
    message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "A"}]}
    call = {"type": "function_call", "call_id": "put-back", "name": "any", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "put-back", "output": "B"}
    await codex.call("thread/inject_items", items=[message, call, result])
    prompt = await codex.run("second")
    same("the prompt", prompt.user_texts, ["first", "A", "second"])
    same("its tool results", prompt.tool_results, ["B"])
    same("calls to the model", len(codex.model.prompts), 2)


@checks.add("history.fork")
async def fork(codex: CodexUnderTest) -> None:
    """thread/fork copies a history that ends in a failure, under the settings that it names."""
    await _answer_and_fail(codex)
    named = {"model": "other", "approvalPolicy": "untrusted"}
    reply = await codex.call("thread/fork", excludeTurns=True, **named)
    expect(reply["thread"]["id"] != codex.thread, "the copy has the id of its source")
    same("the reported settings", {key: reply[key] for key in named}, named)
    codex.thread = reply["thread"]["id"]
    prompt = await codex.run("third")
    same("the prompt", prompt.user_texts, ["first", "second", "third"])
    same("the model", prompt.body["model"], "other")


@checks.add("history.fork-before")
async def fork_before(codex: CodexUnderTest) -> None:
    """A copy made before a turn lacks that turn."""
    await codex.run("first")
    await codex.run("second")
    reply = await codex.call("thread/fork", excludeTurns=True, beforeTurnId=codex.turn)
    codex.thread = reply["thread"]["id"]
    prompt = await codex.run("third")
    with codex.since(0, 154, 0):
        same("the prompt", prompt.user_texts, ["first", "third"])


@checks.add("history.delete")
async def delete(codex: CodexUnderTest) -> None:
    """A deleted thread is gone, also for a new server."""
    await codex.run("first")
    await codex.call("thread/delete")
    await codex.restart()
    await refused(ThreadGone, codex.client.resume_thread(codex.thread))
    error = await refused(RpcError, codex.client.read_thread(codex.thread))
    expect(any(sign in error.message for sign in NO_SUCH_THREAD), f"not recognised: {error}")


@checks.add("history.archive")
async def archive(codex: CodexUnderTest) -> None:
    """Archiving unloads a thread at once, and thread/unarchive brings its history back."""
    await codex.run("first")
    await codex.call("thread/archive")
    same("the loaded threads", (await codex.client.request("thread/loaded/list", {}))["data"], [])
    await codex.call("thread/unarchive")
    await codex.client.resume_thread(codex.thread)
    same("the prompt", (await codex.run("second")).user_texts, ["first", "second"])


@checks.add("history.instructions")
async def instructions(codex: CodexUnderTest) -> None:
    """A developer's message given to thread/inject_items reaches the model as a developer's."""
    await codex.run("first")
    content = [{"type": "input_text", "text": "Use pnpm."}]
    message = {"type": "message", "role": "developer", "content": content}
    await codex.call("thread/inject_items", items=[message])
    prompt = await codex.run("second")
    roles = [item.get("role") for item in prompt.input if "Use pnpm." in str(item)]
    same("the roles that said it", roles, ["developer"])


@checks.add("history.fork-goal")
async def fork_goal(codex: CodexUnderTest) -> None:
    """A copy has no goal unless deferGoalContinuation asks for it."""
    await codex.run("first")
    await codex.call("thread/goal/set", objective="count the stars", status="paused")
    codex.thread = (await codex.call("thread/fork", excludeTurns=True))["thread"]["id"]
    same("the copy's goal", (await codex.call("thread/goal/get")).get("goal"), None)


@checks.add("history.delete-source")
async def delete_source(codex: CodexUnderTest) -> None:
    """A copy names its source, and stays whole when that is deleted, or else archived."""
    await codex.run("first")
    copy = (await codex.call("thread/fork", excludeTurns=True))["thread"]["id"]
    same("forkedFromId", (await codex.client.read_thread(copy)).forked_from_id, codex.thread)
    try:
        await codex.call("thread/delete")
    except RpcError as error:
        expect(HAS_COPIES in error.message, f"the refusal is not recognised: {error}")
        await codex.call("thread/name/set", name="kept")
        await codex.call("thread/archive")
        same("the source's name", (await codex.client.read_thread(codex.thread)).name, "kept")
    await codex.restart()
    codex.thread = copy
    await codex.client.resume_thread(copy)
    same("the copy's prompt", (await codex.run("second")).user_texts, ["first", "second"])
