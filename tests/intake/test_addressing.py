"""Commands as people really type them, and who they are for."""

import concurrent.futures

import anyio
import pytest

from harness import Route
from tests.puppet import puppeted
from tests.watching import picture, virtual_time

COMMAND = "item/commandExecution/requestApproval"


async def stops(text, **options):
    async with puppeted(**options) as r:
        await r.say("start")
        await r.codex.turn()
        receipt = await r.say(text)
        return receipt.state, (await r.agent.status("s")).state == "stopping"


@pytest.mark.parametrize(
    "text",
    [
        "@my_bot /stop",
        "<@U123> /stop",
        "<@U123|bot>: /stop",
        "@my_bot:example.org: /stop",
        "\uff0fstop",
        "/stop!",
        "/STOP@my_bot!!",
        "/stop now",
        "/stop@other_bot",
    ],
)
@virtual_time
async def test_these_stop(text):
    assert await stops(text) == ("handled", True)


@pytest.mark.parametrize(
    "text", ["what does /stop do?", "/stopwatch", "/stop.py", "/stop?", "@a b"]
)
@virtual_time
async def test_these_stay_text(text):
    assert await stops(text) == ("queued", False)


@pytest.mark.parametrize(
    ("name", "text", "ours"),
    [
        ("my_bot", "/stop@other_bot", False),
        ("my_bot", "@other_bot /stop", False),
        ("<@U123>", "<@U999> /stop", False),
        ("@My_Bot", "/stop@my_bot", True),
        ("my_bot", "@my_bot:example.org /stop", True),
        ("my_bot", "<@U123> /stop", True),
        ("<@U123>", "<@U123|bot> /stop", True),
        ("my_bot", "/stop", True),
    ],
)
@virtual_time
async def test_a_command_for_another_bot_is_neither_carried_out_nor_text(name, text, ours):
    assert await stops(text, bot_name=name) == ("handled", ours)


@virtual_time
async def test_a_stop_says_that_its_other_words_went_nowhere():
    async with puppeted() as r:
        assert "not passed" in (await r.say("/stop and fix the build instead")).reply
        assert (await r.say("/stop all")).reply == "Nothing was running."


@pytest.mark.anyio
async def test_new_with_text_is_the_first_message_of_a_fresh_thread():
    async with puppeted() as r:
        await r.say("old")
        old = await r.codex.turn()
        await old.answer()
        receipt = await r.say("/new fix the build", images=[picture()], route=Route(to="a"))
        new = await r.codex.turn()
        await new.answer("Fixed.")
        assert await r.settled(receipt) == ["answered"]
    text, image = new.request.params["input"]
    assert (text["text"].splitlines()[1:], image["type"]) == (["fix the build"], "image")
    assert (new.thread != old.thread, receipt.reply) == (True, "Fixed.")


@pytest.mark.parametrize("verdict", [concurrent.futures.Future(), iter([False]), lambda: False])
@virtual_time
async def test_what_only_promises_a_verdict_allows_nothing(verdict):
    async with puppeted(authorize=lambda *_: verdict) as r:
        assert "not allowed" in (await r.say("/status")).reply


@virtual_time
async def test_a_bare_approve_never_means_a_request_that_opened_after_it():
    async def slowly(message, command):
        await r.codex.ask(COMMAND, threadId=turn.thread, command="rm -r .")
        await anyio.sleep(1)
        return True

    async with puppeted(authorize=slowly) as r:
        await r.say("start")
        turn = await r.codex.turn()
        assert "no request is open" in (await r.say("/approve")).reply
        assert len((await r.agent.status("s")).approvals) == 1
