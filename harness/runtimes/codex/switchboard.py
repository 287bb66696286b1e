"""Routes what the server sends to the turn that it belongs to."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from harness.events import ToolEnded, ToolStarted
from harness.runtimes.codex import requests
from harness.runtimes.codex.guard import HookCall
from harness.runtimes.codex.server import Supervisor
from harness.runtimes.codex.turn import Turn
from harness.runtimes.contract import SKIPPED
from harness.runtimes.tools import Tool
from protocol import Notification, ProtocolViolation, ServerRequest, messages, refuse

log = logging.getLogger("midturn.codex")


class Switchboard:
    supervisor: Supervisor

    def __init__(
        self, tools: Sequence[Tool], guard: bool, observer: Callable[[Notification], object] | None
    ) -> None:
        self.turns: dict[str, Turn] = {}
        """By thread. A subagent's thread is not among them, so its answers go to nobody."""
        self._tools = {tool.name: tool for tool in tools}
        self._guard = guard
        self._observer = observer

    def hear(self, notification: Notification) -> None:
        if self._observer:
            try:
                self._observer(notification)
            except Exception:
                log.exception("on_notification raised")
        try:
            event = notification.typed()
        except ProtocolViolation as error:
            if notification.method == "turn/completed":
                raise  # A run would wait for it for ever. A restart reads the history instead.
            log.warning("%s", error)
            return
        if event is None:
            return
        turn = self.turns.get(event.thread_id)
        if type(event) is messages.TextDelta and turn and event.turn_id == turn.id:
            turn.narrator.text(event.delta)
            return
        if link := self.supervisor.current:
            if isinstance(event, messages.RequestResolved):
                link.client.connection.withdraw(event.request_id)
            elif isinstance(event, messages.TurnStarted):
                link.running_turns[event.thread_id] = event.turn.id
            elif isinstance(event, messages.TurnCompleted):
                link.running_turns.pop(event.thread_id, None)
        if turn:
            turn.hear(event)

    async def answer(self, request: ServerRequest) -> Any:
        turn = self._owner(request.params.get("threadId"))
        if turn is None or turn.link is None:
            return await refuse(request)
        return await turn.answer(
            request,
            lambda: requests.answer(request, turn.run, turn.narrator, self._tools, self._guard),
        )

    async def must_skip(self, call: HookCall) -> bool:
        """The guard's question. A subagent would never see the steer, so its tools go on."""
        turn = self.turns.get(call.session_id)
        if turn is None or call.agent_id:
            return False
        if turn.run.stopping:
            return True
        if not await turn.run.checkpoint():
            return turn.run.stopping
        turn.narrator.calling_tool()
        detail = call.tool_input.get("command") if isinstance(call.tool_input, dict) else None
        fields: dict[str, Any] = {
            "call": call.tool_use_id,
            "name": {"Bash": "shell", "apply_patch": "edit"}.get(call.tool_name, call.tool_name),
            "detail": str(detail or msgspec.json.encode(call.tool_input).decode()),
        }
        turn.run.emit(ToolStarted(**fields))
        turn.run.emit(ToolEnded(**fields, status="skipped", output=SKIPPED))
        return True

    def _owner(self, thread: object) -> Turn | None:
        if isinstance(thread, str) and thread in self.turns:
            return self.turns[thread]
        return next((t for t in self.turns.values() if thread in t.narrator.subagents), None)
