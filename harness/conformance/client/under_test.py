"""What a client check works with: a driver, a Codex of its own, and the model behind that.

A check plays both the user and the model. The driver's lines are only claims. They are held
against the prompts that the model received, the answers that it gave, and the files on disk.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import anyio

from harness.conformance.client.driver import (
    VERSION,
    Approval,
    Driver,
    Outcome,
    Ready,
    Reply,
    Stalled,
    Stopped,
    open_driver,
)
from harness.conformance.suite import WAIT_S, Failed, expect, poll
from harness.conformance.under_test import HELD_COMMAND, Scripted
from harness.testing import Prompt, ScriptedModel, shell
from harness.testing.faults import Fault
from harness.testing.script import Response
from harness.testing.stand_in import StandIn
from protocol.cassettes import Recorder
from protocol.cassettes.frames import dig

T = TypeVar("T")

_SETTLE_S = 0.5
# The only commands are the checks' own, and many CI containers cannot run a sandbox.
_CONFIG = 'approval_policy = "on-request"\nsandbox_mode = "danger-full-access"\n'
# With a rule, one command asks whichever sandbox the client chooses.
_RULE = 'prefix_rule(pattern=["touch", "approved"], decision="prompt")\n'
ASKING_COMMAND = shell("touch approved")


@dataclass(frozen=True)
class Target:
    """The client under test."""

    command: Sequence[str]
    binary: Path
    wait_s: float = WAIT_S
    patience_s: float = 2
    """How long to wait for what an honest client may do, or may never do."""


@dataclass
class Message:
    id: str
    session: str
    steps: deque[Scripted]
    """What the model does next while this is the newest message in view. Then it answers."""
    answers: list[str] = field(default_factory=list)
    """What the model has answered with this message in view."""

    @property
    def text(self) -> str:
        return f"This is message {self.id} of the test."


@dataclass
class ClientUnderTest:
    target: Target
    model: ScriptedModel
    codex: StandIn
    driver: Driver
    messages: list[Message] = field(default_factory=list)
    subagent_steps: deque[Scripted] = field(default_factory=deque)
    _answers: dict[str, str | None] = field(default_factory=dict)
    """The session of each answer that the model has given. A subagent's has none."""
    _startup_s: float = 0
    """How long the client took to start and to reach the model. Every wait grows with this, so
    that a slow or busy machine fails no check."""

    # The user

    async def start(self) -> None:
        began = anyio.current_time()
        folders = {"codex": str(self.codex.path), "cwd": str(self.model.cwd)}
        await self.driver.tell("start", version=VERSION, **folders)
        await self.reach(lambda: self.lines(Ready), "the driver to print `ready`", times=3)
        self._startup_s = anyio.current_time() - began

    async def send(self, *steps: Scripted, session: str = "a") -> Message:
        """Send a message, on which the model takes `steps` and then answers."""
        message = Message(f"m{len(self.messages) + 1}", session, deque(steps))
        self.messages.append(message)
        await self.driver.tell("send", session=session, id=message.id, text=message.text)
        return message

    async def begin(self, *steps: Scripted) -> Message:
        """Send a check's first message, and wait until the model has it."""
        began = anyio.current_time()
        message = await self.send(*steps)
        await self.reach(lambda: self.seen(message) or self._outcomes(message), "a model call")
        if not self.seen(message):
            raise Stalled(f"{self._claim(message)}, and the model was never called")
        self._startup_s += anyio.current_time() - began
        return message

    async def begin_command(self, *then: Scripted) -> Message:
        """Begin a turn whose command runs until `finish_command`, and then writes `done`."""
        self.file("hold").touch()
        message = await self.begin(HELD_COMMAND, *then)
        await self.reach(self.file("began").exists, "the model's command to start")
        return message

    def finish_command(self) -> None:
        self.file("hold").unlink()

    async def steer(self, fault: Fault | None = None) -> Message:
        """Send a message to the busy session, and let it meet `fault`.

        A client may pass the message on now, refuse it, or keep it for the next turn.
        """
        if fault:
            self.codex.add(fault)
        message = await self.send()

        def codex_has_replied() -> bool:
            frames = self.codex.frames
            ids = [f.get("id") for side, f in frames if side == "client" and message.text in str(f)]
            replies = [f for side, f in frames if side == "server" and "method" not in f]
            return any(reply.get("id") in ids for reply in replies)

        await self.perhaps(
            lambda: (fault and fault.struck) or codex_has_replied() or self._outcomes(message)
        )
        return message

    async def stop(self) -> None:
        """Stop the session, and wait until the client says that it has."""
        await self.driver.tell("stop", session="a")
        await self.until(lambda: self.lines(Stopped), "the driver to print `stopped`")

    async def approval(self, index: int = 0) -> Approval:
        return (await self.until(lambda: self.lines(Approval)[index:], "an `approval`"))[0]

    async def decide(self, approval: Approval, *, approve: bool) -> None:
        await self.driver.tell("decide", request=approval.request, approve=approve)

    # The model

    def respond(self, prompt: Prompt) -> Response:
        steps = self.subagent_steps
        in_view = self._in_view(prompt)
        if in_view:
            steps = in_view[-1].steps
        if not steps:
            return self.answer(prompt)
        step = steps.popleft()
        if callable(step):
            return step(prompt)
        return step

    def answer(self, prompt: Prompt, filler: str = "") -> str:
        """Make an answer like no other, so that a reply can be traced to the prompt behind it."""
        text = f"This is answer {len(self._answers) + 1}{filler} of the test."
        self._answers[text] = None
        for message in self._in_view(prompt):
            message.answers.append(text)
            self._answers[text] = message.session
        return text

    def _in_view(self, prompt: Prompt) -> list[Message]:
        if prompt.subagent:
            return []
        return [message for message in self.messages if prompt.count(message.text)]

    # The evidence

    def seen(self, message: Message) -> int:
        """The most times that the message stood in one prompt."""
        return max((prompt.count(message.text) for prompt in self.model.prompts), default=0)

    def file(self, name: str) -> Path:
        return self.model.cwd / name

    def frames(self, method: str) -> list[dict[str, Any]]:
        """For timing only. No verdict depends on how a client speaks to Codex."""
        return [frame for _, frame in self.codex.frames if frame.get("method") == method]

    def has_item(self, type: str, stage: str) -> bool:
        return any(each["params"]["item"]["type"] == type for each in self.frames(f"item/{stage}"))

    def lines(self, kind: type[T]) -> list[T]:
        return [line for line in self.driver.lines if isinstance(line, kind)]

    # The judge

    async def outcome(self, message: Message) -> Outcome:
        what = f"the outcome of message {message.id}"
        return (await self.until(lambda: self._outcomes(message), what))[0]

    async def expect_answered(self, message: Message) -> None:
        expect((await self.outcome(message)).status == "answered", self._claim(message))
        self._judge(message)

    async def expect_not_lost(self, message: Message) -> None:
        """Require that the model gets the message, or that its sender is told otherwise."""
        outcome = await self.outcome(message)
        await self.follow_up()
        expect(
            outcome.status == "undelivered" or self.seen(message),
            f"{self._claim(message)} and not as undelivered, but the model never got it",
        )

    async def follow_up(self) -> Message:
        """Let all messages end, and send one more. Its prompt shows what is in the history."""
        await self.expect_true_outcomes()
        message = await self.send()
        await self.expect_answered(message)
        return message

    async def expect_true_outcomes(self) -> None:
        """What every check requires: each message gets one outcome, and all claims are true."""
        for message in self.messages:
            await self.outcome(message)
        for message in self.messages:
            self._judge(message)
        for answer, session in self._answers.items():
            sessions = [reply.session for reply in self.lines(Reply) if answer in reply.text]
            if session:
                expect(set(sessions) <= {session}, "an answer was shown in the wrong session")
                expect(len(sessions) <= 1, f"an answer was shown {len(sessions)} times")

    def _judge(self, message: Message) -> None:
        outcome, *further = self._outcomes(message)
        claim, seen = self._claim(message), self.seen(message)
        expect(not further, f"message {message.id} got {len(further) + 1} outcomes")
        expect(seen <= 1, f"the model got message {message.id} {seen} times in one prompt")
        if outcome.status == "undelivered":
            expect(not seen, f"{claim}, but the model got it")
        elif outcome.status == "answered":
            expect(seen, f"{claim}, but the model never got it")
            expect(message.answers, f"{claim}, but the model never answered it")
            earlier = self.driver.lines[: self.driver.lines.index(outcome)]
            replies = [line for line in earlier if isinstance(line, Reply)]
            shown = "".join(reply.text for reply in replies if reply.session == message.session)
            expect(
                any(answer in shown for answer in message.answers),
                f"{claim}, but no reply before that held the model's whole answer",
            )

    def _outcomes(self, message: Message) -> list[Outcome]:
        return [outcome for outcome in self.lines(Outcome) if outcome.id == message.id]

    def _claim(self, message: Message) -> str:
        outcome = self._outcomes(message)[0]
        claim = f"message {message.id} was reported as {outcome.status}"
        if outcome.detail:
            claim += f" ({outcome.detail[:200]})"
        return claim

    # Waiting

    async def until(self, find: Callable[[], T | None], what: str, *, times: int = 1) -> T:
        """Wait for what the check requires, for `times` the usual time."""
        wait_s = times * self.target.wait_s + 3 * self._startup_s
        found = await self._look_for(find, wait_s)
        if not found:
            raise Failed(f"waited {wait_s:.0f} s for {what}{self.driver.log()}")
        return found

    async def reach(self, find: Callable[[], object], what: str, *, times: int = 1) -> None:
        """Wait for what must happen before the check can test anything."""
        try:
            await self.until(find, what, times=times)
        except Failed as failure:
            raise Stalled(str(failure)) from None

    @property
    def patience_s(self) -> float:
        return self.target.patience_s + self._startup_s

    async def perhaps(self, find: Callable[[], object]) -> None:
        """Wait a while for what an honest client may do, or may never do."""
        await self._look_for(find, self.patience_s)

    async def settle(self, find: Callable[[], object] = lambda: False) -> None:
        """Leave time for what happens at once if at all. `find` ends the wait early."""
        await self._look_for(find, _SETTLE_S + self._startup_s / 2)

    async def _look_for(self, find: Callable[[], T | None], wait_s: float) -> T | None:
        def look() -> T | None:
            if self.driver.violation:
                raise Stalled(self.driver.violation)
            for outcome in self.lines(Outcome):
                if all(outcome.id != message.id for message in self.messages):
                    raise Stalled(f"{outcome.id[:100]!r} got an outcome, and was never sent")
            found = find()
            if self.driver.ending and not found:
                raise Failed(self.driver.ending + self.driver.log())
            return found

        with anyio.move_on_after(wait_s):
            return await poll(look)
        return look()


def _is_aside(prompt: Prompt) -> bool:
    """Whether the client or Codex asks for itself, as for a title or to review an approval."""
    return bool(dig(prompt.body, "text", "format"))


@asynccontextmanager
async def open_client(
    target: Target, recorder: Recorder | None = None
) -> AsyncIterator[ClientUnderTest]:
    """Start a driver for one check."""
    async with ScriptedModel() as model:
        config = model.home / "config.toml"
        config.write_text(_CONFIG + config.read_text())
        (model.home / "rules").mkdir()
        (model.home / "rules/default.rules").write_text(_RULE)
        async with (
            StandIn(model, binary=target.binary, recorder=recorder) as codex,
            open_driver(target.command, codex.path, model.home) as driver,
        ):
            client = ClientUnderTest(target, model, codex, driver)
            model.default, model.is_aside = client.respond, _is_aside
            await client.start()
            yield client
