"""Subagents. Codex has two generations of them, and each check runs on both."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.conformance.suite import Check, Checks, expect, same, title_of
from harness.conformance.under_test import HELD_COMMAND, CodexUnderTest, Json
from harness.testing import Call, Gate, Pause, Prompt, shell
from harness.testing.script import Response

checks = Checks[CodexUnderTest]()


@dataclass(frozen=True)
class Generation:
    name: str
    config: Json
    spawn: Call
    """Forks the parent's history, so that its tokens could be inherited too."""
    item_type: str
    """The parent's item that names the child."""
    wake: Callable[[str], list[Call]]
    """The calls that give a finished child, by its id, a further task."""


GENERATIONS = (
    Generation(
        "v1",
        {"features.multi_agent_v2": False},
        Call("spawn_agent", {"message": "help", "fork_context": True}, namespace="multi_agent_v1"),
        "collabAgentToolCall",
        lambda child: [
            Call("resume_agent", {"id": child}, namespace="multi_agent_v1"),
            Call("send_input", {"target": child, "message": "again"}, namespace="multi_agent_v1"),
        ],
    ),
    Generation(
        "v2",
        {"features.multi_agent_v2": True},
        Call("spawn_agent", {"message": "help", "task_name": "helper"}, namespace="collaboration"),
        "subAgentActivity",
        lambda _: [
            Call(
                "followup_task", {"target": "helper", "message": "again"}, namespace="collaboration"
            )
        ],
    ),
)

_Body = Callable[[Generation, CodexUnderTest], Awaitable[bool | None]]


def for_each_generation(checks: Checks[CodexUnderTest], id: str) -> Callable[[_Body], _Body]:
    def register(body: _Body) -> _Body:
        for generation in GENERATIONS:
            run = partial(body, generation)
            checks.append(Check(f"{id}-{generation.name}", title_of(body), run))
        return body

    return register


@dataclass(frozen=True)
class Family:
    parent: str
    child: str
    parent_steps: deque[Response]
    """What the model answers the parent next."""


async def spawn(
    codex: CodexUnderTest,
    generation: Generation,
    *child_script: Response,
    then: Response = "spawned",
    **settings: Any,
) -> Family:
    """Have a new thread spawn a child and go on with `then`. The model learns the child's id."""
    parent_steps, child_steps = deque([generation.spawn, then]), deque(child_script)

    def respond(prompt: Prompt) -> Response:
        if prompt.subagent and child_steps:
            return child_steps.popleft()
        if not prompt.subagent and parent_steps:
            return parent_steps.popleft()
        return "OK"

    def children() -> list[str]:
        return [prompt.subagent for prompt in codex.model.prompts if prompt.subagent]

    await codex.new_thread(**{"config": generation.config} | settings)
    await codex.run("earlier")
    codex.model.default = respond
    await codex.start("first")
    child = (await codex.until(children, "a subagent's call to the model"))[0]
    await codex.until(lambda: not parent_steps, "the parent to go on")
    return Family(codex.thread, child, parent_steps)


async def _follow_child(codex: CodexUnderTest, family: Family) -> None:
    """Let the parent's turn end, and act on the child's from here on."""
    await codex.ended()
    codex.thread = family.child
    await codex.follow_turn(0)


@for_each_generation(checks, "subagent.named")
async def named(generation: Generation, codex: CodexUnderTest) -> None:
    """The parent's item names a child, whose thread names its parent and has a nickname."""
    family = await spawn(codex, generation, Pause())
    await codex.ended()
    items = codex.items(generation.item_type)
    ids = [item.get("receiverThreadIds") or [item.get("agentThreadId")] for item in items]
    same("the threads that the items name", ids, [[family.child]])
    thread = (await codex.call("thread/read", threadId=family.child))["thread"]
    same("parentThreadId", thread.get("parentThreadId"), family.parent)
    expect(thread.get("agentNickname"), "the child has no nickname")


@for_each_generation(checks, "subagent.root")
async def root(generation: Generation, codex: CodexUnderTest) -> None:
    """A child's sessionId is the thread at the root of its family."""
    family = await spawn(codex, generation, Pause())
    thread = await codex.client.read_thread(family.child)
    same("sessionId", thread.session_id, family.parent)


@for_each_generation(checks, "subagent.listed")
async def listed(generation: Generation, codex: CodexUnderTest) -> None:
    """A running child is among the loaded threads, and is listed by its ancestor as active."""
    family = await spawn(codex, generation, Pause())
    await codex.ended()
    loaded = await codex.client.request("thread/loaded/list", {})
    same("the loaded threads", set(loaded["data"]), {family.parent, family.child})
    page = await codex.client.request("thread/list", {"ancestorThreadId": family.parent})
    found = [(thread["id"], thread["status"]["type"]) for thread in page["data"]]
    same("the descendants", found, [(family.child, "active")])


@for_each_generation(checks, "subagent.approval")
async def approval(generation: Generation, codex: CodexUnderTest) -> None:
    """A child inherits the approval policy, and asks under its own thread id."""
    family = await spawn(codex, generation, shell("touch made"), approvalPolicy="untrusted")
    await _follow_child(codex, family)
    asked = await codex.request("item/commandExecution/requestApproval")
    expect(not codex.file("made").exists(), "the command ran before it was approved")
    asked.result = {"decision": "accept"}
    await codex.ended()
    expect(codex.file("made").exists(), "the approved command did not run")


@for_each_generation(checks, "subagent.usage")
async def usage(generation: Generation, codex: CodexUnderTest) -> None:
    """A child's tokens are reported on its own thread, from zero, and not on its parent's."""
    family = await spawn(codex, generation, "child's answer")
    await _follow_child(codex, family)
    await codex.ended()
    child_totals = codex.token_totals()
    codex.thread = family.parent
    parent_calls = sum(not prompt.subagent for prompt in codex.model.prompts)
    same("the parent's total", codex.token_totals()[-1:], [15 * parent_calls])
    same("the child's total", child_totals, [15])


@for_each_generation(checks, "subagent.stop")
async def stop(generation: Generation, codex: CodexUnderTest) -> None:
    """A child can be interrupted and its commands ended, and that does not wake its parent."""
    codex.file("hold").touch()
    family = await spawn(codex, generation, HELD_COMMAND)
    await _follow_child(codex, family)
    await codex.command_started()
    await codex.interrupt()
    await codex.call("thread/backgroundTerminals/clean")
    await codex.expect_command_ended()
    codex.thread = family.parent
    same("the parent's turns", len(codex.all("turn/started")), 2)


@for_each_generation(checks, "subagent.restart")
async def restart(generation: Generation, codex: CodexUnderTest) -> None:
    """After a restart, resuming a parent does not set its child running again."""
    family = await spawn(codex, generation, Pause())
    await codex.ended()
    await codex.restart()
    await codex.client.resume_thread(family.parent, config=generation.config)
    await codex.run("second")
    await codex.settle()
    codex.thread = family.child
    same("the child's turns", len(codex.all("turn/started")), 1)


@for_each_generation(checks, "subagent.woken")
async def woken(generation: Generation, codex: CodexUnderTest) -> None:
    """Archiving unloads a finished child. Woken again, it has the sandbox that its parent has."""
    family = await spawn(codex, generation, "child's answer", shell("touch made"))
    await _follow_child(codex, family)
    await codex.ended()
    await codex.call("thread/archive")
    await codex.call("thread/unarchive")
    status = (await codex.client.read_thread(family.child)).status.type
    same("the child's status", status, "notLoaded")
    codex.thread = family.parent
    await codex.call("thread/unsubscribe")
    await codex.client.resume_thread(family.parent, sandbox="read-only", config=generation.config)
    family.parent_steps.extend(generation.wake(family.child))
    await codex.run("second")

    def has_tried() -> bool:
        results = [prompt.tool_results for prompt in codex.model.prompts if prompt.subagent]
        return len(results[-1]) > len(results[0])

    await codex.until(has_tried, "the child's command")
    expect(not codex.file("made").exists(), "the child wrote a file")


@for_each_generation(checks, "quirk.child-outlives")
async def outlives(generation: Generation, codex: CodexUnderTest) -> bool:
    """A child outlives the interrupt of its parent's turn."""
    gate = Gate()
    family = await spawn(codex, generation, [gate, "child's answer"], then=Pause())
    await codex.interrupt()
    gate.release()
    codex.thread = family.child
    await codex.follow_turn(0)
    return bool((await codex.ended(None))["status"] == "completed")
