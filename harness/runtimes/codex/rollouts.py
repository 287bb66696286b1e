"""Codex's rollouts: the files in its home that hold a thread, one JSON record a line.

The first line names the thread. That of a forked or reverted thread also points into another file,
which holds the earlier history. What travels is always *whole*: it points nowhere, so no session
depends on another's files, and no path ever comes from the store.
"""

import fcntl
import glob
import io
import itertools
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

ARCHIVE = "archived_sessions"
_SESSIONS = "sessions"
_OF_A_COPY = ("history_base", "forked_from_id", "forked_from_ordinal_exclusive")
_EMPTY_RECORD = {"type": "event_msg", "payload": {"type": "token_count", "info": None}}


class BadRollout(Exception):
    """Its text says what is wrong, and quotes nothing of the conversation."""


class Place(NamedTuple):
    """How far a file has been read."""

    path: Path
    inode: int | None = None
    offset: int = 0


def read_whole(home: Path, path: Path) -> tuple[bytes, Place]:
    """With all that it takes from other files. Raises `OSError` and `BadRollout`."""
    own, place = read_on(Place(path))
    parts, seen = [own], {path}
    base = _header(own)["payload"].get("history_base")
    while base:
        source = _find(home, base["thread_id"])
        if source in seen:
            raise BadRollout("its files point at each other")
        seen.add(source)
        with source.open("rb") as file:
            parts.append(file.read(base["end_byte_offset"]))
        base = _header(parts[-1])["payload"].get("history_base")
    if len(parts) == 1:
        return own, place
    # The newest header says what holds now. Records are numbered on from file to file.
    first, *later = reversed(parts)
    header = _header(own) | {"ordinal": _header(first).get("ordinal", 0)}
    for key in _OF_A_COPY:
        header["payload"].pop(key, None)
    joined = [_line(header), body(first)]
    for part in later:
        # Codex reads a history backwards, and would stop at a header.
        joined += [_line(_header(part) | _EMPTY_RECORD), body(part)]
    return b"".join(joined), place


def read_on(place: Place) -> tuple[bytes, Place]:
    """The whole lines that have been added. Raises `OSError`, and `BadRollout` for another file."""
    with place.path.open("rb") as file:
        found = os.fstat(file.fileno())
        if place.inode not in (None, found.st_ino) or found.st_size < place.offset:
            raise BadRollout("its file has been replaced")
        file.seek(place.offset)
        data = file.read()
    lines = data[: data.rfind(b"\n") + 1]
    return lines, Place(place.path, found.st_ino, place.offset + len(lines))


def write(home: Path, thread: str, whole: bytes) -> Path:
    """Put it where Codex finds it as `thread`. Raises `OSError` and `BadRollout`."""
    check(thread, whole)
    header = _header(whole)
    header["payload"]["id"] = thread
    if "session_id" in header["payload"]:
        header["payload"]["session_id"] = thread
    for key in _OF_A_COPY:
        header["payload"].pop(key, None)
    now = time.localtime()
    folder = home / _SESSIONS / time.strftime("%Y/%m/%d", now)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rollout-{time.strftime('%Y-%m-%dT%H-%M-%S', now)}-{thread}.jsonl"
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".arriving-") as file:
        file.write(_line(header))
        file.write(body(whole))
        file.flush()
        os.link(file.name, path)  # Codex never sees half of it, and no file is overwritten.
    return path


def check(thread: str, whole: bytes) -> None:
    """Raises `BadRollout` unless it could be written."""
    if not is_thread_id(thread):
        raise BadRollout(f"{thread!r:.60} is not the id of a Codex thread")
    _header(whole)


def body(whole: bytes) -> bytes:
    """All but the first line, which differs from home to home."""
    return whole.partition(b"\n")[2]


def before_turn(whole: bytes, turn_id: str | None) -> bytes:
    """What comes before that turn, or else all. Empty if that holds no turn."""
    turns = dict(reversed(list(_turn_starts(whole))))
    end = len(whole)
    if turn_id in turns:
        end = turns[turn_id]
    elif turn_id and any(other > turn_id for other in turns):
        # Ids grow with time. The newest turn may be named a moment before it is stored.
        raise BadRollout("the place to cut it at is no longer in it")
    if not any(start < end for start in turns.values()):
        return b""
    return whole[:end]


def input_of(home: Path, thread: str, turn_id: str) -> set[str]:
    """The texts of the messages that entered from that turn's start on. Raises `OSError`."""
    texts: set[str] = set()
    for path in (home / _SESSIONS).rglob(f"rollout-*{glob.escape(thread)}*.jsonl"):
        with path.open("rb") as file:
            for line in itertools.dropwhile(lambda line: turn_id.encode() not in line, file):
                payload = _record(line)["payload"]
                if payload.get("role") == "user":
                    texts.update(part.get("text", "") for part in payload.get("content", ()))
    return texts


def is_held(home: Path, thread: str) -> bool:
    """Whether some Codex on this home has the thread loaded, and so may write to its file."""
    if not is_thread_id(thread):
        return False
    try:
        with (home / "thread-writer-locks" / f"{thread}.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def new_thread_id() -> str:
    """A UUID of version 7, as Codex makes them."""
    milliseconds, random = f"{time.time_ns() // 1_000_000:012x}", uuid.uuid4().hex
    return str(uuid.UUID(f"{milliseconds}7{random[13:]}"))


def is_thread_id(name: str) -> bool:
    try:
        return str(uuid.UUID(name)) == name
    except ValueError:
        return False


def _turn_starts(whole: bytes) -> Iterator[tuple[str, int]]:
    offset = 0
    for line in io.BytesIO(whole):
        if b'"task_started"' in line:
            payload = _record(line)["payload"]
            if payload.get("type") == "task_started":
                yield str(payload.get("turn_id")), offset
        offset += len(line)


def _find(home: Path, rollout_id: str) -> Path:
    """A reverted thread's file has an id of its own, at the end of its name."""
    if is_thread_id(rollout_id):
        for folder in (_SESSIONS, ARCHIVE):
            for path in (home / folder).rglob(f"rollout-*{rollout_id}.jsonl"):
                return path
    raise BadRollout("the file that it was copied from is missing")


def _header(data: bytes) -> dict[str, Any]:
    header = _record(io.BytesIO(data).readline())
    if header.get("type") != "session_meta":
        raise BadRollout("it does not begin as Codex's rollouts do")
    return header


def _record(line: bytes) -> dict[str, Any]:
    """A line that a crash has cut short counts as empty, as it does for Codex."""
    try:
        record = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {"payload": {}}
    if not isinstance(record.get("payload"), dict):
        return {"payload": {}}
    return record


def _line(record: dict[str, Any]) -> bytes:
    return msgspec.json.encode(record) + b"\n"
