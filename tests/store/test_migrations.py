"""Creating and migrating a database. tests/released/test_state.py runs what was migrated."""

import itertools
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import msgspec
import pytest

from harness.conformance.diagnosis import diagnose
from harness.queue.entry import Entry, Overflow
from harness.queue.message import Message, Reason
from harness.store.sqlite import FILE_NAME, directory, open_store
from harness.store.sqlite.migrations import FORMAT_VERSION

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "state"
NAMES = ["closed", "killed", "killed_on_codex"]
KILLED = 9

# The child of a fork touches nothing but SQLite, so other tests' idle threads do it no harm.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def copy_of(name, folder):
    if name != "new":
        shutil.copytree(RELEASED / name, folder)
    return folder


def open_and_close(folder):
    async def run():
        async with open_store(folder):
            pass

    anyio.run(run)


def query(folder, statement, *values):
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:
        return db.execute(statement, values).fetchall()


def contents(folder):
    """The schema and every row, but for the store's random id."""
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        [(id,)] = db.execute("SELECT id FROM store")
        return [line.replace(id, "") for line in db.iterdump()]


def is_killed_opening(folder, step):
    """Opens it in a child that dies before that SQL statement or change of a file, if it comes."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, KILLED)
        return status == KILLED
    steps, connect = itertools.count(), directory.connect

    def take_step(*_):
        if next(steps) == step:
            os._exit(KILLED)

    def traced(path):
        take_step()
        db = connect(path)
        # A small cache spills the open transaction to the disk, as a large database would.
        db.execute("PRAGMA cache_size = 1")
        db.set_trace_callback(take_step)
        return db

    def renaming(*paths, rename=os.replace):
        take_step()
        rename(*paths)
        take_step()

    try:
        directory.connect, os.replace = traced, renaming
        open_and_close(folder)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new", "closed", "killed"])
def test_killed_at_any_step_it_leaves_a_directory_that_opens_whole(name, tmp_path):
    undisturbed = copy_of(name, tmp_path / "undisturbed")
    open_and_close(undisturbed)
    whole = contents(undisturbed)
    for step in itertools.count():
        folder = copy_of(name, tmp_path / str(step))
        if not is_killed_opening(folder, step):
            break
        open_and_close(folder)
        assert contents(folder) == whole, step
        assert sorted(path.name for path in folder.glob("state*")) == [FILE_NAME]
    assert step > 20


@pytest.mark.parametrize("name", NAMES)
def test_a_migrated_database_has_the_schema_of_a_new_one_and_all_of_its_rows(name, tmp_path):
    def schema(folder):
        marks = [query(folder, f"PRAGMA {mark}") for mark in ("user_version", "application_id")]
        found = query(folder, "SELECT name, coalesce(sql, '') FROM sqlite_master")
        return marks, {name: "".join(sql.split()) for name, sql in found}

    def rows(folder):
        selections = [f"* FROM {table}" for table in ("events", "transcripts")]
        selections.append("session, id, body FROM bodies")
        selections.append("session, id, receipt FROM messages")
        unmoved = "'$.thread', '$.fresh', '$.override', '$.run', '$.approvals'"
        selections.append(f"session, json_extract(CAST(record AS TEXT), {unmoved}) FROM sessions")
        return [sorted(query(folder, f"SELECT {each} ORDER BY 1, 2")) for each in selections]

    old, migrated = copy_of(name, tmp_path / "old"), copy_of(name, tmp_path / "migrated")
    open_and_close(migrated)
    open_and_close(tmp_path / "new")
    assert schema(migrated) == schema(tmp_path / "new") != schema(old)
    assert query(migrated, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    assert rows(migrated) == rows(old)


UNCHANGED = {
    "order": 4,
    "mode": "queue",
    "delivery": "d",
    "via": "steer",
    "fallback": "review",
    "tries": 2,
    "redelivered": True,
    "reply": "so far",
}
NAMED = [
    ({}, {}),
    (UNCHANGED, UNCHANGED),
    ({"stage": 1}, {"stage": "sending"}),
    ({"stage": 2}, {"stage": "sent"}),
    ({"stage": 3, "in_history": True}, {"stage": "entered", "presence": "present"}),
    ({"stage": 4, "in_history": True}, {"stage": "seen", "presence": "present"}),
    ({"returned": True}, {"stage": "returned"}),
    ({"returned": True, "alone": True}, {"stage": "suspect"}),
    ({"returned": True, "alone": True, "stage": 1}, {"stage": "sending"}),
    ({"doubted": True}, {"presence": "doubtful"}),
    ({"doubted": True, "in_history": True}, {"presence": "perhaps_twice"}),
    ({"second_pass": True, "in_history": True, "doubted": True}, {"presence": "read"}),
    ({"kept": True}, {"pauses": 1}),
    ({"ceiling_s": 2.5}, {"max_wait_s": 2.5}),
    ({"direct": True}, {"opens_via": "start"}),
    ({"mode": "collect"}, {"mode": "collect", "opens_via": "collect"}),
    ({"mode": "collect", "direct": True}, {"mode": "collect", "opens_via": "start"}),
    ({"mode": "interrupt", "order": -1}, {"mode": "interrupt", "order": -1}),
    ({"withdrawn": {"code": "stopped", "text": "why"}}, {"withdrawn": Reason("stopped", "why")}),
    ({"removed": 3, "previews": ["a", "b"]}, {"overflow": Overflow(3, ("a", "b"))}),
]


@pytest.mark.anyio
@pytest.mark.parametrize(("flags", "named"), NAMED, ids=[" ".join(flags) for flags, _ in NAMED])
async def test_each_flag_of_version_1_becomes_its_named_state(flags, named, tmp_path):
    folder, message = copy_of("closed", tmp_path / "state"), Message("m", "text", "s")
    query(folder, "INSERT INTO bodies VALUES ('s', 'm', ?)", msgspec.json.encode(message))
    progress = json.dumps({"message": None} | flags).encode()
    query(folder, "INSERT INTO messages VALUES ('s', 'm', NULL, ?, NULL)", progress)
    async with open_store(folder) as store:
        [found] = await store.unsettled("s")
    expected = msgspec.convert(msgspec.to_builtins({"message": message} | named), Entry)
    assert msgspec.structs.asdict(found.entry) == msgspec.structs.asdict(expected)


@pytest.mark.anyio
async def test_open_runs_their_starters_and_pruned_events_of_version_1_are_known(tmp_path):
    folder = copy_of("closed", tmp_path / "state")
    for key, record in {"running": {"run": "r"}, "idle": {"starter": '"run":'}}.items():
        query(folder, "INSERT INTO sessions VALUES (?, ?, 0)", key, msgspec.json.encode(record))
    query(folder, "DELETE FROM events WHERE seq <= 5")
    async with open_store(folder) as store:
        assert {"running", "idle"} & set(await store.sessions_with_work()) == {"running"}
        assert (await store.session("idle")).work.origin.sender == '"run":'
        assert (await store.events("any", 0, 0, 0)).pruned_seq == 5


@pytest.mark.anyio
@pytest.mark.parametrize("name", NAMES)
async def test_the_doctor_migrates_nothing(name, tmp_path):
    folder, untouched = copy_of(name, tmp_path / "state"), copy_of(name, tmp_path / "untouched")
    *_, finding = await diagnose(str(tmp_path / "no codex"), None, folder)
    assert (finding.topic, finding.level) == ("state", "ok")
    assert query(folder, "PRAGMA user_version") == [(1,)]
    for table in ("sqlite_master", "messages", "sessions", "events"):
        assert query(folder, f"SELECT * FROM {table}") == query(untouched, f"SELECT * FROM {table}")
