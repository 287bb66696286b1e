"""A small gateway, and a test of it that needs no Codex, model or network.

pytest examples/test_gateway.py                             replays the cassette
pytest examples/test_gateway.py --midturn-record=rewrite    records it from the real Codex
"""

import anyio
import pytest

from harness import Harness, QueueSettings, Route
from harness.testing import Gate, Say


class Gateway:
    """Stands for yours: chat messages go in, and what the agent says is posted to their room."""

    def __init__(self, agent):
        self.agent = agent
        self.typing = anyio.Event()
        self.posts = []

    async def on_message(self, room, sender, text):
        return await self.agent.submit(room, text, sender=sender, route=Route(to=room))

    async def post_until_idle(self, events):
        async for event in events:
            if event.type == "text.delta":
                self.typing.set()
            elif event.type == "reply":
                mentions = " ".join(f"@{message.sender}" for message in event.messages)
                self.posts += [(route.to, f"{mentions} {event.text}") for route in event.routes]
            elif event.type == "run.ended":
                return


@pytest.mark.anyio
async def test_two_senders_get_one_answer(codex_cassette):
    # The script matters only while recording. Its first answer stalls after one word.
    script = Say("Deploying to production now.", gate=Gate()), "Deployed to staging."
    async with (
        codex_cassette(*script) as codex,
        Harness(codex.runtime(), queue=QueueSettings(debounce_ms=0)) as agent,
        agent.events("ops") as events,
        anyio.create_task_group() as tasks,
    ):
        gateway = Gateway(agent)
        tasks.start_soon(gateway.post_until_idle, events)
        await gateway.on_message("ops", "ana", "Deploy the site.")
        await gateway.typing.wait()
        correction = await gateway.on_message("ops", "ben", "Staging only!")
        await correction.wait()

    assert correction.via == "steer"
    assert gateway.posts == [("ops", "@ana @ben Deployed to staging.")]
