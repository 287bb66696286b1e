"""The outbox's part of the contract: what harness/store/posts.py promises, on every store."""

import anyio
import pytest
from msgspec.structs import replace

from harness import Route, StoreError
from harness.events import ApprovalRequested, ApprovalResolved, Attachment, Notice
from harness.store import posts as limits
from harness.store.posts import Backlog, Content, GivenUpCount, Hold, NewPost, Scope, Terms
from harness.store.records import PAGE_BYTES, Batch, Forgotten, Pruned
from tests.store.clocks import in_store_time, pass_time
from tests.store.test_contract import DAY_S, FOREVER, ODD_KEYS, notices

NOW = 1_800_000_000.0
TERMS = Terms(lease="lease", lease_s=60, limit=100, max_age_s=DAY_S, unix_time=NOW)
LAPSED = "the request was no longer open: denied"


def post(key, session="s", event=None, **fields):
    """Its line is the first character of its key, and it answers the message of that name."""
    event = event or Notice(session=session, code="code", text="text")
    usual = {"route": None, "kind": "notice", "text": "text", "messages": (key,), "at": NOW}
    return NewPost(Content(key=key, session=session, event=event, **usual | fields), key[0])


def request(key):
    return post(
        key, event=ApprovalRequested(session="s", request_id=key, kind="command", summary="")
    )


def batch(*new):
    return Batch(events=[each.content.event for each in new], posts=list(new))


async def fill(store, *keys):
    await store.posts.register("o", Scope())
    await store.commit(batch(*map(post, keys)))


async def deny(store, *ids):
    denied = [ApprovalResolved(session="s", request_id=id, outcome="denied") for id in ids]
    await store.commit(Batch(events=denied, resolved=denied))


async def take(store, outbox="o", **terms):
    taken = await store.posts.take(outbox, replace(TERMS, **terms))
    return sorted(each.key for each in taken.posts)


def hold(key, lease="lease"):
    return Hold("o", key, lease)


async def fate(store, key):
    [status] = await store.posts.of_message("s", key)
    return status.state, status.reason


@pytest.mark.anyio
async def test_an_outbox_gets_what_is_committed_after_it_and_lies_in_its_scope(store):
    await store.commit(batch(post("0")))
    assert await store.posts.take("all", TERMS) is None
    scopes = {"all": Scope(), "chat": Scope("chat"), "team": Scope(prefix="t%")}
    for name, scope in scopes.items():
        assert await store.posts.register(name, scope) == scope
    assert await store.posts.register("team", Scope()) == scopes["team"]
    assert await store.posts.scopes() == scopes and await store.posts.any_registered()
    routed = post("a", route=Route(channel="chat")), post("b", route=Route(channel="mail"))
    await store.commit(batch(*routed, post("c", "t%1"), post("d", "T%1"), post("e", "tx")))
    assert await store.posts.ack("chat", "a")
    assert [await take(store, name) for name in scopes] == [list("abcde"), [], ["c"]]
    fates = [(each.outbox, each.state) for each in await store.posts.of_message("s", "a")]
    assert sorted(fates) == [("all", "waiting"), ("chat", "posted")]


@pytest.mark.anyio
async def test_a_post_comes_back_as_it_was_written_whatever_its_keys(store):
    await store.posts.register("o", Scope())
    for key in ODD_KEYS:
        content = post(key, key, text=key, route=Route(to=key), messages=(key, key + "2")).content
        await store.commit(batch(NewPost(content, key)))
        [status] = await store.posts.of_message(key, key + "2")
        assert Content(**{name: getattr(status, name) for name in content.__struct_fields__}) == (
            content
        )
        assert (await store.posts.take("o", TERMS)).posts == [status]
        assert await store.posts.give_up(hold(key), key)
        assert (await store.posts.of_message(key, key))[0].reason == key


@pytest.mark.anyio
async def test_a_post_is_stored_with_its_batch_or_not_at_all(store):
    await store.posts.register("o", Scope())
    with pytest.raises(StoreError):
        await store.commit(Batch(events=notices("s"), posts=[post("a"), post("b\ud800")]))
    assert (await take(store), await store.last_seq()) == ([], 0)
    assert await store.posts.backlogs() == [Backlog("o", None, "", 0, 0, None)]


@pytest.mark.anyio
async def test_only_the_head_of_each_line_is_out(store):
    await fill(store, "a3", "a2", "b1", "a1", "b2", "c1")
    first = await take(store, limit=2)
    assert len(first) == 2 and sorted(first + await take(store)) == ["a3", "b1", "c1"]
    assert await take(store) == []
    assert await store.posts.ack("o", "a3") and await store.posts.give_up(hold("b1"), "why")
    assert await take(store) == ["a2", "b2"]
    assert await store.posts.backlogs() == [Backlog("o", None, "", 4, 1, NOW)]


@pytest.mark.anyio
async def test_takers_that_share_an_outbox_get_each_post_once_and_in_order(store):
    keys, seen = [f"{line}{turn}" for turn in range(5) for line in "abcdef"], []
    await fill(store, *keys)

    async def consume(lease):
        while len(seen) < len(keys):
            for key in await take(store, lease=lease, limit=2):
                seen.append(key)
                assert await store.posts.advance(hold(key, lease), 1)
                assert await store.posts.ack("o", key)
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        for lease in "1234":
            tasks.start_soon(consume, lease)
    assert sorted(seen, key=lambda key: key[0]) == sorted(keys)


@in_store_time
async def test_a_lease_ends_unless_it_is_renewed_and_its_holder_then_loses_the_post(open_it):
    async with open_it() as store:
        await fill(store, "a1", "a2")
        assert await take(store) == ["a1"]
        assert not await store.posts.advance(hold("a2"), 1)
        await pass_time(store, 70)
        assert await store.posts.advance(hold("a1"), 2)
        await pass_time(store, 50)
        nothing = await store.posts.take("o", TERMS)
        assert nothing.posts == [] and 0 < nothing.next_in_s <= 10
        await pass_time(store, 11)
        [again] = (await store.posts.take("o", replace(TERMS, lease="second"))).posts
        assert (again.key, again.tries, again.progress) == ("a1", 1, 2)
        assert not await store.posts.advance(hold("a1"), 3)
        assert not await store.posts.put_back(hold("a1"), 0)
        assert not await store.posts.give_up(hold("a1"), "why")
        assert await store.posts.ack("o", "a1") and await store.posts.ack("o", "a1")
        assert not await store.posts.give_up(hold("a1", "second"), "why")
        assert not await store.posts.ack("o", "unknown")
        assert (await fate(store, "a1"), await take(store)) == (("posted", None), ["a2"])


@in_store_time
async def test_a_pause_holds_up_its_own_line_alone(open_it):
    async with open_it() as store:
        await fill(store, "a1", "a2")
        await take(store)
        assert await store.posts.put_back(hold("a1"), 100)
        assert not await store.posts.put_back(hold("a1"), 0)
        await fill(store, "a3", "b1")
        await pass_time(store, 99)
        assert await take(store) == ["b1"]
        await pass_time(store, 2)
        assert await take(store) == ["a1"]


@in_store_time
async def test_an_old_post_is_given_up_by_either_clock_and_is_young_when_resent(open_it):
    async with open_it() as store:
        await fill(store, "a1")
        await store.commit(batch(post("a2", at=NOW + DAY_S)))
        assert await take(store, unix_time=NOW + DAY_S + 1) == ["a2"]
        await pass_time(store, DAY_S + 1)
        assert await take(store) == []
        assert await fate(store, "a1") == await fate(store, "a2") == ("given_up", limits.TOO_OLD)
        await store.posts.resend("o", "a1", NOW + 9 * DAY_S)
        assert await take(store, unix_time=NOW + 9 * DAY_S) == ["a1"]


@pytest.mark.anyio
async def test_what_was_given_up_is_paged_and_goes_to_the_end_of_its_line_when_resent(store):
    await fill(store, "a1", "a2", "b1")
    for key in await take(store):
        await store.posts.advance(hold(key), 1)
        await store.posts.give_up(hold(key), f"no {key}")
    [first] = await store.posts.given_up("o", 0, 1)
    [second] = await store.posts.given_up("o", first.number, 9)
    assert (first.reason, second.reason) == ("no a1", "no b1")
    assert await store.posts.resend("o", "unknown", NOW) is None
    for _ in range(2):
        resent = await store.posts.resend("o", "a1", NOW)
        assert resent == replace(first, state="waiting", reason=None, tries=0, progress=1)
    for key in ("a2", "a1"):
        assert await take(store) == [key]
        await store.posts.ack("o", key)
    assert (await store.posts.resend("o", "a1", NOW)).state == "posted"
    assert await store.posts.backlogs() == [Backlog("o", None, "", 0, 1, None)]


@pytest.mark.anyio
async def test_a_request_that_has_closed_is_never_handed_out_again(store):
    await store.posts.register("o", Scope())
    await store.commit(batch(*map(request, ["a1", "a2", "b1", "c1", "d1"])))
    await take(store)
    await store.posts.give_up(hold("d1"), "why")
    await deny(store, "a1", "a2", "b1", "d1")
    assert await fate(store, "a1") == ("waiting", None)
    await store.posts.ack("o", "a1")
    for key in ("b1", "c1"):
        await store.posts.put_back(hold(key), 0)
    assert await take(store) == ["c1"]
    for key in ("a2", "b1", "d1"):
        await store.posts.resend("o", key, NOW)
        assert await fate(store, key) == ("given_up", LAPSED)
    assert await fate(store, "a1") == ("posted", None)


@pytest.mark.anyio
async def test_what_finds_no_room_is_given_up_and_can_be_resent(store, monkeypatch):
    for name, bound in {"MAX_WAITING": 3, "MAX_WAITING_IN_LINE": 2, "MAX_OUTBOXES": 1}.items():
        monkeypatch.setattr(limits, name, bound)
    await fill(store, "a1", "a2", "a3", "b1", "b2")
    assert await fate(store, "a3") == ("given_up", limits.LINE_FULL)
    assert (await store.posts.resend("o", "b2", NOW)).reason == limits.OUTBOX_FULL
    await store.posts.ack("o", "b1")
    assert (await store.posts.resend("o", "b2", NOW)).state == "waiting"
    assert await store.posts.register("another", Scope()) is None
    assert await store.posts.register("o", Scope()) == Scope()


@pytest.mark.anyio
async def test_in_a_full_outbox_the_longest_line_makes_room(store, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING", 5)
    await fill(store, "a1", "a2", "a3", "b1", "b2")
    assert await take(store) == ["a1", "b1"]
    await store.commit(batch(post("c1")))
    assert [each.key for each in await store.posts.given_up("o", 0, 9)] == ["a3"]
    assert (await store.posts.resend("o", "a3", NOW)).reason == limits.OUTBOX_FULL
    await store.commit(batch(post("d1"), post("e1"), post("f1")))
    given_up = await store.posts.given_up("o", 0, 9)
    assert [each.key for each in given_up] == ["a2", "a3", "b2", "f1"]
    assert await take(store) == ["c1", "d1", "e1"]
    assert await store.posts.advance(hold("a1"), 1)
    assert await store.posts.backlogs() == [Backlog("o", None, "", 5, 4, NOW)]
    assert await store.posts.take_given_up_counts() == [GivenUpCount("o", limits.OUTBOX_FULL, 5)]


@pytest.mark.anyio
async def test_what_the_store_gives_up_by_itself_is_counted_once(store, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_IN_LINE", 1)
    await fill(store, "a1", "a2", "a3", "b1")
    await store.commit(batch(request("c1")))
    await take(store)
    await deny(store, "c1")
    await store.posts.give_up(hold("b1"), "the consumer logs this itself")
    for key in ("a1", "c1"):
        await store.posts.put_back(hold(key), 0)
    assert await take(store, unix_time=NOW + 2 * DAY_S) == []
    assert set(await store.posts.take_given_up_counts()) == {
        GivenUpCount("o", limits.LINE_FULL, 2),
        GivenUpCount("o", limits.TOO_OLD, 1),
    }
    assert await store.posts.take_given_up_counts() == []


@pytest.mark.anyio
async def test_each_owner_has_its_own_quota_of_names(store, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTBOXES", 2)
    shop, team, whole = Scope(prefix="shop:"), Scope(prefix="team:"), Scope()
    for name, scope, fits in [
        ("shop.a", shop, True),
        ("shop.b.c", shop, True),
        ("shop.d.e", Scope(prefix="shop:1"), False),
        ("team.a", team, True),
        ("shop.of-the-host", whole, True),
        ("shop", shop, True),
        ("webhook:x", whole, False),
        ("team.b", team, True),
    ]:
        assert (await store.posts.register(name, scope) == scope) == fits, name


@in_store_time
async def test_first_tries_go_before_retries_that_are_not_long_overdue(open_it):
    async with open_it() as store:
        await fill(store, "a1", "a2", "b1", "c1")
        await take(store, lease_s=1)
        await store.posts.put_back(hold("b1"), 0)
        await pass_time(store, 5)
        await store.posts.ack("o", "a1")
        assert await take(store, limit=1, lease_s=DAY_S) == ["a2"]
        only_first_tries = await store.posts.take("o", replace(TERMS, retries=False))
        assert (only_first_tries.posts, only_first_tries.next_in_s) == ([], float("inf"))

        await pass_time(store, limits.HEAD_START_S)
        await store.commit(batch(post("d1"), post("e1")))
        assert await take(store, limit=1) == ["b1"]
        assert await take(store, retries=False) == ["d1", "e1"]
        assert await take(store) == ["c1"]


@pytest.mark.anyio
async def test_removing_takes_all_of_one_outbox_and_forgetting_all_of_one_session(store):
    await store.posts.register("kept", Scope())
    await fill(store, "a1", "a2", "b1")
    await store.commit(batch(post("a3", "other")))
    await store.posts.ack("o", "b1")
    assert [await store.posts.remove("o") for _ in range(2)] == [True, False]
    assert await store.posts.take("o", TERMS) is None
    await store.posts.register("o", Scope())
    assert [each.outbox for each in await store.posts.of_message("s", "b1")] == ["kept"]
    assert (await take(store), await take(store, "kept")) == ([], ["a1", "b1"])
    await store.commit(Batch(events=notices("s"), forgotten=[Forgotten("s")]))
    assert (await store.posts.of_message("s", "a1"), await take(store, "kept")) == ([], ["a3"])
    assert [each.waiting for each in await store.posts.backlogs()] == [1, 0]


@in_store_time
async def test_a_post_that_waits_is_never_pruned_nor_is_its_attachment(open_it):
    retention = replace(FOREVER, events=1, receipts_s=100, sessions_s=100, attachment_bytes=1)
    file = Attachment(session="s", id="f", name="f.png", media_type="image/png", size=7)
    async with open_it() as store:
        await fill(store, "a1", "b1")
        for key in await take(store):
            await store.posts.give_up(hold(key), "why")
        await store.posts.ack("o", "a1")
        attached = batch(post("c1", event=file), post("c2"))
        await store.commit(replace(attached, attachments={("s", "f"): b"picture"}))
        assert (await store.prune(retention)).posts == 0
        await pass_time(store, 1000 * DAY_S)
        assert (await store.prune(retention)).posts == 2
        assert await store.attachment("s", "f") == b"picture"
        assert await take(store, max_age_s=float("inf")) == ["c1"]
        await store.posts.ack("o", "c1")
        assert await store.prune(retention) == Pruned(attachments=1)


@in_store_time
async def test_order_progress_and_pauses_outlive_the_process(open_it):
    async with open_it() as store:
        await fill(store, "a1", "a2", "b1")
        await take(store)
        await store.posts.advance(hold("a1"), 2)
        await store.posts.put_back(hold("b1"), 500)
    async with open_it() as store:
        if not store.durable:
            assert await store.posts.scopes() == {}
            return
        await pass_time(store, TERMS.lease_s + 1)
        [again] = (await store.posts.take("o", TERMS)).posts
        assert (again.key, again.tries, again.progress) == ("a1", 1, 2)


@pytest.mark.anyio
async def test_large_posts_come_a_page_at_a_time(store):
    await store.posts.register("o", Scope())
    await store.commit(batch(*(post(key, text="x" * (PAGE_BYTES // 2)) for key in "abc")))
    pages = [await take(store), await take(store)]
    assert list(map(len, pages)) == [2, 1]
    for key in "abc":
        assert await store.posts.give_up(hold(key), "no")
    first = await store.posts.given_up("o", 0, 100)
    rest = await store.posts.given_up("o", first[-1].number, 100)
    assert [[each.key for each in page] for page in (first, rest)] == [["a", "b"], ["c"]]


@in_store_time
async def test_holders_that_abandon_a_post_are_counted_until_it_is_a_suspect(open_it):
    async def after_a_lease():
        await pass_time(store, TERMS.lease_s + 1)
        assert await take(store) == ["a1"]
        return await store.posts.abandoned(hold("a1"))

    async with open_it() as store:
        await fill(store, "a1", "a2")
        assert [await after_a_lease() for _ in range(4)] == [0, 1, limits.SUSPECT, limits.SUSPECT]
        assert not await store.posts.set_abandoned(hold("a1", "another"), 0)
        assert await store.posts.set_abandoned(hold("a1"), limits.ON_TRIAL)
        assert await after_a_lease() == limits.ON_TRIAL
        await store.posts.put_back(hold("a1"), 0)
        assert [await after_a_lease() for _ in range(2)] == [0, 1]
        await store.posts.ack("o", "a1")
        assert await take(store) == ["a2"]
        assert await store.posts.abandoned(hold("a2")) == 0
