"""Brings a database to the current format.

A new database takes the same steps as an old one, so the two cannot differ. A step is never edited
once it is released, and uses no type that a later release might change. All steps share one
transaction: a process that is killed midway leaves the old format, whole.
"""

import json
import sqlite3
import uuid
from typing import Any

APPLICATION_ID = int.from_bytes(b"Mdtn")


def _run(db: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, this does not end the transaction."""
    for statement in script.split(";"):
        db.execute(statement)


def _to_version_1(db: sqlite3.Connection) -> None:
    _run(
        db,
        f"""
        CREATE TABLE messages (
            session TEXT, id TEXT, receipt BLOB, progress BLOB, settled_seq INTEGER,
            PRIMARY KEY (session, id));
        CREATE INDEX messages_by_settling ON messages (settled_seq) WHERE settled_seq IS NOT NULL;
        CREATE TABLE bodies (session TEXT, id TEXT, body BLOB NOT NULL, PRIMARY KEY (session, id));
        CREATE TABLE sessions (
            session TEXT PRIMARY KEY, record BLOB NOT NULL, touched REAL NOT NULL);
        CREATE INDEX sessions_by_age ON sessions (touched);
        CREATE TABLE events (seq INTEGER PRIMARY KEY, session TEXT NOT NULL, data BLOB NOT NULL);
        CREATE INDEX events_by_session ON events (session);
        CREATE TABLE transcripts (
            position INTEGER PRIMARY KEY, session TEXT NOT NULL, item BLOB NOT NULL);
        CREATE INDEX transcripts_by_session ON transcripts (session);
        PRAGMA application_id = {APPLICATION_ID}
        """,
    )


def _to_version_2(db: sqlite3.Connection) -> None:
    """Ages are now counted on the store's own clock, on which everything here is new."""
    _run(
        db,
        """
        ALTER TABLE messages RENAME COLUMN settled_seq TO settled_at;
        UPDATE messages SET settled_at = 0 WHERE settled_at IS NOT NULL;
        ALTER TABLE sessions RENAME TO old_sessions;
        CREATE TABLE sessions (
            session TEXT PRIMARY KEY, record BLOB, touched INTEGER NOT NULL,
            busy INTEGER NOT NULL DEFAULT 0, pruned_seq INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
        INSERT INTO sessions (session, record, touched) SELECT session, record, 0 FROM old_sessions;
        DROP TABLE old_sessions;
        CREATE INDEX sessions_by_age ON sessions (touched);
        CREATE INDEX busy_sessions ON sessions (session) WHERE busy;
        CREATE TABLE attachments (
            session TEXT, id TEXT, stored_at INTEGER NOT NULL, data BLOB NOT NULL,
            PRIMARY KEY (session, id));
        ALTER TABLE bodies ADD COLUMN seq INTEGER;
        ALTER TABLE bodies ADD COLUMN at REAL;
        CREATE TABLE history (
            session TEXT NOT NULL, seq INTEGER NOT NULL, id TEXT, run TEXT, mark TEXT,
            stored_at INTEGER NOT NULL, item BLOB NOT NULL, failed BLOB);
        CREATE INDEX history_by_session ON history (session, seq);
        CREATE TABLE usage (
            session TEXT, sender TEXT, model TEXT,
            input INTEGER NOT NULL, cached INTEGER NOT NULL, output INTEGER NOT NULL,
            PRIMARY KEY (session, sender, model)) WITHOUT ROWID;
        CREATE TABLE outboxes (
            name TEXT PRIMARY KEY, channel TEXT, prefix TEXT NOT NULL,
            waiting INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
        CREATE TABLE posts (
            number INTEGER PRIMARY KEY, outbox TEXT NOT NULL, key TEXT NOT NULL,
            session TEXT NOT NULL, line TEXT NOT NULL, request TEXT, attachment TEXT,
            state TEXT, reason TEXT, turn INTEGER, since REAL, joined_at REAL, settled_at REAL,
            tries INTEGER NOT NULL DEFAULT 0, progress INTEGER NOT NULL DEFAULT 0, lapsed TEXT,
            content BLOB NOT NULL, UNIQUE (outbox, key));
        CREATE INDEX posts_by_session ON posts (session);
        CREATE INDEX waiting_posts ON posts (outbox, line, turn, since) WHERE state = 'waiting';
        CREATE INDEX given_up_posts ON posts (outbox) WHERE state = 'given_up';
        CREATE INDEX posts_by_settling ON posts (settled_at) WHERE settled_at IS NOT NULL;
        CREATE INDEX posts_by_request ON posts (request, session) WHERE request IS NOT NULL;
        CREATE INDEX posts_by_file ON posts (attachment, session) WHERE attachment IS NOT NULL;
        CREATE TABLE post_lines (
            outbox TEXT, line TEXT, waiting INTEGER NOT NULL, ready_at REAL NOT NULL, lease TEXT,
            held_s REAL, touched REAL NOT NULL, PRIMARY KEY (outbox, line)) WITHOUT ROWID;
        CREATE INDEX lines_by_readiness ON post_lines (outbox, ready_at);
        CREATE TABLE post_messages (
            session TEXT, id TEXT, number INTEGER, PRIMARY KEY (session, id, number)) WITHOUT ROWID;
        CREATE INDEX messages_by_post ON post_messages (number);
        CREATE TABLE notes (
            book TEXT, key BLOB, value BLOB NOT NULL, number INTEGER NOT NULL,
            PRIMARY KEY (book, key)) WITHOUT ROWID;
        CREATE INDEX notes_by_age ON notes (book, number);
        CREATE TABLE store (id TEXT NOT NULL, unowned_seq INTEGER NOT NULL)
        """,
    )
    # Version 1 did not note whose events it had pruned.
    db.execute(
        "INSERT INTO store SELECT ?, coalesce(min(seq), 1) - 1 FROM events", (uuid.uuid4().hex,)
    )
    for session, data in db.execute("SELECT session, record FROM sessions").fetchall():
        record = json.loads(data)
        record["work"] = {"origin": {"sender": record.pop("starter", None)}}
        values = json.dumps(record).encode(), bool(record.get("run")), session
        db.execute("UPDATE sessions SET record = ?, busy = ? WHERE session = ?", values)
    rows = db.execute("SELECT rowid, progress FROM messages WHERE progress NOT NULL").fetchall()
    for row, progress in rows:
        named = json.dumps(_name_the_states(json.loads(progress))).encode()
        db.execute("UPDATE messages SET progress = ? WHERE rowid = ?", (named, row))


def _name_the_states(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept a message's progress in flags, and left out whatever had its default."""
    same = "order mode delivery via fallback tries redelivered withdrawn reply"
    new = {key: old[key] for key in same.split() if key in old}
    new["max_wait_s"] = old.get("ceiling_s", 0)
    new["pauses"] = int(old.get("kept", False))
    if old.get("removed"):
        new["overflow"] = {"count": old["removed"], "previews": old.get("previews", [])}

    if old.get("stage"):
        new["stage"] = {1: "sending", 2: "sent", 3: "entered", 4: "seen"}[old["stage"]]
    elif old.get("alone"):
        new["stage"] = "suspect"
    elif old.get("returned"):
        new["stage"] = "returned"

    if old.get("second_pass"):
        new["presence"] = "read"
    elif old.get("in_history") and old.get("doubted"):
        new["presence"] = "perhaps_twice"
    elif old.get("in_history"):
        new["presence"] = "present"
    elif old.get("doubted"):
        new["presence"] = "doubtful"

    if old.get("direct"):
        new["opens_via"] = "start"
    elif old.get("mode") == "collect":
        new["opens_via"] = "collect"
    return new


def _to_version_3(db: sqlite3.Connection) -> None:
    _run(
        db,
        """
        CREATE TABLE hidden_items (
            position INTEGER PRIMARY KEY, session TEXT NOT NULL, is_draft INTEGER NOT NULL);
        CREATE INDEX hidden_items_by_session ON hidden_items (session);
        CREATE TABLE threads (
            number INTEGER PRIMARY KEY, session TEXT NOT NULL, thread TEXT NOT NULL, held_by TEXT,
            UNIQUE (session, thread));
        CREATE TABLE daily_usage (
            day INTEGER, payer TEXT, model TEXT,
            input INTEGER NOT NULL, cached INTEGER NOT NULL, output INTEGER NOT NULL,
            PRIMARY KEY (day, payer, model)) WITHOUT ROWID;
        ALTER TABLE post_lines ADD abandoned INTEGER NOT NULL DEFAULT 0;
        CREATE INDEX untried_lines ON post_lines (outbox, ready_at) WHERE held_s IS NULL;
        CREATE TABLE given_up_counts (
            outbox TEXT, reason TEXT, count INTEGER NOT NULL,
            PRIMARY KEY (outbox, reason)) WITHOUT ROWID;
        ALTER TABLE sessions ADD title TEXT;
        ALTER TABLE sessions ADD active_at REAL NOT NULL DEFAULT 0;
        ALTER TABLE sessions ADD titled_at INTEGER;
        CREATE INDEX titles_by_age ON sessions (titled_at) WHERE title NOT NULL;
        CREATE INDEX recent_sessions ON sessions (active_at, session)
        """,
    )
    _type_codex_records(db)
    _list_sessions_by_history(db)


def _list_sessions_by_history(db: sqlite3.Connection) -> None:
    """Each session gets its title from its oldest message, and its time from its newest item."""
    oldest = """SELECT item, stored_at FROM history WHERE session = ? AND id NOT NULL
        ORDER BY seq LIMIT 1"""
    newest = "SELECT item FROM history WHERE session = ? ORDER BY seq DESC LIMIT 1"
    for key in db.execute("SELECT session FROM sessions WHERE record NOT NULL").fetchall():
        for item, stored_at in db.execute(oldest, key).fetchall():
            title = " ".join(json.loads(item)["text"][:1000].split())[:100] or None
            query = "UPDATE sessions SET title = ?, titled_at = ? WHERE session = ?"
            db.execute(query, (title, stored_at, *key))
        for (item,) in db.execute(newest, key).fetchall():
            at = json.loads(item)["at"]
            db.execute("UPDATE sessions SET active_at = ? WHERE session = ?", (at, *key))


def _type_codex_records(db: sqlite3.Connection) -> None:
    """Version 2 told Codex's transcript items apart by prefixes. Each now names its type in JSON.

    A row does not say which runtime wrote it, so these match all that is fixed in an item's start.
    """
    starts = {
        b'codex-bookmark {"thread":"': b'{"type":"codex.bookmark","thread":"',
        b'{"type":"codex","instructions":"': b'{"type":"codex.briefing","instructions":"',
        b"codex-rollout 1\n": b'{"type":"codex.rollout","format":1}\n',
    }
    # One row at a time, since the pieces of rollouts can add up to any size.
    next_row = """SELECT position, item FROM transcripts
        WHERE position > ? AND substr(item, 1, ?) = ? ORDER BY position LIMIT 1"""
    for old, new in starts.items():
        position = 0
        while rows := db.execute(next_row, (position, len(old), old)).fetchall():
            [(position, item)] = rows
            typed = new + item.removeprefix(old)
            db.execute("UPDATE transcripts SET item = ? WHERE position = ?", (typed, position))


_STEPS = (_to_version_1, _to_version_2, _to_version_3)
FORMAT_VERSION = len(_STEPS)


def format_version(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    return version


def migrate(db: sqlite3.Connection) -> int:
    """Returns the version that it found."""
    found = format_version(db)
    if found < FORMAT_VERSION:
        db.execute("BEGIN IMMEDIATE")
        with db:
            for step in _STEPS[found:]:
                step(db)
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    return found
