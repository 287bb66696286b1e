"""`forget` has Pi and ACP agents delete their own copies of a conversation."""

import sqlite3
from contextlib import closing

import pytest

from harness import Profile
from harness.runtimes.acp import link
from harness.testing import ScriptedModel
from tests.agents import MAKERS, opencode_on, pi_on
from tests.searching import files_with
from tests.watching import watching

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


def stored(marker, home):
    """The files and the rows that hold it. An agent's databases keep deleted text in free space."""
    found = []
    for path in files_with(marker, home):
        database = path.with_name(path.name.removesuffix("-wal"))
        if database.suffix not in (".db", ".sqlite"):
            found.append(path)
            continue
        with closing(sqlite3.connect(database)) as db:
            found += [line[:100] for line in db.iterdump() if marker in line]
    return found


async def test_its_conversations_go_and_another_sessions_stays(agent_name):
    async with ScriptedModel(default="OK") as model, watching(MAKERS[agent_name](model)) as r:
        await r.settled(await r.say("KEPT", "other"))
        for text in ("SECRET before", "/new", "SECRET after"):
            await r.settled(await r.say(text))
        assert stored("SECRET before", model.home) and stored("SECRET after", model.home)
        thread = (await r.agent.status("s")).thread
        await r.agent.forget("s")
        assert stored("SECRET", model.home) == []
        await r.agent.runtime.delete_threads([thread])
        assert await r.settled(await r.say("next", "other")) == ["answered"]
        assert model.prompts[-1].count("KEPT") == 1


async def test_opencode_is_asked_which_of_many_it_has_in_whatever_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(link, "_MAX_UNCHECKED", 1)
    async with ScriptedModel(default="OK") as model:
        async with watching(opencode_on(model), profiles={"p": Profile(cwd=tmp_path)}) as r:
            await r.agent.configure("s", profile="p")
            await r.settled(await r.say("SECRET"))
            await r.agent.runtime.delete_threads(["ses_gone", (await r.agent.status("s")).thread])
        assert stored("SECRET", model.home) == []


async def test_pi_deletes_no_file_that_is_not_a_session(tmp_path):
    (tmp_path / "notes.jsonl").write_text("{}\n")
    async with ScriptedModel() as model, watching(pi_on(model)) as r:
        await r.agent.runtime.delete_threads([str(tmp_path / "notes.jsonl"), str(tmp_path), "id"])
    assert (tmp_path / "notes.jsonl").exists()


async def test_what_is_forgotten_during_a_recording_is_deleted_when_that_ends(tmp_path):
    async with ScriptedModel(default="OK") as model:
        async with watching(pi_on(model, record=tmp_path / "cassette.jsonl")) as r:
            await r.settled(await r.say("SECRET"))
            assert stored("SECRET", model.home)
            await r.agent.forget("s")
        assert stored("SECRET", model.home) == []


async def test_a_thread_of_another_runtime_is_no_reason_to_fail(agent_name):
    """0.2.0 did not note which runtime had a session's past threads, so each gets them all."""
    async with ScriptedModel() as model, watching(MAKERS[agent_name](model)) as r:
        others = ["01a2cdd5-49f6-7a63-8960-38a3bd1ea237", "ses_gone", str(model.home / "a.jsonl")]
        await r.agent.runtime.delete_threads(others)
