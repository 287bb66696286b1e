"""What other programs can do to a state directory. Nothing is acknowledged and then lost."""

import os
import shutil
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from harness import Harness, StoreError
from harness.store.sqlite import FILE_NAME, connections, queries
from tests.sessions.toy import Toy, until_stopped
from tests.watching import eventually, watching

pytestmark = pytest.mark.anyio

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "state"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "size"),
    [*(("closed", size) for size in (0, 1, 100, 512, 4096)), ("killed", 0), ("killed", 1)],
)
async def test_a_file_that_was_cut_short_does_not_pass_for_a_new_one(tmp_path, name, size):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    os.truncate(folder / FILE_NAME, size)
    before = files(folder)
    with pytest.raises(StoreError, match="corrupt"):
        async with Harness(Toy(), state_dir=folder):
            pass
    assert files(folder) == before


def replaced(folder):
    moved = folder.rename(folder.with_name("moved"))
    shutil.copytree(moved, folder)


HARM = {
    "directory deleted": shutil.rmtree,
    "directory replaced": replaced,
    "file deleted": lambda folder: (folder / FILE_NAME).unlink(),
    "log deleted": lambda folder: (folder / f"{FILE_NAME}-wal").unlink(),
    "file emptied": lambda folder: os.truncate(folder / FILE_NAME, 0),
}


@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
async def test_a_host_whose_files_are_taken_away_acknowledges_nothing_more(tmp_path, harm):
    folder = tmp_path / "state"
    async with Harness(Toy(), state_dir=folder) as agent:
        await agent.submit("s", "/status", message_id="before")
        # This comes after the first pruning, which would else find the harm by itself.
        await agent.submit("s", "/status")
        harm(folder)
        for _ in range(2):
            with pytest.raises(StoreError, match="restore a backup"):
                await agent.submit("s", "After.", message_id="after")
        assert (agent.load().accepting, agent.runtime.given) == (False, [])
    if harm is replaced:
        async with Harness(Toy(), state_dir=folder) as agent:
            assert await agent.receipt("s", "before") and not await agent.receipt("s", "after")


HOLDER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("BEGIN EXCLUSIVE")
print("locked", flush=True)
sys.stdin.read()
"""


@asynccontextmanager
async def locked_by_another_process(folder):
    command = [sys.executable, "-I", "-c", HOLDER, folder / FILE_NAME]
    async with await anyio.open_process(command) as holder:
        await holder.stdout.receive()
        yield


async def test_a_write_lock_is_waited_out_and_reads_and_stops_go_on_meanwhile(tmp_path, caplog):
    ended = []

    async def work(run):
        ended.append(await until_stopped(run))
        return ended[0]

    async with watching(Toy(work=work), state_dir=tmp_path) as r:
        running = await r.say("work")
        await r.reach(running, "seen")
        async with anyio.create_task_group() as tasks, locked_by_another_process(tmp_path):
            tasks.start_soon(r.say, "Meanwhile.", "other")
            await eventually(lambda: "another program has locked" in caplog.text)
            assert (await r.agent.status("stranger")).state == "idle"
            tasks.start_soon(r.agent.stop, "s")
            await eventually(lambda: ended)
            assert not r.all("receipt", session="other")
        await r.event("receipt", session="other", state="answered")
        assert await r.settled(running) == ["interrupted"]
        assert [e.seq for e in r.events] == list(range(1, len(r.events) + 1))


async def test_a_write_lock_that_never_ends_is_named(tmp_path, monkeypatch):
    assert connections.LOCK_WAIT_S >= 60
    monkeypatch.setattr(connections, "LOCK_WAIT_S", 0.01)
    async with Harness(Toy(), state_dir=tmp_path) as agent, locked_by_another_process(tmp_path):
        with pytest.raises(StoreError, match="another program holds the write lock"):
            await agent.submit("s", "Hello.")


async def test_reads_that_fail_at_start_up_are_not_taken_for_crashes(tmp_path, monkeypatch):
    """Two crashes in a row would have the messages settled unread."""
    async with watching(Toy(work=until_stopped), state_dir=tmp_path, drain_s=0) as r:
        waiting = []
        for session in "abc":
            await r.reach(await r.say("work", session), "seen")
            waiting.append(await r.say("later", session, mode="followup"))

    read = queries.unsettled

    def fail_for_b(db, session, with_bodies):
        if session == "b":
            raise OSError("the disk is away")
        return read(db, session, with_bodies)

    with monkeypatch.context() as patched:
        patched.setattr(queries, "unsettled", fail_for_b)
        for _ in range(3):
            with pytest.raises(StoreError, match="the disk is away"):
                async with Harness(Toy(), state_dir=tmp_path):
                    pass
    async with Harness(Toy(), state_dir=tmp_path) as agent:
        receipts = [await agent.receipt(each.session, each.id) for each in waiting]
        assert [(await each.wait()).state for each in receipts] == ["answered"] * 3
