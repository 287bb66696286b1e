"""Whatever goes wrong in a commit, nothing is acknowledged that the store does not have."""

import asyncio
import inspect
from contextlib import suppress
from pkgutil import resolve_name

import anyio
import httpx
import pytest

from harness import Harness, HarnessClosed, QueueSettings, StoreError
from harness.gateway import Gateway
from harness.runtimes import Conversation
from tests.cluster.hosts import until
from tests.sessions.toy import Toy, answer
from tests.watching import WAIT_S, watching

BEFORE, AFTER = "before", "after"
ON_ANY_STORE = [
    ("harness.outbox.dispatch.Dispatch.add_posts", BEFORE),
    ("harness.outbox.subscriptions.Subscribers.publish", BEFORE),
    ("harness.outbox.dispatch.Dispatch.committed", BEFORE),
]
ON_SQLITE = [
    ("harness.store.sqlite.SqliteStore.commit", BEFORE),
    ("harness.store.sqlite.queries.encode_event", BEFORE),
    ("harness.store.sqlite.queries.count_tokens", AFTER),  # Inside the transaction.
    ("harness.store.sqlite.queries.commit", AFTER),
    ("harness.store.sqlite.SqliteStore.commit", AFTER),
    ("harness.store.sqlite.SqliteStore.prune", BEFORE),
    ("harness.store.sqlite.SqliteStore.sweep", BEFORE),
]
ON_POSTGRES = [
    ("harness.store.postgres.hosts.PostgresHosts.commit", BEFORE),
    ("harness.store.postgres.batches.arguments", BEFORE),
    ("harness.store.postgres.batches.number_events", BEFORE),
    ("harness.cluster.feed.Feed.publish_up_to", BEFORE),
    ("harness.store.postgres.store.PostgresStore.prune", BEFORE),
]


class NoException(BaseException):
    pass


ERRORS = [MemoryError, RecursionError, OSError, StoreError, NoException, asyncio.CancelledError]


class Fault:
    """Once it is armed, the next call of that function raises, before or after it has run."""

    def __init__(self, monkeypatch, step, error):
        self.is_armed, self.has_struck = False, False
        name, moment = step
        original = resolve_name(name)

        def strike(now):
            if self.is_armed and now == moment:
                self.is_armed, self.has_struck = False, True
                raise error("injected")

        def call(*arguments, **keywords):
            strike(BEFORE)
            result = original(*arguments, **keywords)
            strike(AFTER)
            return result

        async def call_async(*arguments, **keywords):
            strike(BEFORE)
            result = await original(*arguments, **keywords)
            strike(AFTER)
            return result

        monkeypatch.setattr(name, call_async if inspect.iscoroutinefunction(original) else call)
        monkeypatch.setattr("harness.sessions.journal._PRUNE_EVERY_S", 0)


def harness_on(**store):
    return Harness(Toy(), queue=QueueSettings(debounce_ms=0), drain_s=0, **store)


async def send_burst(agent):
    """Returns the sessions whose message was acknowledged. Some share a commit, and some wait."""
    acknowledged = []

    async def send(number):
        await anyio.sleep(number / 2000)
        with suppress(StoreError, HarnessClosed):
            receipt = await agent.submit(f"s{number}", "hello", message_id="m")
            if receipt.state != "rejected":
                acknowledged.append(receipt.session)

    with anyio.fail_after(WAIT_S):
        async with anyio.create_task_group() as tasks:
            for number in range(12):
                tasks.start_soon(send, number)
    return acknowledged


async def assert_all_are_answered(agent, sessions):
    for session in sessions:
        receipt = await agent.receipt(session, "m")
        assert receipt, f"the message of {session} was acknowledged, and is lost"
        with anyio.fail_after(WAIT_S):
            assert (await receipt.wait()).state == "answered"


async def health_of(gateway):
    transport = httpx.ASGITransport(gateway)
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
        return (await client.get("/healthz")).status_code


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("step", ON_ANY_STORE + ON_SQLITE, ids=str)
def test_a_single_host_fails_openly_and_keeps_what_it_acknowledged(
    monkeypatch, tmp_path, step, error
):
    fault = Fault(monkeypatch, step, error)

    async def scenario():
        agent = harness_on(state_dir=tmp_path)
        async with agent, Gateway(agent, token="t" * 32) as gateway:
            fault.is_armed = True
            acknowledged = await send_burst(agent)

            async def is_unhealthy():
                return await health_of(gateway) == 503

            await until(is_unhealthy)
            assert not agent.load().accepting
            with pytest.raises(StoreError):
                await agent.submit("later", "hello")
        async with harness_on(state_dir=tmp_path) as agent:
            await assert_all_are_answered(agent, acknowledged)

    anyio.run(scenario)


@pytest.mark.postgres
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("step", ON_ANY_STORE + ON_POSTGRES, ids=str)
def test_one_of_several_hosts_joins_again_and_keeps_what_it_acknowledged(
    monkeypatch, database, step, error
):
    fault = Fault(monkeypatch, step, error)

    async def scenario():
        async with harness_on(store=database) as agent:
            fault.is_armed = True
            acknowledged = await send_burst(agent)

            async def takes_a_message():
                with suppress(StoreError):
                    return fault.has_struck and await agent.submit("later", "hi", message_id="m")

            await until(takes_a_message)
            await assert_all_are_answered(agent, [*acknowledged, "later"])

    anyio.run(scenario)


@pytest.mark.parametrize("moment", [BEFORE, AFTER])
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def test_cancelling_the_task_that_commits_acknowledges_nothing(
    monkeypatch, request, tmp_path, kind, moment
):
    """asyncio's own cancellation passes every shield, as when a server cancels all tasks."""
    name, store = "harness.store.sqlite.SqliteStore.commit", {"state_dir": tmp_path}
    if kind == "postgres":
        name = "harness.store.postgres.hosts.PostgresHosts.commit"
        store = {"store": request.getfixturevalue("database")}
    original = resolve_name(name)

    async def cancelled_commit(*arguments):
        monkeypatch.setattr(name, original)
        if moment == AFTER:
            await original(*arguments)
        asyncio.current_task().cancel()
        await anyio.sleep_forever()

    async def scenario():
        async with harness_on(**store) as agent:
            monkeypatch.setattr(name, cancelled_commit)
            with pytest.raises(StoreError, match="cut short"):
                await agent.submit("s", "hello")

    anyio.run(scenario)


@pytest.mark.anyio
async def test_a_call_that_ends_after_the_last_commit_is_not_acknowledged(tmp_path):
    forking, closed = anyio.Event(), anyio.Event()

    class SlowToFork(Toy):
        async def run(self, run):
            await run.bind("thread")
            return await answer(run)

        async def fork_thread(self, source, before, setup):
            forking.set()
            await closed.wait()
            return Conversation("copy")

    async def fork(agent):
        with pytest.raises(HarnessClosed):
            await agent.fork("s", "new")

    async with anyio.create_task_group() as tasks:
        async with watching(SlowToFork(), state_dir=tmp_path) as r:
            await r.settled(await r.say("hello"))
            tasks.start_soon(fork, r.agent)
            await forking.wait()
        closed.set()
