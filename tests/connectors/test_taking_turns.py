"""One room's long post, or its call that hangs, holds up no other room."""

import anyio
import pytest

from harness.connectors.composer import Block, Composer, compose
from harness.connectors.platform import Mark
from tests.connectors.paper import Paper, bot
from tests.connectors.test_posting import saying
from tests.sessions.toy import Toy

pytestmark = pytest.mark.anyio


async def test_posts_take_turns_a_piece_at_a_time_and_a_long_one_can_be_cancelled(monkeypatch):
    monkeypatch.setattr("harness.connectors.composer._TURN_S", 0)
    paper, rendered = Paper(), []
    paper.limit = 10
    composer, blocks = Composer(paper), [Block("one two three four")]

    def render(form, text):
        rendered.append(text)
        return text

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(composer.compose, "long", [Block("word " * 100_000, render)])
        await anyio.lowlevel.checkpoint()
        assert await composer.compose("short", blocks) == compose(paper, "short", blocks)
        tasks.cancel_scope.cancel()
    assert 0 < len(rendered) < 100


async def test_a_reply_that_takes_minutes_to_render_delays_neither_others_nor_the_end(monkeypatch):
    monkeypatch.setattr("harness.connectors.chat._LAST_POSTS_S", 0)
    paper = Paper()
    async with bot(paper, Toy(slow=saying("a](![" * 1_500_000))) as agent:
        slow = await paper.write("slow", room="dm1")
        await (await agent.receipt("paper:dm1:", slow.id)).wait()
        assert await paper.ask("hello", room="dm2") == "Done."


async def test_a_room_whose_reactions_hang_does_not_hold_up_anothers(monkeypatch):
    monkeypatch.setattr("harness.connectors.rate_limits._DEADLINE_S", 3600)

    class Hanging(Paper):
        async def react(self, place, *arguments):
            if place.room == "dm1":
                hung.set()
                await anyio.sleep_forever()
            await super().react(place, *arguments)

    paper, hung = Hanging(), anyio.Event()
    async with bot(paper):
        await paper.write("hello", room="dm1")
        await hung.wait()
        message = await paper.write("hello", room="dm2")
        await paper.until(lambda: Mark.DONE in paper.marks.get(message.id, ()))
