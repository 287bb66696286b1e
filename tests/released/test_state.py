"""A state directory that 0.1.0 left behind opens whole."""

import base64
import io
import json
import shutil
import time
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import PIL.Image
import pytest

from harness.testing import ScriptedModel
from tests.gateway.clients import Client, served
from tests.watching import codex_on, loop_on, texts, watching

pytestmark = pytest.mark.anyio

STATE = Path(__file__).parent / "0.1.0" / "state"
WAITING = {
    "modes": "1 2 3 4 5 6 7",
    "images": "image",
    "parent": "result:child",
    "full": "3 4",
    "compacting": "compact",
}


def announced(name):
    lines = (STATE / f"{name}.events.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture
def reopened(tmp_path, monkeypatch):
    """Opens a copy, a minute after it was made: what is kept by age must not age in this folder."""

    @asynccontextmanager
    async def reopen(name, runtime=loop_on):
        if not (tmp_path / name).exists():
            shutil.copytree(STATE / name, tmp_path / name)
            real_time = time.time
            age_s = real_time() - announced(name)[-1]["at"]
            monkeypatch.setattr(time, "time", lambda: real_time() - age_s + 60)
        async with (
            ScriptedModel() as model,
            watching(runtime(model), state_dir=tmp_path / name) as chat,
        ):
            chat.model = model
            yield chat

    return reopen


async def outcome(chat, session, message_id):
    receipt = await chat.agent.receipt(session, message_id)
    await chat.settled(receipt)
    return receipt


async def prompts_for(chat, session):
    """Wait for what was waiting there, and return the session's prompts."""
    for message_id in WAITING[session].split():
        assert (await outcome(chat, session, message_id)).state == "answered"
    thread = (await chat.agent.status(session)).thread
    return [prompt for prompt in chat.model.prompts if prompt.thread == thread]


async def test_waiting_messages_run_in_order_and_keep_their_modes(reopened):
    async with reopened("closed") as chat:
        prompts = await prompts_for(chat, "modes")
    said = [text for text in texts(prompts[-1]) if text[-1].isdigit()]
    assert said == [
        "steer 1",
        "steer 2",
        "queue 3",
        "steer-backlog 4",
        "followup 5",
        "collect 6",
        "collect 7",
    ]
    assert [texts(prompt)[-1] for prompt in prompts] == [
        "steer 2",
        "queue 3",
        "steer-backlog 4",
        "followup 5",
        "collect 7",
    ]
    assert [prompts[-1].count(text) for text in ("Start working", "Never mind")] == [1, 0]


async def test_a_waiting_message_keeps_its_image_sender_and_route(reopened):
    async with reopened("closed") as chat:
        prompt = (await prompts_for(chat, "images"))[-1]
    label = '[midturn message {"sender":"ben","channel":"telegram","thread":"5"}]'
    assert prompt.user_texts[-1] == f"{label}\nGrößer? 🙂"
    [url] = prompt.images
    image = PIL.Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,"))))
    assert (image.size, image.getpixel((0, 0))) == ((8, 8), (255, 0, 0))


async def test_a_subagents_result_is_still_delivered_as_data(reopened):
    async with reopened("closed") as chat:
        prompt = (await prompts_for(chat, "parent"))[-1]
    for text in ("[midturn subagent results]", '"child"', '{"task":"audit"}', "3 flaky tests"):
        assert prompt.count(text) == 1


async def test_an_overflow_summary_and_the_sessions_settings_are_kept(reopened):
    async with reopened("closed") as chat:
        prompt = (await prompts_for(chat, "full"))[-1]
        settings = (await chat.agent.status("full")).settings
    assert (settings.mode, settings.cap) == ("followup", 2)
    assert prompt.count("2 messages were removed from a full queue") == 1
    assert [prompt.count(f"note {number}") for number in range(1, 5)] == [1, 1, 1, 1]
    assert texts(prompt)[-2:] == ["note 3", "note 4"]


async def test_a_waiting_compaction_is_still_a_compaction(reopened):
    async with reopened("closed") as chat:
        await outcome(chat, "compacting", "compact")
    assert chat.all("run.started", session="compacting")[-1].kind == "compact"


async def test_a_conversation_goes_on_unless_it_was_ended(reopened):
    async with reopened("closed") as chat:
        await chat.settled(await chat.say("And now?", "talked"), await chat.say("Hi", "renewed"))
    by_last_text = {texts(prompt)[-1]: prompt for prompt in chat.model.prompts}
    talked, renewed = by_last_text["And now?"], by_last_text["Hi"]
    assert texts(talked) == ["Is it warm?", "And now?"]
    assert talked.tool_results == ["It is 21 degrees."]
    assert "Warm enough." in json.dumps(talked.input)
    assert (texts(renewed), renewed.tool_results) == (["Hi"], [])


async def test_settled_receipts_are_found_and_their_ids_are_still_duplicates(reopened):
    async with reopened("closed") as chat:
        again = await chat.say("A retry", "talked", message_id="warm")
        assert (again.state, again.via, again.reply) == ("answered", "start", "Warm enough.")
        keys = [("modes", "withdrawn"), ("full", "1"), ("full", "override")]
        states = [(await chat.agent.receipt(*key)).state for key in keys]
        assert states == ["cancelled", "summarized", "handled"]
        assert {*WAITING, "talked", "renewed"} <= set(await chat.agent.sessions())
        await chat.settled(await chat.say("And now?", "talked"))
    assert not any(prompt.count("A retry") for prompt in chat.model.prompts)


@pytest.mark.parametrize("name", ["closed", "killed", "killed_on_codex"])
async def test_every_event_can_be_read_again_under_its_number(reopened, name):
    before = announced(name)
    async with reopened(name) as chat:
        await chat.event("receipt", session="marker")
    now = [json.loads(msgspec.json.encode(event)) for event in chat.events[: len(before)]]
    for old, new in zip(before, now, strict=True):
        assert {key: new[key] for key in old} == old


async def test_it_opens_a_second_time_with_nothing_run_twice(reopened):
    async with reopened("closed") as chat:
        for session in WAITING:
            await prompts_for(chat, session)
    async with reopened("closed") as chat:
        await chat.settled(await chat.say("Anything else?", "modes"))
    [prompt] = chat.model.prompts
    assert [prompt.count(text) for text in ("steer 1", "collect 7")] == [1, 1]


async def test_after_a_kill_what_was_in_flight_gets_its_true_outcome(reopened):
    async with reopened("killed") as chat:
        seen = await outcome(chat, "seen", "start")
        followup = await outcome(chat, "seen", "next")
        unseen = await outcome(chat, "unseen", "start")
    assert (seen.state, seen.code) == ("failed", "runtime_lost")
    assert (followup.state, unseen.state) == ("answered", "answered")
    assert [prompt.count("Start working") for prompt in chat.model.prompts] == [1, 1]
    [went_on] = [prompt for prompt in chat.model.prompts if prompt.count("Then this")]
    assert went_on.tool_results == ["It is 21 degrees."]


async def test_after_a_kill_on_codex_the_open_request_ends_and_the_thread_is_looked_for(reopened):
    """Codex's home was not kept, so the thread that the session names is gone."""
    async with reopened("killed_on_codex", codex_on) as chat:
        assert (await outcome(chat, "asking", "start")).state == "failed"
        assert (await outcome(chat, "asking", "next")).state == "answered"
    [requested], [resolved] = chat.all("approval.requested"), chat.all("approval.resolved")
    assert resolved.request_id == requested.request_id
    assert len(chat.all("notice", code="context_lost")) == 1
    assert [texts(prompt) for prompt in chat.model.prompts] == [["Then this"]]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_stored_token_still_lets_its_owner_in(tmp_path):
    state_dir = shutil.copytree(STATE / "closed", tmp_path / "closed")
    flags = "--scripted", "--runtime", "loop", "--state-dir", state_dir
    async with served(tmp_path, *flags, token=None) as server:
        for token, status in (("mt_example", 200), ("mt_other", 401)):
            async with Client(server.url, token) as http:
                assert (await http.get("/metrics")).status_code == status
