"""Carries out the tool calls of one model message: prepare, check for a steer, execute, record."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import anyio
import msgspec
from msgspec import Struct

from harness.events import ToolEnded, ToolStarted, ToolStatus
from harness.queue.text import clip_output, encodable
from harness.runtimes.contract import SKIPPED, Run
from harness.runtimes.loop.conversation_log import History
from harness.runtimes.loop.model import ToolCall, ToolMessage
from harness.runtimes.tools import Tool, ToolResult

NOT_STARTED = "Cancelled: the run was stopped before this call started."
CANCELLED = "Cancelled: the run was stopped while this call ran. It may have had some effect."
WITHHELD = "The call finished, but its result was withheld"
_MAX_EVENT_CHARS = 4000
_MAX_ARGUMENT_CHARS = 1024 * 1024


class ToolUse(Struct, frozen=True, kw_only=True):
    """A call whose arguments have passed the tool's schema, as the hooks see it."""

    session: str
    call: str
    name: str
    arguments: dict[str, Any]


BeforeTool = Callable[[ToolUse], Awaitable[str | None]]
AfterTool = Callable[[ToolUse, ToolResult], Awaitable[ToolResult | None]]


@dataclass(frozen=True)
class ToolPolicy:
    execution: Literal["sequential", "parallel"]
    on_steer: Literal["skip", "finish"]
    before: BeforeTool | None
    after: AfterTool | None


async def block_if_stopping(run: Run) -> None:
    """Start nothing in the moment between a stop and the cancellation that it brings."""
    if run.stopping:
        await anyio.sleep_forever()


@dataclass
class _CallState:
    call: ToolCall
    announced: bool = False
    done: bool = False
    if_stopped: tuple[ToolStatus, str] = ("cancelled", NOT_STARTED)


class ToolBatch:
    """However it ends, each call has had one start event, one end event and one result."""

    def __init__(
        self,
        run: Run,
        history: History,
        tools: Mapping[str, Tool],
        policy: ToolPolicy,
        calls: Sequence[ToolCall],
    ) -> None:
        self._run = run
        self._history = history
        self._tools = tools
        self._policy = policy
        self._slots = [_CallState(call) for call in calls]

    def refuse(self, status: ToolStatus, text: str) -> None:
        """Settle every call that has no result yet."""
        for slot in self._slots:
            if not slot.done:
                self._record(slot, status, text)

    async def execute(self, *, steerable: bool) -> None:
        groups = [[slot] for slot in self._slots]
        if self._policy.execution == "parallel":
            groups = [self._slots]
        skips = steerable and self._policy.on_steer == "skip"
        try:
            for group in groups:
                prepared = [(slot, await self._prepare(slot)) for slot in group]
                ready = [(slot, use) for slot, use in prepared if use]
                if not ready:
                    continue
                await self._run.transcript.flush()
                if skips and await self._run.checkpoint():
                    self.refuse("skipped", SKIPPED)
                    return
                async with anyio.create_task_group() as tasks:
                    for slot, use in ready:
                        tasks.start_soon(self._invoke, slot, use)
        finally:
            for slot in self._slots:
                if not slot.done:
                    self._record(slot, *slot.if_stopped)

    async def _prepare(self, slot: _CallState) -> ToolUse | None:
        """Look the tool up, check the arguments and ask the hook. `None` if that refuses it."""
        await block_if_stopping(self._run)
        self._announce(slot)
        use = await self._read(slot.call)
        if isinstance(use, str):
            self._record(slot, "failed", use)
            return None
        if self._policy.before is None:
            return use
        try:
            reason = await self._policy.before(use)
        except Exception as error:
            reason = f"the before_tool hook raised {type(error).__name__}: {error}"
        if reason is None:
            return use
        self._record(slot, "declined", f"Blocked: {reason}")
        return None

    async def _read(self, call: ToolCall) -> ToolUse | str:
        """The call as the hooks see it, or what is wrong with it."""
        tool = self._tools.get(call.name)
        if tool is None:
            return f"Unknown tool {call.name}. Tools: {', '.join(self._tools) or 'none'}."
        if len(call.arguments) > _MAX_ARGUMENT_CHARS:
            return f"Invalid arguments for {call.name}: over {_MAX_ARGUMENT_CHARS:,} characters."
        try:
            arguments = msgspec.json.decode(call.arguments.strip() or "{}")
        except (msgspec.DecodeError, RecursionError) as error:
            return f"Invalid arguments for {call.name}: {error}"
        fault = await self._run.check_arguments(tool, arguments)
        session = self._run.session
        return fault or ToolUse(session=session, call=call.id, name=call.name, arguments=arguments)

    async def _invoke(self, slot: _CallState, use: ToolUse) -> None:
        await block_if_stopping(self._run)
        slot.if_stopped = ("cancelled", CANCELLED)
        result = await self._run.invoke(self._tools[use.name], use.arguments)
        if self._policy.after:
            # The hook may be there to redact, so a result that it has not passed is never shown.
            status = _status(result)
            slot.if_stopped = (status, f"{WITHHELD}: the run was stopped.")
            try:
                text, failed = await self._policy.after(use, result) or result
                result = ToolResult(str(text), bool(failed))
            except Exception as error:
                cause = f"the after_tool hook raised {type(error).__name__}"
                self._record(slot, status, f"{WITHHELD}: {cause}.")
                return
        self._record(slot, _status(result), result.text)

    def _announce(self, slot: _CallState) -> None:
        if not slot.announced:
            slot.announced = True
            call = slot.call
            detail = call.arguments[:_MAX_EVENT_CHARS]
            self._run.emit(ToolStarted(call=call.id, name=call.name, detail=detail))

    def _record(self, slot: _CallState, status: ToolStatus, text: str) -> None:
        self._announce(slot)
        slot.done = True
        call, text = slot.call, encodable(clip_output(text))
        self._history.add(ToolMessage(call.id, text, failed=status != "completed"))
        self._run.emit(
            ToolEnded(
                call=call.id,
                name=call.name,
                status=status,
                detail=call.arguments[:_MAX_EVENT_CHARS],
                output=text[:_MAX_EVENT_CHARS],
            )
        )


def _status(result: ToolResult) -> ToolStatus:
    if result.failed:
        return "failed"
    return "completed"
