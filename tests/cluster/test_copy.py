"""`midturn store copy` moves a state directory into PostgreSQL, whole."""

import shutil
import sys

import anyio
import pytest

from harness import CodexRuntime, Route, StoreError
from harness.events import Attachment
from harness.gateway import tokens
from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from harness.store import postgres, sqlite
from harness.store.postgres.copying import copy_state
from harness.store.records import Batch, Retention
from harness.testing import Fail, ScriptedModel
from tests.gateway.clients import Client, environment, served
from tests.postgres import run
from tests.released.test_state import STATE, WAITING
from tests.runtimes.codex.moves import another_home
from tests.store.test_contract import ODD_KEYS, whole_batch
from tests.store.transcripts import transcript_of
from tests.watching import HOLD, codex_on, loop_on, scripted_harness, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
LONG_ID = "é" * 200


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def use(folder):
    """Leaves something in every table."""
    script = "one", Fail(400), "three", HOLD
    async with scripted_harness(loop_on, *script, state_dir=folder) as r:
        async with r.agent.outbox("chat") as posts:
            for id in ("posted", "failed", LONG_ID):
                await r.settled(await r.say(id, message_id=id, sender="ana", route=Route(to="x")))
            await (await anext(posts)).ack()
            await (await anext(posts)).give_up("kicked")
        await r.agent.notes("book").put("key", b"value")
        await r.say("start", message_id="cut")
        await r.hold.reached()
        await r.say("waits", message_id="waits", mode="followup")
    async with sqlite.open_store(folder) as store:
        await store.commit(Batch(events=[Attachment(session="s", run="r", **FILE)]))
        for key in ODD_KEYS:
            await store.commit(whole_batch(key))
        await store.prune(Retention(await store.last_seq() - 3, 1e9, 1e9))


FILE = {"id": "file", "name": "a.txt", "media_type": "text/plain", "size": 1}


async def contents(store):
    """All that the contract can read."""
    found = [await store.last_seq(), await store.events(None, 0, 10**9, 10**4)]
    found += [sorted(await store.sessions_with_work()), await store.notes.items("book")]
    found += [await store.posts.backlogs(), await store.posts.given_up("chat", 0, 99)]
    found.append(await store.recent_sessions("", None, 1000))
    for key in await store.sessions("", 1000):
        record, page = await store.session(key), await store.events(key, 0, 10**9, 10**4)
        found += [key, record, page, await transcript_of(store, key), await store.usage(key)]
        found += [await store.history(key, 0, 1000), await store.attachment(key, key)]
        if record.thread and record.thread.isprintable():
            found.append(await store.session_of(record.thread))
        found.append(
            sorted(map(repr, await store.unsettled(key)))
        )  # Entries equal only themselves.
        for id in (event.id for event in page.events if event.type == "receipt"):
            found += [await store.receipt(key, id), await store.past_message(key, id)]
            found.append(await store.posts.of_message(key, id))
    return found


async def test_all_reads_the_same_afterwards_and_the_work_goes_on(tmp_path, database):
    await use(tmp_path)
    counts = copy_state(tmp_path, database)
    assert all(counts.values()), counts
    tables = run(database, "SELECT tablename FROM pg_tables WHERE schemaname = 'midturn'")
    not_copied = {name for (name,) in tables} - counts.keys()
    assert not_copied == {
        "store",
        "clock",
        "hosts",
        "calls",
        "duties",
        "deltas",
        "given_up_counts",
        "hidden_items",
        "forgotten",
    }
    async with sqlite.open_store(tmp_path) as before, postgres.open_store(database) as after:
        assert (after.id, await contents(after)) == (before.id, await contents(before))
    async with ScriptedModel() as model, watching(loop_on(model), store=database) as r:
        assert await r.settled(await r.agent.receipt("s", "waits")) == ["answered"]
        [prompt] = [each for each in model.prompts if "waits" in texts(each)]
        assert (texts(prompt)[0], texts(prompt)[-2:]) == ("posted", ["start", "waits"])
        async with r.agent.outbox("chat") as posts:
            heads_of_lines = await anext(posts), await anext(posts)
            assert "three" in [post.text for post in heads_of_lines]


@pytest.mark.parametrize("name", ["closed", "killed", "killed_on_codex"])
async def test_a_released_directory_is_copied_and_left_as_it_was(tmp_path, database, name):
    folder = shutil.copytree(STATE / name, tmp_path / name)
    copy_state(folder, database)
    with sqlite.directory.connect(folder / sqlite.FILE_NAME) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    db.close()
    async with sqlite.open_store(folder) as before, postgres.open_store(database) as after:
        assert await contents(after) == await contents(before)
    if name == "closed":
        async with ScriptedModel() as model, watching(loop_on(model), store=database) as r:
            waiting = [await r.agent.receipt("modes", id) for id in WAITING["modes"].split()]
            assert await r.settled(*waiting) == ["answered"] * 7


async def test_a_directory_in_use_a_used_database_and_no_directory_are_refused(tmp_path, database):
    with pytest.raises(StoreError, match="not a state directory"):
        copy_state(tmp_path / "none", database)
    async with sqlite.open_store(tmp_path) as store:
        await store.commit(whole_batch("s"))
        with pytest.raises(StoreError, match="in use"):
            copy_state(tmp_path, database)
    copy_state(tmp_path, database)
    with pytest.raises(StoreError, match="holds a store already"):
        copy_state(tmp_path, database)
    assert run(database, "SELECT count(*) FROM midturn.events") == [(1,)]


async def test_the_command_takes_the_tokens_along(tmp_path, database):
    state = tmp_path / "state"
    async with sqlite.open_store(state):
        own = tokens.generate_own(state)
        reader = NamedTokens(state / "tokens").create(Rights(name="reader", read_only=True))
    command = [sys.executable, "-m", "harness.cli", "store", "copy", state, database]
    done = await anyio.run_process(command, env=environment(tmp_path))
    assert done.stdout.startswith(b"Copied sessions: 0")
    flags = "--store", database, "--scripted", "--runtime", "loop"
    async with served(tmp_path, *flags, token=None) as server:
        for token, status in ((own, 200), (reader, 200), ("wrong", 401)):
            async with Client(server.url, token) as http:
                assert (await http.get("/v1/sessions")).status_code == status


async def test_a_host_with_another_codex_home_goes_on_in_the_copied_conversations(
    tmp_path, database
):
    state = tmp_path / "state"
    async with ScriptedModel(default="OK") as model:
        async with watching(codex_on(model), state_dir=state) as r:
            await r.settled(await r.say("one"))
            await r.agent.fork("s", "fork")
            await r.settled(await r.say("two", "fork"))
        config = tmp_path / "midturn.toml"
        config.write_text(f"[codex]\nhome = '{model.home}'")
        command = [sys.executable, "-m", "harness.cli", "store", "copy", state, database]
        done = await anyio.run_process(command, env=environment(tmp_path))
        assert b"Codex conversations: 0" in done.stdout and b"--codex-home" in done.stderr
        run(database, "DROP SCHEMA midturn CASCADE")
        done = await anyio.run_process([*command, "--config", config], env=environment(tmp_path))
        assert b"Codex conversations: 2" in done.stdout and not done.stderr
        for home, session, earlier in (
            (another_home(model, tmp_path / "other"), "fork", ["one", "two"]),
            (model.home, "s", ["one"]),
        ):
            runtime = CodexRuntime(home=home, cwd=model.cwd)
            async with watching(runtime, store=database, state_dir=state) as r:
                assert await r.settled(await r.say("next", session)) == ["answered"]
                assert texts(model.prompts[-1]) == [*earlier, "next"]
