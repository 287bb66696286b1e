"""A session on the real Codex whose host, a process of its own, is killed, drained or frozen."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from harness import CodexRuntime
from harness.testing import Gate, Pause, Say, shell
from tests.cluster.codex_host import host_process
from tests.cluster.hosts import cluster_on, until
from tests.cluster.test_failover import SHORT, expire, outcomes
from tests.postgres import run
from tests.runtimes.codex.agents import complete_goal
from tests.runtimes.codex.moves import another_home
from tests.runtimes.remote.network import TOKEN, Server
from tests.watching import HOLD, codex_children, eventually, processes, texts

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
ESCALATE = shell("echo once >> made", sandbox_permissions="require_escalated", justification="Why")


class Pair:
    """`first` is a process, and owns the session `s`. `second` is in this one."""

    async def receipts(self, *texts):
        return [await self.second.agent.receipt("s", text) for text in texts]

    async def answered(self, text):
        assert await self.second.settled(*await self.receipts(text)) == ["answered"]

    async def reach(self, text, state):
        await self.second.event("receipt", id=text, state=state)

    async def kill(self):
        await self.first.kill()
        expire(self.database, self.first)

    async def follows(self):
        """Wait until the second host has taken the turn over, which a steer then proves."""
        await until(self.recovers)
        steer = await self.second.say("steer")
        await self.second.reach(steer, "sent")
        return steer

    async def recovers(self):
        return self.second.agent.load().runs

    async def thaw(self):
        """Returns what the first host did until it had answered in a session of its own."""
        before = len(self.first.told)
        self.first.thaw()
        await self.first.say("back", "other")
        await self.second.event("receipt", id="back", state="answered")
        return self.first.told[before:]


@pytest.fixture
def hosts(database, tmp_path, anyio_backend):
    @asynccontextmanager
    async def start(place, *script, **options):
        async with AsyncExitStack() as stack:
            pair, enter = Pair(), stack.enter_async_context
            cluster = pair.cluster = await enter(cluster_on(database, *script))
            pair.database, pair.model = database, cluster.model
            usual = {"cwd": pair.model.cwd, "sandbox": "workspace-write"}
            usual["approval_policy"] = "on-request"
            if place == "remote":
                pair.server = await enter(Server(pair.model))
                codexes = [usual | {"url": pair.server.url, "token": TOKEN}] * 2
            else:
                homes = [another_home(pair.model, tmp_path / name) for name in "ab"]
                codexes = [usual | {"home": home} for home in homes]
            options = {"store": database, "lease_s": 600} | options
            pair.first = await enter(host_process(anyio_backend, codexes[0], **options))
            pair.second = await cluster.start(CodexRuntime(**codexes[1]), lease_s=60)
            stack.push_async_callback(cluster.close)
            yield pair

    return start


def answers(prompt):
    return [item["content"][0]["text"] for item in prompt.input if item.get("role") == "assistant"]


def replies(host):
    return [event.text for event in host.all("reply", session="s")]


async def posted(host, posts):
    """The session's posts, up to the response to a last command."""
    await host.say("/status")
    found = []
    async for post in posts:
        await post.ack()
        if post.kind == "response":
            return found
        if post.session == "s":
            found.append(post.text if post.kind == "reply" else post.kind)
    return None


def is_gone(pid):
    return pid not in processes(lambda *_: True)


# Each host has a Codex and a home of its own


async def test_after_a_kill_the_conversation_is_whole_on_the_other_host(hosts):
    script = shell("echo 4711"), "Noted.", shell("echo 0815"), Pause()
    async with hosts("local", *script) as h:
        await h.first.say("one")
        await h.answered("one")
        await h.first.say("two")
        await h.model.prompt(3)
        await h.second.event("tool.ended", 2)
        await h.first.say("steer")
        await h.first.say("later", mode="followup")
        await h.reach("steer", "sent")
        [codex] = codex_children(h.first.pid)
        await h.kill()
        two, steer, later = await h.receipts("two", "steer", "later")
        assert await h.second.settled(two, steer, later) == ["failed", "answered", "answered"]
        prompt = h.model.prompts[-1]
        assert (texts(prompt), answers(prompt)[0]) == (["one", "two", "steer", "later"], "Noted.")
        assert "4711" in prompt.tool_results[0] and two.code == "runtime_lost"
        assert not h.second.all("notice", code="context_lost")
        await eventually(lambda: is_gone(codex))


async def test_a_draining_host_finishes_its_run_and_the_other_goes_on_from_there(hosts):
    gate = Gate()
    async with hosts("local", shell("echo 4711"), [gate, "Noted."], "Next.") as h:
        await h.first.say("one")
        await gate.reached()
        await h.first.say("two", mode="followup")
        await h.first.drain()
        await eventually(lambda: not_accepting(h))
        gate.release()
        await h.answered("two")
        await h.first.exited()
        prompt = h.model.prompts[-1]
        assert (texts(prompt), answers(prompt)) == (["one", "two"], ["Noted."])
        assert "4711" in prompt.tool_results[0] and replies(h.second) == ["Noted.", "Next."]
        assert [frame.get("method") for frame in h.first.all("frame")].count("turn/start") == 1


def not_accepting(h):
    others = h.second.agent._host._term.lease.membership.others
    return others and not any(room.accepting for room in others.values())


async def test_a_thawed_hosts_own_turn_leaves_no_trace_in_the_session(hosts):
    gate = Gate()
    script = [shell("true"), [gate, shell("touch unseen")], "Next."]
    async with hosts("local", *script, **SHORT) as h, h.second.agent.outbox("chat") as posts:
        await h.first.say("one")
        await gate.reached()
        await h.reach("one", "seen")
        await h.first.say("two", mode="followup")
        [codex], thread = codex_children(h.first.pid), h.model.prompts[0].thread
        h.first.freeze()
        await h.answered("two")
        assert is_gone(codex)
        gate.release()
        await h.second.event("run.ended", 2)
        stored = stored_of(h)

        assert_silent(await h.thaw(), thread)
        assert stored_of(h) == stored
        assert await posted(h.second, posts) == ["unanswered", "Next."]

        await h.cluster.close()
        await h.first.say("three")
        prompt = await h.model.prompt(4)
        assert (texts(prompt), answers(prompt)) == (["one", "two", "three"], ["Next."])
        assert "unseen" not in str(prompt.input) and not (h.model.cwd / "unseen").exists()


def stored_of(h):
    tables = "events", "messages", "transcripts"
    return [
        sorted(run(h.database, f"SELECT t::text FROM midturn.{table} t WHERE session = 's'"))
        for table in tables
    ]


def assert_silent(told, thread):
    """It has called no tool, answered no request of Codex's, and never named the thread."""
    frames = [value for kind, value in told if kind == "frame"]
    assert "turn/start" in [frame.get("method") for frame in frames]
    assert [frame for frame in frames if thread in str(frame) or "method" not in frame] == []
    assert "tool" not in dict(told)


# The hosts share a remote Codex


async def test_the_turn_outlives_its_host_and_the_next_owner_steers_it_and_replies_once(hosts):
    gate = Gate()
    async with (
        hosts("remote", shell("echo 4711"), [gate, shell("true")], "Once.") as h,
        h.second.agent.outbox("chat") as posts,
    ):
        await h.first.say("one")
        await gate.reached()
        await h.reach("one", "seen")
        await h.kill()
        steer = await h.follows()
        gate.release()
        [one] = await h.receipts("one")
        assert await h.second.settled(one, steer) == ["answered", "answered"]
        assert (one.reply, one.redelivered, outcomes(h.second, one)) == (
            "Once.",
            False,
            ["answered"],
        )
        assert texts(h.model.prompts[-1]) == ["one", "steer"]
        assert await posted(h.second, posts) == ["Once."]


async def test_a_turn_that_ends_between_two_owners_is_replied_to_once(hosts):
    gate = Gate()
    async with hosts("remote", [gate, "Once."]) as h, h.second.agent.outbox("chat") as posts:
        await h.first.say("one")
        await gate.reached()
        await h.first.kill()
        gate.release()
        await h.server.wait_for(h.model.prompts[0].thread, "idle")
        expire(h.database, h.first)
        await h.answered("one")
        assert (await posted(h.second, posts), len(h.model.prompts)) == (["Once."], 1)


async def test_a_reply_that_the_killed_host_had_posted_is_not_posted_again(hosts):
    gate = Gate()
    async with (
        hosts("remote", [Say("Once.", phase="final_answer"), gate]) as h,
        h.second.agent.outbox("chat") as posts,
    ):
        await h.first.say("one")
        await h.second.event("reply")
        await h.kill()
        await until(h.recovers)
        gate.release()
        await h.answered("one")
        assert await posted(h.second, posts) == replies(h.second) == ["Once."]


async def test_a_second_answer_between_two_owners_is_posted_and_the_first_is_not_again(hosts):
    gate = Gate()
    script = [Say("First.", phase="final_answer"), gate, Say("Second.", phase="final_answer")]
    async with hosts("remote", script) as h, h.second.agent.outbox("chat") as posts:
        await h.first.say("one")
        await h.second.event("reply")
        await h.first.kill()
        gate.release()
        await h.server.wait_for(h.model.prompts[0].thread, "idle")
        expire(h.database, h.first)
        await h.answered("one")
        assert await posted(h.second, posts) == ["First.", "Second."]


async def test_a_goals_turns_between_two_owners_each_give_one_reply(hosts):
    gate = Gate()
    script = "One.", [gate, "Two."], complete_goal, "Done."
    async with hosts("remote", *script) as h:
        await h.first.say("/goal Paint the shed")
        await h.second.event("reply")
        await gate.reached()
        await h.first.kill()
        gate.release()
        await h.server.wait_for((await h.model.prompt(3)).thread, "idle")
        expire(h.database, h.first)
        await h.second.event("reply", text="Done.")
        assert replies(h.second) == ["One.", "Two.", "Done."]


@pytest.mark.parametrize("asking", [ESCALATE, HOLD], ids=["approval", "tool"])
async def test_a_thawed_host_leaves_the_turn_and_its_requests_to_the_next_owner(hosts, asking):
    gate = Gate()
    script = shell("true"), [gate, asking], "OK", "Once."
    async with hosts("remote", *script, **SHORT) as h, h.second.agent.outbox("chat") as posts:
        await h.first.say("one")
        await gate.reached()
        await h.reach("one", "seen")
        thread = h.model.prompts[0].thread
        h.first.freeze()
        gate.release()
        if asking is HOLD:
            await h.cluster.hold.reached()
        else:
            request = await h.second.event("approval.requested")
        await h.second.agent.history("s")
        stored = stored_of(h)

        assert_silent(await h.thaw(), thread)
        assert stored_of(h) == stored
        h.cluster.hold.release()
        if asking is ESCALATE:
            await h.second.agent.approve("s", request.request_id)
        await h.answered("one")
        assert [post for post in await posted(h.second, posts) if post != "request"] == ["Once."]
        if asking is HOLD:
            assert h.model.prompts[-1].tool_results[-1] == "held"
        else:
            assert (h.model.cwd / "made").read_text() == "once\n"
