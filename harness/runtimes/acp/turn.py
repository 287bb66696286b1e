"""One turn of an ACP agent: its prompt, its steers, its updates and its requests for permission.

- A second prompt is never sent while one is open, since agents differ in whether that joins, waits
  or cancels.
- ACP does not echo a user's message. Output proves that the model has seen the prompt, but says
  nothing about a steer, which may still be waiting.
- ACP does not mark an agent's last update. Some agents answer the prompt just before their last
  text, and a turn without a prompt has no answer at all. So a turn ends only after a silence.
- Text after that silence counts as the agent's own turn. A replay keeps the two apart only with
  `Player(speed=1)`.
"""

import base64
import binascii
import math
import mimetypes
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import anyio

from harness import events
from harness.events import ReasoningDelta, TextDelta
from harness.queue.facts import Entered, Replied, Seen, Steerable
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.runtimes.acp import messages
from harness.runtimes.acp.login import Login, LoginFailed
from harness.runtimes.acp.messages import Stopped, Update, dig, text_at
from harness.runtimes.acp.tools import ToolCall
from harness.runtimes.child.agent_requests import RunCalls
from harness.runtimes.child.deliveries import label_of
from harness.runtimes.child.link import CONTINUE, Turn, decode, failure, image_block
from harness.runtimes.contract import InvalidDelivery, Run, SteerRefused
from harness.runtimes.facts import Attached, Replies
from protocol.connection import Connection
from protocol.errors import InvalidRequest, ProtocolViolation, RpcError
from protocol.tasks import Signal

_FAILURES = {
    "max_turn_requests": "the agent reached its limit of model calls",
    "refusal": "the model refused to go on",
}


class PromptTracker(Replies):
    """Turns the updates of one turn into facts. It does no I/O."""

    def __init__(self, in_view: Sequence[str]) -> None:
        """`in_view` has the deliveries that the prompt's first model call is given."""
        super().__init__()
        self.stopping = False
        self.prompt_seen = False
        self.steered = False
        self._in_view = in_view
        self._tools: dict[str, ToolCall] = {}
        self._message_id: str | None = None
        self._steerable = False
        self._error: str | None = None
        """`codex-acp` ends a failed turn like any other, with the error as its last message."""

    def handle(self, update: Update) -> None:
        status = update.extra("codex", "threadStatus", "type")
        if status == "active":
            self.offer_steering()
        elif status == "systemError":
            self._error = self._error or ""
        if update.extra("codex", "error", "willRetry"):
            self.retrying(text_at(update.meta, "codex", "error", "message"))
        if self._error is not None and update.session_update == "agent_message_chunk":
            self._error += update.text
            return
        if update.is_output:
            self.see_prompt()
        match update.session_update:
            case "agent_message_chunk":
                self._chunk(update)
            case "agent_thought_chunk":
                self.facts.append(ReasoningDelta(text=update.text))
            case "tool_call" if not update.is_output:
                self._warn(update.title, text_at(next(iter(update.blocks), {}), "content", "text"))
            case "tool_call" | "tool_call_update":
                self._tool(update)
            case "plan":
                self._end_message()
                self.calling_tool()
                steps = [events.PlanStep(e.content, e.status) for e in update.entries or ()]
                self.facts.append(events.PlanUpdated(steps=tuple(steps)))
            case "notice":
                self._warn(update.title, update.description)

    @property
    def has_open_tools(self) -> bool:
        return any(not call.declined for call in self._tools.values())

    def follows_answer(self, update: Update) -> bool:
        """Whether `update` begins another message, after one that would answer the prompt."""
        is_new = (
            update.session_update == "agent_message_chunk" and update.message_id != self._message_id
        )
        # After a steer, a second message may be the steer's answer.
        return is_new and bool(self.streamed or self.held) and not self.steered

    def offer_steering(self) -> None:
        """Call this once the turn has begun. Before that, the agent would refuse a steer."""
        if not self._steerable:
            self._steerable = True
            self.facts.append(Steerable())

    def see_prompt(self) -> None:
        self.end_retrying()
        if not self.prompt_seen:
            self.prompt_seen = True
            self.facts += [*map(Entered, self._in_view), Seen(frozenset(self._in_view))]
            self.offer_steering()

    def asked_about(self, update: Update) -> ToolCall:
        self.see_prompt()
        self._end_message()
        self.calling_tool()
        call = self._tools.setdefault(update.tool_call_id, ToolCall())
        call.patch(update)
        return call

    def stopped(self, stopped: Stopped) -> Ending:
        usage, reason = stopped.usage, stopped.stop_reason
        if usage and (usage.input_tokens or usage.output_tokens):
            cached = usage.cached_read_tokens or 0
            given = usage.input_tokens + cached + (usage.cached_write_tokens or 0)
            self.facts.append(
                events.Usage(
                    input_tokens=given,
                    cached_input_tokens=cached,
                    output_tokens=usage.output_tokens,
                )
            )
        # An agent may call it `end_turn` when our cancelling of its tool was what ended the turn.
        if reason == "cancelled" or self.stopping:
            return Ending(End.INTERRUPTED)
        for id, call in list(self._tools.items()):
            if call.is_running_command:
                self.facts.append(self._tools.pop(id).left_running())
        if self._error is not None:
            return failure(self._error.strip() or "the agent's turn failed")
        if reason in _FAILURES:
            return Ending(End.FAILED, _FAILURES[reason])
        if reason == "max_tokens":
            text = "The model's message was cut short (max_tokens)."
            self.facts.append(events.Notice(code="cut_short", text=text))
        self._end_message()
        return Ending(End.COMPLETED)

    def _chunk(self, update: Update) -> None:
        if update.message_id != self._message_id:
            self._end_message()
            # With nothing new to answer, the earlier one was a remark, or a try that broke off.
            if update.message_id and self._message_id and not self.steered:
                self.calling_tool()
            self.close_message()
            self._message_id = update.message_id
        if dig(update.content, "type") == "image":
            self._attach(update.content)
        elif update.text:
            self.stream(update.text)

    def _end_message(self) -> None:
        if self.streamed:
            self.hold("".join(self.streamed))

    def _tool(self, update: Update) -> None:
        if update.session_update == "tool_call":
            self._end_message()
            self.calling_tool()
            self._tools.setdefault(update.tool_call_id, ToolCall())
        call = self._tools.get(update.tool_call_id)
        if call is None:
            return  # It has ended, or is an earlier run's.
        call.patch(update)
        status = call.known.status
        # A pending call can lack its arguments still.
        if not call.announced and (status not in (None, "pending") or call.known.raw_input):
            self.facts.append(call.started())
        if status in ("completed", "failed"):
            del self._tools[update.tool_call_id]
            self.facts.append(call.ended(stopping=self.stopping))
            for image in call.images:
                self._attach(image)

    def _attach(self, image: object) -> None:
        media_type = text_at(image, "mimeType")
        try:
            data = base64.b64decode(text_at(image, "data").encode(), validate=True)
        except binascii.Error:
            self._warn("The agent sent an image that cannot be read.", None)
            return
        name = f"image{mimetypes.guess_extension(media_type) or ''}"
        self.facts.append(Attached(name, media_type, data))

    def _warn(self, title: str | None, description: str | None) -> None:
        text = ": ".join(filter(None, (title, description)))
        self.facts.append(events.Notice(code="agent_warning", text=text))


NOT_PERMITTED = {"outcome": {"outcome": "cancelled"}}

LATE_UPDATES_S = 0.2
"""The silence after an agent's answer to a request that shows that its updates are complete."""
UNPROMPTED_SILENCE_S = 2
"""The silence that ends a turn without a prompt."""
OPEN_TOOL_SILENCE_S = 60
"""The silence that ends such a turn although a tool call is open: an agent may never close it."""

_NO_IMAGES = "the agent takes no images"


async def wait_for_silence(output: Signal, silence_s: float) -> None:
    """Return once `output` has not been notified for `silence_s`."""
    while True:
        with anyio.move_on_after(silence_s) as silence:
            await output.wait()
        if silence.cancelled_caught:
            return


class _Phase(Enum):
    SENT = auto()
    BEGUN = auto()
    """The agent has sent an update."""
    ANSWERED = auto()
    """The agent has answered the prompt, and late updates may still follow."""


class Capabilities(NamedTuple):
    """What the agent has declared."""

    steering: bool
    images: bool
    compaction: Callable[[], bool]
    """This is a function, since the agent can announce its commands at any time."""


class AcpTurn(Turn[Update]):
    def __init__(
        self,
        run: Run,
        connection: Connection,
        login: Login,
        session_id: str,
        capabilities: Capabilities,
        *,
        prompted: bool,
    ) -> None:
        super().__init__(run, prompted=prompted)
        self._connection = connection
        self._login = login
        self._session = {"sessionId": session_id}
        self._capabilities = capabilities
        self._tracker = PromptTracker(run.pending() if prompted else ())
        self._phase = _Phase.SENT
        self._output = Signal()
        self._last_output_at = anyio.current_time()
        self._open_approvals = 0

    async def play(self) -> Ending:
        if not self.prompted:
            return await self._follow()
        run = self.run
        if run.kind is RunKind.COMPACT and not self._capabilities.compaction():
            return Ending(End.FAILED, "the agent offers no compact command")
        if run.input and not self._can_take(run.input):
            return Ending(End.INVALID, _NO_IMAGES)
        if not self._capabilities.steering:
            self._tracker.offer_steering()  # So that a steer falls back at once.
            self._report()
        try:
            stopped = await self._prompt()
        except InvalidRequest as error:
            return Ending(End.INVALID, str(error))
        except LoginFailed as error:
            return failure(error.message)
        except RpcError as error:
            await self._take_late_updates()
            ending = failure(error.message)
        else:
            await self._take_late_updates()
            ending = self._tracker.stopped(stopped)
        if self._connection.failure and self._tracker.steered:
            raise self._connection.failure
        self._account_for_prompt(ending)
        return ending

    async def cancel(self) -> None:
        self._tracker.stopping = True
        self._takes_steers = False
        await self._connection.notify("session/cancel", self._session)

    def close(self, *, completed: bool) -> None:
        self._tracker.finish(completed=completed)
        self._report()

    def owns(self, event: Update) -> bool:
        return not (self._phase is _Phase.ANSWERED and self._tracker.follows_answer(event))

    def handle(self, event: Update) -> None:
        if self._phase is _Phase.SENT:
            self._phase = _Phase.BEGUN
        if event.is_output or event.session_update == "tool_call_update":
            self._note_output()
        self._tracker.handle(event)
        self._report()

    async def permit(self, request: messages.PermissionRequest, calls: RunCalls) -> Any:
        """An answer is for this call alone, so an option that says "always" is never chosen."""
        call = self._tracker.asked_about(request.tool_call)
        self._report()
        options = {option.kind: option.option_id for option in reversed(request.options)}
        choice = "reject_once"
        if "allow_once" in options:
            self._open_approvals += 1
            try:
                decision = await calls.ask(call.request())
            finally:
                self._open_approvals -= 1
                self._note_output()
            if decision.outcome == "withdrawn":
                return NOT_PERMITTED
            if decision.outcome == "approved":
                choice = "allow_once"
        call.declined = choice == "reject_once"
        if choice not in options:
            return NOT_PERMITTED
        return {"outcome": {"outcome": "selected", "optionId": options[choice]}}

    async def _prompt(self) -> Stopped:
        reply = await self._login.request(
            "session/prompt",
            {**self._session, "prompt": self._opening()},
            timeout_s=math.inf,
            # A prompt that the agent has begun on may be in its history.
            may_repeat=lambda: self._phase is _Phase.SENT and not self._tracker.stopping,
            on_result=self._note_answer,
        )
        return decode(reply, Stopped, "end of the turn")

    def _note_answer(self) -> None:
        self._phase = _Phase.ANSWERED

    async def _take_late_updates(self) -> None:
        self._note_answer()
        await self.end_steering()
        await wait_for_silence(self._output, LATE_UPDATES_S)
        while self._open_approvals:
            await wait_for_silence(self._output, LATE_UPDATES_S)

    async def _follow(self) -> Ending:
        """Wait for the end of a turn that the agent has begun by itself."""
        while True:
            await wait_for_silence(self._output, UNPROMPTED_SILENCE_S)
            silent_s = anyio.current_time() - self._last_output_at
            is_abandoned = silent_s > OPEN_TOOL_SILENCE_S and not self._open_approvals
            if self._tracker.stopping or not self._tracker.has_open_tools or is_abandoned:
                return self._tracker.stopped(Stopped(stop_reason="end_turn"))
            if self._connection.failure:
                raise self._connection.failure

    def _note_output(self) -> None:
        self._last_output_at = anyio.current_time()
        self._output.notify()

    async def _send_steer(self, delivery: Delivery) -> None:
        if not self._capabilities.steering:
            raise SteerRefused(Fallback.REFUSED)
        if not self._can_take(delivery):
            raise InvalidDelivery(_NO_IMAGES)
        # Without this, a steer that comes too late starts a turn that no prompt waits on.
        meta = {"steering": {"idleBehavior": "promptRequired"}}
        params = {**self._session, "prompt": _blocks(delivery), "_meta": meta}
        self._tracker.steered = True
        self.unproven.append(delivery.id)
        try:
            reply = await self._connection.request("_session/steering", params)
            outcome = decode(reply, messages.Steered, "answer to a steer").outcome
        except (RpcError, InvalidRequest):
            outcome = "failed"
        if outcome == "injected":
            return
        if outcome not in ("promptRequired", "failed"):
            violation = ProtocolViolation(f"the agent answered a steer with {outcome!a:.40}")
            self._connection.close(violation)
            raise violation
        self.unproven.remove(delivery.id)
        if outcome == "failed":
            raise SteerRefused(Fallback.REFUSED)
        raise SteerRefused(Fallback.TURN_ENDED)

    def _opening(self) -> list[dict[str, str]]:
        run = self.run
        if run.kind is RunKind.COMPACT:
            return [_text("/compact")]
        if run.input is None:
            return [_text(CONTINUE)]
        label, *parts = _blocks(run.input)
        return [label, *map(_text, self.preface), *parts]

    def _account_for_prompt(self, ending: Ending) -> None:
        if self.run.kind is RunKind.COMPACT:
            if ending.status is End.COMPLETED:
                self._tracker.see_prompt()
        elif self.run.input and not self._tracker.prompt_seen:
            self.unproven.append(self.run.input.id)

    def _can_take(self, delivery: Delivery) -> bool:
        return self._capabilities.images or not any(part.images for part in delivery.parts)

    def _report(self) -> None:
        is_compaction = self.prompted and self.run.kind is RunKind.COMPACT
        for fact in self._tracker.take_facts():
            if is_compaction and isinstance(fact, Replied | TextDelta):
                continue
            if isinstance(fact, Replied) and self._tracker.steered:
                self.unplaced.append(fact.text)
            else:
                self.tell([fact])


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _blocks(delivery: Delivery) -> list[dict[str, str]]:
    blocks = [_text(label_of(delivery.id))]
    for part in delivery.parts:
        if part.text:
            blocks.append(_text(part.text))
        blocks += map(image_block, part.images)
    return blocks
