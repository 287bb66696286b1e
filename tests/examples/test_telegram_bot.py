"""The bot as a program of its own, between a stand-in for Telegram and the real Codex.

It starts once, since importing aiogram takes seconds. Each test has a topic of its own.
"""

import io
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from PIL import Image

from harness.testing import Call, Fail, Gate, Pause, Say, ScriptedModel, shell
from protocol import find_codex
from tests.connectors.bot_api import TOKEN, BotApi, Refusal, flood
from tests.watching import WAIT_S, eventually, texts

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

BOT = Path(__file__).parents[2] / "examples" / "telegram_bot.py"
OWNER, FRIEND, STRANGER = 1, 2, 3


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def running(api, model):
    environment = os.environ | {
        "TELEGRAM_TOKEN": TOKEN,
        "TELEGRAM_USERS": f"{OWNER}, {FRIEND}",
        "TELEGRAM_API": api.url,
        "CODEX_HOME": str(model.home),
        "MIDTURN_CODEX": str(find_codex()),
        "MIDTURN_SANDBOX": "workspace-write",
        "MIDTURN_APPROVAL_POLICY": "untrusted",
    }
    command = [sys.executable, BOT]
    async with await anyio.open_process(
        command, env=environment, cwd=model.cwd, stderr=None
    ) as bot:
        try:
            yield
        finally:
            bot.terminate()
        with anyio.fail_after(WAIT_S):
            assert await bot.wait() == 0


@pytest.fixture(scope="module")
async def world():
    async with BotApi() as api, ScriptedModel() as model, running(api, model):
        yield api, model


@pytest.fixture
def api(world):
    world[0].sent.clear()
    return world[0]


@pytest.fixture
def model(world):
    world[1].prompts.clear()
    return world[1]


async def test_a_second_message_steers_and_reactions_follow_each_receipt(api, model):
    seen = Gate()

    def work_until_steered(prompt):
        if prompt.count("Plan first"):
            return Say("To *both* <b>.", gate=seen)
        model.add(work_until_steered)
        return [Pause(0.1), Call("no_such_tool")]

    model.add(work_until_steered)
    first = api.write(OWNER, "Fix it", topic=10)
    await model.prompt(0)
    second = api.write(FRIEND, "Plan first", topic=10)
    await seen.reached()
    await api.reacted(second, "👀")
    seen.release()
    await api.reacted(first, "👌")
    await api.reacted(second, "👌")
    await api.said("both")
    assert [(m["text"], m["message_thread_id"]) for m in api.sent] == [("To *both* <b>.", 10)]
    assert texts(model.prompts[-1]) == ["Fix it", "Plan first"]


async def test_topics_are_sessions_and_strangers_and_repeats_are_not_heard(api, model):
    stranger = api.write(STRANGER, "Let me in", topic=20)
    first = api.write(OWNER, "In a topic", topic=20)
    api.write(OWNER, "In a topic", topic=20, id=first)
    await api.reacted(first, "👌")
    await api.reacted(api.write(OWNER, "In the main chat"), "👌")
    await eventually(lambda: len(api.sent) == 2)
    assert [texts(prompt) for prompt in model.prompts] == [["In a topic"], ["In the main chat"]]
    assert [message.get("message_thread_id") for message in api.sent] == [20, None]
    assert stranger not in api.reactions


async def test_a_photo_reaches_the_model_and_what_cannot_is_said(api, model):
    def photo(*names):
        return [{"file_id": n, "file_unique_id": n, "width": 8, "height": 8} for n in names]

    Image.new("RGB", (8, 8)).save(data := io.BytesIO(), "JPEG")
    api.files |= {"large": data.getvalue(), "broken": b"no image"}
    api.write(OWNER, topic=30, photo=photo("gone"))
    broken = api.write(OWNER, topic=30, photo=photo("broken"))
    await api.reacted(
        api.write(OWNER, topic=30, photo=photo("small", "large"), caption="See"), "👌"
    )
    [prompt] = model.prompts
    await api.reacted(broken, "💔")
    assert (prompt.count("See"), len(prompt.images), api.reactions[broken]) == (1, 1, ["💔"])
    for words in ("could not fetch", "Not accepted", "OK"):
        await api.said(words)


@pytest.mark.parametrize(("button", "topic"), [("Approve", 40), ("Deny", 41)])
async def test_only_who_asked_can_approve_and_the_token_is_out_of_reach(api, model, button, topic):
    model.add(shell(f"env > {button}"))
    task = api.write(OWNER, "Do it", topic=topic)
    request = await api.said(f"env > {button}")
    api.press(STRANGER, request, "Deny")
    api.press(FRIEND, request, "Approve")
    api.press(OWNER, request, button)
    api.press(OWNER, request, "Approve")
    await api.reacted(task, "👌")
    await api.said("may not decide")
    await api.said("no request")
    await api.said("OK")
    assert (model.cwd / button).exists() == (button == "Approve")
    if button == "Approve":
        environment = (model.cwd / button).read_text()
        assert "TELEGRAM_USERS" in environment and TOKEN not in environment


async def test_a_long_reply_arrives_whole_through_a_rate_limit_and_a_refusal(api, model):
    reply = "".join(f"{number}:{'😀' * 40}\n" for number in range(150))
    refusals = {"sendMessage": flood(1), "setMessageReaction": Refusal(400, "REACTION_INVALID")}

    def faults(method, chat):
        if method in refusals:
            raise refusals.pop(method)

    api.faults = faults
    model.add(reply)
    api.write(OWNER, "Count", topic=50)
    await api.said("149:")
    assert "".join(message["text"] for message in api.sent) == reply


async def test_stop_works_unless_it_was_forwarded_and_a_failure_is_explained(api, model):
    model.add(gate := Gate(), Fail(400, "no such model"))
    origin = {"type": "hidden_user", "date": 1, "sender_user_name": "Test"}
    task = api.write(OWNER, "/stop", topic=60, forward_origin=origin)
    await gate.reached()
    api.write(OWNER, "/stop@test_bot", topic=60)
    await api.said("Stopping the run.")
    await api.reacted(task, "💔")
    api.write(OWNER, "Again", topic=60)
    assert (await api.said("no such model"))["text"].startswith("Failed")
