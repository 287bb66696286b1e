"""A host is cut off or loses its lease, or the database goes away."""

import threading

import anyio
import pytest

from harness import BlockingHarness, EventsMissed, Harness, StoreError
from harness.cluster.term import Stage, Term
from harness.store.hosts import LeaseLost
from harness.store.postgres.store import PostgresStore
from protocol.tasks import background
from tests.cluster.hosts import cluster_on, wire_to
from tests.postgres import run
from tests.watching import HOLD, WAIT_S, eventually, loop_on, texts

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
SHORT = {"lease_s": 4}


def expire(database, host):
    """As after a freeze, of which the host itself knows nothing yet."""
    run(database, "UPDATE midturn.hosts SET expires_at = 0 WHERE name = %s", host.name)


def outcomes(host, receipt):
    return [event.state for event in host.all("receipt", id=receipt.id) if event.state.final]


async def test_a_cut_off_host_stops_its_run_before_another_takes_over_and_then_returns(database):
    async with wire_to(database) as wire, cluster_on(database, HOLD) as cluster:
        lost, other = await cluster.start(store=wire.url, **SHORT), await cluster.start()
        first = await lost.say("start")
        await cluster.hold.reached()
        await lost.reach(first, "seen")
        waiting = await lost.say("next", mode="followup")
        wire.cut()
        late = await other.say("late", mode="followup")
        assert cluster.tools_ended == 1 and not lost.agent.load().accepting
        assert await other.settled(late) == ["answered"]
        with pytest.raises(StoreError, match="nothing was done"):
            await lost.say("refused", message_id="refused")

        wire.mend()
        assert await lost.settled(first, waiting) == ["failed", "answered"]
        await eventually(lambda: lost.agent.load().accepting)
        assert await lost.settled(await lost.say("again", "b")) == ["answered"]
        assert texts(cluster.model.prompts[-2]) == ["start", "next", "late"]
        assert await other.agent.receipt("s", "refused") is None


async def test_a_host_whose_lease_has_gone_stores_and_posts_nothing(database):
    async with cluster_on(database, HOLD, "too late") as cluster:
        frozen = await cluster.start(lease_s=600)
        async with frozen.agent.outbox("chat") as posts:
            first = await frozen.say("start")
            await cluster.hold.reached()
            await frozen.reach(first, "seen")
            async with frozen.agent._host._term.lease._renewing:
                expire(database, frozen)
                cluster.hold.release()
                await eventually(lambda: not frozen.agent.load().accepting)
            assert await frozen.settled(first) == ["failed"]
            assert (await anext(posts)).kind == "unanswered"
        assert (outcomes(frozen, first), frozen.all("reply")) == (["failed"], [])


async def test_a_session_that_cannot_be_read_is_kept_whole_and_costs_no_host_its_lease(
    database, monkeypatch
):
    read, refusals = PostgresStore.unsettled, []

    async def refuse_s(store, session, *, with_bodies):
        if session == "s":
            refusals.append(with_bodies)
            raise StoreError("the database has refused a call")
        return await read(store, session, with_bodies=with_bodies)

    async with cluster_on(database, HOLD) as cluster:
        first = await cluster.start(drain_s=0)
        await first.reach(await first.say("start"), "sent")
        await cluster.hold.reached()
        waiting = await first.say("next", mode="followup")
        await first.close()
        with monkeypatch.context() as patched:
            patched.setattr(PostgresStore, "unsettled", refuse_s)
            second = await cluster.start()
            term = second.agent._host._term
            for _ in range(4):
                with pytest.raises(StoreError, match="refused a call"):
                    await second.agent.status("s")
            assert await second.settled(await second.say("hello", "other")) == ["answered"]
        assert len(refusals) >= 4 and all(refusals) and not term.lease.lost
        assert await second.settled(await second.agent.receipt("s", waiting.id)) == ["answered"]


async def test_a_call_whose_owner_dies_is_made_again_only_if_that_is_safe(database):
    async with wire_to(database) as wire, cluster_on(database, HOLD) as cluster:
        lost, other = await cluster.start(store=wire.url, lease_s=600), await cluster.start()
        await lost.say("start")
        await cluster.hold.reached()
        waiting = await lost.say("next", mode="followup")
        wire.cut()

        async def kill_once_called():
            await eventually(lambda: run(database, "SELECT FROM midturn.calls"))
            expire(database, lost)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kill_once_called)
            with pytest.raises(StoreError, match="may or may not"):
                await other.agent.cancel("s", waiting.id)
        wire.mend()
        assert await lost.settled(waiting) == ["answered"]


@pytest.mark.parametrize("statement", ["commit", "claim", "send", "mail"])
async def test_a_statement_whose_answer_is_lost_takes_effect_once(database, statement):
    async with wire_to(database) as wire, cluster_on(database) as cluster:
        hosts = [await cluster.start(store=wire.url), await cluster.start(store=wire.url)]
        wire.loses_answers_to = f"midturn.{statement}(".encode()
        receipts = [await host.say(host.name, mode="followup") for host in hosts]
        assert await hosts[0].settled(*receipts) == ["answered", "answered"]
        assert wire.loses_answers_to is None
        assert len(hosts[0].all("receipt", state="queued")) <= 2 == len(hosts[0].all("reply"))
        assert texts(cluster.model.prompts[-1]) == [host.name for host in hosts]


async def test_a_short_restart_of_the_database_ends_no_run(database, postgres_server):
    async with cluster_on(database, HOLD) as cluster, background() as tasks:
        owner, other = await cluster.start(lease_s=120), await cluster.start(lease_s=120)
        first = await owner.say("start")
        await cluster.hold.reached()
        await anyio.to_thread.run_sync(postgres_server.stop)
        tasks.start_soon(anyio.to_thread.run_sync, postgres_server.start)
        steer = await other.say("steer")
        cluster.hold.release()
        assert await other.settled(first, steer) == ["answered", "answered"]
        assert texts(cluster.model.prompts[-1]) == ["start", "steer"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_with_a_long_lease_a_read_outlasts_a_slow_failover_too(database):
    async def mend_later():
        await anyio.sleep(7)
        wire.mend()

    async with wire_to(database) as wire, cluster_on(database) as cluster, background() as tasks:
        host = await cluster.start(store=wire.url, lease_s=120)
        wire.cut()
        tasks.start_soon(mend_later)
        assert await host.settled(await host.say("hello", message_id="looked up")) == ["answered"]


async def test_hosts_outlast_a_long_outage_and_lose_nothing(database, postgres_server):
    async with cluster_on(database, HOLD) as cluster:
        hosts = [await cluster.start(**SHORT), await cluster.start(**SHORT)]
        first = await hosts[0].say("start")
        await cluster.hold.reached()
        await hosts[0].reach(first, "seen")
        waiting = await hosts[1].say("next", mode="followup")
        await anyio.to_thread.run_sync(postgres_server.stop)
        with pytest.raises(StoreError):
            await hosts[0].say("unacknowledged", "b")
        await eventually(lambda: cluster.tools_ended)
        await anyio.to_thread.run_sync(postgres_server.start)
        for host in hosts:
            assert await host.settled(first, waiting) == ["failed", "answered"]
            await eventually(lambda host=host: host.agent.load().accepting)
            assert await host.settled(await host.say("again", host.name)) == ["answered"]
            assert outcomes(host, waiting) == ["answered"]


async def test_a_duty_is_on_one_host_at_a_time_and_moves_when_that_is_cut_off(database):
    holders, history = [], []

    async def work(host):
        try:
            async with host.agent.duty("bot"):
                holders.append(host.name)
                history.append(list(holders))
                await anyio.sleep_forever()
        except StoreError:
            holders.remove(host.name)

    async with wire_to(database) as wire, cluster_on(database) as cluster, background() as tasks:
        lost, other = await cluster.start(store=wire.url, **SHORT), await cluster.start()
        tasks.start_soon(work, lost)
        await eventually(lambda: holders)
        tasks.start_soon(work, other)
        wire.cut()
        await eventually(lambda: len(history) == 2)
        assert history == [[lost.name], [other.name]]
        wire.mend()


async def test_a_blocking_duty_whose_lease_is_lost_runs_to_its_end_and_then_raises(database):
    holds, has_moved, steps = threading.Event(), threading.Event(), []

    def work(harness):
        with BlockingHarness(harness) as agent:
            with pytest.raises(StoreError, match="lease"), agent.duty("bot"):
                holds.set()
                steps.append(has_moved.wait(WAIT_S))
            steps.append("raised")

    async with wire_to(database) as wire, cluster_on(database) as cluster, background() as tasks:
        other = await cluster.start()
        lost = Harness(loop_on(cluster.model), store=wire.url, **SHORT)
        tasks.start_soon(anyio.to_thread.run_sync, work, lost)
        await eventually(holds.is_set)
        wire.cut()
        async with other.agent.duty("bot"):
            wire.mend()
            has_moved.set()
            await eventually(lambda: len(steps) == 2)
    assert steps == [True, "raised"]


async def test_a_host_that_missed_pruned_events_says_so_and_its_waits_still_end(database):
    async with cluster_on(database, HOLD) as cluster:
        owner = await cluster.start(keep_events=1)
        await owner.say("start", message_id="first")
        await cluster.hold.reached()
        async with Harness(loop_on(cluster.model), store=database) as away, away.events() as events:
            receipt = await away.receipt("s", "first")
            async with away._host.feed.turn:
                cluster.hold.release()
                await owner.event("run.ended")
                await owner.agent._host.store.prune(owner.agent._options.retention)
            with anyio.fail_after(owner.wait_s):
                assert (await receipt.wait()).state == "answered"
                with pytest.raises(EventsMissed):
                    async for _ in events:
                        pass


async def test_a_host_that_loses_its_lease_while_it_joins_again_tries_once_more(
    database, monkeypatch
):
    renew, losses = Term._renew, []

    async def lose_the_lease_once(term):
        if term.stage is Stage.SERVING and term is not first and not losses:
            losses.append(term)
            term.lease.lose(LeaseLost("it has run out"))
            term.lease.check()
        await renew(term)

    async with cluster_on(database) as cluster:
        host = await cluster.start()
        first = host.agent._host._term
        monkeypatch.setattr(Term, "_renew", lose_the_lease_once)
        first.lease.lose(LeaseLost("it has run out"))
        await eventually(lambda: losses and host.agent.load().accepting)
        assert await host.settled(await host.say("hello")) == ["answered"]
