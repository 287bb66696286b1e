"""Tool calls: checks, hooks, checkpoints and aborts."""

import anyio
import pytest

from harness import Tool
from harness.runtimes.contract import SKIPPED
from harness.runtimes.loop import ToolResult
from harness.runtimes.loop.tool_calls import CANCELLED, NOT_STARTED
from harness.testing import Call, Gate
from tests.runtimes.loop.scripted_loop import hold, scripted_harness, work

pytestmark = pytest.mark.anyio
executions = pytest.mark.parametrize("execution", ["sequential", "parallel"])


@executions
async def test_a_bad_call_goes_back_to_the_model_as_an_error(execution):
    async def explode(_):
        raise OSError("disk full")

    tools = [
        Tool("explode", "", {}, explode),
        Tool("hang", "", {}, lambda _: anyio.sleep_forever(), timeout_s=0.01),
    ]
    calls = [Call("nope"), Call("work", '{"name":'), Call("work", {"name": 1}), Call("work", "[]")]
    calls += [Call("work", "[" * 100_000), Call("explode", ""), Call("hang"), work("fine")]
    async with scripted_harness(calls, "done", tools=tools, execution=execution) as it:
        assert (await it.ask("go")).reply == "done"
        assert sorted(await it.statuses()) == ["completed"] + ["failed"] * 7
    words = ["Unknown tool nope", "truncated", "$.name", "a JSON object", "Invalid arguments"]
    words += ["OSError: disk full", "timed out", "fine"]
    for expected, result in zip(words, it.model.prompts[1].tool_results, strict=True):
        assert expected in result
    assert it.ran == ["fine"]


async def test_a_steer_lets_the_running_call_finish_and_skips_the_rest():
    async with scripted_harness([hold("a"), work("b"), work("c")], "changed course") as it:
        await it.send("go")
        await it.started["a"].wait()
        steer = await it.send("wait")
        it.release["a"].set()
        await steer.wait()
        events = await it.events("tool.started", "tool.ended")
        order = await it.events("tool.ended", "receipt")
    taken = next(e for e in order if e.type == "receipt" and e.id == steer.id and e.state == "sent")
    assert events[-1].seq < taken.seq
    assert (it.ran, steer.via, steer.reply) == (["a"], "steer", "changed course")
    assert it.last == ["go", *["call"] * 3, "result:a", *[f"result:{SKIPPED}"] * 2, "wait"]
    assert [event.status for event in events[1::2]] == ["completed", "skipped", "skipped"]
    assert [event.call for event in events[::2]] == [event.call for event in events[1::2]]


@executions
async def test_a_steer_during_a_hook_skips_the_call_but_a_refusal_stands(execution):
    async def before(use):
        if use.arguments["name"] == "last":
            await it.send("wait")
        return "not allowed" if use.arguments["name"] == "secret" else None

    calls = [Call("nope"), work("secret"), work("last")]
    async with scripted_harness(calls, execution=execution, before_tool=before) as it:
        await it.ask("go")
        assert await it.statuses() == ["failed", "declined", "skipped"]
    assert it.last[-3:] == ["result:Blocked: not allowed", f"result:{SKIPPED}", "wait"]
    assert it.ran == []


async def test_a_steer_recalls_no_parallel_call_and_results_keep_the_order_asked():
    async with scripted_harness([hold("a"), hold("b")], execution="parallel") as it:
        await it.send("go")
        await it.started["a"].wait()
        await it.started["b"].wait()
        steer = await it.send("wait")
        it.release["b"].set()
        [first] = await it.events("tool.ended", until="tool.ended")
        it.release["a"].set()
        await steer.wait()
    assert first.output == "b"
    assert it.last == ["go", "call", "call", "result:a", "result:b", "wait"]


@executions
async def test_on_steer_finish_runs_the_whole_batch_first(execution):
    gate = Gate()
    async with scripted_harness(
        [gate, work("a"), work("b")], execution=execution, on_steer="finish"
    ) as it:
        await it.send("go")
        await gate.reached()
        steer = await it.send("wait")
        gate.release()
        await steer.wait()
    assert it.last == ["go", "call", "call", "result:a", "result:b", "wait"]


async def test_an_abort_keeps_finished_parallel_results_and_cancels_the_endless_call():
    async def sleep(arguments):
        await anyio.sleep(arguments["ms"] / 1000)
        return f"slept {arguments['ms']}"

    calls = [Call("sleep", {"ms": 10}), hold("for ever"), Call("sleep", {"ms": 20})]
    async with scripted_harness(
        calls, tools=[Tool("sleep", "", {}, sleep)], execution="parallel"
    ) as it:
        task = await it.send("go")
        await it.events(until="tool.ended", count=2)
        await it.agent.stop("s")
        assert await it.statuses() == ["completed", "completed", "cancelled"]
        await it.ask("next")
    assert (task.state, task.in_history) == ("interrupted", True)
    *_, a, b, c, marker, text = it.last
    assert [a, b, c] == ["result:slept 10", f"result:{CANCELLED}", "result:slept 20"]
    assert marker.startswith("<turn_aborted>") and text == "next"


async def test_an_abort_tells_a_started_call_from_one_that_never_started():
    async with scripted_harness([work("a"), hold("b"), work("c")]) as it:
        await it.send("go")
        await it.started["b"].wait()
        await it.agent.stop("s")
        await it.ask("next")
    assert it.ran == ["a", "b"]
    assert it.model.prompts[-1].tool_results == ["a", CANCELLED, NOT_STARTED]


async def test_the_after_hook_replaces_a_result():
    async def after(use, result):
        if use.arguments["name"] == "secret":
            return ToolResult(f"{len(result.text)} characters in {use.session}", failed=True)
        return None

    async with scripted_harness([work("secret"), work("plain")], after_tool=after) as it:
        await it.ask("go")
        assert await it.statuses() == ["failed", "completed"]
    assert it.model.prompts[1].tool_results == ["6 characters in s", "plain"]


async def test_a_hook_that_breaks_lets_nothing_through():
    async def before(use):
        if use.arguments["name"] == "a":
            raise KeyError("policy")

    async def after(use, result):
        if result.text == "secret 1":
            raise ValueError(result.text)
        it.started["hook"].set()
        await anyio.sleep_forever()

    calls = [work("a"), work("secret 1"), work("secret 2")]
    async with scripted_harness(calls, before_tool=before, after_tool=after) as it:
        await it.send("go")
        await it.started["hook"].wait()
        await it.agent.stop("s")
        assert await it.statuses() == ["declined", "completed", "completed"]
        await it.ask("next")
    blocked, *withheld = it.model.prompts[-1].tool_results
    assert "KeyError" in blocked and "a" not in it.ran
    assert [("withheld" in text, "secret" in text) for text in withheld] == [(True, False)] * 2
