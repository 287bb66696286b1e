"""What a consumer of `agent.outbox` is handed, and when."""

import resource
import time

import anyio
import pytest
from msgspec.structs import replace

from harness import ConfigError, Harness, QueueSettings, Route
from harness.store import posts as limits
from protocol.tasks import background
from tests.outbox.consuming import (
    DAY_S,
    A,
    B,
    ask,
    draw,
    everything,
    fates,
    gathering,
    nothing_comes,
)
from tests.sessions.toy import Toy, Valve, until_stopped
from tests.watching import eventually, virtual_time

POSTED = [("posted", None)]


def harness(**options):
    plays = {"ask": ask, "draw": draw, "hang": until_stopped}
    toy = Toy(gather=gathering(), fail=gathering(fails=True), **plays)
    return Harness(toy, queue=QueueSettings(debounce_ms=0), drain_s=0, **options)


async def say(agent, id, route=A, text="hi"):
    await (await agent.submit("s", text, route=route, message_id=id)).wait()


async def register(agent):
    async with agent.outbox("chat"):
        pass


@virtual_time
@pytest.mark.parametrize(
    ("play", "kind", "text"),
    [("gather", "reply", "All done."), ("fail", "unanswered", "Failed: the model broke.")],
)
async def test_three_messages_of_one_route_get_one_post(play, kind, text):
    async with harness() as agent, agent.outbox("chat") as posts:
        for id in (play, "2", "3"):
            await agent.submit("s", id, route=replace(A, reply_to=id), message_id=id)
            await anyio.sleep(0.1)
        [post] = await everything(posts)
        assert (post.kind, post.text, post.messages) == (kind, text, (play, "2", "3"))
        assert post.route == replace(A, reply_to="3")
        assert await fates(agent, "2") == POSTED


@virtual_time
async def test_a_chat_is_told_of_files_responses_and_refusals_in_order():
    async with harness() as agent, agent.outbox("chat") as posts:
        for text in ("draw", "/status", " "):
            await say(agent, text, text=text)
        file, *rest = await everything(posts)
        assert await agent.attachment("s", file.event.id) == b"picture"
        assert [post.kind for post in rest] == ["reply", "response", "unanswered"]


@virtual_time
@pytest.mark.parametrize(("route", "told"), [(A, ["response"]), (B, ["response", "unanswered"])])
async def test_a_stopped_message_is_given_a_reason_unless_its_own_chat_stopped_it(route, told):
    async with harness() as agent, agent.outbox("chat") as posts:
        await agent.submit("s", "hang", route=A)
        await anyio.sleep(1)
        await agent.submit("s", "/stop", route=route)
        assert sorted(post.kind for post in await everything(posts)) == told


@virtual_time
async def test_a_post_that_is_given_up_frees_its_route_says_why_and_can_be_sent_again():
    async with harness() as agent, agent.outbox("chat") as posts:
        await say(agent, "1")
        await say(agent, "2")
        assert await (await anext(posts)).give_up("400 Bad Request")
        assert [post.messages for post in await everything(posts)] == [("2",)]
        assert await fates(agent, "1") == [("given_up", "400 Bad Request")]
        [lost] = await agent.outboxes.given_up("chat")
        await agent.outboxes.resend("chat", lost.key)
        assert [post.key for post in await everything(posts)] == [lost.key]
        assert await fates(agent, "1") == POSTED


@virtual_time
async def test_a_retry_comes_when_it_is_due_and_holds_up_its_own_route_alone():
    async with harness() as agent, agent.outbox("chat") as posts:
        await say(agent, "1")
        await (await anext(posts)).retry(100)
        due = anyio.current_time() + 100
        await say(agent, "2")
        await say(agent, "3", B)
        assert [post.messages for post in await everything(posts)] == [("3",)]
        again = await anext(posts)
        assert (again.messages, again.tries) == (("1",), 1)
        assert anyio.current_time() == pytest.approx(due, abs=0.01)


@virtual_time
async def test_a_stuck_consumers_post_goes_to_another_and_a_leaving_ones_does_at_once():
    async with harness() as agent, agent.outbox("chat", lease_s=20) as posts:
        await say(agent, "1")
        stuck = await anext(posts)
        async with agent.outbox("chat") as others:
            assert await nothing_comes(others, 19)
            assert (await anext(others)).key == stuck.key
            assert not await stuck.advance(1) and not await stuck.give_up("late")
        with anyio.fail_after(1):
            assert (await anext(posts)).tries == 2


@virtual_time
async def test_no_more_than_limit_are_out():
    async with harness() as agent, agent.outbox("chat", limit=1) as posts:
        await say(agent, "1")
        await say(agent, "2", B)
        first = await anext(posts)
        assert await nothing_comes(posts)
        await first.ack()
        assert (await anext(posts)).key != first.key


async def hang_on_all_but_b(posts, delivered):
    """As a gateway does whose calls have no timeout: a hung post is out until its lease ends."""
    async for post in posts:
        if post.route == B:
            delivered.append(anyio.current_time())
            await post.ack()


async def delays_of_b(agent, posts, hung_routes, after_s):
    delivered, sent = [], []
    async with background() as tasks:
        for number in range(hung_routes):
            await say(agent, f"hung {number}", Route(to=str(number)))
        tasks.start_soon(hang_on_all_but_b, posts, delivered)
        for number in range(5):
            await anyio.sleep(after_s)
            sent.append(anyio.current_time())
            await say(agent, f"healthy {number}", B)
        await anyio.sleep(200)
    return [round(end - start) for start, end in zip(sent, delivered, strict=True)]


@pytest.fixture
def few_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@virtual_time
async def test_by_default_hung_routes_do_not_delay_a_healthy_one(few_open_files):
    async with harness() as agent, agent.outbox("chat") as posts:
        assert await delays_of_b(agent, posts, 200, after_s=15) == [0] * 5


@virtual_time
async def test_a_few_posts_leave_the_limit_of_open_files_alone(few_open_files):
    async with harness() as agent, agent.outbox("chat") as posts:
        await delays_of_b(agent, posts, 3, after_s=1)
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024


@virtual_time
async def test_routes_that_have_hung_before_leave_half_of_a_limit_to_the_others():
    async with harness() as agent, agent.outbox("chat", limit=4, lease_s=10) as posts:
        assert await delays_of_b(agent, posts, 20, after_s=103) == [0] * 5
        tries = [(await agent.posts("s", f"hung {number}"))[0].tries for number in range(20)]
    assert min(tries) >= 5


@virtual_time
async def test_posts_given_up_at_a_bound_or_for_their_age_are_logged_once_a_minute(
    monkeypatch, caplog
):
    monkeypatch.setattr(limits, "MAX_WAITING_IN_LINE", 1)
    async with harness() as agent:
        await register(agent)
        for number in range(51):
            await say(agent, str(number))
            await anyio.sleep(1)
        await anyio.sleep(100)
        async with agent.outbox("chat", max_age_s=10) as posts:
            assert await nothing_comes(posts)
    full = "outbox chat gave up %d post(s): too many posts were waiting for its route"
    too_old = "outbox chat gave up 1 post(s): it had waited too long"
    assert caplog.messages in ([full % first, full % (50 - first), too_old] for first in (1, 2))


@pytest.mark.anyio
@pytest.mark.postgres
async def test_a_host_of_several_logs_what_is_given_up_at_a_bound(database, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_WAITING", 1)
    monkeypatch.setattr("harness.outbox.outboxes._LOOK_EVERY_S", 0)
    async with harness(store=database) as agent:
        await register(agent)
        for id in "12":
            await say(agent, id)
        await eventually(lambda: "gave up 1 post(s): the outbox was full" in caplog.text)


@pytest.mark.anyio
async def test_a_consumer_that_is_down_at_the_start_misses_nothing(tmp_path):
    async with harness(state_dir=tmp_path) as agent:
        await say(agent, "before its first use")
        await register(agent)
    async with harness(state_dir=tmp_path) as agent:
        await say(agent, "while it is down")
    async with harness(state_dir=tmp_path) as agent, agent.outbox("chat") as posts:
        assert (await anext(posts)).messages == ("while it is down",)


@pytest.mark.anyio
async def test_a_reply_is_not_posted_after_a_week_in_which_all_was_down(tmp_path, monkeypatch):
    async with harness(state_dir=tmp_path) as agent:
        await register(agent)
        await say(agent, "old")
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 7 * DAY_S)
    async with harness(state_dir=tmp_path) as agent, agent.outbox("chat") as posts:
        await say(agent, "new")
        assert (await anext(posts)).messages == ("new",)
        assert await fates(agent, "old") == [("given_up", limits.TOO_OLD)]


@virtual_time
async def test_a_request_that_expires_during_an_outage_is_not_posted():
    async with harness() as agent:
        async with agent.outbox("chat") as posts:
            receipt = await agent.submit("s", "ask", route=A)
            request = await anext(posts)
            assert f"/approve {request.event.request_id}" in request.text
        await receipt.wait()
        assert (await agent.outboxes.resend("chat", request.key)).state == "given_up"
        async with agent.outbox("chat") as posts:
            assert [post.text for post in await everything(posts)] == ["expired"]


@virtual_time
async def test_a_post_outlives_its_events_and_its_receipt():
    async with harness() as agent:
        await register(agent)
        await say(agent, "old", text="draw")
        await anyio.sleep(400 * DAY_S)
        await agent.submit("other", "/status", route=B)
        await anyio.sleep(1)
        assert await agent.receipt("s", "old") is None
        async with agent.outbox("chat", max_age_s=float("inf")) as posts:
            file, reply = [post for post in await everything(posts) if post.session == "s"]
        assert (await agent.attachment("s", file.event.id), reply.text) == (b"picture", "Drawn.")


@virtual_time
async def test_a_full_outbox_holds_up_no_message_and_no_other_outbox(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING", 2)
    async with harness() as agent, agent.outbox("read") as posts:
        await register(agent)
        for id in "123":
            await say(agent, id)
            assert [post.messages for post in await everything(posts)] == [(id,)]
        assert await fates(agent, "3") == [("given_up", limits.OUTBOX_FULL), *POSTED]
        counts = [(each.waiting, each.given_up) for each in await agent.outboxes.backlogs()]
        assert counts == [(2, 1), (0, 0)]


@virtual_time
async def test_nothing_is_handed_out_before_it_is_stored(monkeypatch):
    valve = Valve(monkeypatch, "harness.store.sqlite.store.SqliteStore.commit")
    async with harness() as agent, agent.outbox("chat") as posts:
        await agent.submit("s", "gather")
        await anyio.sleep(0.5)
        valve.shut()
        assert await nothing_comes(posts)
        valve.open()
        assert (await anext(posts)).text == "All done."


@virtual_time
async def test_removing_a_name_or_closing_the_harness_ends_its_consumers(caplog):
    async def consume(name, task_status):
        async with agent.outbox(name) as posts:
            task_status.started()
            async for _ in posts:
                pass
        ended.append(name)

    ended = []
    async with anyio.create_task_group() as tasks, harness() as agent:
        for name in ("kept", "removed"):
            await tasks.start(consume, name)
        await say(agent, "1")
        assert await agent.outboxes.remove("removed")
        await anyio.sleep(1)
        assert ended == ["removed"]
        assert [each.outbox for each in await agent.posts("s", "1")] == ["kept"]
    assert ended == ["removed", "kept"]
    assert caplog.messages == ["outbox removed was removed, so its consumer stops"]


@virtual_time
@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"name": "a b"}, "name has up to"),
        ({"lease_s": float("nan")}, "lease_s must be"),
        ({"limit": 0}, "limit must be"),
        ({"prefix": None}, "prefix must be"),
        ({"channel": "other"}, "first used with another channel"),
    ],
)
async def test_a_wrong_argument_is_named(wrong, error):
    async with harness() as agent:
        await register(agent)
        with pytest.raises(ConfigError, match=error):
            async with agent.outbox(**{"name": "chat"} | wrong):
                pass
