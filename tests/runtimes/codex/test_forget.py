"""After `forget`, no file in the state directory or in Codex's home holds what was said."""

import asyncio
import signal
import sqlite3
import sys
from contextlib import closing

import anyio
import pytest

from harness import CodexRuntime, ConfigError
from harness.runtimes.codex import deleting, rollouts, servers
from harness.testing import Fail, Gate, ScriptedModel, shell
from protocol import CodexClient
from tests.runtimes.codex.agents import GENERATIONS, family, spawn, status_when
from tests.runtimes.remote.network import TOKEN, Server
from tests.searching import files_with
from tests.watching import codex_on, eventually, picture, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

KILLED_WHILE_FORKING = """
import os, signal, sys, anyio
from harness import CodexRuntime, Harness
from protocol import CodexClient

home, cwd, state_dir = sys.argv[1:]
request, asked = CodexClient.request, set()

async def die_at_the_reply(client, method, *arguments, **options):
    reply = await request(client, method, *arguments, **options)
    asked.add(method)
    if method == "thread/unsubscribe" and "thread/fork" in asked:
        os.kill(os.getpid(), signal.SIGKILL)
    return reply

async def main():
    runtime = CodexRuntime(binary=os.environ.get("MIDTURN_TEST_CODEX"), home=home, cwd=cwd)
    async with Harness(runtime, state_dir=state_dir) as agent:
        await agent.fork("s", "copy")

CodexClient.request = die_at_the_reply
anyio.run(main)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def say(r, text, session="s"):
    receipt = await r.say(text, session)
    assert await r.settled(receipt) == ["answered"]
    return receipt


async def heard(r, model, session):
    """What the session's next prompt holds before its own message."""
    await say(r, "next", session)
    assert not r.all("notice", code="context_lost", session=session)
    return [text for text in texts(model.prompts[-1]) if text != "next"]


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_reviews_subagents_goals_and_earlier_threads_go_too(tmp_path, generation):
    async with (
        ScriptedModel() as model,
        watching(GENERATIONS[generation](model), state_dir=tmp_path) as r,
    ):
        await say(r, "KEPT", "other")
        await r.settled(await r.agent.review("other", "KEPT-REVIEW"))
        model.default = family([shell("echo SECRET"), spawn(generation), "SECRET"], ["SECRET"])
        await say(r, "SECRET")
        await eventually(lambda: len(files_with("SECRET", model.home / "sessions")) == 2)
        await status_when(r, lambda status: not status.subagents)
        model.default = "SECRET"
        await r.settled(await r.agent.review("s", "SECRET"))
        await r.say("/new")
        await r.say("/goal SECRET")
        await eventually(lambda: len(files_with("SECRET", model.home / "sessions")) == 4)
        await r.agent.forget("s")
        assert files_with("SECRET", tmp_path, model.home) == []
        assert len(files_with("KEPT-REVIEW", model.home / "sessions")) == 2
        assert (await heard(r, model, "other"))[0] == "KEPT"


async def test_a_source_keeps_only_what_its_forks_read_and_for_only_as_long(tmp_path):
    async with ScriptedModel(default="OK") as model:
        places = tmp_path, model.home
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await say(r, "FIRST-SECRET")
            second = await say(r, "SECOND-SECRET")
            await r.agent.fork("s", "early", before=second.id)
            await r.agent.fork("s", "late")
            await say(r, "OWN-SECRET", "late")
            await r.agent.fork("late", "indirect", before=second.id)
            await say(r, "LATER-SECRET")
            gate = Gate()
            model.default = [gate, "OK"]
            running = await r.say("running", "late")
            await gate.reached()
            await r.agent.forget("s")
            assert files_with("LATER-SECRET", *places) == []
            model.default = "OK"
            gate.release()
            assert await r.settled(running) == ["answered"]
            await r.agent.fork("late", "again", before=second.id)
            assert await heard(r, model, "again") == ["FIRST-SECRET"]
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            assert await heard(r, model, "late") == [
                "FIRST-SECRET",
                "SECOND-SECRET",
                "OWN-SECRET",
                "running",
            ]
            await r.agent.forget("late")
            assert files_with("SECOND-SECRET", *places) == files_with("OWN-SECRET", *places) == []
            for session in ("early", "again", "indirect"):
                assert await heard(r, model, session) == ["FIRST-SECRET"]
                await r.agent.forget(session)
            assert files_with("FIRST-SECRET", *places) == []
            assert not list(model.home.rglob("rollout-*"))


async def test_a_source_with_several_files_is_cut_down_in_each(tmp_path):
    async with ScriptedModel("OK", Fail(400), default="OK") as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await say(r, "one")
            assert await r.settled(await r.say("REFUSED", images=[picture()])) == ["rejected"]
            await say(r, "two")
            assert len(list(model.home.rglob("rollout-*"))) > 1
            await r.agent.fork("s", "copy")
            await say(r, "LATER-SECRET")
            await r.agent.forget("s")
            assert files_with("LATER-SECRET", model.home) == files_with("REFUSED", model.home) == []
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            assert await heard(r, model, "copy") == ["one", "two"]
            await r.agent.forget("copy")
            assert not list(model.home.rglob("rollout-*"))


async def test_a_forget_that_is_cut_short_leaves_the_fork_whole_and_can_be_repeated(monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    async with ScriptedModel(default="OK") as model, watching(codex_on(model)) as r:
        await say(r, "one")
        await r.agent.fork("s", "copy")
        await say(r, "LATER-SECRET")
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match="no space left"):
            patch.setattr(rollouts, "point_at", fail)
            await r.agent.forget("s")
        assert await heard(r, model, "copy") == ["one"]
        await r.agent.forget("s")
        assert files_with("LATER-SECRET", model.home) == []
        await r.agent.forget("copy")
        assert not list(model.home.rglob("rollout-*"))


async def test_a_database_too_large_to_rewrite_loses_its_free_pages_and_the_rest_at_the_next_start(
    monkeypatch, caplog
):
    monkeypatch.setattr(deleting, "_MAX_REWRITTEN_BYTES", 0)
    async with ScriptedModel(default="OK") as model:
        async with watching(codex_on(model)) as r:
            await say(r, "KEPT", "other")
            await say(r, "SECRET")
            await say(r, "SECRET " * 50_000)
            await r.agent.forget("s")
            left = [path.read_bytes().count(b"SECRET") for path in files_with("SECRET", model.home)]
        assert sum(left) < 5000 and "deleted text may remain in" in caplog.text
        async with watching(codex_on(model)):
            assert files_with("SECRET", model.home) == []


async def test_of_many_threads_those_that_the_home_has_are_deleted_with_half_written_files():
    async with ScriptedModel(default="OK") as model, watching(codex_on(model)) as r:
        await say(r, "SECRET")
        threads = [rollouts.new_thread_id() for _ in range(200)]
        (model.home / "sessions" / f".arriving-{threads[0]}-abc").write_text("SECRET")
        await r.agent.runtime.delete_threads([*threads, (await r.agent.status("s")).thread])
        assert files_with("SECRET", model.home) == []


async def test_a_remote_codex_deletes_reviews_and_a_source_with_its_last_fork():
    async with ScriptedModel(default="OK") as model, Server(model) as server:
        async with watching(CodexRuntime(url=server.url, token=TOKEN, cwd=model.cwd)) as r:
            await say(r, "one")
            await r.agent.fork("s", "copy")
            await r.settled(await r.agent.review("s", "Look."))
            await r.agent.forget("s")
            assert len(list(model.home.rglob("rollout-*"))) == 2
            assert await heard(r, model, "copy") == ["one"]
            await r.agent.forget("copy")
        assert not list(model.home.rglob("rollout-*"))


@pytest.mark.parametrize(
    ("step", "then"), [("_wipe_databases", "repeated"), ("find_thread", "restarted")]
)
async def test_a_forget_that_fails_once_the_thread_is_gone_is_finished_later(
    tmp_path, monkeypatch, step, then
):
    real = getattr(deleting, step)

    def fail_once_it_is_gone(*arguments):
        if not list(model.home.rglob(f"rollout-*{thread}*")):
            raise OSError("cut short")
        return real(*arguments)

    async with ScriptedModel(default="OK") as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await say(r, "SECRET")
            await r.agent.fork("s", "copy")
            await r.agent.forget("s")
            await say(r, "SECRET", "copy")
            thread = (await r.agent.status("copy")).thread
            with monkeypatch.context() as patch, pytest.raises(ConfigError, match="cut short"):
                patch.setattr(deleting, step, fail_once_it_is_gone)
                await r.agent.forget("copy")
            if then == "repeated":
                await r.agent.forget("copy")
                assert files_with("SECRET", model.home) == []
        async with watching(codex_on(model), state_dir=tmp_path):
            assert files_with("SECRET", model.home) == []


@pytest.mark.parametrize("at", ["thread/fork", "thread/unsubscribe"])
async def test_a_fork_whose_caller_gives_up_leaves_no_copy_that_nobody_names(monkeypatch, at):
    request = CodexClient.request

    async def give_up_before_the_reply(client, method, *arguments, **options):
        reply = await request(client, method, *arguments, **options)
        if method == at:
            forking.cancel()
            await anyio.lowlevel.checkpoint()
        return reply

    async with ScriptedModel(default="OK") as model, watching(codex_on(model)) as r:
        await say(r, "SECRET")
        with monkeypatch.context() as patch:
            patch.setattr(CodexClient, "request", give_up_before_the_reply)
            forking = asyncio.create_task(r.agent.fork("s", "copy"))
            await asyncio.wait([forking])
        assert forking.cancelled()
        await r.agent.forget("s")
        assert files_with("SECRET", model.home) == []


async def test_what_a_recording_leaves_is_deleted_when_it_ends_and_the_cassette_plays(tmp_path):
    async def talk(r):
        await say(r, "one")
        await r.agent.fork("s", "copy")
        await say(r, "SECRET")
        await r.settled(await r.agent.review("s", "SECRET"))
        await r.agent.forget("s")

    cassette = tmp_path / "cassette.jsonl"
    async with ScriptedModel(default="OK") as model:
        async with watching(codex_on(model, record=cassette), state_dir=tmp_path / "state") as r:
            await talk(r)
        assert files_with("SECRET", model.home) == []
        async with watching(codex_on(model), state_dir=tmp_path / "state") as r:
            assert await heard(r, model, "copy") == ["one"]
        async with watching(codex_on(model, replay=cassette)) as r:
            await talk(r)


async def test_the_copy_of_a_fork_that_a_kill_cut_short_goes_with_its_source(tmp_path):
    async with ScriptedModel(default="OK") as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await say(r, "KEPT")
            await r.agent.fork("s", "earlier")
            cut = await say(r, "ALSO")
            await say(r, "SECRET")
        command = [sys.executable, "-c", KILLED_WHILE_FORKING, model.home, model.cwd, tmp_path]
        assert (await anyio.run_process(command, check=False)).returncode == -signal.SIGKILL
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            assert len(list(model.home.rglob("rollout-*"))) == 3
            await r.agent.fork("s", "later", before=cut.id)
            await r.say("/new", "later")
            await say(r, "afresh", "later")
            await r.agent.forget("s")
            assert files_with("SECRET", tmp_path, model.home) == []
            assert await heard(r, model, "earlier") == ["KEPT"]
            forks = files_with("forked_from_id", model.home / "sessions")
            assert len(forks) == 2


@pytest.mark.parametrize("why", ["large", "locked"])
async def test_a_database_that_could_not_be_wiped_is_once_no_run_is_going(monkeypatch, caplog, why):
    monkeypatch.setattr(servers, "_WIPE_PAUSES_S", [0] * 100)
    monkeypatch.setattr(deleting, "_LOCK_WAIT_S", 0.1)
    gate = Gate()
    async with (
        ScriptedModel("OK", [gate, "OK"], default="OK") as model,
        watching(codex_on(model)) as r,
    ):
        await say(r, "SECRET")
        running = await r.say("KEPT", "other")
        await gate.reached()
        with closing(sqlite3.connect(next(model.home.glob("state_*.sqlite")))) as reader:
            if why == "large":
                monkeypatch.setattr(deleting, "_MAX_REWRITTEN_BYTES", 0)
            else:
                reader.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
            await r.agent.forget("s")
        assert "deleted text may remain in" in caplog.text
        assert deleting.is_unfinished(model.home)
        gate.release()
        assert await r.settled(running) == ["answered"]
        await eventually(lambda: not deleting.is_unfinished(model.home))
        assert files_with("SECRET", model.home) == []
        assert await heard(r, model, "other") == ["KEPT"]
