"""Makes on demand the faults that Codex makes by bad luck.

`Faults` stands between a client and the real Codex. Each frame, of either side, passes through the
faults in the order in which they were added, and each fault returns the frames that go on in its
place. A fault waits for its occasion, strikes, perhaps follows that connection for a while, and is
then over. It invents as little as it can: most only delay or drop what Codex really says.
"""

import os
import signal
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec import Meta, Struct

from harness.testing.model import ScriptedModel
from harness.testing.script import WAIT_S, Gate, Prompt
from protocol.cassettes.frames import Frame, decode, is_request, text_at, texts_of, thread_of
from protocol.errors import OVERLOADED, ConnectionClosed
from protocol.tasks import Signal, background
from protocol.transports.base import MAX_FRAME_BYTES, Opener, Transport, TransportWrapper

_INVALID_REQUEST, _INTERNAL_ERROR = -32600, -32603

Method = Annotated[str, Meta(pattern=r"^[A-Za-z][\w/]*$")]


class _Message(NamedTuple):
    sender: Literal["client", "server", "timer"]
    frame: Frame
    """Empty for a line that is no frame."""
    line: bytes

    @property
    def method(self) -> str | None:
        return self.frame.get("method")

    @property
    def thread(self) -> str | None:
        return thread_of(self.frame)

    def asks(self, method: str) -> bool:
        return self.sender == "client" and self.method == method and is_request(self.frame)

    def answers(self, request: "_Message") -> bool:
        is_reply = self.sender == "server" and self.method is None
        return is_reply and self.frame.get("id") == request.frame["id"]

    def ends_turn_of(self, other: "_Message") -> bool:
        return self.method == "turn/completed" and self.thread == other.thread


def _from_server(**frame: Any) -> _Message:
    return _Message("server", frame, msgspec.json.encode(frame))


def _refusal(request: _Message, code: int, message: str, **more: Any) -> _Message:
    return _from_server(error={"code": code, "message": message, **more}, id=request.frame["id"])


class _State(Enum):
    WAITING = auto()
    FOLLOWING = auto()
    OVER = auto()


class Fault(
    Struct, kw_only=True, dict=True, eq=False, forbid_unknown_fields=True, tag_field="fault"
):
    """Strikes once, on the `nth` occasion after it was added, and then opens the gate `release`."""

    nth: Annotated[int, Meta(ge=1)] = 1
    release: Gate | None = None

    def __post_init__(self) -> None:
        self._state = _State.WAITING
        self._occasions = 0
        self._struck = anyio.Event()

    @property
    def struck(self) -> bool:
        """Whether it has struck."""
        return self._struck.is_set()

    async def reached(self) -> None:
        """Wait until it has struck. Raises `TimeoutError` after a minute."""
        with anyio.fail_after(WAIT_S):
            await self._struck.wait()

    def _see(self, message: _Message, link: "_Link") -> list[_Message]:
        if self._state is _State.FOLLOWING and link is self._link:
            return self._follow(message)
        if self._state is _State.WAITING and self._is_occasion(message, link):
            self._occasions += 1
            if self._occasions >= self.nth:
                self._state = _State.OVER
                self._link: _Link = link
                self._cause = message
                return self._strike(message)
        return [message]

    def _announce(self) -> None:
        self._struck.set()
        if self.release:
            self.release.release()

    def _is_occasion(self, message: _Message, link: "_Link") -> bool:
        raise NotImplementedError

    def _strike(self, message: _Message) -> list[_Message]:
        """Return what goes on in place of `message`. Set `FOLLOWING` to see further frames."""
        raise NotImplementedError

    def _follow(self, message: _Message) -> list[_Message]:
        raise NotImplementedError

    def _hides(self, prompt: Prompt) -> bool:
        """Whether this call to the model is to count as never made."""
        return False


class _SteerFault(Fault):
    def _is_occasion(self, message: _Message, link: "_Link") -> bool:
        turn = text_at(message.frame, "params", "expectedTurnId") or ""
        return message.asks("turn/steer") and link.is_running.get(turn, False)


class UnseenSteer(_SteerFault, tag="unseen_steer"):
    """A steer is accepted, echoed and stored, and the turn completes with no further model call."""

    # Codex really takes the steer. The model call that it causes gets an empty answer and is not
    # recorded, which leaves the frames and the history as they are after the real race.

    def _strike(self, message: _Message) -> list[_Message]:
        self._state = _State.FOLLOWING
        earlier = [each for each in self._link.model.prompts if each.thread == message.thread]
        self._counts = {
            text: sum(prompt.count(text) for prompt in earlier[-1:])
            for _, text in texts_of(message.frame)
        }
        self._has_hidden = False
        return [message]

    def _follow(self, message: _Message) -> list[_Message]:
        if message.answers(self._cause):
            if "error" in message.frame:
                self._state = _State.WAITING
            else:
                self._announce()  # Any sooner, and the released turn could end before the steer.
        elif message.ends_turn_of(self._cause) and self.struck:
            self._state = _State.OVER
        return [message]

    def _hides(self, prompt: Prompt) -> bool:
        if self._state is not _State.FOLLOWING or self._has_hidden or self._link.closed:
            return False
        has_steer = all(prompt.count(text) > count for text, count in self._counts.items())
        self._has_hidden = has_steer and prompt.thread == self._cause.thread
        return self._has_hidden


class LateSteer(_SteerFault, tag="late_steer"):
    """A steer reaches Codex only once its turn has ended, and is refused."""

    def _strike(self, message: _Message) -> list[_Message]:
        self._state = _State.FOLLOWING
        self._held = [message]
        self._announce()
        return []

    def _follow(self, message: _Message) -> list[_Message]:
        if message.asks("turn/steer") and message.thread == self._cause.thread:
            self._held.append(message)  # A later steer must not overtake it.
            return []
        if message.ends_turn_of(self._cause):
            self._state = _State.OVER
            return [*self._held, message]
        return [message]


class RefusedSteer(_SteerFault, tag="refused_steer"):
    """From a steer until its turn ends, input is refused as during a review or a compaction."""

    kind: Literal["review", "compact"] = "review"

    def _strike(self, message: _Message) -> list[_Message]:
        self._state = _State.FOLLOWING
        self._announce()
        return self._follow(message)

    def _follow(self, message: _Message) -> list[_Message]:
        if message.thread != self._cause.thread:
            return [message]
        if message.asks("turn/steer"):
            text = f"cannot steer a {self.kind} turn"
            info = {"activeTurnNotSteerable": {"turnKind": self.kind}}
            data = {
                "message": text,
                "codexErrorInfo": info,
                "additionalDetails": None,
                "misalignment": None,
            }
            return [_refusal(message, _INVALID_REQUEST, text, data=data)]
        if message.asks("turn/start"):
            reason = f"ActiveTurnNotSteerable {{ turn_kind: {self.kind.title()} }}"
            return [_refusal(message, _INTERNAL_ERROR, f"failed to submit turn input: {reason}")]
        if message.ends_turn_of(self._cause):
            self._state = _State.OVER
        return [message]


class EarlyInterrupt(Fault, tag="early_interrupt"):
    """`turn/started` comes up to `seconds` late. An interrupt before it fails: the turn runs on."""

    seconds: Annotated[float, Meta(gt=0)] = 2

    def _is_occasion(self, message: _Message, link: "_Link") -> bool:
        return message.asks("turn/start")

    def _strike(self, message: _Message) -> list[_Message]:
        self._state = _State.FOLLOWING
        self._held: list[_Message] = []
        self._alarm = _Message("timer", {}, b"")
        return [message]

    def _follow(self, message: _Message) -> list[_Message]:
        if message.answers(self._cause):
            # A client may rightly wait for `turn/started`, so the delay needs an end of its own.
            self._link.pass_later(self.seconds, self._alarm)
            self._announce()
        elif message is self._alarm:
            self._state = _State.OVER
            return self._held
        elif message.thread == self._cause.thread:
            if message.asks("turn/interrupt"):
                self._state = _State.OVER
                refusal = _refusal(message, _INVALID_REQUEST, "no active turn to interrupt")
                return [refusal, *self._held]
            if message.sender == "server" and (self._held or message.method == "turn/started"):
                self._held.append(message)
                return []
        return [message]


class _RequestFault(Fault):
    method: Method

    def _is_occasion(self, message: _Message, link: "_Link") -> bool:
        return message.asks(self.method)


class NoReply(_RequestFault, tag="no_reply"):
    """A request with this `method` has no effect, and is never answered."""

    def _strike(self, message: _Message) -> list[_Message]:
        self._announce()
        return []


class Overloaded(_RequestFault, tag="overloaded"):
    """A request with this `method` is turned away with -32001."""

    def _strike(self, message: _Message) -> list[_Message]:
        self._announce()
        return [_refusal(message, OVERLOADED, "Server overloaded; retry later.")]


class _TurnFault(Fault):
    def _is_occasion(self, message: _Message, link: "_Link") -> bool:
        return message.method == "turn/started"


class HugeFrame(_TurnFault, tag="huge_frame"):
    """A turn begins with a `turn/diff/updated` of at least `size` bytes."""

    size: Annotated[int, Meta(ge=1, le=2 * MAX_FRAME_BYTES)] = 2_000_000

    def _strike(self, message: _Message) -> list[_Message]:
        line = "+" + "x" * 98 + "\n"
        count = self.size // len(line) + 1
        diff = f"--- /dev/null\n+++ b/huge.txt\n@@ -0,0 +1,{count} @@\n{line * count}"
        turn = text_at(message.frame, "params", "turn", "id")
        params = {"threadId": message.thread, "turnId": turn, "diff": diff}
        self._announce()
        return [message, _from_server(method="turn/diff/updated", params=params)]


class UnknownNotification(_TurnFault, tag="unknown_notification"):
    """A turn begins with a notification that Codex 0.177.3 has and 0.167.0 lacks."""

    def _strike(self, message: _Message) -> list[_Message]:
        params = {"requestId": "sample", "delta": "Not a part of the reply."}
        self._announce()
        return [message, _from_server(method="thread/sample/textDelta", params=params)]


class Crash(Fault, tag="crash"):
    """Codex is killed once it has sent a frame with the method `after`, or the reply to one."""

    after: Method

    def _is_occasion(self, message: _Message, link: "_Link") -> bool:
        return message.method == self.after

    def _strike(self, message: _Message) -> list[_Message]:
        if message.asks(self.after):
            self._state = _State.FOLLOWING
        else:
            self._link.crash_after(message, self)
        return [message]

    def _follow(self, message: _Message) -> list[_Message]:
        if message.answers(self._cause):
            self._state = _State.OVER
            self._link.crash_after(message, self)
        return [message]


AnyFault: TypeAlias = (
    UnseenSteer
    | LateSteer
    | RefusedSteer
    | EarlyInterrupt
    | NoReply
    | Overloaded
    | HugeFrame
    | UnknownNotification
    | Crash
)


class Faults:
    """The `faults` of a test, over all its connections to a Codex that runs on `model`."""

    def __init__(self, model: ScriptedModel, *faults: Fault) -> None:
        self._model = model
        self._faults = list(faults)
        self._links: list[_Link] = []
        model._is_hidden = lambda prompt: any(fault._hides(prompt) for fault in self._faults)

    def add(self, *faults: Fault) -> None:
        """Have `faults` wait for their occasions from now on."""
        self._faults.extend(faults)

    def crash(self) -> None:
        """Kill each Codex that is connected."""
        for link in self._links:
            link.kill()

    @asynccontextmanager
    async def wrap(self, opener: Opener) -> AsyncIterator[Transport]:
        """Open the transport `opener`, and put the faults in front of it."""
        async with opener as transport, background() as tasks:
            link = _Link(transport, self._model, self._faults, tasks)
            tasks.start_soon(link.read)
            self._links.append(link)
            try:
                yield link
            finally:
                self._links.remove(link)
                link.close(ConnectionClosed("the connection was closed"))


class _Link(TransportWrapper):
    """One connection, as its client sees it."""

    def __init__(
        self, inner: Transport, model: ScriptedModel, faults: Sequence[Fault], tasks: TaskGroup
    ) -> None:
        super().__init__(inner)
        self.model = model
        self.is_running: dict[str, bool] = {}
        """By turn id."""
        self.closed: ConnectionClosed | None = None
        self._faults = faults
        self._tasks = tasks
        self._for_client: list[_Message] = []
        self._changed = Signal()
        self._sending = anyio.Lock()
        self._last_message: _Message | None = None
        self._due_crash: Fault | None = None

    async def send(self, frame: bytes) -> None:
        if self.closed:
            raise self.closed
        await self._pass([_Message("client", decode(frame) or {}, frame)])

    async def receive(self) -> Sequence[bytes]:
        # The client has asked for more, so it has been given the last frame before the crash.
        if self._due_crash and not self._for_client and not self.closed:
            self.kill()
            self._due_crash._announce()
        await self._changed.until(lambda: self._for_client or self._due_crash or self.closed)
        if not self._for_client:
            if self.closed:
                raise self.closed
            return await self.receive()
        messages, self._for_client = self._for_client, []
        self._changed.notify()
        return [message.line for message in messages]

    async def read(self) -> None:
        try:
            while True:
                lines = await self._inner.receive()
                await self._pass(_Message("server", decode(line) or {}, line) for line in lines)
                await self._changed.until(lambda: not self._for_client)
        except ConnectionClosed as error:
            self.close(error)

    def pass_later(self, seconds: float, message: _Message) -> None:
        async def wait() -> None:
            await anyio.sleep(seconds)
            with suppress(ConnectionClosed):
                await self._pass([message])

        self._tasks.start_soon(wait)

    def crash_after(self, message: _Message, fault: Fault) -> None:
        """Pass no frame on after `message`, and kill Codex once the client has had them all."""
        self._last_message, self._due_crash = message, fault

    def kill(self) -> None:
        if self.pid and not self.closed:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.close(ConnectionClosed("Codex was killed"))

    def close(self, error: ConnectionClosed) -> None:
        self.closed = self.closed or error
        self._changed.notify()

    async def _pass(self, arrived: Iterable[_Message]) -> None:
        for_server = []
        for message in arrived:
            if self.closed or self._due_crash:
                break
            self._note_turn(message)
            for result in self._through_faults(message):
                if result.sender == "server":
                    self._for_client.append(result)
                elif result.sender == "client":
                    for_server.append(result)
                if result is self._last_message:
                    break
        self._changed.notify()
        if for_server:
            async with self._sending:
                for message in for_server:
                    await self._inner.send(message.line)

    def _through_faults(self, message: _Message) -> list[_Message]:
        messages = [message]
        for fault in self._faults:
            messages = [result for each in messages for result in fault._see(each, self)]
        return messages

    def _note_turn(self, message: _Message) -> None:
        holder = message.frame.get("result") or message.frame.get("params")
        turn = text_at(holder, "turn", "id")
        if turn and message.method == "turn/completed":
            self.is_running[turn] = False
        elif turn:
            self.is_running.setdefault(turn, True)
