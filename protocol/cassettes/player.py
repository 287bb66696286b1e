"""Plays a cassette as a transport. This adds the clock; `playback` has the rules."""

import math
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import msgspec

from protocol.cassettes.compare import MismatchErrors
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.format import load
from protocol.cassettes.frames import (
    PROCESS_START,
    READ_ONLY,
    REPEATED,
    STARTS,
    TURN_BEGAN,
    TURN_ENDED,
    WHAT_RUNS,
    Frame,
    decode,
    dig,
    drives_turn,
    is_off_record,
    is_request,
    map_texts,
    text_at,
    thread_of,
)
from protocol.cassettes.limits import LOADS, profile_in, with_profile
from protocol.cassettes.matching import LEVELS, Match, Matching
from protocol.cassettes.old_formats import (
    ADDED_SINCE,
    ephemeral_thread,
    nothing_unanswered,
    translated,
    with_todays_error_code,
)
from protocol.cassettes.playback import Playback, Sent
from protocol.cassettes.scrub import Filter, Paths, Scrubber
from protocol.cassettes.steps import Step
from protocol.errors import ConnectionClosed
from protocol.tasks import Signal
from protocol.transports.base import Transport

_STOP_WAITING_AFTER_S = 1.0
_AFTER_REPLY_S = 0.001


@dataclass(frozen=True)
class _Released:
    due_s: float
    frame: Frame
    step: Step | None = None


class Progress(msgspec.Struct):
    """How far a replay has come. A player in another process can go on from here."""

    connections: int = 0
    sent: list[tuple[int, str, Frame]] = []
    """The client's frames, each after its connection's number and its method."""


class Player:
    """Stands in for the Codex that the cassette at `path` recorded. Raises `CassetteError`.

    `match` says how closely the client's frames must match: `exact`ly, in all that makes the
    model's `prompt`, in the `messages` but not the setup, or in `shape` but not in wording.
    A mismatch ends with `record_with`, which says how to record the cassette again.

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
        match: Match = "prompt",
        record_with: str | None = None,
    ) -> None:
        if match not in LEVELS:
            raise ValueError(f"match must be one of {', '.join(LEVELS)}, not {match!r}")
        if speed is not None and not speed > 0:
            raise ValueError(f"speed must be above 0, not {speed}")
        if not patience_s > 0:
            raise ValueError(f"patience_s must be above 0, not {patience_s}")
        self.path = Path(path)
        cassette = self._cassette = translated(load(path))
        self._speed = speed
        self._patience_s = patience_s
        self._ignore = cassette.header.ignore
        self.unanswered_stays = ADDED_SINCE[cassette.header.cassette].unanswered_stays
        """The recorded conversations go on as they are after a message that got no answer."""
        self.connections = max((one.connection for one in cassette.entries.values()), default=1)
        self._scrubber = Scrubber(filters, paths)
        self._matching = Matching(match, cassette, self._scrubber)
        record_with = record_with or f"run it with record={str(self.path)!r} in place of replay="
        self._errors = MismatchErrors(str(self.path), record_with)
        self._playback = Playback(cassette, self._scrubber, self._matching, self._errors)
        self._connections: dict[int, _Connection] = defaultdict(lambda: _Connection(self))
        self.progress = Progress()
        self._profiles: dict[str, str] = {}
        """By thread, the name under which the client last gave it one of Midturn's profiles."""
        self._failure: ReplayMismatch | None = None
        self._blocks: list[anyio.CancelScope] = []
        self._open_blocks = 0
        self._busy_until_s = -math.inf
        self._out_of_order = False
        """The client has shown that it handles its sessions in another order than recorded."""

    @asynccontextmanager
    async def playing(self) -> AsyncIterator[None]:
        """A block that a mismatch cancels at once, and that ends with `finish`.

        It raises the mismatch in place of whatever error that caused. Of nested blocks, only the
        outermost minds unplayed frames, since a later client may yet play them.
        """
        with self.checking(), anyio.CancelScope() as scope:
            self._blocks.append(scope)
            try:
                yield
            finally:
                self._blocks.remove(scope)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """As `playing`, but it cancels nothing, and so needs no event loop."""
        self._open_blocks += 1
        try:
            yield
        except Exception:
            self._check()
            raise
        finally:
            self._open_blocks -= 1
        self.finish()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Transport]:
        """The next recorded connection. Its `send` and `receive` raise `ReplayMismatch`."""
        if self.progress.connections >= self.connections:
            self._fail(self._errors.connects_again(self.connections))
        self._check()
        self.progress.connections += 1
        connection = self._connections[self.progress.connections]
        connection.number = self.progress.connections
        self._advance()
        try:
            yield connection
        finally:
            connection.closed = "the replayed connection was closed"
            self._playback.end(connection.number)
            self._advance()

    def resume(self, progress: Progress) -> None:
        """Play again what an earlier player was sent, so that the client's ids are known here."""
        for number in range(1, progress.connections + 1):
            connection = self._connections[number]
            connection.number = number
            for sent_on, method, frame in progress.sent:
                if sent_on == number:
                    self._accept(connection, frame, method)
            self._playback.independent = True
            while self._playback.skippable():
                self._playback.skip()
                self._advance()
            self._advance()
            self._playback.end(number)
            connection.inbox.clear()
        self.progress.connections = progress.connections
        self._busy_until_s = -math.inf

    def finish(self, *, so_far: bool = False) -> None:
        """Raise `ReplayMismatch` if there was one, or if frames are left unplayed.

        With `so_far`, the connections that have yet to be opened do not count.
        """
        self._check()
        if self._open_blocks:
            return
        last = self.connections
        if so_far:
            last = self.progress.connections
        left = self._playback.unplayed(last)
        if self._speed:
            # A client may leave before a frame that it does not wait for, such as a status.
            late = (
                one.step
                for connection in self._connections.values()
                for one in connection.inbox
                if one.step
            )
            left += [step for step in late if step.method in TURN_ENDED]
        if left:
            raise self._errors.unsent(_best_to_report(left), "the client left") from None

    def hang_up(self) -> None:
        """The client will send no more. Its connection closes once it has had what is due."""
        self._connections[self.progress.connections].hung_up = True
        self._wake()

    def recorded_result(self, request_id: int | str) -> Any:
        """The recorded client's answer to an open request of the server, or `None`."""
        request = self._connections[self.progress.connections].asked.get(request_id)
        if request and request.reply:
            return request.reply.frame.get("result")
        return None

    def _check(self) -> None:
        if self._failure:
            # What it cancelled or broke, and where else it was raised, would only hide it.
            raise self._failure.with_traceback(None) from None

    def _fail(self, mismatch: ReplayMismatch) -> None:
        self._failure = self._failure or mismatch
        for scope in self._blocks:
            scope.cancel()
        self._wake()

    def _wake(self) -> None:
        for connection in self._connections.values():
            connection.changed.notify()

    def _accept(self, connection: "_Connection", frame: Frame, method: str) -> Frame | None:
        """Play `frame`. For an unrecorded request that is allowed, return the reply to give it."""
        if nothing := nothing_unanswered(self._cassette, frame):
            return {"result": nothing}  # It must not pass for a later reading that was recorded.
        self.progress.sent.append((connection.number, method, frame))
        self._playback.independent = self._out_of_order
        try:
            clean = self._scrubber.frame(frame, method)
            self._playback.accept(Sent(connection.number, method, frame, clean))
        except ReplayMismatch as mismatch:
            reply = self._reply_to_unrecorded(connection, frame)
            if reply:
                return reply
            self._fail(mismatch)
        if method not in READ_ONLY:
            connection.forget_what_runs()
        self._check()
        self._advance()
        return None

    def _reply_to_unrecorded(self, connection: "_Connection", request: Frame) -> Frame | None:
        """Return `None` if the client may not send this request."""
        if not is_request(request):
            return None
        thread = ephemeral_thread(self._cassette, connection.number, request)
        if thread:
            work = text_at(request, "params", "cwd")
            return {"result": map_texts(thread, lambda text: self._scrubber.restore(text, work))}
        method = request["method"]
        if method not in self._matching.extra and not is_off_record(request):
            return None
        # Midturn's own request may have used up the reply that was recorded for its host's.
        for earlier, reply in reversed(connection.repeatable_replies):
            if (earlier["method"], earlier.get("params")) == (method, request.get("params")):
                return reply
        advice = f"It is not in the cassette. To record again: {self._errors.record_with}"
        return _refusal(
            f"Invalid request: unknown variant `{method}`. It is not supported. {advice}"
        )

    def _with_live_profile(self, request: Frame, reply: Frame) -> Frame:
        """Midturn checks that a thread has the profile that it named, and no cassette has that."""
        thread = text_at(reply, "result", "thread", "id")
        if thread is None or request.get("method") not in LOADS:
            return reply
        if profile_in(request):
            self._profiles[thread] = request["params"]["permissions"]
        elif any(dig(request, "params", key) for key in ("sandbox", "permissions")):
            self._profiles.pop(thread, None)
        if thread in self._profiles:
            return with_profile(reply, self._profiles[thread])
        return reply

    def _advance(self) -> None:
        self._busy_until_s = max(self._busy_until_s, anyio.current_time())
        for step, frame in self._playback.release():
            if self._speed:
                self._busy_until_s += step.pause_ms / 1000 / self._speed
            released = _Released(self._busy_until_s, with_todays_error_code(frame), step)
            self._connections[step.entry.connection].inbox.append(released)
        self._wake()

    def _watch_silence(self, waiting: bool) -> float:
        """Act on a client that is late with a frame. Returns when to look again.

        Only one that is `waiting` for us can be too late. An idle one may take all day.
        """
        if self._playback.skippable():
            deadline_s = self._busy_until_s + _STOP_WAITING_AFTER_S
            if anyio.current_time() < deadline_s:
                return deadline_s
            self._playback.skip()
            self._advance_in_silence()
            return -math.inf
        step, independent = self._playback.awaited(), self._playback.independent
        if step is None or (independent and not waiting):
            return math.inf
        grace_s = _STOP_WAITING_AFTER_S
        if independent:
            grace_s = self._patience_s
        allowed_s = step.pause_ms / 1000 + grace_s
        deadline_s = self._busy_until_s + allowed_s
        if anyio.current_time() < deadline_s:
            return deadline_s
        if independent:
            waited = f"the recorded pause, and a patience of {grace_s:g} s"
            silence = self._errors.unsent(step, f"nothing for {allowed_s:.1f} s ({waited})")
            self._fail(self._playback.mistaken_for_later() or silence)
        else:
            self._playback.independent = True
            self._out_of_order |= self._advance_in_silence()
        return -math.inf

    def _advance_in_silence(self) -> bool:
        """Whether that freed any frames. If not, the silence goes on."""
        silent_since_s = self._busy_until_s
        self._advance()
        freed = any(connection.inbox for connection in self._connections.values())
        if not freed:
            self._busy_until_s = silent_since_s
        return freed


def _best_to_report(left: list[Step]) -> Step:
    """A lost message says more than the requests that would have got its thread ready."""
    left = sorted(left, key=lambda step: (not step.from_client, step.line))
    first, thread = left[0], thread_of(left[0].frame)
    if thread is None:
        return first
    own = (step for step in left if step.from_client and thread_of(step.frame) == thread)
    return next((step for step in own if drives_turn(step.frame)), first)


def _refusal(message: str) -> Frame:
    return {"error": {"code": -32600, "message": message}}


class _Connection:
    """The transport that one client is given."""

    def __init__(self, player: Player) -> None:
        self.number = 0
        self.inbox: deque[_Released] = deque()
        self.closed: str | None = None
        self.hung_up = False
        self.changed = Signal()
        self._player = player
        self._requests: dict[int | str, Frame] = {}
        self._turns: set[str | None] = set()
        """The threads on which the client waits for the end of a turn."""
        self._ended: set[str | None] = set()
        self.asked: dict[int | str, Step] = {}
        """The server's open requests, by the ids that the client was given."""
        self._last_sent: dict[str | None, str] = {}
        self.repeatable_replies: list[tuple[Frame, Frame]] = []
        """Recorded requests, with their replies, of methods that may also come unrecorded."""
        self._replied = False

    async def send(self, frame: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        self._check()
        sent = decode(frame)
        if sent is None or self._about_to_close():
            return
        method = sent.get("method", "")
        if "method" not in sent and sent["id"] in self.asked:
            method = self.asked.pop(sent["id"]).method
        thread = thread_of(sent)
        if sent.get("method") in self._player._ignore:
            self._answer(sent, _refusal(f"{method} was left out of the cassette"))
        elif self._last_sent.get(thread) == method and method in REPEATED:
            self._answer(sent, {"result": {}})
        elif reply := self._player._accept(self, sent, method):
            self._answer(sent, reply)
        else:
            self._last_sent[thread] = method
            if method == PROCESS_START:
                self._stop_waiting(thread)
            if is_request(sent):
                self._requests[sent["id"]] = sent
            if method in STARTS:
                self._ended.discard(thread)

    async def receive(self) -> Sequence[bytes]:
        # Whoever made a request gets to act on its reply before the frames that follow it.
        if self._replied:
            await anyio.sleep(_AFTER_REPLY_S)
        else:
            await anyio.lowlevel.checkpoint()
        self._replied = False
        while True:
            self._check()
            frames = self._due()
            if frames:
                return frames
            if self.hung_up:
                self.closed = self.closed or "the client hung up"
            self._check()
            if self.inbox:
                wake_s = self.inbox[0].due_s
            else:
                wake_s = self._player._watch_silence(bool(self._requests or self._turns))
            with anyio.CancelScope(deadline=wake_s):
                await self.changed.wait()

    def forget_what_runs(self) -> None:
        """The client has done something, so a list of what was running may be out of date."""
        replies = self.repeatable_replies
        self.repeatable_replies = [each for each in replies if each[0]["method"] not in WHAT_RUNS]

    def _stop_waiting(self, thread: str | None) -> None:
        """What the thread's last process left open is never answered."""
        self._turns.discard(thread)
        self._requests = {id: one for id, one in self._requests.items() if thread_of(one) != thread}

    def _about_to_close(self) -> bool:
        if not self.inbox:
            return False
        last = self.inbox[-1].step
        return last is not None and last.entry.closed is not None

    def _answer(self, sent: Frame, reply: Frame) -> None:
        if "id" in sent:
            self.inbox.appendleft(_Released(-math.inf, reply | {"id": sent["id"]}))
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
            match frame:
                case {"method": _, "id": request_id} if step:
                    self.asked[request_id] = step
                case {"id": request_id}:
                    request = self._requests.pop(request_id, {})
                    frame = self._player._with_live_profile(request, frame)
                    if request.get("method") in STARTS and "result" in frame:
                        self._turns |= {thread_of(request)} - self._ended
                    if request.get("method") in self._player._matching.extra:
                        self.repeatable_replies.append((request, frame))
                    self._replied = True
                case {"method": method} if method in TURN_BEGAN:
                    self._turns.add(thread_of(frame))
                case {"method": method} if method in TURN_ENDED:
                    self._turns.discard(thread_of(frame))
                    self._ended.add(thread_of(frame))
            frames.append(msgspec.json.encode(frame))
        return frames
