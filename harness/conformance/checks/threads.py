"""Resuming after a restart, and limits."""

import uuid

import anyio

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, Json, refused
from harness.runtimes.codex.history import Items, Turns
from protocol import InputTooLarge, RpcError, TextInput, ThreadGone, ThreadNotLoaded
from protocol.connection import MAX_IN_FLIGHT
from protocol.messages import MAX_INPUT_CHARS

checks = Checks[CodexUnderTest]()


async def _stored_ids(codex: CodexUnderTest) -> list[str | None]:
    """The client id of each stored user message, oldest first, read as a recovery reads them."""
    items: list[Json] = []
    async for turn in Turns(codex.client, codex.thread, whole_turns_a_page=1):
        items += [item async for item in Items(codex.client, codex.thread, turn)]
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
