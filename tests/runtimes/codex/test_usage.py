"""The `usage` events add up to what the provider reported: 10 tokens in and 5 out, each call."""

import pytest

from harness.runtimes.codex import notices
from harness.runtimes.codex.notices import UsageCounter
from harness.testing import Fail, Gate, Say, ScriptedModel, shell
from protocol.messages import Tokens, TokenUsage, UsageUpdated
from tests.runtimes.codex.provider import configure
from tests.watching import codex_on, scripted_harness, watching

CALL = (10, 5)


def spent(watch):
    return [(event.input_tokens, event.output_tokens) for event in watch.all("usage")]


def count(counter, *totals, thread="t"):
    """Each report's last call took 10 tokens."""
    reports = (UsageUpdated(thread, "turn", TokenUsage(Tokens(10), Tokens(n))) for n in totals)
    return [event.input_tokens for event in map(counter.count, reports) if event]


@pytest.mark.parametrize(
    ("totals", "counted"),
    [
        ([10, 10, 20, 20], [10, 10]),
        ([510, 520], [10, 10]),
        ([10, 40], [10, 30]),
        ([10, 20, 0, 10], [10, 10, 10]),
    ],
    ids=["repeats", "a woken subagent", "unheard calls", "a full context"],
)
def test_each_token_is_counted_once(totals, counted):
    counter = UsageCounter()
    counter.turn_started("t")
    assert count(counter, *totals) == counted


def test_threads_are_counted_apart_and_the_oldest_forgotten(monkeypatch):
    monkeypatch.setattr(notices, "MAX_THREADS", 2)
    counter = UsageCounter()
    for thread in "abc":
        counter.turn_started(thread)
        assert count(counter, 10, thread=thread) == [10]
    assert count(counter, 30, thread="b") == [20]
    assert count(counter, 30, 40, thread="a") == [10]  # The first is taken for a resume's repeat.


@pytest.mark.anyio
async def test_a_call_that_a_steer_cuts_off_adds_nothing():
    gate = Gate()
    async with scripted_harness(codex_on, shell("true"), Say("cut off", gate=gate)) as r:
        first = await r.say("start")
        await gate.reached()
        await r.settled(first, await r.say("steer"))
    assert (len(r.model.prompts), spent(r)) == (3, [CALL] * 2)


@pytest.mark.anyio
async def test_compactions_a_full_context_and_a_429_repeat_nothing():
    full = ["part", Fail(400, code="context_length_exceeded")]
    limit = Fail(429, code="usage_limit_reached")
    async with scripted_harness(codex_on, "one", "summary", full, "summary", "two", limit) as r:
        for runs, text in enumerate(["first", "/compact", "too much", "second", "third"], 1):
            await r.say(text)
            await r.event("run.ended", runs)
    assert (len(r.model.prompts), spent(r)) == (6, [CALL] * 4)


@pytest.mark.anyio
async def test_a_restart_and_a_retry_repeat_nothing(tmp_path):
    async with ScriptedModel("one", ["part", Fail(500)], "two") as model:
        configure(model, "stream_max_retries = 0", "stream_max_retries = 1")
        for runs, text in enumerate(["first", "second"], 1):
            async with watching(codex_on(model), state_dir=tmp_path) as r:
                assert await r.settled(await r.say(text)) == ["answered"]
                await r.event("run.ended", runs)
    assert model.prompts[-1].count("first") == 1
    assert (len(model.prompts), spent(r)) == (3, [CALL] * 2)
