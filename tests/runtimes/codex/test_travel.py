"""A local Codex's conversation is whole on whichever host runs next, judged by the prompts."""

import io
import sqlite3
import threading
from contextlib import asynccontextmanager, closing

import anyio
import pytest

from harness import Harness, Profile, StoreError
from harness.runtimes.codex import records, rollouts
from harness.sessions.journal import Journal, StoredTranscript
from harness.store.records import Edit
from harness.store.sqlite import SqliteStore
from harness.testing import Call, Fail, Gate, Pause, ScriptedModel, shell
from protocol import ConnectionClosed
from tests.runtimes.codex.agents import Command, complete_goal, family, spawn, status_when
from tests.runtimes.codex.moves import count_loads, two_hosts
from tests.searching import files_with
from tests.watching import codex_children, codex_on, eventually, picture, texts, watching
from tests.workspaces.repos import make_repository

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(autouse=True)
def travels(monkeypatch):
    monkeypatch.setattr(Journal, "travels", True)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def times(prompt, text):
    return str(prompt.input).count(text)


def sql(state, statement, *values):
    [path] = [*state.glob("*.db"), *state.glob("*.sqlite*[e3]")]
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_there_and_back_with_its_answers_tools_and_usage(tmp_path):
    script = Call("weather"), "First.", "Second.", Call("weather"), "Third."
    async with two_hosts(tmp_path, *script) as hosts:
        await hosts.say("a", "one")
        thread = hosts.thread
        assert await hosts.say("b", "two") == ["one", "two"]
        assert await hosts.say("a", "three") == ["one", "two", "three"]
        prompt = hosts.model.prompts[-1]
        assert (times(prompt, "First."), times(prompt, "Second.")) == (1, 1)
        assert (prompt.tool_results, hosts.thread) == (["Sunny.", "Sunny."], thread)
        async with hosts.on("b") as r:
            await r.settled(await r.say("four"))
            await r.event("usage", 6)
            assert [each.input_tokens for each in r.all("usage")] == [10] * 6


async def test_a_session_that_stays_is_read_once_and_only_added_to(tmp_path, monkeypatch):
    async with two_hosts(tmp_path, names="a") as hosts:
        await hosts.say("a", "one")
        before = sql(hosts.state, "SELECT * FROM transcripts")
        [file] = hosts.homes["a"].rglob("rollout-*")
        inode, loads = file.stat().st_ino, count_loads(monkeypatch)
        async with hosts.on("a") as r:
            for text in ("two", "three", "four"):
                await r.settled(await r.say(text))
        assert (len(loads), file.stat().st_ino) == (1, inode)
        after = sql(hosts.state, "SELECT * FROM transcripts")
        assert after[: len(before)] == before
        assert b"".join(records.decode(row[-1])[1] for row in after) == file.read_bytes()


async def test_a_single_host_stores_nothing_and_its_threads_travel_later(tmp_path, monkeypatch):
    async with two_hosts(tmp_path) as hosts:
        monkeypatch.setattr(Journal, "travels", False)
        await hosts.say("a", "one")
        async with hosts.on("a") as r:
            await r.agent.fork("s", "copy")
            await r.settled(await r.say("two", "copy"))
            await r.agent.forget("s")  # The copy's first part is now in the archive.
        assert sql(hosts.state, "SELECT * FROM transcripts") == []
        monkeypatch.setattr(Journal, "travels", True)
        assert await hosts.say("a", "three", "copy") == ["one", "two", "three"]
        assert await hosts.say("b", "four", "copy") == ["one", "two", "three", "four"]
        assert await hosts.say("a", "five", "copy") == ["one", "two", "three", "four", "five"]


async def test_after_a_kill_another_host_judges_each_message_and_the_store_wins(tmp_path):
    gate = Gate()
    script = "Before.", Call("weather"), [gate, "Only the frozen host heard this."]
    async with two_hosts(tmp_path, *script, config={"features.instant_interrupt": False}) as hosts:
        await hosts.say("a", "one")
        async with hosts.on("a") as r:
            seen = await r.say("seen")
            await gate.reached()
            buffered = await r.say("buffered")
            await r.handed_over(buffered)
            left = await hosts.as_if_killed(r)
            gate.release()
            await r.settled(seen, buffered, await r.say("never stored"))
        async with hosts.on("b", state=left) as r:
            seen, buffered = [await r.agent.receipt("s", each.id) for each in (seen, buffered)]
            assert await r.settled(seen, buffered) == ["failed", "answered"]
            assert (seen.code, buffered.redelivered) == ("runtime_lost", True)
        assert texts(hosts.model.prompts[-1]) == ["one", "seen", "buffered"]
        assert await hosts.say("a", "back", state=left) == ["one", "seen", "buffered", "back"]
        assert times(hosts.model.prompts[-1], "frozen host") == 0


async def test_a_message_that_had_entered_at_the_kill_is_not_sent_again(tmp_path):
    async with two_hosts(tmp_path, Pause(), "Here.") as hosts:
        async with hosts.on("a") as r:
            first = await r.say("one")
            await hosts.model.prompt(0)
            entered = "SELECT 1 FROM transcripts WHERE instr(item, CAST('UserMessage' AS BLOB))"
            await eventually(lambda: sql(hosts.state, entered))
            left = await hosts.as_if_killed(r)
        async with hosts.on("b", state=left) as r:
            first = await r.agent.receipt("s", first.id)
            assert (await r.settled(first), first.redelivered) == (["answered"], False)
        assert texts(hosts.model.prompts[-1]) == ["one"]


async def test_a_copy_that_cannot_be_deleted_is_left_for_a_new_thread(tmp_path):
    async with two_hosts(tmp_path) as hosts:
        await hosts.say("a", "one")
        thread = hosts.thread
        await hosts.runtimes["a"].request("thread/fork", {"threadId": thread, **READ_ONLY})
        await hosts.say("b", "two")
        assert await hosts.say("a", "three") == ["one", "two", "three"]
        assert hosts.thread != thread
        assert await hosts.say("b", "four") == ["one", "two", "three", "four"]


async def test_a_new_thread_whose_arrival_was_cut_short_is_forgotten_too(tmp_path, monkeypatch):
    write = rollouts.write

    def write_and_lose_codex(*arguments):
        monkeypatch.setattr(rollouts, "write", write)
        write(*arguments)
        raise ConnectionClosed("lost")

    async with two_hosts(tmp_path) as hosts:
        await hosts.say("a", "one")
        await hosts.runtimes["a"].request("thread/fork", {"threadId": hosts.thread, **READ_ONLY})
        await hosts.say("b", "SECRET")
        monkeypatch.setattr(rollouts, "write", write_and_lose_codex)
        assert await hosts.say("a", "three") == ["one", "SECRET", "three"]
        async with hosts.on("a") as r:
            await r.agent.forget("s")
        assert files_with("SECRET", hosts.homes["a"]) == []


@pytest.mark.parametrize("damage", ["removed", "garbled", "archived"])
async def test_a_damaged_copy_is_replaced(tmp_path, damage):
    async with two_hosts(tmp_path, names="a") as hosts:
        await hosts.say("a", "one")
        [file] = hosts.homes["a"].rglob("rollout-*")
        if damage == "removed":
            file.unlink()
        elif damage == "garbled":
            file.write_bytes(b"\xff nonsense\n")
        else:
            await hosts.runtimes["a"].request("thread/archive", {"threadId": hosts.thread})
        assert await hosts.say("a", "two") == ["one", "two"]


async def test_hosts_that_share_a_home(tmp_path):
    async with two_hosts(tmp_path, names="a") as hosts:
        await hosts.add("b", home=hosts.homes["a"])
        await hosts.say("a", "one")
        assert await hosts.say("b", "two") == ["one", "two"]
        assert await hosts.say("a", "three") == ["one", "two", "three"]


async def test_new_forget_and_attach(tmp_path):
    async with two_hosts(tmp_path) as hosts:
        await hosts.say("a", "one")
        async with hosts.on("b") as r:
            await r.say("/new")
            await r.settled(await r.say("two"))
            await r.agent.attach("s", (await r.agent.status("s")).thread)
            await r.settled(await r.say("three"))
        assert await hosts.say("a", "four") == ["two", "three", "four"]
        async with hosts.on("b") as r:
            await r.agent.forget("s")
        assert sql(hosts.state, "SELECT * FROM transcripts") == []
        assert await hosts.say("a", "five") == ["five"]


async def test_a_fork_is_made_on_one_host_and_run_on_another(tmp_path):
    async with two_hosts(tmp_path) as hosts:
        async with hosts.on("a") as r:
            first = await r.say("one")
            await r.settled(first)
            review = await r.agent.review("s", "Look.")
            await r.settled(review)
            await r.settled(await r.say("two"))
        async with hosts.on("b") as r:
            await r.agent.fork("s", "copy", before=review.id)
            await r.agent.fork("s", "whole")
            await r.agent.fork("s", "empty", before=first.id)
        assert await hosts.say("a", "other", "copy") == ["one", "other"]
        assert await hosts.say("b", "more", "copy") == ["one", "other", "more"]
        assert await hosts.say("b", "alone", "empty") == ["alone"]
        whole = await hosts.say("a", "three", "whole")
        assert whole == await hosts.say("b", "three")
        assert (whole[0], whole[-2:]) == ("one", ["two", "three"])


async def test_an_undo_on_another_host_keeps_the_instructions(tmp_path):
    repository = make_repository(tmp_path / "repository")
    profile = Profile(cwd=repository, worktree=True, instructions="Use pnpm.")
    team = {"profiles": {"web": profile}}
    async with two_hosts(tmp_path) as hosts:
        async with hosts.on("a", **team) as r:
            await r.agent.configure("s", profile="web")
        await hosts.say("a", "one", **team)
        await hosts.say("b", "two", **team)
        assert times(hosts.model.prompts[-1], "Use pnpm.") == 1
        async with hosts.on("a", **team) as r:
            await r.agent.undo("s")
        assert await hosts.say("b", "three", **team) == ["one", "three"]
        assert times(hosts.model.prompts[-1], "Use pnpm.")


async def test_refused_input_stays_out_and_earlier_marks_hold(tmp_path):
    async with two_hosts(tmp_path, "First.", "Second.", Fail(400)) as hosts:
        await hosts.say("a", "one")
        async with hosts.on("a") as r:
            second = await r.say("two")
            await r.settled(second)
            refused = await r.say("look", images=[picture()])
            assert await r.settled(refused) == ["rejected"]
        assert len(list(hosts.homes["a"].rglob("rollout-*"))) == 2
        assert await hosts.say("b", "three") == ["one", "two", "three"]
        assert await hosts.say("a", "four") == ["one", "two", "three", "four"]
        async with hosts.on("b") as r:
            await r.agent.fork("s", "copy", before=second.id)
        assert await hosts.say("b", "other", "copy") == ["one", "other"]


async def test_a_compaction_travels(tmp_path):
    async with two_hosts(tmp_path, "A long answer.", "The gist.") as hosts:
        await hosts.say("a", "one")
        async with hosts.on("b") as r:
            await r.settled(await r.agent.compact("s"))
        await hosts.say("a", "two")
        prompt = hosts.model.prompts[-1]
        assert (times(prompt, "The gist."), times(prompt, "A long answer.")) == (1, 0)


async def test_a_goal_goes_on_after_a_kill(tmp_path):
    async with two_hosts(tmp_path, "Primed it.", Pause(), complete_goal, "Painted.") as hosts:
        async with hosts.on("a") as r:
            await r.say("/goal Paint the shed")
            await hosts.model.prompt(1)
            await r.event("run.started", 2)
            left = await hosts.as_if_killed(r)
            await r.agent.stop("s")
        async with hosts.on("b", state=left) as r:
            await r.event("reply", text="Painted.")
            await status_when(r, lambda status: status.goal.state == "complete")
        assert times(hosts.model.prompts[-1], "Primed it.") == 1


async def test_letting_go_ends_commands_and_subagents(tmp_path):
    own, theirs = Command(yield_time_ms=50), Command()
    async with two_hosts(tmp_path, names="a") as hosts, hosts.on("a") as r:
        hosts.model.default = family([own.call, spawn("second"), "Delegated."], [theirs.call])
        await r.settled(await r.say("Go."))
        await theirs.started(r)
        await status_when(r, lambda status: status.run is None)
        assert own.alive()
        await r.agent.runtime.let_go("never seen")
        await r.agent.runtime.let_go("s")
        await own.ended()
        await theirs.ended()
        status = await r.agent.status("s")
        assert (status.state, status.background, status.subagents) == ("idle", (), ())


async def test_a_cancelled_host_ends_all_that_codex_started_and_opens_again(tmp_path):
    running, detached = Command(), Command()
    program = f"setsid sh -c 'touch {detached.marker}; sleep 100; true' >/dev/null 2>&1"
    detach = shell(f"{program} & until [ -e {detached.marker} ]; do sleep 0.05; done")
    async with ScriptedModel(detach, running.call) as model:
        runtime = codex_on(model, sandbox="danger-full-access")
        with anyio.CancelScope() as lease:
            async with watching(runtime, state_dir=tmp_path) as r:
                r.model = model
                await r.say("one")
                await running.started(r)
                await eventually(detached.alive)
                lease.cancel()
        await running.ended()
        await detached.ended()
        assert not codex_children()
        async with watching(runtime, state_dir=tmp_path) as r:
            assert await r.settled(await r.say("two")) == ["answered"]
        assert texts(model.prompts[-1]) == ["one", "two"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            """UPDATE transcripts SET item = CAST('{"type":"codex.rollout","format":2}' AS BLOB)""",
            "upgrade this host",
        ),
        (
            """UPDATE transcripts SET item = CAST('{"type":"codex.rollout"}\n{\n' AS BLOB)""",
            "does not begin as",
        ),
    ],
)
async def test_what_cannot_be_read_fails_the_run_and_is_kept(tmp_path, change, cause):
    async with two_hosts(tmp_path, names="a") as hosts:
        await hosts.say("a", "one")
        sql(hosts.state, change)
        stored = sql(hosts.state, "SELECT * FROM transcripts")
        async with hosts.on("a") as r:
            receipt = await r.say("two")
            assert await r.settled(receipt) == ["failed"]
            assert cause in receipt.reason
        assert sql(hosts.state, "SELECT * FROM transcripts") == stored
        assert len(list(hosts.homes["a"].rglob("rollout-*"))) == 1


# A conversation that is many times as large as a piece

PIECE = 2000
READ_ONLY = {"sandbox": "read-only"}
"""Another client must name a sandbox, since it lacks the profile that a thread was given."""
LONG = " ".join(map(str, range(3000)))


@pytest.fixture
def commits(monkeypatch):
    """Makes pieces small. Gives each commit's changes to transcripts, and can fail a commit."""
    monkeypatch.setattr(rollouts, "PIECE_BYTES", PIECE)
    monkeypatch.setattr("harness.sessions.journal.TRANSCRIPT_PAGE_BYTES", PIECE)
    monkeypatch.setattr("harness.store.sqlite.transcripts.TRANSCRIPT_PAGE_BYTES", PIECE)
    commit = SqliteStore.commit

    class Commits(list):
        def is_fatal(self, changes):
            return False

    async def noted(self, batch):
        made.append(batch.transcripts)
        if made.is_fatal(batch.transcripts):
            made.is_fatal = Commits().is_fatal
            raise StoreError("as if killed")
        await commit(self, batch)

    made = Commits()
    monkeypatch.setattr(SqliteStore, "commit", noted)
    return made


@asynccontextmanager
async def crashing(hosts, **options):
    async with Harness(hosts.runtimes["a"], state_dir=hosts.state, **options) as agent:
        with pytest.raises(StoreError, match="as if killed"):
            yield agent
    await hosts.runtimes["a"].let_go("s")


def fatal_at(edit, number):
    """The commit that holds that many changes of this kind, counted from now."""
    count = 0

    def is_fatal(changes):
        nonlocal count
        count += sum(change.edit is edit for change in changes)
        return count >= number

    return is_fatal


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_it_travels_in_pieces_and_its_file_is_read_off_the_loop(
    tmp_path, monkeypatch, commits
):
    readers, check = set(), rollouts._require_same

    def noted(*arguments):
        readers.add(threading.current_thread())
        return check(*arguments)

    monkeypatch.setattr(rollouts, "_require_same", noted)
    monkeypatch.delattr(StoredTranscript, "load")
    async with two_hosts(tmp_path) as hosts:
        monkeypatch.setattr(Journal, "travels", False)
        await hosts.say("a", LONG)
        monkeypatch.setattr(Journal, "travels", True)
        async with hosts.on("a") as r:
            await r.settled(await r.say(f"{LONG} again"))
            await r.settled(last := await r.say("last"))
            await r.agent.fork("s", "copy", before=last.id)
        assert await hosts.say("b", "other", "copy") == [LONG, f"{LONG} again", "other"]
    sizes = [sum(len(item) for change in each for item in change.items) for each in commits]
    assert max(sizes) < 4 * PIECE and sum(sizes) > 50 * PIECE
    assert readers and threading.current_thread() not in readers


@pytest.mark.parametrize(("edit", "number"), [(Edit.ADD_TO_DRAFT, 5), (Edit.ADOPT_DRAFT, 1)])
async def test_a_crash_during_an_undo_or_a_fork_leaves_what_was_there(
    tmp_path, commits, edit, number
):
    profile = Profile(cwd=make_repository(tmp_path / "repository"), worktree=True)
    team = {"profiles": {"web": profile}}
    async with two_hosts(tmp_path) as hosts:
        async with hosts.on("a", **team) as r:
            await r.agent.configure("s", profile="web")
            await r.settled(await r.say(LONG))
            await r.settled(await r.say("two"))
        for call, *arguments in (("undo", "s"), ("fork", "s", "copy")):
            commits.is_fatal = fatal_at(edit, number)
            async with crashing(hosts, **team) as agent:
                await getattr(agent, call)(*arguments)
        assert await hosts.say("b", "three", **team) == [LONG, "two", "three"]
        assert await hosts.say("b", "alone", "copy", **team) == ["alone"]
    assert sql(hosts.state, "SELECT * FROM hidden_items") == []


async def test_a_crash_in_the_middle_of_a_line_loses_only_that_line(tmp_path, commits):
    async with two_hosts(tmp_path) as hosts:
        await hosts.say("a", "one")
        commits.is_fatal = lambda changes: any(
            b" 1500 1501 " in item or b" 1510 1511 " in item
            for change in changes
            for item in change.items
        )
        async with crashing(hosts) as agent:
            await (await agent.submit("s", LONG, message_id="long")).wait()
        [(last,)] = sql(hosts.state, "SELECT item FROM transcripts ORDER BY position DESC LIMIT 1")
        assert not last.endswith(b"\n")
        async with hosts.on("b") as r:
            assert await r.settled(await r.agent.receipt("s", "long")) == ["answered"]
        assert await hosts.say("a", "three") == ["one", LONG, "three"]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_turns_are_found_wherever_the_pieces_are_cut(size):
    start = b'{"payload":{"type":"task_started","turn_id":"%d"}}\n'
    first = b"{}\n" + start % 1 + b'{"payload":{"text":"task_started"}}\n'
    whole, turns = first + start % 3 + b'{"half', rollouts.Turns()
    for offset in range(0, len(whole), size):
        turns.read(whole[offset : offset + size])
    sizes = [turns.size_before(turn) for turn in ("1", "3", "4", None)]
    assert sizes == [0, len(first), *[len(first + start % 3)] * 2]
    with pytest.raises(rollouts.BadRollout, match="no longer in it"):
        turns.size_before("2")


def test_nothing_from_the_store_names_a_file(tmp_path):
    home, base = tmp_path / "home", b'"history_base":{"thread_id":"../../x","end_byte_offset":1}'
    whole = io.BytesIO(b'{"type":"session_meta","payload":{"id":"../x",%s}}\n' % base)
    for name in ("../../../../x", "/x", ""):
        with pytest.raises(rollouts.BadRollout, match="not the id"):
            rollouts.write(home, name, whole)
    assert not list(tmp_path.iterdir())
    path = rollouts.write(home, rollouts.new_thread_id(), whole).path
    assert (path.is_relative_to(home), b".." in path.read_bytes()) == (True, False)
    assert path.stat().st_mode & 0o077 == 0
