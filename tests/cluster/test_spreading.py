"""Work moves to where it can run: when a host is full, and when it drains."""

import anyio
import pytest

from protocol.tasks import background
from tests.cluster.hosts import cluster_on
from tests.watching import HOLD, texts

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


async def test_a_full_host_gives_up_what_another_can_run(database):
    async with cluster_on(database, HOLD) as cluster:
        full, free = [await cluster.start(max_concurrent=1) for _ in range(2)]
        first = await full.say("start")
        await cluster.hold.reached()
        waiting = [await full.say(session, session) for session in "abcd"]
        assert await full.settled(*waiting) == ["answered"] * 4
        assert not any(receipt.redelivered for receipt in waiting)
        assert sorted(map(texts, cluster.model.prompts[1:])) == [[session] for session in "abcd"]
        assert first.state == "seen" and (await free.agent.status("s")).owner == full.name


async def test_a_draining_host_hands_over_what_waits_and_lets_its_run_finish(database):
    async with cluster_on(database, HOLD) as cluster, background() as tasks:
        old = await cluster.start(max_concurrent=1)
        first = await old.say("start")
        await cluster.hold.reached()
        followup, parked = await old.say("next", mode="followup"), await old.say("parked", "b")
        new = await cluster.start()
        drained = anyio.Event()

        async def drain():
            await old.agent.drain(old.wait_s)
            drained.set()

        tasks.start_soon(drain)
        assert await old.settled(parked) == ["answered"]
        steer, fresh = await new.say("steer"), await old.say("fresh", "c")
        assert await old.settled(fresh) == ["answered"]
        assert not old.agent.load().accepting and not drained.is_set()
        cluster.hold.release()
        await drained.wait()
        receipts = [await new.agent.receipt("s", each.id) for each in (first, steer, followup)]
        await old.close()
        assert await new.settled(*receipts) == ["answered"] * 3
        assert texts(cluster.model.prompts[-1]) == ["start", "steer", "next"]
        assert not any(receipt.redelivered for receipt in receipts)
        assert {event.status for event in new.all("run.ended")} == {"completed"}


async def test_a_draining_host_starts_no_run_while_another_can(database):
    async with cluster_on(database, HOLD) as cluster:
        old, new = await cluster.start(), await cluster.start()
        await old.agent.drain()
        await old.say("start")
        await cluster.hold.reached()
        assert (old.agent.load().runs, new.agent.load().runs) == (0, 1)


async def test_the_last_host_drains_as_one_on_its_own(database):
    async with cluster_on(database) as cluster:
        last = await cluster.start()
        accepted = await last.say("before")
        await last.agent.drain(last.wait_s)
        assert (accepted.state, (await last.say("after")).code) == ("answered", "shutdown")


async def test_work_that_a_closed_host_left_is_taken_up_by_the_next(database):
    async with cluster_on(database, HOLD) as cluster:
        old = await cluster.start()
        first = await old.say("start")
        await cluster.hold.reached()
        waiting = await old.say("next", mode="followup")
        await old.close()
        new = await cluster.start()
        receipts = [await new.agent.receipt("s", each.id) for each in (first, waiting)]
        assert await new.settled(*receipts) == ["interrupted", "answered"]
