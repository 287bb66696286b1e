import anyio
import msgspec
import pytest

from harness import CodexRuntime, Event, EventsMissed, Harness
from harness.outbox.subscriptions import MAX_BUFFERED_EVENTS
from harness.testing import Call
from tests.puppet import puppeted
from tests.watching import HOLD, scripted_harness, virtual_time


async def take(events, count):
    return [await anext(events) for _ in range(count)]


@pytest.mark.anyio
async def test_a_run_reads_the_same_on_both_runtimes(runtime):
    async with scripted_harness(runtime, ["Checking.", HOLD], "All done.") as r:
        r.hold.release()
        await r.say("Go.")
        await r.event("run.ended")
    told = [e for e in r.events if e.type not in ("receipt", "usage", "text.delta", "delivery")]
    assert [event.type for event in told] == [
        "run.started",
        "commentary",
        "tool.started",
        "tool.ended",
        "reply",
        "run.ended",
    ]
    assert "".join(delta.text for delta in r.all("text.delta")) == "Checking.All done."
    assert sum(usage.output_tokens for usage in r.all("usage")) == 10
    assert [e.seq for e in r.events if e.seq] == list(range(1, r.events[-1].seq + 1))
    assert msgspec.json.decode(msgspec.json.encode(r.events), type=list[Event]) == r.events


@pytest.mark.anyio
async def test_a_bad_call_of_a_host_tool_goes_back_to_the_model_on_both_runtimes(runtime):
    async with scripted_harness(runtime, Call("hold", "[1]")) as r:
        assert await r.settled(await r.say("Go.")) == ["answered"]
    assert "expected a JSON object" in r.model.prompts[1].tool_results[0]


@virtual_time
async def test_a_subscriber_hears_its_own_session_only_and_resumes_where_it_stopped():
    async with puppeted() as r:
        async with r.agent.events("new") as events:
            ids = [(await r.say("/status", session)).id for session in ("new", "s", "new", "new")]
            [first] = await take(events, 1)
        async with r.agent.events("new", after=first.seq) as events:
            ids.append((await r.say("/status", "new")).id)
            rest = await take(events, 3)
    assert [event.id for event in (first, *rest)] == [ids[0], *ids[2:]]


@pytest.mark.slow
@virtual_time
async def test_a_subscriber_past_the_bound_is_told_where_to_resume_and_misses_nothing():
    async with puppeted(), Harness(CodexRuntime()) as agent:
        got = []
        async with agent.events() as events:
            for _ in range(MAX_BUFFERED_EVENTS + 5):
                await agent.submit("s", "")
            with pytest.raises(EventsMissed, match="after=10000") as missed:
                async for event in events:
                    got.append(event)
        async with agent.events(after=missed.value.resume_after) as events:
            got += await take(events, 5)
    assert [event.seq for event in got] == list(range(1, MAX_BUFFERED_EVENTS + 6))


@virtual_time
async def test_retention_is_bounded_and_resuming_from_before_it_is_an_error():
    async with puppeted(keep_events=100, keep_receipts_s=5) as r:
        waiting = await r.say("A")
        old = [await r.say("/status")]
        await anyio.sleep(10)
        old += [await r.say("/status") for _ in range(600)]
        assert await r.agent.receipt("s", old[0].id) is None
        assert await r.agent.receipt("s", old[-100].id)
        assert await r.agent.receipt("s", waiting.id) is waiting
        for after, why in ((1, "no longer kept"), (10**6, "not one of this store's")):
            with pytest.raises(EventsMissed, match=why):
                async with r.agent.events(after=after):
                    pass
