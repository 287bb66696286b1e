"""Stored threads: resuming, reverting, adding to, forking and deleting them. Also size limits."""

import uuid

import anyio

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, Json, refused
from harness.testing import Fail
from protocol import InputTooLarge, RpcError, TextInput, ThreadGone, ThreadNotLoaded
from protocol.connection import MAX_IN_FLIGHT
from protocol.messages import MAX_INPUT_CHARS, Turn

checks = Checks[CodexUnderTest]()


async def _stored_ids(codex: CodexUnderTest) -> list[str | None]:
    """The client id of each stored user message, oldest first, read as a recovery reads them."""
    newest_first = {"threadId": codex.thread, "sortDirection": "desc"}
    list_all = codex.client.list_all
    items: list[Json] = []
    for turn in await list_all("thread/turns/list", Turn, itemsView="notLoaded", **newest_first):
        entries = await list_all("thread/items/list", Json, turnId=turn.id, limit=1, **newest_first)
        items += [entry["item"] for entry in entries]
    return [item.get("clientId") for item in reversed(items) if item["type"] == "userMessage"]


@checks.add("resume.history")
async def history(codex: CodexUnderTest) -> None:
    """A new server resumes a thread with its history."""
    await codex.run("first")
    await codex.restart()
    same("the thread's id", (await codex.client.resume_thread(codex.thread)).id, codex.thread)
    same("the prompt", (await codex.run("second")).user_texts, ["first", "second"])


@checks.add("resume.stored-ids")
async def stored_ids(codex: CodexUnderTest) -> None:
    """After a kill, the stored items name exactly the messages that are in the history."""
    await codex.run("earlier", id="earlier")
    await codex.hold_command()
    await codex.steer("note", "note")
    await codex.restart(kill=True)
    await codex.client.resume_thread(codex.thread)
    same("the stored client ids", await _stored_ids(codex), (await codex.run([])).user_texts)


@checks.add("resume.no-turns")
async def no_turns(codex: CodexUnderTest) -> None:
    """A thread that has had no turn lists none, or says that it is not stored yet."""
    await codex.new_thread()
    try:
        same("the stored client ids", await _stored_ids(codex), [])
    except RpcError as error:
        expect("not materialized" in error.message, f"the refusal is not recognised: {error}")


@checks.add("resume.last-turn")
async def last_turn(codex: CodexUnderTest) -> None:
    """A new server can say how a thread's last turn ended."""
    await codex.run("earlier")
    await codex.hold()
    await codex.interrupt()
    await codex.restart()
    await codex.client.resume_thread(codex.thread)
    turn = await codex.client.last_turn(codex.thread)
    same("the last turn", turn and (turn.id, turn.status), (codex.turn, "interrupted"))


@checks.add("resume.running-turn")
async def running_turn(codex: CodexUnderTest) -> None:
    """Resuming a busy thread gives its running turn, with the tools that have started."""
    await codex.hold_command()
    page = {"limit": 1, "sortDirection": "desc", "itemsView": "full"}
    params = {"threadId": codex.thread, "excludeTurns": True, "initialTurnsPage": page}
    reply = await codex.client.request("thread/resume", params)
    same("the thread's status", reply["thread"]["status"]["type"], "active")
    turns = (reply.get("initialTurnsPage") or {}).get("data", [])
    same(
        "the turns", [(turn["id"], turn["status"]) for turn in turns], [(codex.turn, "inProgress")]
    )
    items = [(item["type"], item.get("clientId")) for item in turns[0]["items"]]
    same("its items", items, [("userMessage", "first"), ("commandExecution", None)])


@checks.add("resume.unknown")
async def unknown(codex: CodexUnderTest) -> None:
    """Resuming a thread that is not stored gets a refusal that can be recognised."""
    await refused(ThreadGone, codex.client.resume_thread(str(uuid.uuid4())))


@checks.add("resume.not-loaded")
async def not_loaded(codex: CodexUnderTest) -> None:
    """A turn on a thread that was not resumed gets a refusal that can be recognised."""
    await codex.run("first")
    await codex.restart()
    await refused(ThreadNotLoaded, codex.client.start_turn(codex.thread, "second"))


@checks.add("limit.largest-input")
async def largest_input(codex: CodexUnderTest) -> None:
    """An input of 1,048,576 characters reaches the model whole."""
    text = "é" + "x" * (MAX_INPUT_CHARS - 1)
    await codex.run(text)
    expect(
        any(text in p.user_texts for p in codex.model.prompts), "no prompt holds the whole input"
    )


@checks.add("limit.input-too-large")
async def input_too_large(codex: CodexUnderTest) -> None:
    """One character more, summed over the parts, is refused, and the turn goes on."""
    gate = await codex.hold()
    await refused(InputTooLarge, codex.steer([TextInput("x" * MAX_INPUT_CHARS), TextInput("x")]))
    gate.release()
    await codex.ended()
    same("the prompt", codex.model.prompts[-1].user_texts, ["first"])


@checks.add("limit.in-flight")
async def in_flight(codex: CodexUnderTest) -> None:
    """64 requests at once are all answered."""
    await codex.new_thread()
    async with anyio.create_task_group() as tasks:
        for _ in range(MAX_IN_FLIGHT):
            tasks.start_soon(codex.client.read_thread, codex.thread)


async def _answer_and_fail(codex: CodexUnderTest) -> None:
    await codex.run("first")
    await codex.start("second", Fail(400))
    await codex.ended("failed")


@checks.add("history.revert")
async def revert(codex: CodexUnderTest) -> None:
    """thread/revert takes a failed turn out for good, and keeps the turns before it."""
    await _answer_and_fail(codex)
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
    same("the prompt", prompt.user_texts, ["first", "third"])


@checks.add("history.delete")
async def delete(codex: CodexUnderTest) -> None:
    """A deleted thread is gone, also for a new server."""
    await codex.run("first")
    await codex.call("thread/delete")
    await codex.restart()
    await refused(ThreadGone, codex.client.resume_thread(codex.thread))
    error = await refused(RpcError, codex.client.read_thread(codex.thread))
    recognised = "thread not loaded" in error.message or "no rollout found" in error.message
    expect(recognised, f"not recognised: {error}")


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
        expect("still references it" in error.message, f"the refusal is not recognised: {error}")
        await codex.call("thread/name/set", name="kept")
        await codex.call("thread/archive")
        same("the source's name", (await codex.client.read_thread(codex.thread)).name, "kept")
    await codex.restart()
    codex.thread = copy
    await codex.client.resume_thread(copy)
    same("the copy's prompt", (await codex.run("second")).user_texts, ["first", "second"])
