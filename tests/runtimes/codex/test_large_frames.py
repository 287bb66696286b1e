"""Large messages and results on the real Codex, with the limits lowered to keep the tests quick."""

import functools
import io
import os
import random
import signal

import pytest
from PIL import Image

import protocol
from harness import QueueSettings, Tool
from harness.runtimes.codex import launch, refused_input, stored_turns
from harness.testing import Call, Fail, Gate, Pause, Say, shell
from protocol.transports import websocket
from tests.runtimes.remote.network import remote
from tests.watching import HOLD, busy, codex_children, codex_on, patch, scripted_harness, texts

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]

LIMIT_BYTES = 100_000


def photo(seed):
    """Two of them fit in a frame, and three do not."""
    data = io.BytesIO()
    Image.frombytes("L", (170, 170), random.Random(seed).randbytes(170**2)).save(data, "PNG")
    return {"images": [data.getvalue()]}


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for module, name in ((launch, "stdio"), (websocket, "websocket")):
        lowered = functools.partial(getattr(module, name), max_frame_bytes=LIMIT_BYTES)
        monkeypatch.setattr(module, name, lowered)
    monkeypatch.setattr("protocol.connection.MAX_SENT_BYTES", 2 * LIMIT_BYTES)
    monkeypatch.setattr("harness.queue.batching.MAX_BATCH_IMAGE_CHARS", LIMIT_BYTES // 2)
    monkeypatch.setattr(stored_turns, "MAX_SNAPSHOT_BYTES", LIMIT_BYTES // 2)
    monkeypatch.setattr(refused_input, "BATCH_BYTES", LIMIT_BYTES // 2)


async def six_photos_enter(r):
    steers = [await r.say(f"photo {n}", **photo(n)) for n in range(6)]
    await r.handed_over(*steers)
    r.hold.release()
    await r.model.prompt(1)
    return steers


def kill_codex():
    os.kill(*codex_children(), signal.SIGKILL)


async def test_a_turn_that_is_larger_than_a_frame_is_recovered(tmp_path, caplog):
    async with busy(codex_on, Pause(), state_dir=tmp_path) as r:
        steers = await six_photos_enter(r)
        kill_codex()
        assert await r.settled(*steers) == ["answered"] * 6
        assert r.agent.runtime.restarts == 1
    assert texts(r.model.prompts[-1]) == ["start", *(f"photo {n}" for n in range(6))]
    assert len(r.model.prompts[-1].images) == 6
    assert "too large" not in caplog.text


async def test_a_running_turn_that_is_larger_than_a_frame_is_picked_up(caplog):
    script = HOLD, [gate := Gate(), Say("Looking."), shell(patch("a", "line"))], "Seen them."
    async with remote(*script, approval_policy="untrusted") as r:
        await r.say("start")
        await r.hold.reached()
        steers = await six_photos_enter(r)
        await gate.reached()
        await r.drop()
        gate.release()
        await r.on_server("active", "waitingOnApproval")
        r.network.mend()
        request = await r.event("approval.requested")
        await r.agent.approve("s", request.request_id)
        assert await r.settled(*steers) == ["answered"] * 6
        assert r.agent.runtime.restarts == 1
    assert "cannot be shown" in request.detail
    assert [event.text for event in r.all("reply")] == ["Seen them."]
    assert [event.name for event in r.all("tool.ended")] == ["hold", "edit"]
    assert "too large" not in caplog.text


@pytest.mark.parametrize("mode", ["steer", "collect", "followup"])
async def test_no_delivery_takes_more_images_than_fit(mode, tmp_path, caplog):
    queue = QueueSettings(mode=mode, debounce_ms=300)
    async with busy(codex_on, queue=queue, state_dir=tmp_path) as r:
        photos = [await r.say(f"photo {n}", **photo(n)) for n in range(3)]
        r.hold.release()
        assert await r.settled(*photos) == ["answered"] * 3
    assert len(set(r.model.prompts[-1].images)) == 3
    assert "too large" not in caplog.text


def dump(size):
    async def run(_):
        return "x" * size

    return Tool("dump", "Gives much.", {"type": "object"}, run)


async def test_a_result_past_the_limit_harms_no_session_and_no_recovery(caplog):
    script = Call("dump"), Pause()
    async with busy(codex_on, *script, tools=[dump(LIMIT_BYTES)]) as r:
        large = await r.say("Dump it.", "large")
        ended = await r.event("tool.ended", session="large")
        await r.model.prompt(2)
        r.hold.release()
        assert await r.settled(r.first) == ["answered"]
        assert (r.agent.runtime.restarts, ended.name) == (0, "dump")
        assert "item/completed of" in caplog.text
        kill_codex()
        await r.settled(large)
        assert (large.code, r.agent.runtime.restarts) == ("runtime_lost", 1)
    assert "a reply of" in caplog.text


async def test_a_result_that_is_too_large_to_send_fails_its_call_alone():
    async with scripted_harness(codex_on, Call("dump"), tools=[dump(2 * LIMIT_BYTES)]) as r:
        assert await r.settled(await r.say("Dump it.")) == ["answered"]
        assert (r.all("tool.ended")[0].status, r.agent.runtime.restarts) == ("failed", 0)


async def test_an_answer_past_the_limit_says_that_its_rest_is_left_out():
    async with remote(Say("word " * 5 + "y" * LIMIT_BYTES)) as r:
        receipt = await r.say("Talk.")
        assert await r.settled(receipt) == ["answered"]
        assert r.agent.runtime.restarts == 0
    assert receipt.reply.startswith("word word")
    assert "The rest is left out" in receipt.reply


async def test_what_stays_beside_refused_input_is_put_back_in_pieces():
    def respond(prompt):
        if "photo 9" in texts(prompt):
            return Fail(400, "a bad image", code="invalid_request_error")
        return "OK"

    async with busy(codex_on, shell("until [ -e go ]; do sleep 0.05; done"), default=respond) as r:
        await six_photos_enter(r)
        await r.event("tool.started", name="shell")
        refused = await r.say("photo 9", **photo(9))
        await r.handed_over(refused)
        (r.model.cwd / "go").touch()
        assert await r.settled(refused) == ["rejected"]
        assert await r.settled(await r.say("text")) == ["answered"]
    assert texts(r.model.prompts[-1]) == ["start", *(f"photo {n}" for n in range(6)), "text"]
    assert len(set(r.model.prompts[-1].images)) == 6


@pytest.fixture
def old_threads(monkeypatch):
    """Codex stores new threads as an old version did, and so cannot list their items."""
    request = protocol.CodexClient.request

    async def as_legacy(client, method, params=None, **options):
        if method == "thread/start":
            params = params | {"historyMode": "legacy"}
        return await request(client, method, params, **options)

    monkeypatch.setattr(protocol.CodexClient, "request", as_legacy)


async def test_an_old_thread_is_recovered_from_whole_turns(old_threads):
    async with scripted_harness(codex_on, Pause()) as r:
        receipt = await r.say("photo", **photo(0))
        await r.model.prompt(0)
        kill_codex()
        assert await r.settled(receipt) == ["answered"]
    assert texts(r.model.prompts[-1]) == ["photo"]


async def test_an_old_threads_turn_past_the_limit_fails_its_own_run_alone(old_threads):
    async with busy(codex_on, Pause()) as r:
        steers = await six_photos_enter(r)
        kill_codex()
        assert await r.settled(*steers) == ["failed"] * 6
        assert (
            await r.settled(await r.say("Hello.", "other"), await r.say("Go on."))
            == ["answered"] * 2
        )
        assert r.agent.runtime.restarts == 1
    assert "reply to thread/resume is too large" in steers[0].reason


async def test_a_reading_keeps_the_newest_results_within_its_bound(monkeypatch):
    monkeypatch.setattr(stored_turns, "MAX_OUTPUT_BYTES", 25_000)
    script = [[gate := Gate(), shell("seq 2000")], shell("seq 2000"), shell("seq 2000"), "Done."]
    async with remote(*script) as r:
        receipt = await r.say("Count.")
        await gate.reached()
        await r.event("receipt", id=receipt.id, in_history=True)
        await r.drop()
        gate.release()
        await r.on_server("idle")
        r.network.mend()
        assert await r.settled(receipt) == ["answered"]
    assert [event.output[:2] for event in r.all("tool.ended")] == ["[L", "1\n", "1\n"]
