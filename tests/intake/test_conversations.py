"""History, usage, fork, attach and forget."""

import sqlite3
from contextlib import closing
from random import Random

import anyio
import pytest

from harness import ConfigError, File, LoopRuntime, Profile, StoreError
from harness.events import Usage
from harness.runtimes import Conversation
from harness.runtimes.loop import AssistantMessage
from harness.store.records import PAGE_BYTES, TRANSCRIPT_PAGE_BYTES, Batch, SessionRecord
from harness.store.sqlite import open_store, wiping
from tests.searching import files_with
from tests.sessions.team import TeamToy
from tests.sessions.toy import Toy, answer
from tests.watching import virtual_time, watching


async def talk(chat, *texts, session="s", **options):
    for text in texts:
        await chat.settled(await chat.say(text, session, message_id=text[:20], **options))


async def said(chat, session):
    return [item.text for item in await chat.agent.history(session)]


@pytest.mark.anyio
async def test_the_history_is_whole_paged_and_in_order_over_a_restart(tmp_path):
    long = "x" * 5000
    async with watching(TeamToy(), state_dir=tmp_path) as chat:
        await talk(chat, long, "/status", " ", sender="ana")
        await chat.reach(await chat.say("hold"), "seen")
        await chat.say("waits", mode="followup", message_id="w")
        before = await chat.agent.history("s")
    assert [(item.kind, item.text, item.state) for item in before] == [
        ("message", long, "answered"),
        ("reply", "Done.", None),
        ("message", "hold", "seen"),
        ("message", "waits", "queued"),
    ]
    assert (before[0].sender, before[1].answers) == ("ana", (before[0].id,))
    async with watching(TeamToy(), state_dir=tmp_path) as chat:
        await chat.settled(await chat.agent.receipt("s", "w"))
        first = await chat.agent.history("s", limit=3)
        rest = await chat.agent.history("s", after=first[-1].seq)
    assert [(item.seq, item.at) for item in first + rest[:1]] == [(i.seq, i.at) for i in before]
    assert [item.state for item in first[2:] + rest] == ["interrupted", "answered", None]


@virtual_time
async def test_a_waiting_message_does_not_hide_what_a_full_page_of_history_left_out():
    texts = [letter * PAGE_BYTES for letter in "ab"]
    async with watching(TeamToy()) as chat:
        await talk(chat, *texts)
        await chat.reach(await chat.say("hold"), "seen")
        pages = [await chat.agent.history("s")]
        while pages[-1]:
            pages.append(await chat.agent.history("s", after=pages[-1][-1].seq))
    found = [[item.text[:5] for item in page] for page in pages]
    assert found == [["aaaaa"], ["Done.", "bbbbb"], ["Done.", "hold"], []]


@virtual_time
async def test_the_history_is_kept_for_its_time_or_not_at_all():
    async with watching(Toy(), keep_history_s=7200) as chat:
        for text in ("old", "middle", "new"):
            await anyio.sleep(5000)
            await talk(chat, text)
        assert await said(chat, "s") == ["middle", "Done.", "new", "Done."]
    async with watching(Toy(), keep_history_s=0) as chat:
        await talk(chat, "secret")
        assert await said(chat, "s") == await chat.agent._host.store.history("s", 0, 10) == []


@virtual_time
async def test_usage_is_summed_by_sender_and_model_and_outlasts_the_events():
    async def spend(run):
        for model in ("big", "small", "big"):
            run.emit(Usage(input_tokens=10, cached_input_tokens=4, output_tokens=1, model=model))
        return await answer(run)

    async with watching(Toy(spend=spend), keep_events=10) as chat:
        for sender in ["ana"] * 40 + [None]:
            await chat.settled(await chat.say("spend", sender=sender))
        totals = await chat.agent.usage("s")
    assert [(t.sender, t.model, t.input_tokens, t.cached_input_tokens) for t in totals] == [
        (None, "big", 20, 8),
        (None, "small", 10, 4),
        ("ana", "big", 800, 320),
        ("ana", "small", 400, 160),
    ]


@virtual_time
async def test_a_fork_has_the_finished_runs_or_those_before_a_message():
    async def count(run):
        lengths[run.session] = len(await run.transcript.load()) - 1
        return await answer(run)

    lengths, toy = {}, TeamToy(count=count)
    async with watching(toy, profiles={"p": Profile(model="big")}) as chat:
        await chat.agent.configure("s", profile="p")
        await talk(chat, "one", "two")
        await chat.reach(await chat.say("hold"), "seen")
        await chat.agent.fork("s", "whole")
        await chat.agent.fork("s", "early", before="two")
        assert await said(chat, "whole") == ["one", "Done.", "two", "Done."]
        assert await said(chat, "early") == ["one", "Done."]
        for session in ("whole", "early"):
            await talk(chat, "count", session=session)
        for arguments, options, cause in [
            (("s", "whole"), {}, "has a conversation already"),
            (("nobody", "new"), {}, "no session 'nobody'"),
            (("s", "new"), {"before": "three"}, "no message 'three'"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                await chat.agent.fork(*arguments, **options)
        assert await chat.agent.sessions() == ["early", "s", "whole"]
    assert lengths == {"whole": 2, "early": 1}
    assert (toy.runs[-1].thread, toy.runs[-1].setup.model) == ("copy of thread of s", "big")


class Echo:
    def __init__(self):
        self.requests = []

    async def respond(self, request, stream):
        self.requests.append(request)
        return AssistantMessage("Done.")


@virtual_time
async def test_the_loop_forks_in_pages_and_a_subclass_gets_and_gives_whole_lists():
    class Shortening(LoopRuntime):
        async def fork_thread(self, source, before, setup):
            copy = await super().fork_thread(source, before, setup)
            return Conversation(copy.thread, copy.transcript[2 : len(source.transcript)])

    texts = [letter * 600_000 for letter in "abcd"]
    for runtime, kept in ((LoopRuntime, texts[:3]), (Shortening, texts[1:3])):
        model = Echo()
        async with watching(runtime(model)) as chat:
            await talk(chat, *texts)
            await chat.agent.fork("s", "copy", before="d" * 20)
            await talk(chat, "Hi", session="copy")
        asked = model.requests[-1].messages[::2]
        assert [message.parts[0].text for message in asked] == [*kept, "Hi"]


@virtual_time
async def test_a_reader_of_pages_sees_no_later_item_and_notices_a_replacement():
    async def read(run):
        run.transcript.replace(items)
        snapshot = await run.transcript.snapshot()
        run.transcript.append(b"later")
        await run.transcript.flush()
        found.append([item async for item in snapshot])
        run.transcript.replace([*reversed(items)])
        with pytest.raises(ConfigError, match="rewritten while it was read"):
            found.append([item async for item in snapshot])
        return await answer(run)

    items, found = [letter * TRANSCRIPT_PAGE_BYTES for letter in (b"a", b"b")] + [b"c"], []
    async with watching(Toy(read=read)) as chat:
        assert await chat.settled(await chat.say("read")) == ["answered"]
    assert found == [items]


@virtual_time
async def test_a_thread_is_attached_to_one_idle_session():
    toy = TeamToy()
    async with watching(toy) as chat:
        await chat.agent.attach("s", "theirs")
        await chat.reach(await chat.say("hold"), "seen")
        for session, cause in [("s", "has work"), ("other", "belongs to another session")]:
            with pytest.raises(ConfigError, match=cause):
                await chat.agent.attach(session, "theirs")
    assert toy.runs[0].thread == "theirs"


@virtual_time
async def test_a_runtime_that_lacks_a_call_says_so():
    async with watching(Toy()) as chat:
        await talk(chat, "Hi")
        with pytest.raises(ConfigError, match="cannot fork"):
            await chat.agent.fork("s", "new")
        with pytest.raises(ConfigError, match="no threads"):
            await chat.agent.attach("s", "theirs")


@pytest.mark.anyio
async def test_forgetting_stops_a_session_and_leaves_nothing_of_it(tmp_path):
    async def make(run):
        run.attach("SECRET", "text/plain", b"SECRET")
        run.transcript.append(b"SECRET")
        run.emit(Usage(model="SECRET"))
        return await answer(run)

    toy = TeamToy(make=make)
    async with watching(toy, state_dir=tmp_path) as chat:
        await talk(chat, "kept", session="other")
        await chat.agent.attach("s", "earlier")
        await talk(chat, "/new", "/queue cap:7")
        await talk(chat, "make", sender="SECRET", files=[File("SECRET", b"SECRET")])
        held = await chat.say("hold")
        await chat.reach(held, "seen")
        waiting = await chat.say("SECRET", mode="followup")
        await chat.agent.forget("s")
        assert (held.state, waiting.state) == ("interrupted", "cancelled")
        assert (await chat.agent.status("s")).settings.cap == 20
        assert await chat.agent.sessions() == ["other"]
        assert await chat.agent.receipt("s", "make") is None
        assert await said(chat, "other") == ["kept", "Done."]
        await chat.event("notice", code="forgotten")
        assert files_with("SECRET", tmp_path) == []
    numbers = [event.seq for event in chat.events]
    assert numbers == sorted(set(numbers))
    assert toy.deleted == ["thread of s", "earlier"]
    assert files_with("SECRET", tmp_path) == []


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_text_survives_in_the_pages_that_sessions_have_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(wiping, "STEP_BYTES", 256 * 1024)

    async def keep(run):
        run.transcript.append(run.input.parts[0].text.encode())
        return await answer(run)

    async def chatter(session):
        for _ in range(12):
            text = f"<{session}>" * random.choice([1, 3, 20, 100, 900])
            await chat.settled(await chat.say(text, session))

    random, sessions = Random(1), [f"s{number}" for number in range(24)]
    toy = Toy()
    toy.run = keep
    async with watching(toy, state_dir=tmp_path) as chat, chat.agent.outbox("chat"):
        async with anyio.create_task_group() as tasks:
            for session in (*sessions, "kept"):
                tasks.start_soon(chatter, session)
        for session in sessions:
            assert files_with(f"<{session}>", tmp_path)
            await chat.agent.forget(session)
            assert files_with(f"<{session}>", tmp_path) == []
            assert len(await said(chat, "kept")) == 24
    with closing(sqlite3.connect(tmp_path / "state.sqlite3")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@virtual_time
async def test_every_thread_is_deleted_by_the_runtime_that_had_it_however_many_and_old():
    usual, own = TeamToy(), TeamToy()
    async with watching(usual, profiles={"p": Profile(runtime=own)}) as chat:
        for number in range(150):
            await chat.agent.attach("s", f"thread {number}")
        await chat.agent.configure("s", profile="p")
        await talk(chat, "Hi")
        await anyio.sleep(181 * 86_400)
        await talk(chat, "Hi", session="other")
        assert await chat.agent.sessions() == ["other"]
        await chat.agent.forget("s")
    assert usual.deleted == [f"thread {number}" for number in reversed(range(150))]
    assert own.deleted == ["thread of s"]


@pytest.mark.anyio
async def test_the_threads_that_an_earlier_release_noted_are_deleted(tmp_path):
    async with open_store(tmp_path) as store:
        record = SessionRecord("third", past_threads=("first", "second"))
        await store.commit(Batch(sessions={"s": record}))
    async with watching(toy := TeamToy(), state_dir=tmp_path) as chat:
        await talk(chat, "/new", "Hi")
        await chat.agent.forget("s")
    assert toy.deleted == ["thread of s", "third", "second", "first"]


@pytest.mark.anyio
async def test_forgetting_says_so_if_a_reader_keeps_the_text_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.store.sqlite.store._READER_WAIT_S", 0.3)
    async with watching(Toy(), state_dir=tmp_path) as chat:
        await talk(chat, "SECRET")
        with closing(sqlite3.connect(tmp_path / "state.sqlite3")) as backup:
            backup.execute("BEGIN").execute("SELECT * FROM events").fetchall()
            with pytest.raises(StoreError, match="forget it again"):
                await chat.agent.forget("s")
        monkeypatch.undo()
        await chat.agent.forget("s")
        assert files_with("SECRET", tmp_path) == []
