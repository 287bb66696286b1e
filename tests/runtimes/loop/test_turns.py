"""The course of a run: boundaries, replies, limits, review and compaction."""

import pytest

from harness import ConfigError, Harness, LoopRuntime, ResponsesModel, Tool
from harness.runtimes.loop import AssistantMessage, ToolCall, ToolMessage
from harness.testing import Fail, Gate, Say
from tests.runtimes.loop.scripted_loop import PNG, scripted_harness, shape, work

pytestmark = pytest.mark.anyio


async def test_text_beside_calls_is_commentary_and_text_alone_is_the_reply():
    script = ["Let me look.", work("a")], [Say("Nearly.", phase="commentary"), "Found it."]
    async with scripted_harness(*script, instructions="Be brief.") as it:
        receipt = await it.ask("go", images=[PNG])
        events = await it.events("commentary", "reply", "usage")
    assert (receipt.state, receipt.reply) == ("answered", "Found it.")
    said = [(event.type, event.text) for event in events if event.type != "usage"]
    assert said == [
        ("commentary", "Let me look."),
        ("commentary", "Nearly."),
        ("reply", "Found it."),
    ]
    assert [event.input_tokens for event in events if event.type == "usage"] == [10, 10]
    assert it.last == ["go+IMAGE", "said:Let me look.", "call", "result:a"]
    assert it.model.prompts[1].body["instructions"] == "Be brief."


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("steer", ["go", "said:first", "B+C"]), ("queue", ["go", "said:first", "B", "said:OK", "C"])],
)
async def test_steers_during_the_last_model_call_continue_the_run(mode, expected):
    gate = Gate()
    async with scripted_harness(Say("first", gate=gate), mode=mode) as it:
        task = await it.send("go")
        await gate.reached()
        b, c = await it.send("B"), await it.send("C")
        gate.release()
        await c.wait()
    assert it.last == expected
    assert [(r.via, r.reply) for r in (task, b, c)] == [("start", "first"), *[("steer", "OK")] * 2]


async def test_the_cache_key_lasts_as_long_as_the_conversation():
    async with scripted_harness() as it:
        for text in ("one", "two", "/new", "three"):
            await it.ask(text)
        await (await it.agent.submit("other", "four")).wait()
    one, two, three, four = it.model.prompts
    assert one.thread == two.thread
    assert len({None, two.thread, three.thread, four.thread}) == 4
    assert (shape(two), shape(three)) == (["one", "said:OK", "two"], ["three"])


async def test_the_follow_up_hook_continues_the_same_run():
    more = ["check your work"]

    async def follow_up(session):
        return f"{session}: {more.pop()}" if more else None

    async with scripted_harness("draft", "checked", follow_up=follow_up) as it:
        assert (await it.ask("go")).reply == "checked"
        assert [event.text for event in await it.events("reply")] == ["draft", "checked"]
    assert it.last == ["go", "said:draft", "s: check your work"]


async def test_max_steps_ends_an_endless_run_with_its_calls_paired():
    async with scripted_harness(work("a"), work("b"), max_steps=2) as it:
        task = await it.ask("go")
        assert (await it.ask("next")).reply == "OK"
    assert task.state == "failed" and "max_steps" in task.reason
    assert it.last == ["go", "call", "result:a", "call", "result:b", "next"]


async def test_a_stop_cuts_off_the_streaming_answer():
    async with scripted_harness(Say("half an answer", gate=Gate())) as it:
        async with it.agent.events("s") as events:
            await it.send("go")
            async for event in events:
                if event.type == "text.delta":
                    break
        await it.agent.stop("s")
        [event] = await it.events("reply", "reply.superseded")
    assert (event.type, event.text) == ("reply.superseded", "half ")


async def test_a_steer_left_unseen_by_a_failure_gets_a_continuation():
    gate = Gate()
    async with scripted_harness([gate, "first"], Fail(500), "second") as it:
        await it.send("go")
        await gate.reached()
        steer = await it.send("more")
        gate.release()
        await steer.wait()
    assert (steer.state, steer.reply) == ("answered", "second")
    assert it.last == ["go", "said:first", "more"]


@pytest.mark.parametrize("refusal", [Fail(401), Fail(429, code="usage_limit_reached")])
async def test_a_bad_key_or_a_usage_limit_pauses_the_queue(refusal):
    gate = Gate()
    async with scripted_harness([gate, refusal], mode="followup") as it:
        task, later = await it.send("go"), await it.send("later")
        gate.release()
        await task.wait()
        assert (task.state, later.state) == ("failed", "queued")
        assert (await it.agent.status("s")).paused
        await it.ask("/resume")
        await later.wait()
    assert later.reply == "OK"


async def test_a_review_uses_tools_and_takes_no_steer():
    gate = Gate()
    async with scripted_harness([gate, work("a")], "one fault") as it:
        review = await it.agent.review("s", "the parser")
        await gate.reached()
        late = await it.send("late")
        gate.release()
        await late.wait()
    assert (review.reply, it.ran) == ("one fault", ["a"])
    assert (late.via, late.fallback) == ("followup", "review")
    assert it.model.prompts[0].count("the parser") == 1
    assert [prompt.count("late") for prompt in it.model.prompts] == [0, 0, 1]


async def test_compaction_replaces_the_history_and_takes_no_steer():
    gate = Gate()
    async with scripted_harness(work("apples"), "pears", [gate, "It was about fruit."]) as it:
        await it.ask("plums")
        compaction = await it.agent.compact("s")
        await gate.reached()
        late = await it.send("late")
        gate.release()
        await late.wait()
    assert (compaction.state, compaction.reply) == ("answered", None)
    assert (late.via, late.fallback) == ("followup", "compact")
    assert all(it.model.prompts[2].count(word) for word in ("plums", "apples", "pears"))
    summary, text = it.last
    assert summary.endswith("It was about fruit.") and text == "late"


async def test_compaction_reads_an_overlong_history_in_pieces():
    def small(prompt):
        [text] = prompt.user_texts
        if len(text) > 2000:
            return Fail(400, code="context_length_exceeded")
        return " ".join(word for word in ("FIRST", "LAST") if word in text)

    async with scripted_harness("OK", default=small) as it:
        await it.ask("FIRST" + "." * 6000 + "LAST")
        await (await it.agent.compact("s")).wait()
        it.model.add("OK")
        await it.ask("next")
    assert it.last[0].endswith("FIRST LAST")


@pytest.mark.parametrize("response", [[], Fail(500)])
async def test_a_failed_compaction_keeps_the_history(response):
    async with scripted_harness("OK", response) as it:
        await it.ask("one")
        await (compaction := await it.agent.compact("s")).wait()
        await it.ask("two")
    assert (compaction.state, it.last) == ("failed", ["one", "said:OK", "two"])


class Canned:
    """A model of a user's own, which streams nothing."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []

    async def respond(self, request, stream):
        self.requests.append(request)
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


async def test_a_users_model_may_repeat_ids_be_cut_short_or_raise():
    ran = []

    async def note(arguments):
        ran.append(arguments)
        return "noted"

    call = ToolCall("same", "note", "")
    model = Canned(
        AssistantMessage(calls=(call, call)),
        AssistantMessage(calls=(call,), cut_short="length"),
        RuntimeError("no GPU"),
        AssistantMessage("fine \ud800"),
    )
    async with Harness(LoopRuntime(model), tools=[Tool("note", "", {}, note)]) as agent:
        await (first := await agent.submit("s", "go")).wait()
        await (second := await agent.submit("s", "again")).wait()
    assert (first.state, first.reason) == ("failed", "RuntimeError: no GPU")
    assert (second.reply, ran) == ("fine ?", [{}, {}])
    results = [m for m in model.requests[-1].messages if isinstance(m, ToolMessage)]
    assert len({result.call for result in results}) == 3
    assert "cut short" in results[2].text


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"execution": "serial"}, "sequential or parallel"),
        ({"on_steer": "abort"}, "skip or finish"),
        ({"max_steps": 0}, "max_steps"),
        ({"model": "gpt"}, "ResponsesModel"),
    ],
)
def test_a_bad_setting_names_the_choices(setting, words):
    with pytest.raises(ConfigError, match=words):
        LoopRuntime(**{"model": ResponsesModel("m", base_url="http://model.test"), **setting})
