"""The state directory. The chaos trial in `tests/trials` kills a host at random moments."""

import json
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from harness import Harness, HarnessClosed, QueueSettings, StoreError
from harness.store.sqlite import FILE_NAME, queries
from harness.testing import Gate, ScriptedModel
from tests.puppet import puppeted
from tests.sessions.toy import Toy, until_stopped
from tests.watching import codex_children, eventually, processes, texts, watching

pytestmark = pytest.mark.anyio

HOST = """
import json, sys, types, anyio
from tests import watching

async def main(name, state_dir, model):
    runtime = getattr(watching, name)(types.SimpleNamespace(**json.loads(model)))
    window = watching.QueueSettings(debounce_ms=60_000)
    async with watching.watching(runtime, state_dir=state_dir, queue=window) as r:
        await r.say("/queue followup")
        first = await r.say("first", message_id="first")
        await r.reach(first, "seen")
        await r.say("second", message_id="second", images=[watching.picture()])
        await r.say("third", message_id="third")
        await r.agent.report("s", "a result", run_id="child")
        print("stored", flush=True)
        await anyio.sleep_forever()

anyio.run(main, *sys.argv[1:])
"""


async def test_everything_survives_kill_9_and_runs_with_no_nudge(runtime, tmp_path):
    async with ScriptedModel(["Working.", Gate()], default="Done.") as model:
        place = {name: str(getattr(model, name)) for name in ("home", "cwd", "base_url")}
        command = [sys.executable, "-c", HOST, runtime.__name__, tmp_path, json.dumps(place)]
        async with await anyio.open_process(command, cwd=Path(__file__).parents[2]) as host:
            await BufferedByteReceiveStream(host.stdout).receive_until(b"stored", 100)
            children = set(codex_children(host.pid))
            host.kill()
        await eventually(lambda: children.isdisjoint(processes(lambda *_: True)))

        async with watching(runtime(model), state_dir=tmp_path) as r:
            ids = ("first", "second", "result:child", "third")
            receipts = [await r.agent.receipt("s", id) for id in ids]
            states = await r.settled(*receipts)
            assert (await r.say("again", message_id="third")).reply == "Done."
            assert (await r.agent.status("s")).settings.mode == "followup"
    assert states[1:] == ["answered"] * 3
    assert (states[0], receipts[0].code) == ("failed", "runtime_lost")
    last = model.prompts[-1]
    assert [text for text in texts(last) if text != "a result"] == ["first", "second", "third"]
    assert (texts(last).count("a result"), len(last.images)) == (1, 1)
    assert [e.seq for e in r.events if e.seq] == list(range(1, r.events[-1].seq + 1))
    [failed] = r.all("run.ended", status="failed")
    assert failed.reason == "the host ended during the run"


async def test_leaving_drains_for_a_time_and_keeps_what_did_not_run(runtime, tmp_path):
    gate = Gate()
    async with ScriptedModel("Quick.", ["Slow.", gate]) as model:
        async with watching(runtime(model), state_dir=tmp_path, drain_s=60) as r:
            drained = await r.say("A")
        async with watching(runtime(model), state_dir=tmp_path) as r:
            stopped, kept = [await r.say(text, mode="followup") for text in "BC"]
            await r.reach(stopped, "seen")
        assert (drained.reply, stopped.state, kept.state) == ("Quick.", "interrupted", "queued")
        with pytest.raises(HarnessClosed, match="kept for its next start"):
            await kept.wait()
        async with watching(runtime(model), state_dir=tmp_path) as r:
            assert await r.settled(await r.agent.receipt("s", kept.id)) == ["answered"]
    assert texts(model.prompts[-1]) == ["A", "B", "C"]


async def test_writes_leave_the_event_loop_free_and_concurrent_ones_share_a_commit(
    tmp_path, monkeypatch
):
    commits, commit, proceed = [], queries.commit, threading.Event()

    def slow_commit(db, batch, now):
        commits.append(len(batch.messages))
        assert proceed.wait(60)
        commit(db, batch, now)

    monkeypatch.setattr(queries, "commit", slow_commit)
    async with puppeted(state_dir=tmp_path) as r, anyio.create_task_group() as tasks:
        tasks.start_soon(r.say, "/status", "first")
        await eventually(lambda: commits)
        for number in range(50):
            tasks.start_soon(r.say, "/status", str(number))
        # Each session is first read on a thread, so tasks that are blocked may yet have to write.
        await eventually(lambda: len(r.agent._host._journal._open.batch.messages) == 50)
        assert r.events == []
        proceed.set()
    assert commits == [1, 50]


async def test_a_full_disk_is_an_error_and_never_a_false_acknowledgement(tmp_path):
    accepted, queue = [], QueueSettings("followup", cap=100)
    runtime = Toy(**{"x" * 10_000: until_stopped})
    async with Harness(runtime, state_dir=tmp_path, queue=queue) as agent:
        async with agent.events() as events:
            agent._host.store._writer._db.execute("PRAGMA max_page_count = 60")
            with pytest.raises(StoreError, match="disk is full"):
                for number in range(100):
                    accepted.append(await agent.submit("s", "x" * 10_000, message_id=str(number)))
            with pytest.raises(StoreError):
                async for event in events:
                    assert getattr(event, "id", None) != str(len(accepted))
        with pytest.raises(StoreError):
            await accepted[-1].wait()
        assert not agent.load().accepting
    async with watching(runtime, state_dir=tmp_path) as r:
        found = [await r.agent.receipt("s", str(number)) for number in range(len(accepted) + 1)]
    assert (all(found[:-1]), found[-1]) == (True, None)


def newer(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def foreign(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE other (x)")


def overwritten(path):
    path.write_text("not a database\n" * 100)


def damaged(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * 4096 + data[8192:])


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (newer, "format version 99"),
        (foreign, "not a Midturn database"),
        (overwritten, "corrupt"),
        (damaged, "corrupt"),
    ],
)
async def test_a_file_that_cannot_be_used_is_named_and_left_alone(tmp_path, harm, named):
    async with puppeted(state_dir=tmp_path) as r:
        await r.say("/status")
    path = tmp_path / FILE_NAME
    harm(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=named):
        async with puppeted(state_dir=tmp_path):
            pass
    assert path.read_bytes() == before


async def test_a_second_process_is_refused_and_the_files_are_private(tmp_path):
    second = "import sys, pathlib; from harness.store.sqlite import open_store as o\n"
    second += "import anyio; anyio.run(o(pathlib.Path(sys.argv[1])).__aenter__)"
    state_dir = tmp_path / "new" / "state"
    async with puppeted(state_dir=state_dir):
        done = await anyio.run_process([sys.executable, "-c", second, state_dir], check=False)
    assert b"in use by another Midturn" in done.stderr
    assert [path.stat().st_mode & 0o077 for path in (state_dir, state_dir / FILE_NAME)] == [0, 0]
