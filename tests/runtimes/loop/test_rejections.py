"""Input that the provider will not take harms neither its neighbours nor later runs."""

import pytest

from harness.runtimes.loop.conversation_log import IMAGE_REMOVED, REMOVED
from harness.testing import Fail, Gate
from tests.runtimes.loop.scripted_loop import PNG, hold, scripted_harness, work

pytestmark = pytest.mark.anyio


def no_images(prompt):
    return Fail(400, "unsupported image", "image_parse_error") if prompt.images else "OK"


async def test_a_rejected_message_leaves_the_history():
    async with scripted_harness(default=no_images) as it:
        bad = await it.ask("look", images=[PNG])
        assert (await it.ask("next")).reply == "OK"
    assert (bad.state, bad.in_history) == ("rejected", False)
    assert "unsupported image" in bad.reason
    assert it.last == ["next"]


async def test_a_rejected_steer_fails_neither_the_run_nor_its_batch():
    async with scripted_harness(hold("a"), default=no_images) as it:
        task = await it.send("go")
        await it.started["a"].wait()
        receipts = [await it.send("B"), await it.send("look", images=[PNG]), await it.send("C")]
        it.release["a"].set()
        for receipt in receipts:
            await receipt.wait()
    assert [r.state for r in (task, *receipts)] == ["answered", "answered", "rejected", "answered"]
    assert it.model.prompts[-1].user_texts == ["go", "B", "C"]


async def test_a_rejected_steer_after_the_answer_brings_no_second_answer():
    gate = Gate()
    async with scripted_harness([gate, "done"], default=no_images) as it:
        task = await it.send("go")
        await gate.reached()
        bad = await it.send("look", images=[PNG])
        gate.release()
        await bad.wait()
    assert (task.reply, bad.state) == ("done", "rejected")
    assert all(prompt.images for prompt in it.model.prompts[1:])


async def test_a_steer_that_only_its_continuation_rejects_leaves_the_history():
    async with scripted_harness(hold("a"), Fail(500), default=no_images) as it:
        await it.send("go")
        await it.started["a"].wait()
        bad = await it.send("look", images=[PNG])
        it.release["a"].set()
        await bad.wait()
        await it.ask("next")
    assert (bad.state, it.last) == ("rejected", ["go", "call", "result:a", "next"])


@pytest.mark.parametrize("first", [Fail(500), "seen by an earlier model"])
async def test_an_old_image_that_is_rejected_later_is_removed_with_a_notice(first):
    async with scripted_harness(first, default=no_images) as it:
        await it.ask("look", images=[PNG])
        assert (await it.ask("two")).reply == "OK"
        [notice] = await it.events("notice", count=2)
        calls = len(it.model.prompts)
        await it.ask("three")
    assert notice.code == "history_pared" and "unsupported image" in notice.text
    assert it.model.prompts[calls].user_texts == [f"look\n{IMAGE_REMOVED}", "two", "three"]


async def test_a_tool_result_that_is_rejected_is_removed():
    def picky(prompt):
        return Fail(400, code="invalid_prompt") if "poison" in prompt.tool_results else "OK"

    async with scripted_harness(work("poison"), default=picky) as it:
        assert (await it.ask("go")).reply == "OK"
    assert it.last == ["go", "call", f"result:{REMOVED}"]


async def test_nothing_old_is_removed_when_that_does_not_help():
    def picky(prompt):
        return Fail(400, code="invalid_prompt") if prompt.count("poison") else "OK"

    async with scripted_harness(default=picky) as it:
        await it.ask("look", images=[PNG])
        assert (await it.ask("poison")).state == "rejected"
        await it.ask("next")
    assert it.last == ["look+IMAGE", "said:OK", "next"]


async def test_a_message_that_overflows_the_context_is_rejected_with_advice():
    async with scripted_harness(Fail(400, "too long", "context_length_exceeded")) as it:
        long = await it.ask("long")
        await it.ask("short")
    assert long.state == "rejected"
    assert "too long. Send less, or make room with /compact" in long.reason
    assert it.last == ["short"]
