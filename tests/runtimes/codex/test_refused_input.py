"""Input that the provider refuses fails alone, and leaves the thread fit for use."""

import json

import pytest

from harness import QueueSettings
from harness.testing import Call, Fail
from tests.puppet import puppeted
from tests.watching import HOLD, busy, codex_on, picture, scripted_harness, texts, virtual_time

pytestmark = pytest.mark.slow

PHOTO = {"images": [picture()]}


def on_codex(test):
    return pytest.mark.anyio(pytest.mark.parametrize("anyio_backend", ["asyncio"])(test))


def no_images(prompt):
    if "input_image" in json.dumps(prompt.input):
        return Fail(400, "this model takes no images", code="invalid_request_error")
    return "OK"


@on_codex
@pytest.mark.parametrize("earlier", [[], ["one"]], ids=["first", "later"])
async def test_a_refused_photo_fails_and_the_text_after_it_is_answered(earlier):
    async with scripted_harness(codex_on, default=no_images) as r:
        for text in earlier:
            await r.settled(await r.say(text))
        photo = await r.say("photo", **PHOTO)
        assert await r.settled(photo) == ["rejected"]
        assert await r.settled(await r.say("text")) == ["answered"]
    assert not photo.in_history
    assert "takes no images" in photo.reason
    assert texts(r.model.prompts[-1]) == [*earlier, "text"]


@on_codex
async def test_text_in_one_batch_with_a_refused_photo_is_answered():
    queue = QueueSettings(mode="collect", debounce_ms=0)
    async with busy(codex_on, default=no_images, queue=queue) as r:
        batch = [await r.say("before"), await r.say("photo", **PHOTO), await r.say("after")]
        r.hold.release()
        assert await r.settled(*batch) == ["answered", "rejected", "answered"]
    assert [each.in_history for each in batch] == [True, False, True]
    assert texts(r.model.prompts[-1]) == ["start", "before", "after"]


@on_codex
async def test_a_refused_steer_takes_nothing_of_the_run_that_it_joined_with_it():
    async with scripted_harness(codex_on, "Earlier.", HOLD, default=no_images) as r:
        await r.settled(await r.say("one"))
        start = await r.say("start")
        await r.hold.reached()
        photo = await r.say("photo", **PHOTO)
        await r.handed_over(photo)
        text = await r.say("text")
        await r.handed_over(text)
        r.hold.release()
        assert await r.settled(photo, text) == ["rejected", "answered"]
    assert [each.in_history for each in (start, photo, text)] == [True, False, True]
    assert texts(r.model.prompts[-1]) == ["one", "start", "text"]
    assert json.dumps(r.model.prompts[-1].input).count("held") == 1


@on_codex
async def test_a_photo_left_by_a_run_that_failed_otherwise_does_not_fail_the_next_message():
    async with scripted_harness(codex_on, "OK", Fail(500), default=no_images) as r:
        await r.settled(await r.say("one"))
        assert await r.settled(await r.say("photo", **PHOTO)) == ["failed"]
        assert await r.settled(await r.say("text")) == ["answered"]
    assert texts(r.model.prompts[-1]) == ["one", "text"]
    assert len(r.all("notice", code="context_lost")) == 1


@on_codex
async def test_an_answered_photo_that_the_model_no_longer_takes_is_left_out():
    async with scripted_harness(codex_on, "Hello.", "A square.", "Red.", default=no_images) as r:
        await r.settled(await r.say("one"))
        await r.settled(await r.say("photo", **PHOTO))
        await r.settled(await r.say("colour"))
        assert await r.settled(await r.say("text")) == ["answered"]
        assert await r.settled(await r.say("more")) == ["answered"]
    last = r.model.prompts[-1]
    said = json.dumps(last.input)
    assert [said.count(f'"{text}"') for text in ("photo", "A square.", "colour", "Red.")] == [1] * 4
    assert (texts(last)[0], texts(last)[-3:]) == ("one", ["colour", "text", "more"])
    assert len(r.all("notice", code="context_lost")) == 1


@on_codex
async def test_a_refused_image_of_a_tools_fails_only_its_own_run():
    async with scripted_harness(codex_on, default=no_images) as r:
        chart = r.model.cwd / "chart.png"
        chart.write_bytes(picture())
        r.model.add(Call("view_image", {"path": str(chart)}))
        look = await r.say("look")
        assert await r.settled(look) == ["failed"]
        assert await r.settled(await r.say("text")) == ["answered"]
    assert (look.in_history, texts(r.model.prompts[-1])) == (True, ["look", "text"])


@on_codex
async def test_text_that_a_content_filter_refuses_is_taken_out():
    async with scripted_harness(codex_on, "OK", Fail(400, "no", code="content_filter")) as r:
        receipts = [await (await r.say(text)).wait() for text in ("one", "rude", "two")]
    assert [each.in_history for each in receipts] == [True, False, True]
    assert texts(r.model.prompts[-1]) == ["one", "two"]


@on_codex
async def test_a_400_that_has_nothing_to_do_with_the_input_loses_no_history():
    async with scripted_harness(codex_on, "A square.", Fail(400, "unknown parameter")) as r:
        await r.settled(await r.say("photo", **PHOTO))
        failed = await r.say("one")
        assert await r.settled(failed) == ["failed"]
        await r.settled(await r.say("two"))
    assert failed.in_history
    assert texts(r.model.prompts[-1]) == ["photo", "one", "two"]
    assert "input_image" in json.dumps(r.model.prompts[-1].input)


@virtual_time
async def test_a_thread_that_cannot_be_reverted_says_what_to_do():
    async with puppeted() as r:
        r.codex.manual |= {"thread/turns/list", "thread/revert"}
        photo = await r.say("photo", **PHOTO)
        turn = await r.codex.turn()
        error = {"message": "no images", "codexErrorInfo": "other"}
        await turn.end("failed", error=error)
        items = [r.codex.stored[turn.thread][0] | {"content": [{"type": "image", "url": "data:"}]}]
        stored = {"id": turn.id, "status": "failed", "error": error, "items": items}
        for _ in range(2):
            await (await r.codex.expect("thread/turns/list")).reply(data=[stored])
        await (await r.codex.expect("thread/revert")).refuse("only supports paginated threads")
        assert await r.settled(photo) == ["failed"]
    assert photo.in_history
    assert "/new" in photo.reason
