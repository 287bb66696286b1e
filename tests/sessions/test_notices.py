"""What a chat is told when there is no answer to post, and where."""

import contextlib
import time

import anyio
import pytest

from harness import Harness, QueueSettings, Route
from harness.events import Commentary
from harness.gateway import Gateway
from harness.queue.from_runtime import NO_ANSWER
from harness.runtimes import End, Ending
from harness.sessions.run_output import MAX_ATTACHMENT_BYTES
from harness.testing import Call, Fail, Gate, Say
from tests.gateway.clients import TOKEN, Client, on_loopback
from tests.watching import codex_on, scripted_harness, virtual_time, watching

A, B = Route(to="a"), Route(to="b")


class Scripted:
    """Each run sees its input, and then does the next of `acts`."""

    max_input_chars = 1000

    def __init__(self, *acts):
        self.acts, self.began = list(acts), []

    def open(self, tools):
        return contextlib.nullcontext()

    async def run(self, run):
        self.began.append(anyio.current_time())
        await anyio.sleep(0.01)
        run.entered(run.input.id)
        run.seen()
        return self.acts.pop(0)(run) or Ending(End.COMPLETED)


@pytest.mark.anyio
@pytest.mark.parametrize("output", [[], " \n"], ids=["nothing", "blank"])
async def test_a_turn_that_ends_in_silence_gives_something_true_to_post(runtime, output):
    async with scripted_harness(runtime, Call("hold"), output) as r:
        r.hold.release()
        receipt = await r.say("Go.", route=A)
        assert await r.settled(receipt) == ["answered"]
    assert [(reply.text, reply.routes) for reply in r.all("reply")] == [(NO_ANSWER, (A,))]
    assert receipt.reply == NO_ANSWER


@pytest.mark.anyio
async def test_commentary_alone_is_quoted_and_not_passed_off_as_the_answer():
    async with scripted_harness(codex_on, Say("Let me look.", "commentary")) as r:
        receipt = await r.say("Go.")
        await r.settled(receipt)
    assert receipt.reply.startswith(NO_ANSWER) and receipt.reply.endswith("Let me look.")


@virtual_time
async def test_commentary_before_an_answer_adds_no_second_reply():
    def act(run):
        run.emit(Commentary(text="Looking."))
        run.reply("Found.")

    async with watching(Scripted(act)) as r:
        await r.settled(await r.say("Go."))
    assert [reply.text for reply in r.all("reply")] == ["Found."]


@virtual_time
async def test_a_limit_that_names_its_end_resumes_the_queue_then():
    runtime = Scripted(
        lambda run: Ending(End.BLOCKED, "Limit.", time.time() + 900), lambda run: run.reply("OK")
    )
    async with watching(runtime, queue=QueueSettings("followup")) as r:
        r.wait_s = 2000
        await r.say("one", route=A)
        waiting = await r.say("two", route=B)
        notice = await r.event("notice", code="paused")
        assert "resumes by itself at" in (await r.say("/status")).reply
        assert r.agent.load().paused == 1
        assert await r.settled(waiting) == ["answered"]
    assert (notice.routes, "resumes by itself at" in notice.text) == ((A, B), True)
    assert runtime.began[1] - runtime.began[0] == pytest.approx(900, abs=5)


@virtual_time
async def test_a_limit_whose_end_is_always_past_is_tried_less_and_less_often():
    class Limited(Scripted):
        async def run(self, run):
            self.began.append(anyio.current_time())
            return Ending(End.BLOCKED, "Limit.", 1.0)

    async with watching(runtime := Limited()) as r:
        await r.say("one")
        await anyio.sleep(100)
    assert runtime.began == [0, 1, 3, 7, 15, 31, 63]


@pytest.mark.anyio
async def test_codexs_usage_limit_resumes_at_its_reset_time():
    gate = Gate()

    def limit(prompt):
        return [gate, Fail(429, code="usage_limit_reached", resets_at=int(time.time()) + 7200)]

    async with scripted_harness(codex_on, limit) as r:
        await r.say("one")
        await r.say("two", mode="followup")
        gate.release()
        assert "resumes by itself at" in (await r.event("notice", code="paused")).text


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # Uvicorn runs on nothing else.
async def test_an_attachment_is_stored_for_its_own_session_alone(tmp_path):
    def act(run):
        run.attach("plot.png", "image/png", b"\x89PNG")
        run.attach("huge.bin", "application/zip", bytes(MAX_ATTACHMENT_BYTES + 1))

    async with watching(Scripted(act), state_dir=tmp_path) as r:
        await r.settled(await r.say("Go.", route=A))
    [made], [notice] = r.all("attachment"), r.all("notice")
    assert (made.name, made.media_type, made.size, made.routes) == (
        "plot.png",
        "image/png",
        4,
        (A,),
    )
    assert (notice.code, notice.routes) == ("attachment_too_large", (A,))

    async with Harness(Scripted(), state_dir=tmp_path) as agent:
        assert await agent.attachment("s", made.id) == b"\x89PNG"
        assert await agent.attachment("other", made.id) is None
        gateway = Gateway(agent, token=TOKEN)
        async with gateway, on_loopback(gateway) as url, Client(url) as http:
            found = await http.get(f"/v1/sessions/s/attachments/{made.id}")
            elsewhere = await http.get(f"/v1/sessions/other/attachments/{made.id}")
    assert (found.content, found.headers["content-type"]) == (
        b"\x89PNG",
        "application/octet-stream",
    )
    assert elsewhere.status_code == 404
