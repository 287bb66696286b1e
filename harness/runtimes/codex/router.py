"""Routes what the server sends to the run that it belongs to.

This is the one place that decides who owns a thread. What nobody owns is not reported, and its
requests are refused. `hear` runs on the connection's reading task, so it never waits, and nothing
that the host's observer raises gets past it.
"""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from harness.events import ToolEnded, ToolStarted
from harness.runtimes.codex import requests
from harness.runtimes.codex.driver import TurnDriver
from harness.runtimes.codex.guard import HookCall
from harness.runtimes.codex.news import News
from harness.runtimes.codex.server import Link
from harness.runtimes.contract import SKIPPED
from harness.runtimes.tools import Tool
from protocol import Notification, ProtocolViolation, ServerRequest, messages, refuse
from protocol.redaction import Redactor

log = logging.getLogger("midturn.codex")


class Router:
    def __init__(
        self,
        tools: Sequence[Tool],
        guard: bool,
        observer: Callable[[Notification], object] | None,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        self.turns: dict[str, TurnDriver] = {}
        """By thread. A subagent's thread is not among them, so its answers go to nobody."""
        self._tools = {tool.name: tool for tool in tools}
        self._guard = guard
        self._observer = observer
        self._news = News(self.turns, redact or Redactor(os.environ).redact)
        self._link: Link | None = None

    def connected(self, link: Link) -> None:
        self._link = link
        self._news.connected(link)

    def hear(self, notification: Notification) -> None:
        if self._observer:
            try:
                self._observer(notification)
            except KeyboardInterrupt:
                raise
            except BaseException:
                # A plain function is never cancelled, so even a cancellation is its own failure.
                log.exception("on_notification raised on %s", notification.method)
        try:
            event = notification.typed()
        except ProtocolViolation as error:
            if notification.method == "turn/completed":
                raise  # A run would wait for it for ever. A restart reads the history instead.
            log.warning("%s", error)
            return
        if event is None:
            self._news.hear_untyped(notification)
            return
        turn = self.turns.get(event.thread_id)
        if type(event) is messages.TextDelta and turn and turn.tracker.takes_text(event):
            turn.run.text(event.delta)
            return
        if self._link:
            self._link.hear(event)
        self._news.hear(event, turn)
        if turn:
            turn.hear(event)

    async def answer(self, request: ServerRequest) -> Any:
        turn = self._owner(request.params.get("threadId"))
        if not self._news.is_handled(request) or turn is None or turn.link is None:
            return await refuse(request)
        return await turn.answer(
            request, lambda: requests.answer(request, turn, self._tools, self._guard)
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
        turn.calling_tool()
        detail = None
        if isinstance(call.tool_input, dict):
            detail = call.tool_input.get("command")
        fields: dict[str, Any] = {
            "call": call.tool_use_id,
            "name": {"Bash": "shell", "apply_patch": "edit"}.get(call.tool_name, call.tool_name),
            "detail": str(detail or msgspec.json.encode(call.tool_input).decode()),
        }
        turn.run.emit(ToolStarted(**fields))
        turn.run.emit(ToolEnded(**fields, status="skipped", output=SKIPPED))
        return True

    def _owner(self, thread: object) -> TurnDriver | None:
        if not isinstance(thread, str):
            return None
        if thread in self.turns:
            return self.turns[thread]
        for turn in self.turns.values():
            if thread in turn.tracker.items.subagents:
                return turn
        return None
