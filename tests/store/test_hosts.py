"""What harness/store/hosts.py promises, and how the PostgreSQL store opens."""

import logging
import traceback

import anyio
import pytest

from harness import ConfigError, StoreError
from harness.store.hosts import Capacity, LeaseLost
from harness.store.postgres import open_store
from harness.store.records import Batch, Retention
from tests.postgres import PASSWORD, free_port, run
from tests.store.test_contract import answered, assert_empty, seqs, waiting, whole_batch

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
OPEN = Capacity(accepting=True)


@pytest.fixture
async def store(database):
    async with open_store(database) as opened:
        for term in "ab":
            await opened.hosts.join(term, term, 600)
        yield opened


def expire(database, term):
    run(database, "UPDATE midturn.hosts SET expires_at = 0 WHERE term = %s", term)


async def test_of_two_who_claim_at_once_one_owns_each_session(store):
    keys, found = [f"s{number}" for number in range(50)], {}

    async def claim(term, order):
        claims = await store.hosts.claim(term, order)
        found[term] = {key: each.owner for key, each in claims.items()}

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(claim, "a", keys)
        tasks.start_soon(claim, "b", keys[::-1])
    assert found["a"] == found["b"] and len(found["a"]) == 50


async def test_only_the_owner_commits_and_only_while_it_has_its_lease(store, database):
    hosts = store.hosts
    await hosts.claim("a", ["s"])
    with pytest.raises(LeaseLost, match="not its own"):
        await hosts.commit("b", 1, whole_batch("s"), [])
    expire(database, "a")
    for call in (
        lambda: hosts.commit("a", 1, whole_batch("s"), []),
        lambda: hosts.renew("a", 600, OPEN),
        lambda: hosts.claim("a", ["t"]),
        lambda: hosts.send("a", "b", "call", b""),
        lambda: hosts.take_duty("a", "bot"),
    ):
        with pytest.raises(LeaseLost, match="run out"):
            await call()
    await assert_empty(store)


async def test_a_commit_that_is_repeated_or_comes_late_is_stored_once(store):
    await store.hosts.claim("a", ["s"])
    batches = [Batch(events=whole_batch("s").events) for _ in range(4)]
    for number, batch in zip((1, 1, 2, 1), batches, strict=True):
        await store.hosts.commit("a", number, batch, [])
    assert (await seqs(store), batches[1].events[0].seq) == ([1, 2], 1)


async def test_an_ended_term_leaves_its_sessions_calls_and_duties_to_others(store, database):
    hosts = store.hosts
    await hosts.claim("a", ["s"])
    await hosts.commit("a", 1, whole_batch("s"), [])
    assert await hosts.take_duty("a", "bot") and not await hosts.take_duty("b", "bot")
    assert await hosts.send("b", "a", "call", b"request")
    assert (await hosts.renew("b", 600, OPEN)).orphans == []
    expire(database, "a")
    membership = await hosts.renew("b", 600, OPEN)
    claim = (await hosts.claim("b", membership.orphans))["s"]
    assert (claim.owner, claim.has_work, claim.record.thread) == ("b", True, "s")
    assert membership.others == {}
    assert (await hosts.mail("b", [], ["call"], [])).answers == {"call": None}
    assert await hosts.take_duty("b", "bot") and not await hosts.send("b", "a", "next", b"")


async def test_released_work_is_offered_to_its_heir_and_finished_work_to_nobody(store, database):
    hosts = store.hosts
    await hosts.claim("a", ["open", "done"])
    await hosts.commit("a", 1, Batch(waiting("open", "m") | answered("done", "m")), [])
    await hosts.release("a", {"open": "b", "done": "b"})
    assert [(await hosts.renew(term, 600, OPEN)).orphans for term in "ab"] == [[], ["open"]]
    assert run(database, "SELECT session FROM midturn.owners") == [(b"open",)]


@pytest.mark.parametrize("jump", ["1 year", "-1 year"])
async def test_a_jump_of_the_servers_clock_makes_nothing_old(store, database, jump):
    await store.commit(Batch(answered("s", "m")))
    run(database, "UPDATE midturn.clock SET set_at = set_at - %s::interval", jump)
    await store.hosts.renew("a", 600, OPEN)
    await store.prune(Retention(10, 120, 120))
    assert await store.receipt("s", "m")


async def test_hosts_that_start_at_once_make_one_schema(database):
    ids = []

    async def start():
        async with open_store(database) as store:
            ids.append(store.id)

    async with anyio.create_task_group() as tasks:
        for _ in range(6):
            tasks.start_soon(start)
    assert ids == [ids[0]] * 6


async def test_a_newer_schema_is_refused(store, database):
    run(database, "UPDATE midturn.store SET version = 99")
    with pytest.raises(StoreError, match="newer format version 99"):
        async with open_store(database):
            pass


async def test_libpqs_variables_fill_in_the_url(postgres_server, database, monkeypatch):
    variables = {"PGHOST": "127.0.0.1", "PGPORT": postgres_server.port, "PGUSER": "midturn"}
    variables |= {"PGPASSWORD": PASSWORD, "PGDATABASE": database.rpartition("/")[2]}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    async with open_store("postgresql://") as store:
        assert run(database, "SELECT id FROM midturn.store") == [(store.id,)]


@pytest.mark.parametrize(
    "password", ["hunter2", "hunter2%21", "hunter2%zz", "a@hunter2", "a/hunter2", "a?hunter2=@"]
)
async def test_no_error_and_no_log_shows_the_password(database, caplog, password):
    caplog.set_level(logging.DEBUG)
    wrong = database.replace(PASSWORD, password)
    for url in (wrong, f"postgresql://u:{password}@127.0.0.1:{free_port()}/db", f"{wrong}?no=1"):
        with pytest.raises((StoreError, ConfigError)) as raised:
            async with open_store(url):
                pass
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text
