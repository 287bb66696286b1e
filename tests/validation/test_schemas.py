"""A schema check that would never end fails its own message or call, in a real worker process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import aclosing

import anyio
import pytest

from harness import ConfigError, Tool
from harness.testing import Call
from harness.validation import checks, validator
from harness.validation.validator import Validator
from tests.sessions.team import TeamToy
from tests.sessions.toy import COMPLETED, begin
from tests.watching import eventually, processes, scripted_harness, watching

pytestmark = pytest.mark.anyio

WORDS = {"type": "string", "pattern": r"^(\w+\s?)+$"}
TITLE = {"type": "object", "properties": {"title": WORDS}}
SENTENCE = "Fix the failing authentication test in the deployment pipeline."


def doubling(levels):
    """Each level refers twice to the next, with no pattern anywhere."""
    steps = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{levels}": {}}}


def workers():
    return processes(lambda parent, line: parent == os.getpid() and checks.__file__ in line)


def replying(text):
    async def play(run):
        begin(run)
        run.reply(text)
        return COMPLETED

    return play


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(validator, "CPU_S", 0.2)


@pytest.fixture
def no_limit(monkeypatch):
    monkeypatch.setattr(validator, "CPU_S", 600)


@pytest.mark.parametrize(
    ("schema", "answer", "reason"),
    [
        (WORDS, json.dumps(SENTENCE), "more than 0.2 s of CPU time"),
        (doubling(60), "1", "more than 0.2 s of CPU time"),
        ({"uniqueItems": True}, json.dumps([{"n": n} for n in range(30_000)]), "0.2 s of CPU"),
        ({"$ref": "#"}, "1", "the schema cannot be applied"),
        ({}, "[" * 101 + "]" * 101, "nested more than 100 levels"),
        ({}, "[" * 100_000, "nested more than 100 levels"),
        ({}, json.dumps("x" * (1 << 20)), "longer than 1,048,576 characters"),
    ],
    ids=["pattern", "references", "unique", "circle", "deep", "very deep", "long"],
)
async def test_an_answer_that_cannot_be_checked_fails_its_message(
    short_limit, schema, answer, reason
):
    async with watching(TeamToy(bad=replying(answer), good=replying('"Fix it"'))) as r:
        bad = await r.say("bad", output_schema=schema)
        good = await r.say("good", output_schema=WORDS)
        assert await r.settled(bad, good) == ["failed", "answered"]
    assert (bad.code, bad.reply, good.output) == ("invalid_output", answer, "Fix it")
    assert reason in bad.reason
    assert not workers()


async def test_other_sessions_are_checked_and_answered_during_an_endless_check(no_limit):
    toy = TeamToy(bad=replying(json.dumps(SENTENCE)), good=replying('"Fix it"'))
    with anyio.CancelScope() as host:
        async with watching(toy) as r:
            bad = await r.say("bad", output_schema=WORDS)
            await r.event("reply")
            good = await r.say("good", "other", output_schema=WORDS | {"minLength": 1})
            assert (await r.settled(good), bad.state) == (["answered"], "seen")
            host.cancel()
    assert not workers()


async def test_a_check_that_needs_too_much_memory_is_ended(no_limit):
    """Each mismatch quotes the whole value, and `anyOf` keeps them all."""
    async with aclosing(Validator()) as checker:
        schema = json.dumps({"anyOf": [{"type": "null"}] * 2000})
        reason = await checker.check_answer(schema, json.dumps("x" * 1_000_000))
    assert reason == "the schema cannot be applied: checking took more than 512 MiB of memory"


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "nothing"}, "is not valid under any"),
        ({"const": json.loads("[" * 200 + "]" * 200)}, "nested more than 100 levels"),
        ({"required": [{"n": n} for n in range(6000)], "allOf": [{}] * 8000}, "CPU time"),
    ],
    ids=["invalid", "deep", "slow"],
)
async def test_a_schema_that_cannot_be_checked_is_refused(monkeypatch, schema, reason):
    monkeypatch.setattr(validator, "CPU_S", 0.1)
    async with watching(TeamToy()) as r:
        with pytest.raises(ConfigError, match=f"bad output_schema: .*{reason}"):
            await r.say("hello", output_schema=schema, message_id="m")
        assert await r.agent.receipt("s", "m") is None


async def test_a_message_keeps_its_place_while_its_schema_is_checked():
    toy = TeamToy(first=replying("1"))
    async with watching(toy) as r:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: r.say("first", output_schema={"type": "integer"}))
            await eventually(workers)
            second = await r.say("second", mode="followup")
        await r.settled(second)
    assert toy.given == ["first", "second"]


async def test_arguments_that_cannot_be_checked_fail_their_call(runtime, short_limit):
    titles = []

    async def file_ticket(arguments):
        titles.append(arguments["title"])
        return "filed"

    tool = Tool("ticket", "Files one.", TITLE, file_ticket)
    script = Call("ticket", {"title": SENTENCE}), Call("ticket", {"title": "Fix it"})
    async with scripted_harness(runtime, *script, tools=[tool]) as r:
        assert await r.settled(await r.say("go")) == ["answered"]
    refusal, result = r.model.prompts[-1].tool_results
    assert "ticket was not run" in refusal and "0.2 s of CPU time" in refusal
    assert (result, titles) == ("filed", ["Fix it"])


async def test_a_worker_that_was_killed_while_idle_fails_no_check():
    async with aclosing(Validator()) as checker:
        assert await checker.check_answer("{}", "1") is None
        [worker] = workers()
        os.kill(worker, signal.SIGKILL)
        await eventually(lambda: not workers())
        assert await checker.check_answer("{}", "1") is None


async def test_without_a_worker_a_message_is_turned_away_and_can_be_sent_again(monkeypatch, caplog):
    async with watching(TeamToy(go=replying("1"))) as r:
        with monkeypatch.context() as broken:
            broken.setattr(sys, "executable", "/bin/false")
            refused = await r.say("go", output_schema={"type": "integer"}, message_id="m")
        again = await r.say("go", output_schema={"type": "integer"}, message_id="m")
        assert (refused.code, await r.settled(again)) == ("overloaded", ["answered"])
    assert "ended with the code 1" in caplog.text


async def test_a_burst_of_checks_leaves_few_workers(monkeypatch):
    monkeypatch.setattr(validator, "_MAX_WORKERS", 3)
    reasons = []

    async def check(number):
        reasons.append(await checker.check_answer('{"maximum": 9}', str(number)))

    async with aclosing(Validator()) as checker:
        async with anyio.create_task_group() as tasks:
            for number in range(50):
                tasks.start_soon(check, number)
        assert (reasons.count(None), len(reasons), len(workers())) == (10, 50, 2)


PROGRAM = """
import anyio
from harness.validation.validator import Validator

async def main():
    checker = Validator()
    print(await checker.check_answer('{"type": "string"}', "1"))
    await checker.aclose()

print("started")
anyio.run(main)
"""


def test_a_worker_runs_neither_the_users_program_nor_modules_of_the_current_folder(tmp_path):
    (tmp_path / "bot.py").write_text(PROGRAM)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "jsonschema.py").write_text("raise SystemExit('the agent wrote this')")
    printed = subprocess.check_output([sys.executable, "../bot.py"], cwd=tmp_path / "work")
    assert printed.decode().splitlines() == [
        "started",
        "the answer breaks the schema at $: 1 is not of type 'string'",
    ]
