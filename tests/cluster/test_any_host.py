"""Any host takes any call, whichever owns the session."""

import inspect

import anyio
import msgspec
import pytest

from harness import (
    ConfigError,
    EventsMissed,
    File,
    NotAllowed,
    Quote,
    Role,
    Route,
    StoreError,
    UnknownRequest,
)
from harness.cluster import ownership, wire
from harness.host.session_calls import SessionCalls
from harness.testing import Gate, Say, shell
from tests.cluster.hosts import cluster_on, until
from tests.postgres import run
from tests.watching import HOLD, codex_on, picture, texts

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


@pytest.fixture(params=["direct", "pgbouncer"])
def either_way(request, database, postgres_server):
    if request.param == "direct":
        yield database
    else:
        with postgres_server.pgbouncer(database) as pooled:
            yield pooled


async def busy_pair(cluster, **options):
    """The owner of a session that is in a tool call, and another host."""
    owner, other = await cluster.start(**options), await cluster.start(**options)
    owner.first = await owner.say("start", message_id="first")
    await cluster.hold.reached()
    return owner, other


def test_every_call_on_a_session_can_pass_between_hosts():
    methods = inspect.getmembers(SessionCalls, inspect.iscoroutinefunction)
    methods = [(name, each) for name, each in methods if not name.startswith("_")]
    on_a_session = {each for _, each in methods if "session" in inspect.signature(each).parameters}
    assert on_a_session and on_a_session <= set(wire.CALL_KINDS)
    for function in wire.CALL_KINDS.keys() - {SessionCalls.status}:
        for kind in wire._types(function):
            msgspec.json.Decoder(kind)


async def test_steers_given_to_another_host_enter_the_run_in_order(either_way):
    async with cluster_on(either_way, HOLD) as cluster:
        owner, other = await busy_pair(cluster)
        said, receipts = [f"steer {number}" for number in range(8)], []

        async def say(text):
            receipts.append(await other.say(text))

        async with anyio.create_task_group() as tasks:
            for text in said:
                tasks.start_soon(say, text)
                await anyio.wait_all_tasks_blocked()
        assert (await other.agent.status("s")).owner == owner.name != other.name
        assert (owner.agent.load().runs, other.agent.load().runs) == (1, 0)
        cluster.hold.release()
        assert await other.settled(*receipts) == ["answered"] * 8
        assert {(receipt.via, receipt.reply) for receipt in receipts} == {("steer", "OK")}
        assert texts(cluster.model.prompts[-1]) == ["start", *said]


async def test_one_id_given_to_all_hosts_at_once_runs_once(database):
    async with cluster_on(database) as cluster:
        hosts, receipts = [await cluster.start() for _ in range(3)], []

        async def say(host, session):
            receipts.append(await (await host.say(session, session, message_id="m")).wait())

        async with anyio.create_task_group() as tasks:
            for session in "abcdef":
                for host in hosts:
                    tasks.start_soon(say, host, session)
        assert [receipt.state for receipt in receipts] == ["answered"] * 18
        assert sorted(texts(prompt) for prompt in cluster.model.prompts) == [[s] for s in "abcdef"]


async def test_another_host_edits_cancels_reads_and_stops(database):
    async with cluster_on(database, HOLD) as cluster:
        owner, other = await busy_pair(cluster)
        agent = other.agent
        one, two = [await other.say(text, mode="followup") for text in ("one", "two")]
        assert await agent.edit("s", one.id, "uno") and await agent.cancel("s", two.id)
        assert not await agent.cancel("s", two.id)
        assert await agent.status("s") == await owner.agent.status("s")
        assert [item.text for item in await agent.history("s")] == ["start", "uno", "two"]
        assert "uno" in (await other.say("/status")).reply
        first = await agent.receipt("s", "first")
        report = await agent.stop("s")
        assert (report.was_running, report.cancelled, cluster.tools_ended) == (True, (one.id,), 1)
        assert await other.settled(first, one, two) == ["interrupted", "cancelled", "cancelled"]
        assert (await agent.status("s")).owner is None


async def test_another_host_holds_changes_and_ids_to_their_roles(database):
    options = {"roles": {"lead": Role(steers=["guest"]), "guest": Role()}, "default_role": "lead"}
    async with cluster_on(database, HOLD) as cluster:
        owner, other = await busy_pair(cluster, **options)
        agent, ben = other.agent, {"message_id": "42", "sender": "ben", "role": "guest"}
        bens = await other.say("old", **ben)
        for host in (owner, other):
            anas = await host.say("mine", message_id="42", sender="ana")
            assert (anas.state, anas.code, anas.sender) == ("rejected", "id_conflict", "ana")
            assert (await host.say("old", **ben)).state == bens.state == "queued"
        with pytest.raises(NotAllowed):
            await agent.edit("s", "first", "new", role="guest")
        assert await agent.edit("s", "42", "new", by="ana", role="lead")
        assert await agent.cancel("s", "42", by="cy", role="lead")
        await bens.wait()
        assert (bens.edited_by, bens.reason) == ("ana", "it was withdrawn by cy while it waited")
        assert (await agent.history("s"))[-1].editor_role == "lead"
        cluster.hold.release()


async def test_an_error_and_a_rejection_come_back_as_they_would_from_the_owner(database, tmp_path):
    async with cluster_on(database, HOLD) as cluster:
        owner, other = await busy_pair(cluster)
        with pytest.raises(ConfigError, match="nowhere"):
            await other.agent.configure("s", profile="nowhere")
        with pytest.raises(UnknownRequest):
            await other.agent.approve("s", "none")
        cases = [
            {"text": "\ud800"},
            {"text": " "},
            {"text": "x", "images": [b"junk"]},
            {"text": "x", "files": [File("a", b"")]},
            {"text": "x", "role": "nobody"},
        ]
        for case in cases:
            here, there = await owner.say(**case), await other.say(**case)
            assert (there.state, there.code, there.reason) == ("rejected", here.code, here.reason)
            assert (await owner.agent.receipt("s", there.id)).code == here.code


async def test_images_and_files_are_read_where_they_were_given(database, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    (tmp_path / "a.log").write_text("line")
    async with cluster_on(database, HOLD) as cluster:
        _, other = await busy_pair(cluster, state_dir=tmp_path / "shared")
        receipt = await other.say("look", images=[tmp_path / "a.png"], files=[tmp_path / "a.log"])
        cluster.hold.release()
        assert await other.settled(receipt) == ["answered"]
        [kept] = (tmp_path / "shared").rglob("a.log")
        prompt = str(cluster.model.prompts[-1].body)
        assert kept.read_text() == "line" and str(kept) in prompt and "data:image/png" in prompt


async def test_context_travels_to_the_sessions_owner(database):
    async with cluster_on(database, HOLD) as cluster:
        _, other = await busy_pair(cluster)
        receipt = await other.say("fix this", sender_name="Ben", context=[Quote("E4711")])
        cluster.hold.release()
        assert await other.settled(receipt) == ["answered"]
        text = cluster.model.prompts[-1].user_texts[-1]
        assert text.endswith('> E4711\n[midturn message {"name":"Ben"}]\nfix this')


async def test_a_request_is_settled_from_another_host_under_its_roles(database):
    lead = Role(sandbox="workspace-write", approves=["lead"])
    options = {"roles": {"lead": lead, "guest": Role()}, "default_role": "lead"}
    async with cluster_on(database, shell("touch made")) as cluster:
        made = cluster.model.cwd / "made"
        runtimes = [codex_on(cluster.model, approval_policy="untrusted") for _ in range(2)]
        owner, other = [await cluster.start(runtime, **options) for runtime in runtimes]
        receipt = await owner.say("go")
        request = await other.event("approval.requested")
        with pytest.raises(NotAllowed, match="guest"):
            await other.agent.approve("s", request.request_id, role="guest")
        assert (await other.agent.status("s")).approvals[0].detail == request.detail
        assert not made.exists()
        await other.agent.approve("s", request.request_id, by="ana", role="lead")
        assert (await owner.settled(receipt), made.exists()) == (["answered"], True)
        assert (await owner.event("approval.resolved")).by == "ana"


async def test_every_host_publishes_the_same_events_and_takes_anothers_cursor(either_way):
    async with cluster_on(either_way) as cluster:
        hosts = [await cluster.start(), await cluster.start()]

        async def talk(host, session):
            for number in range(5):
                await (await host.say(str(number), session)).wait()

        async with anyio.create_task_group() as tasks:
            for number in range(6):
                tasks.start_soon(talk, hosts[number % 2], f"s{number}")
        for host in hosts:
            await host.event("run.ended", 30)
        one, two = ([event for event in host.events if event.seq] for host in hosts)
        assert one == two
        assert [event.seq for event in one] == list(range(1, len(one) + 1))

        latest = (await hosts[0].say("/status", "new")).snapshot()
        async with hosts[1].agent.events("new", after=latest.seq) as events:
            await hosts[0].say("/status", "new")
            assert (await anext(events)).seq == latest.seq + 1
        with pytest.raises(EventsMissed):
            async with hosts[1].agent.events(after=10**6):
                pass


async def test_deltas_reach_another_host_while_they_stream_and_before_their_reply(either_way):
    gate = Gate()
    async with cluster_on(either_way, Say("first half, second half", gate=gate)) as cluster:
        owner, other = await cluster.start(), await cluster.start()
        await owner.say("talk")
        await other.event("text.delta")
        gate.release()
        reply = await other.event("reply")
        before = other.events[: other.events.index(reply)]
        assert "".join(event.text for event in before if event.type == "text.delta") == reply.text
        await owner.event("reply")
        assert "".join(event.text for event in owner.all("text.delta")) == reply.text


async def test_a_post_is_taken_on_one_host_and_its_route_goes_on_on_another(database):
    async with cluster_on(database, "one", "two") as cluster:
        first, second = await cluster.start(), await cluster.start()
        async with second.agent.outbox("chat") as posts:
            for _ in range(2):
                await first.settled(await first.say("hello", route=Route(to="room")))
            post = await anext(posts)
            assert (post.text, post.event.seq) == ("one", first.all("reply")[0].seq)
            async with first.agent.outbox("chat") as others:
                await post.ack()
                assert (await anext(others)).text == "two"


async def test_a_conversation_goes_on_where_it_is_called_once_it_was_idle(database, monkeypatch):
    monkeypatch.setattr(ownership, "LINGER_S", 0)
    async with cluster_on(database) as cluster:
        hosts = [await cluster.start(), await cluster.start()]

        async def is_free():
            await cluster.settle()
            return not run(database, "SELECT FROM midturn.owners")

        for number in range(3):
            await hosts[number % 2].settled(await hosts[number % 2].say(str(number)))
            await until(is_free)
        assert texts(cluster.model.prompts[-1]) == ["0", "1", "2"]


async def test_a_fork_takes_its_new_session_from_another_host_unless_that_has_work(database):
    async with cluster_on(database, "OK", HOLD) as cluster:
        first, second = await cluster.start(), await cluster.start()
        await first.settled(await first.say("shared"))
        await second.say("start", "busy")
        await cluster.hold.reached()
        await second.agent.status("copy")
        await second.agent.fork("s", "copy")
        await second.settled(await second.say("more", "copy"))
        assert texts(cluster.model.prompts[-1]) == ["shared", "more"]
        with pytest.raises(ConfigError, match="has a conversation already"):
            await first.agent.fork("s", "busy")


async def test_a_wait_ends_although_its_session_is_forgotten_before_this_host_hears(database):
    async with cluster_on(database, HOLD) as cluster:
        owner, other = await busy_pair(cluster)
        receipt = await other.agent.receipt("s", "first")
        async with other.agent._host.feed.turn:
            await owner.agent.forget("s")
        with pytest.raises(StoreError, match="forgotten"), anyio.fail_after(other.wait_s):
            await receipt.wait()


async def test_a_lane_is_cleared_on_every_host(database):
    async with cluster_on(database, HOLD, HOLD) as cluster:
        hosts = [await cluster.start(), await cluster.start()]
        waiting = []
        for host in hosts:
            await host.say("start", host.name)
            await host.event("tool.started", session=host.name)
            waiting.append(await host.say("later", host.name, mode="followup"))
        assert await hosts[0].agent.clear_lane("main") == 2
        assert await hosts[0].settled(*waiting) == ["rejected", "rejected"]
