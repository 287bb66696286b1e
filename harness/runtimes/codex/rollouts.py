"""Codex's rollouts: the files in its home that hold a thread, one JSON record a line.

The first line names the thread. That of a forked or reverted thread also points into another file,
which holds the earlier history. What travels is always *whole*: it points nowhere, so no session
depends on another's files, and no path ever comes from the store.

A rollout can be larger than memory, and so can one of its lines. It is only ever handled in pieces,
and every function that touches a file blocks.
"""

import fcntl
import glob
import hashlib
import itertools
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from harness.runtimes.codex.records import PUT_BACK, removed_turn

ARCHIVE = "archived_sessions"
PIECE_BYTES = 1 << 20
_SESSIONS = "sessions"
_ARRIVING = ".arriving-"
_FILE_NAME = re.compile(r"(?:rollout-.{20}|\.arriving-)(?P<thread>[0-9a-f-]{36})")
_MAX_HEADER_BYTES = 16 << 20
_MAX_TURN_START_BYTES = 1 << 16
_PUT_BACK_HEADING = re.compile(
    rb'.{0,300}"role":"developer".{0,100}"text":"%s(?P<turn>[\w-]+)"' % re.escape(PUT_BACK.encode())
)
_OF_A_COPY = ("history_base", "forked_from_id", "forked_from_ordinal_exclusive")
_EMPTY_RECORD = {"type": "event_msg", "payload": {"type": "token_count", "info": None}}


class BadRollout(Exception):
    """Its text says what is wrong, and quotes nothing of the conversation."""


class Position(NamedTuple):
    """How far a file has been read."""

    path: Path
    inode: int | None = None
    offset: int = 0


class _Part(NamedTuple):
    """What one file gives to a whole rollout: a first line, and then its bytes up to `end`."""

    first_line: bytes
    start: Position
    end: int


class Whole:
    """A thread's rollout with all that it takes from other files, up to its last whole line."""

    def __init__(self, home: Path, path: Path) -> None:
        """Raises `OSError` and `BadRollout`."""
        self.end = end_of_lines(Position(path))
        files = [(*_read_header(path), self.end.offset)]
        while base := files[0][0]["payload"].get("history_base"):
            source = _find(home, base["thread_id"])
            if any(start.path == source for _, start, _ in files):
                raise BadRollout("its files point at each other")
            files.insert(0, (*_read_header(source), base["end_byte_offset"]))
        (oldest, start, end), *later = files
        if not later:
            self._parts = [_Part(b"", start._replace(offset=0), end)]
            return
        # The newest header says what holds now. Records are numbered on from file to file.
        header = _without_base(later[-1][0]) | {"ordinal": oldest.get("ordinal", 0)}
        self._parts = [_Part(_line(header), start, end)]
        # Codex reads a history backwards, and would stop at a header.
        self._parts += [_Part(_line(own | _EMPTY_RECORD), start, end) for own, start, end in later]

    def pieces(self) -> Iterator[bytes]:
        """No file stays open between two of them. Raises `OSError` and `BadRollout`."""
        for first_line, position, end in self._parts:
            if first_line:
                yield first_line
            while position.offset < end:
                piece, position = read_piece(position, end)
                yield piece

    def has_same_records(self, other: IO[bytes]) -> bool:
        """The first lines do not count, since they differ from home to home."""
        other.seek(0)
        other.readline(_MAX_HEADER_BYTES)
        is_past_header = False
        for piece in self.pieces():
            if not is_past_header:
                _, newline, piece = piece.partition(b"\n")
                is_past_header = bool(newline)
            if other.read(len(piece)) != piece:
                return False
        return not other.read(1)


def end_of_lines(position: Position) -> Position:
    """Where the file's last whole line ends, if that is past `position`.

    Raises `OSError`, and `BadRollout` if it is another file by now.
    """
    with position.path.open("rb") as file:
        found = _require_same(file, position)
        end = _end_of_lines(file, position.offset, found.st_size)
    return Position(position.path, found.st_ino, end)


def read_piece(position: Position, end: int) -> tuple[bytes, Position]:
    """The next piece of what stands before `end`. Raises as `end_of_lines` does."""
    with position.path.open("rb") as file:
        found = _require_same(file, position._replace(offset=end))
        file.seek(position.offset)
        piece = file.read(min(end - position.offset, PIECE_BYTES))
    return piece, Position(position.path, found.st_ino, position.offset + len(piece))


def drop_half_line(file: IO[bytes]) -> bool:
    """Say whether there was one at the end."""
    size = file.seek(0, os.SEEK_END)
    return file.truncate(_end_of_lines(file, 0, size)) < size


def write(home: Path, thread: str, whole: IO[bytes]) -> Position:
    """Put it where Codex finds it as `thread`. Raises `OSError` and `BadRollout`."""
    header = _without_base(check(thread, whole))
    header["payload"]["id"] = thread
    if "session_id" in header["payload"]:
        header["payload"]["session_id"] = thread
    with _new_file(home, thread) as (file, path):
        file.write(_line(header))
        shutil.copyfileobj(whole, file)
        return Position(path, os.fstat(file.fileno()).st_ino, file.tell())


@contextmanager
def _new_file(home: Path, thread: str) -> Iterator[tuple[IO[bytes], Path]]:
    now = time.localtime()
    folder = home / _SESSIONS / time.strftime("%Y/%m/%d", now)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rollout-{time.strftime('%Y-%m-%dT%H-%M-%S', now)}-{thread}.jsonl"
    with tempfile.NamedTemporaryFile(dir=folder, prefix=f"{_ARRIVING}{thread}-") as file:
        yield file, path
        file.flush()
        os.link(file.name, path)  # Codex never sees half of it, and no file is overwritten.


def check(thread: str, whole: IO[bytes]) -> dict[str, Any]:
    """Read its header. Raises `BadRollout` unless it could be written."""
    if not is_thread_id(thread):
        raise BadRollout(f"{thread!r:.60} is not the id of a Codex thread")
    whole.seek(0)
    return _header(whole)


class Turns:
    """Finds where a rollout's turns begin, from its pieces in their order."""

    def __init__(self) -> None:
        self._starts: dict[str, int] = {}
        self._end_of_lines = 0
        self._open_line = b""
        """Only its beginning, if it is too long to be the start of a turn."""
        self._open_size = 0

    def read(self, piece: bytes) -> None:
        *ended, rest = piece.split(b"\n")
        for part in ended:
            self._extend_line(part)
            if b'"task_started"' in self._open_line:
                payload = _record(self._open_line)["payload"]
                if payload.get("type") == "task_started":
                    self._starts.setdefault(str(payload.get("turn_id")), self._end_of_lines)
            elif heading := _PUT_BACK_HEADING.match(self._open_line):
                self._starts.setdefault(heading["turn"].decode(), self._end_of_lines)
            self._end_of_lines += self._open_size + 1
            self._open_line, self._open_size = b"", 0
        self._extend_line(rest)

    def size_before(self, turn_id: str | None) -> int:
        """Of what comes before that turn, or else of all. 0 if that holds no turn."""
        end = self._end_of_lines
        if removed := removed_turn(turn_id):
            later = (start for id, start in self._starts.items() if id >= removed.turn)
            end = min(later, default=end)
        elif turn_id in self._starts:
            end = self._starts[turn_id]
        elif turn_id and any(other > turn_id for other in self._starts):
            # Ids grow with time. The newest turn may be named a moment before it is stored.
            raise BadRollout("the place to cut it at is no longer in it")
        if not any(start < end for start in self._starts.values()):
            return 0
        return end

    def _extend_line(self, part: bytes) -> None:
        self._open_line += part[: _MAX_TURN_START_BYTES - len(self._open_line)]
        self._open_size += len(part)


# For deleting a thread


def remove_unfinished(home: Path, threads: Collection[str]) -> set[str]:
    """Delete what a crash in `write` has left of these. Returns all threads that have files."""
    stored = set()
    for thread, path in _all_files(home):
        if not path.name.startswith(_ARRIVING):
            stored.add(thread)
        elif thread in threads:
            path.unlink(missing_ok=True)
    return stored


def parents_since(home: Path, oldest: str) -> dict[str, str | None]:
    """Each thread that is younger than that one, with its parent if it has one."""
    return {
        thread: _about(path).get("parent_thread_id")
        for thread, path in _all_files(home)
        if thread > oldest and path.suffix == ".jsonl"
    }


def tokens_of_children(home: Path, parent: str, oldest: str) -> list[dict[str, Any]]:
    """The last total of each thread that `parent` has started since the id `oldest` was made."""
    totals = {}
    for thread, its_parent in parents_since(home, oldest).items():
        if its_parent != parent:
            continue
        with files_of(home, thread)[0].open("rb") as file:
            for line in file:
                if b'"token_count"' not in line or not line.endswith(b"\n"):
                    continue
                match _record(line).get("payload"):
                    case {"type": "token_count", "info": {"total_token_usage": dict(total)}}:
                        totals[thread] = total
    return list(totals.values())


def files_of(home: Path, thread: str) -> list[Path]:
    """Newest first."""
    files = [path for owner, path in _all_files(home) if owner == thread]
    return sorted((path for path in files if path.suffix == ".jsonl"), key=_id_of, reverse=True)


def newest_files(home: Path) -> dict[str, Path]:
    """The file that each thread goes on in."""
    files = [(thread, path) for thread, path in _all_files(home) if path.suffix == ".jsonl"]
    return dict(sorted(files, key=lambda file: _id_of(file[1])))


def forks_made(home: Path, sources: Collection[str], since: float, until: float) -> list[str]:
    """The forks of those threads whose ids were made between two Unix times."""
    first, last = (f"{int(moment * 1000):012x}" for moment in (since, until))
    return [
        thread
        for thread, path in newest_files(home).items()
        if first <= thread.replace("-", "")[:12] <= last
        and _about(path).get("forked_from_id") in sources
    ]


def sources_of(home: Path, thread: str) -> set[str]:
    """The other threads whose files its own point into."""
    bases = {_base_of(path).get("thread_id") for path in files_of(home, thread)}
    return {owner for owner, path in _all_files(home) if _id_of(path) in bases} - {thread}


def readers_of(home: Path, source: Path) -> tuple[list[Path], int]:
    """The files of other threads that point into this one, and how much of it they read."""
    readers, size = [], 0
    for thread, path in _all_files(home):
        if path.suffix == ".jsonl" and thread != _thread_of(source):
            base = _base_of(path)
            if base.get("thread_id") == _id_of(source):
                readers.append(path)
                size = max(size, base["end_byte_offset"])
    return readers, size


def is_stand_in(path: Path, size: int) -> bool:
    """Whether the file is its thread's first, and holds no more than that."""
    return _id_of(path) == _thread_of(path) and path.stat().st_size <= size


def write_stand_in(home: Path, source: Path, size: int) -> str:
    """Copy the file's beginning to a new thread, with every record at the same offset.

    The same arguments give the same thread, so a second try after a crash leaves no stray copy.
    """
    digest = hashlib.sha256(f"{_id_of(source)} {size}".encode()).hexdigest()
    thread = _id_of(source)[:-12] + digest[:12]
    if files_of(home, thread):
        return thread
    with source.open("rb") as old, _new_file(home, thread) as (new, _):
        header = old.readline(_MAX_HEADER_BYTES)
        new.write(_with_id(header, "id|session_id", _thread_of(source), thread))
        while piece := old.read(max(0, min(size - old.tell(), PIECE_BYTES))):
            new.write(piece)
        new.flush()
        os.fsync(new.fileno())  # It is about to be the only copy.
    return thread


def point_at(reader: Path, source: Path, stand_in: str) -> None:
    """In position, since Codex may have the file open, and be adding to it."""
    with reader.open("r+b") as file:
        header = _with_id(file.readline(_MAX_HEADER_BYTES), "thread_id", _id_of(source), stand_in)
        os.pwrite(file.fileno(), header, 0)
        os.fsync(file.fileno())


def _with_id(header: bytes, keys: str, old: str, new: str) -> bytes:
    """Ids are all as long, and nothing else changes, so the line keeps its length."""
    return re.sub(f'("(?:{keys})":\\s*"){old}'.encode(), f"\\g<1>{new}".encode(), header)


def _all_files(home: Path) -> Iterator[tuple[str, Path]]:
    for folder in (_SESSIONS, ARCHIVE):
        for path in (home / folder).rglob("*"):
            if thread := _thread_of(path):
                yield thread, path


def _thread_of(path: Path) -> str:
    found = _FILE_NAME.match(path.name)
    if found is None:
        return ""
    return found["thread"]


def _id_of(path: Path) -> str:
    """What other files point at. A reverted thread's file has an id of its own."""
    return path.stem[-36:]


def _base_of(path: Path) -> dict[str, Any]:
    return _about(path).get("history_base") or {}


def _about(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, BadRollout):
        return dict(_read_header(path)[0]["payload"])
    return {}


# For a run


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


def _require_same(file: IO[bytes], position: Position) -> os.stat_result:
    found = os.fstat(file.fileno())
    if position.inode not in (None, found.st_ino) or found.st_size < position.offset:
        raise BadRollout("its file has been replaced")
    return found


def _end_of_lines(file: IO[bytes], start: int, end: int) -> int:
    while end > start:
        begin = file.seek(max(start, end - (1 << 16)))
        newline = file.read(end - begin).rfind(b"\n")
        if newline >= 0:
            return begin + newline + 1
        end = begin
    return start


def _find(home: Path, rollout_id: str) -> Path:
    """A reverted thread's file has an id of its own, at the end of its name."""
    if is_thread_id(rollout_id):
        for folder in (_SESSIONS, ARCHIVE):
            for path in (home / folder).rglob(f"rollout-*{rollout_id}.jsonl"):
                return path
    raise BadRollout("the file that it was copied from is missing")


def _read_header(path: Path) -> tuple[dict[str, Any], Position]:
    """The header, and where it ends."""
    with path.open("rb") as file:
        return _header(file), Position(path, os.fstat(file.fileno()).st_ino, file.tell())


def _header(file: IO[bytes]) -> dict[str, Any]:
    header = _record(file.readline(_MAX_HEADER_BYTES))
    if header.get("type") != "session_meta":
        raise BadRollout("it does not begin as Codex's rollouts do")
    return header


def _without_base(header: dict[str, Any]) -> dict[str, Any]:
    payload = {key: value for key, value in header["payload"].items() if key not in _OF_A_COPY}
    return header | {"payload": payload}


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
