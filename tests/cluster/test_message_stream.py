"""A message is streamed on any host, whichever has its session."""

import pytest

from harness.testing import Gate, Say
from tests.cluster.hosts import cluster_on
from tests.outbox.test_message_stream import rest_of, story, streamed, text_of
from tests.watching import HOLD

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


async def test_another_host_streams_the_answer_while_it_is_written(database):
    gate = Gate()
    async with cluster_on(
        database, HOLD, "Not yours.", Say("This is yours.", gate=gate)
    ) as cluster:
        owner, other = await cluster.start(), await cluster.start()
        await owner.say("start")
        await cluster.hold.reached()
        receipt = await other.say("next", mode="followup")
        cluster.hold.release()
        await other.event("text.delta", text="This ")
        assert (await other.agent.status("s")).owner == owner.name
        async with receipt.stream() as events:
            async for event in events:
                if event.type == "text.delta":
                    break
            assert event.text == "This "
            gate.release()
            assert text_of(await rest_of(events)) == "is yours."
        assert receipt.reply == "This is yours."
        whole = story(await streamed(receipt))
        for host in (owner, await cluster.start()):
            assert story(await streamed(await host.agent.receipt("s", receipt.id))) == whole


async def test_a_stream_follows_its_message_to_another_owner(database):
    async with cluster_on(database, HOLD, default="From the second host.") as cluster:
        owner, other = await cluster.start(), await cluster.start()
        await owner.say("start")
        await cluster.hold.reached()
        receipt = await other.say("next", mode="followup")
        async with receipt.stream() as events:
            await owner.close()
            assert text_of(await rest_of(events)) == "From the second host."
        assert receipt.state == "answered"
