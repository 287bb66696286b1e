"""What a protocol check works with: a Codex of its own, a scripted model, and every frame."""

import json
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import anyio

from harness.conformance.drift import relied_on
from harness.conformance.suite import WAIT_S, Failed, expect, poll, same, within
from harness.testing import Call, Gate, Prompt, ScriptedModel, shell
from harness.testing.script import Responder, Response
from protocol import CodexClient, Notification, RpcError, ServerRequest, Transport, connect, stdio
from protocol.client import Input
from protocol.strict import FrameChecker, ProtocolSchema, Side, Tap
from protocol.transports.base import Opener

T = TypeVar("T")
E = TypeVar("E", bound=RpcError)
Json: TypeAlias = dict[str, Any]
Scripted: TypeAlias = Response | Responder
Layer: TypeAlias = Callable[[Opener], Opener]

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ"
    "/pLvAAAAAElFTkSuQmCC"
)
_SILENCE_S = 2.0
_SETTLE_S = 0.2


@dataclass(frozen=True)
class Target:
    """The binary under test."""

    binary: Path
    schema: ProtocolSchema
    wait_s: float = WAIT_S


@dataclass
class OpenRequest:
    """A request from the server, open until the check answers it."""

    request: ServerRequest
    result: Json | None = None


@dataclass
class CodexUnderTest:
    """A running Codex, the scripted model behind it, and all that it has sent.

    Its methods act on `thread` and `turn`, which are the newest unless a check sets them.
    """

    target: Target
    model: ScriptedModel
    layer: Layer
    """What stands between the client and each server: the recorder, for one."""
    thread: str = ""
    turn: str = ""
    notifications: list[Notification] = field(default_factory=list)
    requests: list[OpenRequest] = field(default_factory=list)
    replied: set[object] = field(default_factory=set)
    """The ids of the requests that the server has answered."""
    violations: list[str] = field(default_factory=list)
    deprecations: list[str] = field(default_factory=list)
    """What this Codex calls deprecated, of the things that the check has used or looked up."""
    sends_bad_frames: bool = False
    """The check sends bad frames on purpose. The server's frames are still validated."""
    client: CodexClient = field(init=False)
    pid: int = field(init=False)
    servers: AsyncExitStack = field(default_factory=AsyncExitStack)
    _began: float = field(default_factory=anyio.current_time)
    _wire: Transport = field(init=False)
    _look: Callable[[Side, bytes], None] = field(init=False)

    async def launch(self) -> None:
        """Start a server on this check's `CODEX_HOME`. Any earlier one stays alive."""
        self.client = await self.servers.enter_async_context(
            connect(
                self._validated(self.layer(self._child())),
                on_notification=self._keep_notification,
                on_request=self._hold_request,
                timeout_s=self.target.wait_s,
            )
        )

    async def restart(self, *, kill: bool = False) -> None:
        if kill:
            os.killpg(self.pid, signal.SIGKILL)
        await self.servers.aclose()
        await self.launch()

    def configure(self, old: str, new: str) -> None:
        """Replace a piece of `config.toml`."""
        path = self.model.home / "config.toml"
        path.write_text(path.read_text().replace(old, new))

    async def call(self, method: str, **params: Any) -> Any:
        """Send a request about the thread."""
        return await self.client.request(method, {"threadId": self.thread, **params})

    async def new_thread(self, **options: Any) -> None:
        usual = {"cwd": str(self.model.cwd), "approvalPolicy": "never"}
        if "permissions" not in options:
            # The only commands are the checks' own, and many CI containers cannot run a sandbox.
            usual["sandbox"] = "danger-full-access"
        self.thread = (await self.client.start_thread(**usual | options)).id

    async def start(self, input: Input, *script: Scripted, id: str | None = None) -> None:
        """Start a turn that the model answers with `script`, and wait until it runs."""
        self.model.add(*script)
        if not self.thread:
            await self.new_thread()
        earlier = len(self.all("turn/started"))
        self.turn = (await self.client.start_turn(self.thread, input, client_id=id)).id
        await self.until(lambda: self.all("turn/started")[earlier:], "turn/started")

    async def run(self, input: Input, *script: Scripted, id: str | None = None) -> Prompt:
        """Run a whole turn, and return its last prompt."""
        earlier = len(self.model.prompts)
        await self.start(input, *script, id=id)
        await self.ended()
        expect(self.model.prompts[earlier:], "the turn ended without a call to the model")
        return self.model.prompts[-1]

    async def follow_turn(self, index: int) -> None:
        """Wait for the thread's turn number `index`, from 0, whoever starts it, and act on it."""
        started = await self.until(lambda: self.all("turn/started")[index:], "turn/started")
        self.turn = started[0]["turn"]["id"]

    async def hold(self, kind: str = "turn") -> Gate:
        """Start a `turn`, a `review` or a `compact`, and hold it in its first model call."""
        gate = Gate()
        if kind == "turn":
            await self.start("first", [gate, "held answer"], id="first")
        else:
            await self.run("first")
            self.model.add([gate, "held answer"])
            if kind == "review":
                self.turn = (await self.client.start_review(self.thread, "look closely")).id
            else:
                await self.client.compact_thread(self.thread)
            started = await self.until(lambda: self.all("turn/started")[1:], "turn/started")
            if kind == "compact":
                self.turn = started[0]["turn"]["id"]
        await self.reach(gate)
        return gate

    async def reach(self, gate: Gate) -> None:
        with within(self.target.wait_s, "a call to the model"):
            await gate.reached()

    async def hold_command(self) -> None:
        """Start a turn whose command runs until `hold` is removed, and then writes `done`."""
        self.file("hold").touch()
        await self.start("first", HELD_COMMAND, id="first")
        await self.command_started()

    async def command_started(self) -> None:
        await self.until(self.file("began").exists, "the command to start")
        await self.until(lambda: self.items("commandExecution", "started"), "the command's item")

    async def expect_command_ended(self) -> None:
        """Require that the held command is reported as ended, and that it really is."""
        await self.until(lambda: self.items("commandExecution"), "the command's item/completed")
        self.file("hold").unlink()
        await anyio.sleep(0.3)
        expect(not self.file("done").exists(), "the command ran on")

    async def steer(self, input: Input, id: str = "steer") -> None:
        await self.client.steer_turn(self.thread, self.turn, input, client_id=id)

    async def interrupt(self) -> None:
        """Interrupt by the id from `turn/started`, and wait for the end."""
        await self.client.interrupt_turn(self.thread, self.all("turn/started")[-1]["turn"]["id"])
        await self.ended("interrupted")

    async def ended(self, status: str | None = "completed") -> Json:
        """Wait for the turn to end, as `status` unless that is `None`."""
        turn = (await self.until(self._completions, "turn/completed"))[0]
        if status:
            what = "the turn's status"
            if turn.get("error"):
                what += f" ({turn['error']['message']})"
            same(what, turn["status"], status)
        return turn

    async def request(self, method: str) -> OpenRequest:
        """Wait for a request from the server. Set its `result` to answer it."""
        await self.until(lambda: self.requests or self._completions(), method)
        same("the server's requests", [asked.request.method for asked in self.requests], [method])
        same("the request's threadId", self.requests[0].request.params["threadId"], self.thread)
        return self.requests[0]

    async def send_raw(self, frames: list[Json]) -> None:
        """Write frames in one piece, past the client and its limits."""
        self.sends_bad_frames = True
        lines = [json.dumps(frame).encode() for frame in frames]
        for line in lines:
            self._look("Client", line)
        await self._wire.send(b"\n".join(lines))

    async def until(self, find: Callable[[], T | None], what: str) -> T:
        def look() -> T | None:
            if self.client.connection.failure:
                raise self.client.connection.failure
            expect(not self.violations, "".join(self.violations[:1]))
            return find()

        with within(self.target.wait_s, what):
            return await poll(look)

    @property
    def age_s(self) -> float:
        return anyio.current_time() - self._began

    async def happens_soon(self, call: Awaitable[object]) -> bool:
        """Whether `call` returns or is refused before the server must be taken as silent.

        The wait grows with the time that the check has needed so far, and so with the load.
        """
        wait_s = min(_SILENCE_S + self.age_s, self.target.wait_s / 2)
        with anyio.move_on_after(wait_s) as scope, suppress(RpcError):
            await call
        return not scope.cancelled_caught

    async def settle(self) -> None:
        """Leave time for what Codex does at once if at all, such as starting a goal's next turn.

        That takes it some tens of milliseconds. The wait grows with the load, as above.
        """
        await anyio.sleep(_SETTLE_S + self.age_s / 4)

    def all(self, method: str) -> list[Json]:
        """The parameters of each such notification about the thread."""
        named = (each.params for each in self.notifications if each.method == method)
        return [params for params in named if params.get("threadId") == self.thread]

    def items(self, type: str, stage: str = "completed") -> list[Json]:
        return [p["item"] for p in self.all(f"item/{stage}") if p["item"]["type"] == type]

    def echoes(self) -> list[str | None]:
        """The client id of each user message that has entered the history."""
        return [item.get("clientId") for item in self.items("userMessage")]

    def token_totals(self) -> list[int]:
        updates = self.all("thread/tokenUsage/updated")
        return [update["tokenUsage"]["total"]["totalTokens"] for update in updates]

    def file(self, name: str) -> Path:
        return self.model.cwd / name

    def _completions(self) -> list[Json]:
        turns = (params["turn"] for params in self.all("turn/completed"))
        return [turn for turn in turns if turn["id"] == self.turn]

    def _keep_notification(self, notification: Notification) -> None:
        self.notifications.append(notification)
        if notification.method == "deprecationNotice":
            parts = (notification.params.get("summary"), notification.params.get("details"))
            self.deprecations.append(" ".join(str(part) for part in parts if part))

    async def _hold_request(self, request: ServerRequest) -> Json:
        asked = OpenRequest(request)
        self.requests.append(asked)
        return await poll(lambda: asked.result)

    @asynccontextmanager
    async def _child(self) -> AsyncIterator[Transport]:
        direct = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        async with stdio(self.target.binary, home=self.model.home, env=direct) as child:
            self.pid = child.pid  # type: ignore[attr-defined]
            yield child

    @asynccontextmanager
    async def _validated(self, opener: Opener) -> AsyncIterator[Transport]:
        checkers = {
            "its own schema": FrameChecker(self.target.schema),
            "Midturn's schema": FrameChecker(relied_on(), complete=False),
        }

        def look(sender: Side, frame: bytes) -> None:
            for name, checker in checkers.items():
                problem = checker.problem(sender, frame)
                if problem and not (self.sends_bad_frames and sender == "Client"):
                    self.violations.append(f"by {name}, the {sender.lower()} sent {problem}")
            if sender == "Server" and not self.violations:
                self.replied.add(json.loads(frame).get("id"))

        async with opener as opened:
            self._wire, self._look = opened, look
            yield Tap(opened, look)


# Waiting for a file to go, rather than to come, ends the command with its folder at the latest.
HELD_COMMAND: Call = shell(
    "touch began; while [ -e hold ]; do sleep 0.05; done; echo finished | tee done",
    yield_time_ms=30_000,
)


@asynccontextmanager
async def open_codex(
    target: Target, layer: Layer, deprecations: list[str]
) -> AsyncIterator[CodexUnderTest]:
    """Start a Codex for one check. `deprecations` is filled in even if the check fails."""
    async with ScriptedModel() as model:
        codex = CodexUnderTest(target, model, layer, deprecations=deprecations)
        with within(6 * target.wait_s, "the check to end"):
            async with codex.servers:
                await codex.launch()
                yield codex
        expect(not codex.violations, "".join(codex.violations[:1]))


async def refused(kind: type[E], call: Awaitable[object]) -> E:
    """Require an error reply that the client recognises as `kind`."""
    try:
        await call
    except kind as error:
        return error
    except RpcError as error:
        raise Failed(f"the refusal is not recognised as {kind.__name__}: {error}") from error
    raise Failed(f"the request was accepted; expected {kind.__name__}")
