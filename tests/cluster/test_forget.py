"""After `forget`, no host has a copy of the session, and no table holds what was said."""

import math

import pytest

from harness import CodexRuntime, ConfigError, File
from harness.cluster import forgetting
from harness.testing import Say
from tests.cluster.hosts import cluster_on
from tests.runtimes.codex.moves import another_home
from tests.searching import files_with, tables_with
from tests.sessions.team import TeamToy
from tests.watching import codex_on, eventually, texts

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


async def say(host, text, session="s", **options):
    assert await host.settled(await host.say(text, session, **options)) == ["answered"]


async def release(host, session="s"):
    """As when the session has been idle for a while."""
    term = host.agent._host._term
    await eventually(lambda: term._ownership.can_release(session))
    term._ownership.release({session: None}, term._tasks)
    await term._ownership.released()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_every_host_deletes_its_copy_and_one_that_was_down_does_when_it_is_back(
    database, tmp_path, caplog
):
    async def start(name):
        runtime = CodexRuntime(home=tmp_path / name / "home", cwd=model.cwd)
        return await cluster.start(runtime, state_dir=tmp_path / name / "state")

    async with cluster_on(database) as cluster:
        model = cluster.model
        for name in ("down", "idle", "owner"):
            (tmp_path / name).mkdir()
            another_home(model, tmp_path / name / "home")
        down = await start("down")
        await say(down, "KEPT", "other")
        model.default = Say("SECRET reply", word_delay_s=0.1)
        await say(down, "SECRET", files=[File("a.txt", b"SECRET")])
        await down.settled(await down.agent.review("s", "SECRET"))
        await down.close()

        idle, owner = await start("idle"), await start("owner")
        async with owner.agent.outbox("chat"):
            await say(idle, "SECRET", files=[File("b.txt", b"SECRET")])
            # A fork that it cannot delete makes the next arrival here take another thread id.
            thread = (await idle.agent.status("s")).thread
            fork = await idle.agent.runtime.request("thread/fork", {"threadId": thread})
            for host, next_host in ((idle, owner), (owner, idle), (idle, owner)):
                await release(host)
                await say(next_host, "SECRET")
            assert (await idle.agent.status("s")).thread != thread
            await idle.agent.runtime.request("thread/delete", {"threadId": fork["thread"]["id"]})
            assert await idle.agent.history("s")
            assert {"deltas", "posts", "transcripts"} < set(tables_with("SECRET", database))
            await idle.agent.forget("s")
            assert tables_with("SECRET", database) == []
        assert files_with("SECRET", tmp_path / "idle", tmp_path / "owner") == []

        model.default = "OK"
        await say(owner, "AGAIN", files=[File("c.txt", b"NEW FILE")])
        await owner.close()
        await idle.close()
        assert files_with("SECRET", tmp_path / "down")
        caplog.set_level("INFO", "midturn")
        caplog.clear()
        down, owner = await start("down"), await start("owner")
        await eventually(lambda: caplog.text.count("has no copy left") == 2)
        assert files_with("SECRET", tmp_path) == []
        await down.agent.forget("nobody")  # Both have then dealt with all that came before.
        assert files_with("NEW FILE", tmp_path / "owner" / "state")
        for session, text in (("other", "KEPT"), ("s", "AGAIN")):
            await say(down, "next", session)
            assert texts(model.prompts[-1])[0].startswith(text)


class Local(TeamToy):
    has_local_files = True
    failures = 0

    async def delete_threads(self, threads):
        if self.failures:
            self.failures -= 1
            raise ConfigError("it is busy")
        await super().delete_threads(threads)


async def test_a_host_that_fails_to_delete_tries_again(database, monkeypatch, caplog):
    monkeypatch.setattr(forgetting, "_RETRY_S", 0)
    first, second = Local(), Local()
    second.failures = 1
    async with cluster_on(database) as cluster:
        owner, _ = await cluster.start(first), await cluster.start(second)
        await say(owner, "Hi")
        await owner.agent.forget("s")
        await eventually(lambda: second.deleted)
    assert set(first.deleted) == set(second.deleted) == {"thread of s"}
    assert "is left, and is tried again: it is busy" in caplog.text


async def test_a_thread_that_is_in_use_again_is_not_deleted_by_a_host_that_joins(database):
    async with cluster_on(database) as cluster:
        first = await cluster.start(Local())
        for session in ("s", "gone"):
            await say(first, "Hi", session)
            await first.agent.forget(session)
        await say(first, "Hi")
        await cluster.start(later := Local())
        assert await eventually(lambda: later.deleted) == ["thread of gone"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_thread_that_another_hosts_codex_holds_in_a_shared_home_is_deleted(database):
    async with cluster_on(database) as cluster:
        first, second = [await cluster.start(codex_on(cluster.model)) for _ in range(2)]
        await say(first, "SECRET")
        await release(first)
        await second.agent.forget("s")
        assert files_with("SECRET", cluster.model.home) == []


async def test_a_host_that_tries_again_spares_a_thread_that_is_in_use_again(database, monkeypatch):
    monkeypatch.setattr(forgetting, "_RETRY_S", 0)
    monkeypatch.setattr(forgetting, "_POLL_S", 0.05)
    first, second = Local(), Local()
    async with cluster_on(database) as cluster:
        owner = await cluster.start(first)
        for session in ("s", "gone"):
            await say(owner, "Hi", session)
        second.failures = math.inf
        await cluster.start(second)
        for session in ("s", "gone"):
            await owner.agent.forget(session)
        await say(owner, "Hi")
        second.failures = 1  # The try that is under way may have begun before.
        assert await eventually(lambda: second.deleted) == ["thread of gone"]
