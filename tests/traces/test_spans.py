"""What a collector gets from the real SDK and its OTLP exporter."""

import json
import subprocess
import sys

import anyio
import pytest

from harness import QueueSettings, Tool
from harness.events import ToolEnded, ToolStarted
from harness.runtimes import End, Ending
from harness.testing import Call
from harness.traces.spans import CONTENT_VARIABLE
from tests.sessions.toy import Toy, Valve, begin, until_stopped
from tests.watching import busy, scripted_harness, watching

pytestmark = pytest.mark.anyio


async def test_a_steered_run_with_a_tool(collector, runtime):
    async with busy(runtime) as w:
        with collector.tracer.start_as_current_span("webhook"):
            note = await w.say("plan first")
        await w.handed_over(note)
        w.hold.release()
        ended = await w.event("run.ended")
    (run,), (tool,) = collector.named("invoke_agent"), collector.named("execute_tool hold")
    (first, steer), (webhook,) = collector.named("message"), collector.named("webhook")
    assert len(collector.spans) == 5
    assert run.pop("gen_ai.request.model")
    assert run == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "openai",
        "gen_ai.conversation.id": "s",
        "gen_ai.usage.input_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 10,
        "midturn.run.id": ended.run,
        "midturn.run.kind": "turn",
        "midturn.run.status": "completed",
    }
    assert tool == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.conversation.id": "s",
        "gen_ai.tool.name": "hold",
        "gen_ai.tool.call.id": w.all("tool.started")[0].call,
        "midturn.tool.status": "completed",
    }
    assert steer == {
        "gen_ai.conversation.id": "s",
        "midturn.message.id": note.id,
        "midturn.message.kind": "chat",
        "midturn.message.state": "answered",
        "midturn.message.via": "steer",
    }
    parents = [span.parent for span in (first, run, tool, steer)]
    assert parents == ["", first.id, run.id, webhook.id]
    assert first.trace == tool.trace != steer.trace == webhook.trace
    assert (first.links, steer.links, run.links) == ([run.id], [run.id], [first.id, steer.id])
    arrival, *_, outcome = w.all("receipt", id=note.id)
    assert (steer.start, steer.end) == pytest.approx((arrival.at, outcome.at), abs=1e-5)
    assert run.start <= tool.start <= steer.start <= tool.end <= steer.end <= run.end
    assert not any(span.is_error for span in collector.spans)


async def test_a_runtime_that_declares_no_provider_has_an_unknown_one(collector):
    async with watching(Toy()) as w:
        await w.settled(await w.say("go"))
    (run,) = collector.named("invoke_agent")
    assert run["gen_ai.provider.name"] == "unknown"


async def test_what_a_hosts_tool_does_is_within_its_span(collector, runtime):
    async def delegate(_):
        with collector.tracer.start_as_current_span("query"):
            return (await w.say("", "helper")).state

    tools = [Tool("delegate", "Delegates.", {"type": "object"}, delegate)]
    async with scripted_harness(runtime, Call("delegate"), tools=tools) as w:
        await w.settled(await w.say("go"))
    (tool,), (query,) = collector.named("execute_tool delegate"), collector.named("query")
    assert (query.parent, collector.named("message")[1].parent) == (tool.id, query.id)


async def confide(run):
    begin(run)
    run.emit(ToolStarted(call="1", name="shell", detail="secret command"))
    run.emit(ToolEnded(call="1", name="shell", status="failed", output="secret output"))
    run.emit(ToolStarted(call="2", name="Search for a secret", detail="x" * 9000))
    run.reply("secret reply")
    return Ending(End.FAILED, "secret reason")


async def confided(collector):
    async with watching(Toy(secret=confide)) as w:
        await w.say("secret", sender="secret sender")
        await w.event("run.ended")
    return collector.named("invoke_agent")[0], collector.named("execute_tool shell")[0]


async def test_failures_are_marked_and_no_text_is_sent(collector):
    run, tool = await confided(collector)
    assert b"secret" not in collector.received
    assert (run.is_error, run["error.type"]) == (True, "run_failed")
    assert (tool.is_error, tool["error.type"]) == (True, "tool_failed")
    (unnamed,) = collector.named("execute_tool tool")
    assert (unnamed.is_error, unnamed["midturn.tool.status"]) == (False, "cancelled")


async def test_text_is_sent_when_it_is_asked_for(collector, monkeypatch):
    monkeypatch.setenv(CONTENT_VARIABLE, "true")
    run, tool = await confided(collector)
    asked = [{"role": "user", "parts": [{"type": "text", "content": "secret"}]}]
    for span in (run, *collector.named("message")):
        assert json.loads(span["gen_ai.input.messages"]) == asked
    (answer,) = json.loads(run["gen_ai.output.messages"])
    assert (answer["role"], answer["parts"][0]["content"]) == ("assistant", "secret reply")
    assert run["midturn.reason"] == "secret reason"
    assert tool["gen_ai.tool.call.arguments"] == "secret command"
    assert tool["gen_ai.tool.call.result"] == "secret output"
    (titled,) = collector.named("execute_tool Search for a secret")
    assert len(titled["gen_ai.tool.call.arguments"]) == 4000


async def test_every_outcome_has_one_span_in_its_callers_trace_and_nothing_is_kept(collector):
    queue = QueueSettings(mode="followup", debounce_ms=0, cap=1)
    async with watching(Toy(wait=until_stopped), queue=queue) as w:
        with collector.tracer.start_as_current_span("webhook"):
            await w.reach(await w.say("wait", message_id="wait"), "seen")
            for text in ("", "over", "over", "last", "/status", "/stop"):
                await w.say(text, message_id=text or "empty")
        await w.event("run.ended")
        spans = w.agent._host._journal.spans
        assert not (spans._messages or spans._runs or spans._providers)
    messages = collector.named("message")
    assert [(s["midturn.message.state"], s.get("error.type"), len(s.links)) for s in messages] == [
        ("interrupted", None, 1),
        ("rejected", "empty", 0),
        ("summarized", None, 0),
        ("cancelled", None, 0),
        ("handled", None, 0),
        ("handled", None, 0),
    ]
    assert {span.parent for span in messages} == {collector.named("webhook")[0].id}


async def test_an_outcome_that_was_not_stored_is_not_reported(collector, monkeypatch):
    store = Valve(monkeypatch, "harness.store.sqlite.store.SqliteStore.commit")
    go_on = anyio.Event()

    async def play(run):
        begin(run)
        await go_on.wait()
        run.reply("Done.")
        return Ending(End.COMPLETED)

    async with watching(Toy(go=play)) as w:
        await w.reach(await w.say("go"), "seen")
        store.shut()
        go_on.set()
        await anyio.wait_all_tasks_blocked()
        store.fail()
    (message,), (run,) = collector.named("message"), collector.named("invoke_agent")
    assert message["midturn.unfinished"] and run["midturn.unfinished"]
    assert "midturn.message.state" not in message


async def test_a_sampler_that_raises_harms_no_message(collector, caplog, monkeypatch):
    monkeypatch.setattr(collector.provider.sampler, "should_sample", lambda *_, **__: 1 / 0)
    async with watching(Toy()) as w:
        assert await w.settled(await w.say("a"), await w.say("b", "t")) == ["answered"] * 2
        await w.event("run.ended", 2)
        spans = w.agent._host._journal.spans
        assert not (spans._messages or spans._runs or spans._providers)
    assert "a span is lost" in caplog.text


@pytest.mark.parametrize("has_extra", [False, True])
def test_without_a_provider_or_without_the_extra_no_span_code_is_loaded(has_extra):
    program = f"""
import anyio, sys
if not {has_extra}:
    sys.modules["opentelemetry"] = None
from tests.sessions.toy import Toy
from harness import Harness

async def main():
    async with Harness(Toy()) as agent:
        assert (await (await agent.submit("s", "hello")).wait()).state == "answered"

anyio.run(main)
print(*sys.modules)
"""
    root = __file__.rpartition("/tests/")[0]
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=root).split()
    assert [name for name in loaded if name.startswith("harness.traces")] == ["harness.traces"]
    assert ("opentelemetry.trace" in loaded) == has_extra
    assert "opentelemetry.sdk" not in loaded
