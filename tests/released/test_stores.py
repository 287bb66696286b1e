"""The stores that 0.2.0 left behind open whole: two state directories, and a PostgreSQL dump."""

import json
import shutil
import sqlite3
from contextlib import asynccontextmanager, closing

import msgspec
import pytest

from harness import CodexRuntime, Profile, Role
from harness.cluster import wire
from harness.connectors.tables import KnownMessage, Tables
from harness.runtimes.codex import records
from harness.store import postgres, sqlite
from harness.store.records import Retention
from harness.testing import ScriptedModel
from tests.gateway.clients import Client, served
from tests.postgres import run
from tests.released.stored import kept, read_by_release, restore_dump, unpacked
from tests.watching import loop_on, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ANSWER = '{"ok": true}'
WAITING = ["steer", "file", "image", "schema", "edited"]
PIECE = b'\xa4 half a letter\x00\ncodex-rollout 1\n{"text":"' + b"Quince jam. " * 80_000
CODEX_ITEMS = {
    b'codex-bookmark {"thread":"t1","bookmark":{"turn":"u1","closed":["0123456789ab"]}}': (
        records.ThreadBookmark("t1", records.Bookmark("u1", ("0123456789ab",))),
        b"",
    ),
    b'{"type":"codex","instructions":"unknown","tools":["look_up"]}': (
        records.Briefing("unknown", ("look_up",)),
        b"",
    ),
    b"codex-rollout 1\n" + PIECE: (records.RolloutPiece(), PIECE),
    b'{"type":"codex","instructions":"","tools":null}': (records.Briefing(), b""),
    b"codex-rollout 1\nQuince jam.": (records.RolloutPiece(), b"Quince jam."),
}
"""Each as the release stored it, with what it means."""
OTHER_ITEMS = [
    b'{"type":"codex","said":"hello"}',
    b"codex-bookmark 7",
    b"codex-rollout 12\n",
    b'{"note":"codex-rollout 1\n"}',
    b"\xff\x00",
    b"",
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["closed", "killed", pytest.param("postgres", marks=pytest.mark.postgres)])
def name(request):
    return request.param


@pytest.fixture
def place(name):
    with unpacked(name) as place:
        yield place


@pytest.fixture
def store(name, request):
    if name != "postgres":
        return None
    url = request.getfixturevalue("database")
    restore_dump(url)
    return url


@asynccontextmanager
async def reopened(place, store):
    """With the profiles and roles that the release had."""
    home, repository = place / "codex", place / "repository"
    async with ScriptedModel(default=ANSWER) as model:
        home.mkdir(exist_ok=True)
        for file in ("config.toml", ".env"):
            shutil.copy(model.home / file, home)
        codex = CodexRuntime(
            home=home, cwd=repository, sandbox="danger-full-access", approval_policy="never"
        )
        async with watching(
            loop_on(model),
            state_dir=place / "state",
            store=store,
            profiles={"code": Profile(runtime=codex, cwd=repository, worktree=True)},
            roles={"owner": Role(steers=["guest"]), "guest": Role()},
            default_role="owner",
        ) as chat:
            chat.model = model
            yield chat


def assert_same(now, before):
    assert kept(json.loads(msgspec.json.encode(now)), before) == before


async def outcomes(chat, session, *ids):
    return await chat.settled(*[await chat.agent.receipt(session, id) for id in ids])


def prompt_ending_in(chat, text):
    [prompt] = [each for each in chat.model.prompts if texts(each)[-1] == text]
    return prompt


async def test_all_that_the_release_read_reads_the_same(name, place, store):
    before = read_by_release(name)
    async with reopened(place, store) as chat:
        agent = chat.agent
        await chat.event("receipt", session="marker")
        assert agent.store_id == before["store_id"]
        assert_same(chat.events[: len(before["events"])], before["events"])
        for session, old in before["sessions"].items():
            assert_same(await agent.history(session), old["history"])
            assert_same(await agent.usage(session), old["usage"])
            assert_same({id: await agent.posts(session, id) for id in old["posts"]}, old["posts"])
        assert await agent.notes("book").items() == {"Größe": b"\x00\xff"}
        memory = Tables(agent, "telegram")
        assert await memory.cursors.get("updates") == "17"
        known = await memory.messages.get("room", "1")
        assert known == KnownMessage("talked", "ana", at=known.at)  # The release stored no time.

        again = await agent.retry("talked", "failed")
        assert await chat.settled(again) == ["answered"]
    [prompt] = [each for each in chat.model.prompts if each.count("Is it warm?")]
    assert (texts(prompt)[-1], prompt.tool_results) == ("Is it bright?", ["It is 21 degrees."])


async def test_what_was_in_flight_gets_its_outcome_and_what_waited_runs(name, place, store):
    cut_short = "interrupted" if name == "closed" else "failed"
    async with reopened(place, store) as chat:
        assert await outcomes(chat, "busy", "start", *WAITING) == [cut_short] + ["answered"] * 5
        assert await outcomes(chat, "busy-code", "start", "next") == [cut_short, "answered"]
        assert (await chat.agent.receipt("busy", "schema")).output == {"ok": True}
        assert (await chat.agent.receipt("busy", "image")).role == "guest"
        assert "+half" in await chat.agent.diff("busy-code")
    last = prompt_ending_in(chat, "edited later")
    [file] = place.glob("state/files/*/*/notes.txt")
    assert (last.count(str(file)), file.read_text()) == (1, "Buy milk.\n")
    assert (last.count("Start working"), len(last.images)) == (1, 1)
    on_codex = prompt_ending_in(chat, "Then this")
    assert (texts(on_codex)[0], len(on_codex.tool_results)) == ("Start working", 1)
    assert not chat.all("notice", code="context_lost")


async def test_a_worktree_keeps_its_files_its_conversation_and_its_undo(name, place, store):
    [files] = place.glob("state/worktrees/code-*/*/files")
    async with reopened(place, store) as chat:
        assert await chat.agent.diff("code") == read_by_release(name)["diff"]
        status = await chat.agent.status("code")
        assert (status.profile, status.effort, status.cwd) == ("code", "low", str(files))
        report = await chat.agent.undo("code")
        assert report.changed_files == (str(files / "two.txt"),)
        assert await chat.settled(await chat.say("Go on", "code")) == ["answered"]
    assert texts(prompt_ending_in(chat, "Go on")) == ["Write one", "Go on"]
    assert sorted(path.name for path in files.glob("*.[tl]*")) == ["build.log", "one.txt"]


def store_as_the_release(place, store, session, items):
    if store:
        insert = "INSERT INTO midturn.transcripts (session, item) VALUES (%s, %s)"
        for item in items:
            run(store, insert, session.encode(), item)
        return
    with closing(sqlite3.connect(place / "state" / sqlite.FILE_NAME)) as db, db:
        db.executemany("INSERT INTO transcripts VALUES (NULL, ?, ?)", [(session, i) for i in items])


async def test_codexs_transcript_items_become_records_and_no_others_change(place, store):
    store_as_the_release(place, store, "on-codex", CODEX_ITEMS)
    store_as_the_release(place, store, "custom", OTHER_ITEMS)
    opening = postgres.open_store(store) if store else sqlite.open_store(place / "state")
    async with opening as opened:
        of_codex = await opened.transcript("on-codex", 0)
        of_another = await opened.transcript("custom", 0)
    assert list(map(records.decode, of_codex.items.values())) == list(CODEX_ITEMS.values())
    assert list(of_another.items.values()) == OTHER_ITEMS


async def test_a_session_is_listed_by_the_history_that_the_release_kept(name, place, store):
    history = read_by_release(name)["sessions"]["talked"]["history"]
    opening = postgres.open_store(store) if store else sqlite.open_store(place / "state")
    async with opening as opened:
        [listing] = await opened.listings(["talked"])
        await opened.prune(Retention(10**9, 10**9, 10**9, history_s=0))
        [pruned] = await opened.listings(["talked"])
    assert (listing.title, listing.active_at) == (history[0]["text"], history[-1]["at"])
    assert pruned.title is None


@pytest.mark.parametrize("name", [pytest.param("postgres", marks=pytest.mark.postgres)])
async def test_a_text_that_postgresql_cannot_hold_does_not_stop_the_migration(store):
    item = msgspec.json.encode({"at": 1.5, "kind": "message", "text": " Größe\0\n🙂"})
    run(store, "UPDATE midturn.history SET item = %s", item)
    async with postgres.open_store(store) as opened:
        [listing] = await opened.listings(["talked"])
    assert (listing.title, listing.active_at) == ("Größe 🙂", 1.5)


@pytest.mark.parametrize("name", ["closed"])
async def test_forget_wipes_a_migrated_item_and_its_old_form(place):
    def copies():
        files = (place / "state").glob(f"{sqlite.FILE_NAME}*")
        return sum(file.read_bytes().count(b"Quince") for file in files)

    store_as_the_release(place, None, "talked", CODEX_ITEMS)
    async with reopened(place, None) as chat:
        assert copies()
        await chat.agent.forget("talked")
        assert copies() == 0


async def test_posts_go_out_in_order_with_their_keys_and_progress(name, place, store):
    before = read_by_release(name)["sessions"]["talked"]["posts"]
    [waits], [failed], [given_up] = before["waits"], before["failed"], before["given-up"]
    async with reopened(place, store) as chat:
        outboxes = chat.agent.outboxes
        assert_same(await outboxes.given_up("chat"), [given_up])
        async with chat.agent.outbox("chat", channel="chat") as posts:
            post = await anext(posts)
            assert (post.key, post.text, post.progress) == (waits["key"], "Calm enough.", 1)
            await post.ack()
            assert (await anext(posts)).key == failed["key"]
        async with chat.agent.outbox("t", prefix="team:") as posts:
            assert (await anext(posts)).text == "Hello, team."
        assert (await outboxes.resend("chat", given_up["key"])).state == "waiting"


async def test_each_token_keeps_its_rights(place, store, tmp_path):
    config = tmp_path / "midturn.toml"
    config.write_text('default_role = "owner"\n[roles.owner]\n[roles.guest]\n')
    flags = ["--scripted", "--runtime", "loop", "--config", config, "--state-dir", place / "state"]
    if store:
        flags += ["--store", store]
    expected = {
        "mt_example": (200, 200, 200),
        "mt_team.example": (403, 200, 200),
        "mt_reader.example": (200, 200, 403),
        "mt_team.other": (401, 401, 401),
    }
    async with served(tmp_path, *flags, token=None) as server:
        for token, statuses in expected.items():
            async with Client(server.url, token) as http:
                answers = [
                    await http.get("/v1/sessions/talked/status"),
                    await http.get("/v1/sessions/team:a/status"),
                    await http.post("/v1/sessions/team:a/stop"),
                ]
            assert tuple(answer.status_code for answer in answers) == statuses, token


@pytest.mark.postgres
async def test_the_calls_that_dead_hosts_left_are_readable_and_are_not_carried_out(database):
    restore_dump(database)
    requests = [
        wire.read_request(data) for (data,) in run(database, "SELECT request FROM midturn.calls")
    ]
    names = sorted(wire.read_call(request)[0].__name__ for request in requests)
    assert names == ["cancel", "status", "submit"]
    with unpacked("postgres") as place:
        async with reopened(place, database) as chat:
            assert await outcomes(chat, "busy", *WAITING) == ["answered"] * 5
            assert await outcomes(chat, "busy-code", "next") == ["answered"]
    assert not any(prompt.count("Never acknowledged") for prompt in chat.model.prompts)
    assert run(database, "SELECT count(*) FROM midturn.calls") == [(0,)]
