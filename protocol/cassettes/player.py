"""Plays a cassette as a transport. This adds the clock; `playback` has the rules."""

import math
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import msgspec

from protocol.cassettes.compare import show
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.format import load
from protocol.cassettes.frames import Frame, decode, is_request, thread_of
from protocol.cassettes.playback import Playback
from protocol.cassettes.scrub import Filter, Paths, Scrubber
from protocol.cassettes.take import Sent
from protocol.cassettes.tracks import REPEATED, Step
from protocol.errors import ConnectionClosed
from protocol.transports.base import Transport

_LOOSEN_AFTER_S = 1.0
_AFTER_REPLY_S = 0.001
_STARTS = ("turn/start", "review/start", "thread/compact/start")


@dataclass(frozen=True)
class _Released:
    due_s: float
    frame: Frame
    step: Step | None = None


class Player:
    """Stands in for the Codex that the cassette at `path` recorded. Raises `CassetteError`.

    With `speed=None` recorded pauses take no time; `1` is real time, and `2` twice as fast.
    `filters` and `paths` are as for `Recorder`. A client that keeps a turn or a request waiting for
    a recorded frame has `patience_s` longer to send it than it took when it was recorded.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        speed: float | None = None,
        filters: Iterable[Filter] = (),
        paths: Paths | None = None,
        patience_s: float = 5,
    ) -> None:
        if speed is not None and not speed > 0:
            raise ValueError(f"speed must be above 0, not {speed}")
        if not patience_s > 0:
            raise ValueError(f"patience_s must be above 0, not {patience_s}")
        self.path = Path(path)
        cassette = load(path)
        self._speed = speed
        self._patience_s = patience_s
        self._ignore = cassette.header.ignore
        self.connections = max((one.connection for one in cassette.entries.values()), default=1)
        self._scrubber = Scrubber(filters, paths)
        self._playback = Playback(cassette, self._scrubber, str(self.path))
        self._lines: dict[int, _Line] = defaultdict(lambda: _Line(self))
        self._opened = 0
        self._failure: ReplayMismatch | None = None
        self._blocks: list[anyio.CancelScope] = []
        self._busy_until_s = -math.inf
        self._out_of_order = False
        """Loosening has freed frames. A silence that frees none says nothing about the client."""

    @asynccontextmanager
    async def playing(self) -> AsyncIterator[None]:
        """A block that a mismatch cancels at once, and that ends with `finish`.

        It raises the mismatch in place of whatever error that caused. Of nested blocks, only the
        outermost minds unplayed frames, since a later client may yet play them.
        """
        scope = anyio.CancelScope()
        self._blocks.append(scope)
        try:
            with scope:
                yield
        except Exception:
            self._check()
            raise
        finally:
            self._blocks.remove(scope)
        self.finish()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Transport]:
        """The next recorded connection. Its `send` and `receive` raise `ReplayMismatch`."""
        if self._opened >= self.connections:
            self._fail(f"{self.path}: the client connects again, which was not recorded")
        self._check()
        self._opened += 1
        line = self._lines[self._opened]
        line.number = self._opened
        self._advance()
        try:
            yield line
        finally:
            line.closed = "the replayed connection was closed"
            self._playback.end(line.number)
            self._advance()

    def finish(self) -> None:
        """Raise `ReplayMismatch` if there was one, or if frames are left unplayed."""
        self._check()
        if self._blocks:
            return
        left = self._playback.unplayed()
        if self._speed:
            # A client may leave before news that it does not wait for, such as a thread's status.
            late = (one.step for line in self._lines.values() for one in line.inbox if one.step)
            left += [step for step in late if step.method == "turn/completed"]
        if left:
            first = min(left, key=lambda step: (not step.from_client, step.line))
            count = "1 frame was" if len(left) == 1 else f"{len(left)} frames were"
            raise ReplayMismatch(
                f"{self.path}, line {first.line}: {count} left unplayed\n"
                f"  expected: {show(first.frame)}\n  actual:   the client left"
            )

    def hang_up(self) -> None:
        """The client will send no more. Its connection closes once it has had what is due."""
        self._lines[self._opened].hung_up = True
        self._wake()

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _fail(self, message: str) -> None:
        self._failure = self._failure or ReplayMismatch(message)
        for scope in self._blocks:
            scope.cancel()
        self._wake()

    def _wake(self) -> None:
        for line in self._lines.values():
            if line.changed:
                line.changed.set()

    def _accept(self, connection: int, frame: Frame, method: str) -> None:
        self._playback.loose = self._out_of_order
        try:
            self._playback.accept(Sent(connection, frame, self._scrubber.frame(frame, method)))
        except ReplayMismatch as mismatch:
            self._fail(str(mismatch))
        self._check()
        self._advance()

    def _advance(self) -> None:
        self._busy_until_s = max(self._busy_until_s, anyio.current_time())
        for step, frame in self._playback.release():
            if self._speed:
                self._busy_until_s += step.pause_ms / 1000 / self._speed
            released = _Released(self._busy_until_s, frame, step)
            self._lines[step.entry.connection].inbox.append(released)
        self._wake()

    def _watch_silence(self, waiting: bool) -> float:
        """Act on a client that is late with a frame. Returns when to look again.

        Only one that is `waiting` for us can be too late. An idle one may take all day.
        """
        step, loose = self._playback.awaited(), self._playback.loose
        if step is None or (loose and not waiting):
            return math.inf
        allowed_s = step.pause_ms / 1000 + (self._patience_s if loose else _LOOSEN_AFTER_S)
        deadline_s = self._busy_until_s + allowed_s
        if anyio.current_time() < deadline_s:
            return deadline_s
        if loose:
            self._fail(
                f"{self.path}, line {step.line}: the client did not send a recorded frame\n"
                f"  expected: {show(step.frame)}\n  actual:   nothing for {allowed_s:.1f} s"
            )
        else:
            silent_since_s, self._playback.loose = self._busy_until_s, True
            self._advance()
            if not any(line.inbox for line in self._lines.values()):
                self._busy_until_s = silent_since_s
            else:
                self._out_of_order = True
        return -math.inf


class _Line:
    """One connection."""

    def __init__(self, player: Player) -> None:
        self.number = 0
        self.inbox: deque[_Released] = deque()
        self.closed: str | None = None
        self.hung_up = False
        self.changed: anyio.Event | None = None
        self._player = player
        self._requests: dict[int | str, Frame] = {}
        self._turns: set[str | None] = set()
        """The threads on which the client waits for the end of a turn."""
        self._ended: set[str | None] = set()
        self._asked: dict[int | str, str] = {}
        self._last_sent: dict[str | None, str] = {}
        self._replied = False

    async def send(self, frame: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        self._check()
        sent = decode(frame)
        last = self.inbox[-1].step if self.inbox else None
        if sent is None or (last and last.entry.closed is not None):
            return
        method = sent["method"] if "method" in sent else self._asked.pop(sent["id"], "")
        thread = thread_of(sent)
        if sent.get("method") in self._player._ignore:
            message = f"{method} was left out of the cassette"
            self._answer(sent, {"error": {"code": -32600, "message": message}})
        elif self._last_sent.get(thread) == method == REPEATED:
            self._answer(sent, {"result": {}})
        else:
            self._last_sent[thread] = method
            if is_request(sent):
                self._requests[sent["id"]] = sent
            if method in _STARTS:
                self._ended.discard(thread)
            self._player._accept(self.number, sent, method)

    async def receive(self) -> Sequence[bytes]:
        # Whoever made a request gets to act on its reply before the frames that follow it.
        await anyio.sleep(_AFTER_REPLY_S if self._replied else 0)
        self._replied = False
        while True:
            self._check()
            if frames := self._due():
                return frames
            if self.hung_up:
                self.closed = self.closed or "the client hung up"
            self._check()
            if self.inbox:
                wake_s = self.inbox[0].due_s
            else:
                wake_s = self._player._watch_silence(bool(self._requests or self._turns))
            self.changed = anyio.Event()
            with anyio.CancelScope(deadline=wake_s):
                await self.changed.wait()

    def _answer(self, sent: Frame, reply: Frame) -> None:
        if "id" in sent:
            self.inbox.appendleft(_Released(-math.inf, {"id": sent["id"], **reply}))
            self._player._wake()

    def _check(self) -> None:
        self._player._check()
        if self.closed is not None:
            raise ConnectionClosed(self.closed)

    def _due(self) -> list[bytes]:
        frames: list[bytes] = []
        now_s = anyio.current_time()
        while self.inbox and self.inbox[0].due_s <= now_s and not self._replied:
            step, frame = self.inbox[0].step, self.inbox[0].frame
            if step and step.entry.closed is not None:
                if not frames:
                    self.closed = step.entry.closed
                break
            self.inbox.popleft()
            frames.append(msgspec.json.encode(frame))
            match frame:
                case {"method": str(method), "id": request_id}:
                    self._asked[request_id] = method
                case {"id": request_id}:
                    request = self._requests.pop(request_id, {})
                    if request.get("method") in _STARTS and "result" in frame:
                        self._turns |= {thread_of(request)} - self._ended
                    self._replied = True
                case {"method": "turn/started"}:
                    self._turns.add(thread_of(frame))
                case {"method": "turn/completed"}:
                    self._turns.discard(thread_of(frame))
                    self._ended.add(thread_of(frame))
        return frames
