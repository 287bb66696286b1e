"""Resuming after a restart, and limits."""

import uuid

import anyio

from harness.conformance.bench import Bench, Json, refused
from harness.conformance.suite import Checks, expect, same
from protocol import InputTooLarge, RpcError, TextInput, ThreadGone, ThreadNotLoaded
from protocol.connection import MAX_IN_FLIGHT
from protocol.messages import MAX_INPUT_CHARS

checks = Checks[Bench]()


async def _stored_ids(b: Bench) -> list[str | None]:
    """The client id of each stored user message, oldest first, read one turn a page."""
    items: list[Json] = []
    params = {"threadId": b.thread, "limit": 1, "sortDirection": "desc", "itemsView": "full"}
    while True:
        page = await b.client.request("thread/turns/list", params)
        items[:0] = [item for turn in reversed(page["data"]) for item in turn["items"]]
        if not page.get("nextCursor"):
            return [item.get("clientId") for item in items if item["type"] == "userMessage"]
        params["cursor"] = page["nextCursor"]


@checks.add("resume.history")
async def history(b: Bench) -> None:
    """A new server resumes a thread with its history."""
    await b.run("first")
    await b.restart()
    same("the thread's id", (await b.client.resume_thread(b.thread)).id, b.thread)
    same("the prompt", (await b.run("second")).user_texts, ["first", "second"])


@checks.add("resume.stored-ids")
async def stored_ids(b: Bench) -> None:
    """After a kill, the stored items name exactly the messages that are in the history."""
    await b.run("earlier", id="earlier")
    await b.hold_command()
    await b.steer("note", "note")
    await b.restart(kill=True)
    await b.client.resume_thread(b.thread)
    same("the stored client ids", await _stored_ids(b), (await b.run([])).user_texts)


@checks.add("resume.no-turns")
async def no_turns(b: Bench) -> None:
    """A thread that has had no turn lists none, or says that it is not stored yet."""
    await b.new_thread()
    try:
        same("the stored client ids", await _stored_ids(b), [])
    except RpcError as error:
        expect("not materialized" in error.message, f"the refusal is not recognised: {error}")


@checks.add("resume.last-turn")
async def last_turn(b: Bench) -> None:
    """A new server can say how a thread's last turn ended."""
    await b.run("earlier")
    await b.hold()
    await b.interrupt()
    await b.restart()
    await b.client.resume_thread(b.thread)
    turn = await b.client.last_turn(b.thread)
    same("the last turn", turn and (turn.id, turn.status), (b.turn, "interrupted"))


@checks.add("resume.running-turn")
async def running_turn(b: Bench) -> None:
    """Resuming a busy thread gives its running turn, with the tools that have started."""
    await b.hold_command()
    page = {"limit": 1, "sortDirection": "desc", "itemsView": "full"}
    params = {"threadId": b.thread, "excludeTurns": True, "initialTurnsPage": page}
    reply = await b.client.request("thread/resume", params)
    same("the thread's status", reply["thread"]["status"]["type"], "active")
    turns = (reply.get("initialTurnsPage") or {}).get("data", [])
    same("the turns", [(turn["id"], turn["status"]) for turn in turns], [(b.turn, "inProgress")])
    items = [(item["type"], item.get("clientId")) for item in turns[0]["items"]]
    same("its items", items, [("userMessage", "first"), ("commandExecution", None)])


@checks.add("resume.unknown")
async def unknown(b: Bench) -> None:
    """Resuming a thread that is not stored gets a refusal that can be recognised."""
    await refused(ThreadGone, b.client.resume_thread(str(uuid.uuid4())))


@checks.add("resume.not-loaded")
async def not_loaded(b: Bench) -> None:
    """A turn on a thread that was not resumed gets a refusal that can be recognised."""
    await b.run("first")
    await b.restart()
    await refused(ThreadNotLoaded, b.client.start_turn(b.thread, "second"))


@checks.add("limit.largest-input")
async def largest_input(b: Bench) -> None:
    """An input of 1,048,576 characters reaches the model whole."""
    await b.run(text := "é" + "x" * (MAX_INPUT_CHARS - 1))
    expect(any(text in p.user_texts for p in b.model.prompts), "no prompt holds the whole input")


@checks.add("limit.input-too-large")
async def input_too_large(b: Bench) -> None:
    """One character more, summed over the parts, is refused, and the turn goes on."""
    gate = await b.hold()
    await refused(InputTooLarge, b.steer([TextInput("x" * MAX_INPUT_CHARS), TextInput("x")]))
    gate.release()
    await b.ended()
    same("the prompt", b.model.prompts[-1].user_texts, ["first"])


@checks.add("limit.in-flight")
async def in_flight(b: Bench) -> None:
    """64 requests at once are all answered."""
    await b.new_thread()
    async with anyio.create_task_group() as tasks:
        for _ in range(MAX_IN_FLIGHT):
            tasks.start_soon(b.client.read_thread, b.thread)
