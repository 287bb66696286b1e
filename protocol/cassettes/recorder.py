"""Writes a cassette of whatever passes through a transport."""

import copy
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

import anyio
import msgspec

from protocol.cassettes.errors import CassetteError
from protocol.cassettes.format import VERSION, Entry, Header, load
from protocol.cassettes.frames import (
    Frame,
    decode,
    dig,
    is_off_record,
    piece_in,
    streams_ended_by,
    text_at,
    thread_of,
)
from protocol.cassettes.scrub import Filter, Paths, Scrubber
from protocol.errors import AgentError, ConnectionClosed
from protocol.messages import ServerInfo
from protocol.transports.base import Opener, Transport, TransportWrapper

MAX_HELD_ENTRIES = 50_000
"""Entries wait in memory behind a text that is still streaming, up to this many."""

Side: TypeAlias = Literal["client", "server"]
_OTHER_SIDE: dict[Side, Side] = {"client": "server", "server": "client"}


class Recorder:
    """Records connections into the cassette at `path`, replacing any file there.

    Each of `filters` is a compiled pattern, whose matches become `<secret>`, or a function from
    frame to frame. `paths` names folders to scrub, besides the working, home and temporary ones.
    `ignore` names client methods to leave out, with their replies.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        filters: Iterable[Filter] = (),
        paths: Paths | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self.path = Path(path)
        self._scrubber = Scrubber(filters, paths)
        self._ignore = set(ignore)
        self._connections = 0
        self._started_s = 0.0
        self._codex: str | None = None
        self._has_header = False
        self._tap: Tap | None = None
        self._noted_requests = 0
        self._held: deque[tuple[Entry, _Stream | None]] = deque()
        self._streams: dict[tuple[int, str | None, str, str], _Stream] = {}

    def leave_out(self, method: str) -> None:
        """Add the client method `method` to `ignore`. Call this before the first connection."""
        self._ignore.add(method)

    def resume(self) -> None:
        """Add connections to the cassette that an earlier recorder wrote, and do not replace it."""
        self.path = self.path.absolute()
        cassette = load(self.path)
        self._codex, self._has_header = cassette.header.codex, True
        for entry in cassette.entries.values():
            self._connections = max(self._connections, entry.connection)
            self._started_s = anyio.current_time() - entry.at_ms / 1000

    @property
    def has_met_codex(self) -> bool:
        """Whether a server has said which version it is."""
        return self._codex not in (None, "unknown")

    @asynccontextmanager
    async def wrap(self, opener: Opener) -> AsyncIterator[Transport]:
        """Open the transport `opener`, and record it as the cassette's next connection.

        Raises `CassetteError` if the file cannot be written.
        """
        async with opener as transport:
            with self.tape() as tape:
                tap = self._tap = Tap(transport, tape)
                # A replay has no process, so no recorded request may depend on there being one.
                tap.pid = None
                try:
                    yield tap
                finally:
                    tap.closed = True

    def note_request(self, method: str, params: Frame) -> Callable[[Frame], None]:
        """Record what the server has asked by another way, as a request on its latest connection.

        Returns the function that records the result.
        """
        self._noted_requests += 1
        tap, id = self._tap, f"{method}-{self._noted_requests}"

        def note(side: Side, frame: Frame) -> None:
            if tap:
                tap.note(side, [msgspec.json.encode({"id": id} | frame)])

        note("server", {"method": method, "params": params})
        return lambda result: note("client", {"result": result})

    @contextmanager
    def tape(self) -> Iterator["Tape"]:
        """The cassette's next connection, for frames that pass through no single transport."""
        if not self._connections:
            self._started_s = anyio.current_time()
            self._write(b"", "wb")
        self._connections += 1
        number = self._connections
        try:
            yield Tape(self, number)
        finally:
            self._codex = self._codex or "unknown"
            self._end_streams(number)
            self._flush()

    def _now_ms(self) -> int:
        return round(1000 * (anyio.current_time() - self._started_s))

    def _add(self, number: int, side: Side, raw: Frame, method: str, thread: str | None) -> None:
        """For a reply, `method` and `thread` are those of its request."""
        clean = self._scrubber.frame(raw, method)
        if side == "client":
            self._held.append((Entry(self._now_ms(), number, client=clean), None))
            return
        if "method" not in raw and not self._codex:
            self._codex = ServerInfo(text_at(raw, "result", "userAgent") or "").version
        piece, ended, stream = piece_in(raw), streams_ended_by(raw, method), None
        if piece and text_at(clean, *piece.keys) is not None:
            key = (number, thread, piece.item, piece.kind)
            stream = self._streams.get(key)
            if stream is None or stream.ended:
                stream = self._streams[key] = _Stream(raw, piece.keys, self._scrubber)
            stream.add(raw, clean)
        elif ended is not None:
            self._end_streams(number, thread, *ended)
        self._held.append((Entry(self._now_ms(), number, server=clean), stream))

    def _add_closed(self, number: int, error: ConnectionClosed) -> None:
        reason = self._scrubber.text(without_log(error))
        self._held.append((Entry(self._now_ms(), number, closed=reason), None))

    def _end_streams(self, *start: object) -> None:
        for key in [key for key in self._streams if key[: len(start)] == start]:
            self._streams.pop(key).end()

    def _flush(self) -> None:
        """Write all that is final, so that a recording which is killed still leaves a cassette."""
        ready: list[Header | Entry] = []
        if not self._has_header:
            if not self._codex and len(self._held) <= MAX_HELD_ENTRIES:
                return
            ready.append(Header(VERSION, self._codex or "unknown", sorted(self._ignore)))
            self._has_header = True
        while self._held:
            _, stream = self._held[0]
            if stream and not stream.ended:
                if len(self._held) <= MAX_HELD_ENTRIES:
                    break
                stream.end()
            ready.append(self._held.popleft()[0])
        if ready:
            self._write(msgspec.json.Encoder().encode_lines(ready), "ab")

    def _write(self, data: bytes, mode: Literal["wb", "ab"]) -> None:
        try:
            if mode == "wb":
                self.path = self.path.absolute()
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(mode) as file:
                file.write(data)
        except OSError as error:
            raise CassetteError(
                f"cannot write the cassette {self.path}: {error.strerror}"
            ) from error


def without_log(error: AgentError) -> str:
    """The error's message without the agent's stderr, which is about this machine alone."""
    return str(error).partition(";")[0]


class _Stream:
    """The deltas of one text. A secret may be split across them, so it is scrubbed whole."""

    def __init__(self, first: Frame, keys: tuple[str, ...], scrubber: Scrubber) -> None:
        self.ended = False
        self._first = first
        *self._within, self._name = keys
        self._scrubber = scrubber
        self._pieces: list[str] = []
        self._holders: deque[dict[str, str]] = deque()

    def add(self, raw: Frame, clean: Frame) -> None:
        self._pieces.append(dig(raw, *self._within, self._name))
        self._holders.append(dig(clean, *self._within))

    def end(self) -> None:
        """Keep the deltas at either end that are right, and merge the others into one."""
        if self.ended:
            return
        self.ended = True
        joined, name = copy.deepcopy(self._first), self._name
        dig(joined, *self._within)[name] = "".join(self._pieces)
        whole = text_at(self._scrubber.frame(joined, joined["method"]), *self._within, name) or ""
        wrong, start, end = self._holders, 0, len(whole)
        while len(wrong) > 1 and whole.startswith(wrong[0][name], start):
            start += len(wrong.popleft()[name])
        while len(wrong) > 1 and whole.endswith(wrong[-1][name], start, end):
            end -= len(wrong.pop()[name])
        for holder in wrong:
            holder[name] = ""
        wrong[0][name] = whole[start:end]


class Tape:
    """One connection of a cassette that is being written."""

    def __init__(self, recorder: Recorder, number: int) -> None:
        self._recorder = recorder
        self._number = number
        self._asked: dict[tuple[str, int | str], tuple[str, str | None]] = {}
        self._threads_off_record: set[str] = set()

    def note(self, side: Side, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if self._is_left_out(frame):
                continue
            if "method" in frame:
                asker, method, thread = side, frame["method"], thread_of(frame)
                if "id" in frame:
                    self._asked[side, frame["id"]] = method, thread
            else:
                asker = _OTHER_SIDE[side]
                method, thread = self._asked.pop((asker, frame["id"]), ("", None))
            if asker == "server" or method not in self._recorder._ignore:
                self._recorder._add(self._number, side, frame, method, thread)
        self._recorder._flush()

    def _is_left_out(self, frame: Frame) -> bool:
        """A look at this machine is left out, and so is a throwaway thread that it starts."""
        if not is_off_record(frame):
            return thread_of(frame) in self._threads_off_record
        if dig(frame, "result", "thread", "ephemeral"):
            self._threads_off_record.add(frame["result"]["thread"]["id"])
        return True

    def note_lines(self, side: Side, lines: Sequence[bytes]) -> None:
        self.note(side, filter(None, map(decode, lines)))

    def note_closure(self, error: ConnectionClosed) -> None:
        self._recorder._add_closed(self._number, error)


class FrameListener(Protocol):
    def note_lines(self, side: Side, lines: Sequence[bytes]) -> None: ...

    def note_closure(self, error: ConnectionClosed) -> None: ...


class Tap(TransportWrapper):
    """Shows each frame to `listener` until the transport closes, and changes none."""

    def __init__(self, inner: Transport, listener: FrameListener) -> None:
        super().__init__(inner)
        self._listener = listener
        self.closed = False

    def note(self, side: Side, lines: Sequence[bytes]) -> None:
        if not self.closed:
            self._listener.note_lines(side, lines)

    async def send(self, frame: bytes) -> None:
        self.note("client", [frame])
        with self._noting_closure():
            await self._inner.send(frame)

    async def receive(self) -> Sequence[bytes]:
        with self._noting_closure():
            lines = await self._inner.receive()
        self.note("server", lines)
        return lines

    @contextmanager
    def _noting_closure(self) -> Iterator[None]:
        try:
            yield
        except ConnectionClosed as error:
            if not self.closed:
                self.closed = True
                self._listener.note_closure(error)
            raise
