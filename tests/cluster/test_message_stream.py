"""A message is streamed on any host, whichever has its session."""

import pytest

from harness import BlockingHarness, Harness
from harness.testing import Gate, Say
from tests.cluster.hosts import cluster_on, wire_to
from tests.outbox.test_message_stream import rest_of, saying, story, streamed, text_of
from tests.sessions.toy import Toy, until_stopped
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


async def test_a_stream_follows_its_message_into_the_recovery_when_its_host_is_cut_off(database):
    script = Say("Cut off here.", gate=Gate())
    async with cluster_on(database, script) as cluster, wire_to(database) as wire:
        owner, other = await cluster.start(store=wire.url, lease_s=2), await cluster.start()
        await owner.say("start", message_id="m")
        await other.event("text.delta")
        receipt = await other.agent.receipt("s", "m")
        async with receipt.stream() as events:
            wire.cut()
            seen = await rest_of(events)
        wire.mend()
        await cluster.close()
    assert [event.kind for event in seen if event.type == "run.started"][:2] == ["turn", "recover"]
    assert "reply.superseded Cut " in story(seen)
    assert seen[-1] == receipt.snapshot() and receipt.state.final


def test_two_blocking_workers_share_a_session(database):
    def worker():
        runtime = Toy(long=until_stopped, hi=saying("From", " either.", pause_s=0))
        return BlockingHarness(Harness(runtime, store=database, drain_s=0))

    with worker() as one, worker() as two:
        one.submit("s", "long")
        assert text_of(two.submit("s", "hi", mode="interrupt").stream()) == "From either."
