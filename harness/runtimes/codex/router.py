"""Routes what the server sends to the run that it belongs to.

What belongs to a session's own work goes there, whether or not a run is going. What nobody owns is
not reported. `hear` runs on the connection's reading task, so it never waits, and nothing
that the host's observer raises gets past it.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import msgspec

from harness.events import ToolEnded, ToolStarted
from harness.runtimes.codex import requests
from harness.runtimes.codex.driver import TurnDriver
from harness.runtimes.codex.guard import HookCall
from harness.runtimes.codex.news import News
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.server import Link
from harness.runtimes.codex.tracking.subagent import spawned
from harness.runtimes.contract import SKIPPED
from harness.runtimes.tools import Tool
from protocol import Notification, ProtocolViolation, ServerRequest, messages, refuse

_RUN_WAIT_S = 300
"""For the run of a turn that has just begun. It is stored first, and the store may be locked."""
_GUARD_WAIT_S = 10

log = logging.getLogger("midturn.codex")


class Router:
    def __init__(
        self,
        tools: Sequence[Tool],
        guard: bool,
        observer: Callable[[Notification], object] | None,
        redact: Callable[[str], str],
        owners: Owners,
        *,
        shared: bool,
    ) -> None:
        """On a `shared` server, a thread that is not ours may be another client's."""
        self.turns: dict[str, TurnDriver] = {}
        """By thread. A subagent's thread is not among them, so its answers go to nobody."""
        self._tools = {tool.name: tool for tool in tools}
        self._guard = guard
        self._observer = observer
        self._news = News(self.turns, redact)
        self.usage = self._news.usage
        self._owners = owners
        self._shared = shared
        self._link: Link | None = None

    def connected(self, link: Link) -> None:
        self._link = link
        self._news.connected(link)
        if self._observer is None:  # An observer is promised every frame as it came.
            link.client.connection.on_text = self._hear_text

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
        if isinstance(event, messages.ItemStarted | messages.ItemCompleted):
            # An echo repeats its message's images, and an event may wait long for its run.
            event.raw.pop("content", None)
        if event is None:
            self._news.hear_untyped(notification)
        elif isinstance(event, messages.TextDelta):
            self._hear_text(event)
        elif isinstance(event, messages.RequestResolved) and self._link:
            self._link.client.connection.withdraw(event.request_id)
        elif not self._owners.holds_back(event):
            self.deliver(event)

    def _hear_text(self, event: messages.TextDelta) -> None:
        turn = self.turns.get(event.thread_id)
        if turn and turn.tracker.takes_text(event):
            turn.run.text(event.delta)
        elif not self._owners.holds_back(event):
            self.deliver(event)

    def deliver(self, event: messages.ThreadEvent) -> None:
        thread = event.thread_id
        turn, work = self.turns.get(thread), self._owners.by_thread.get(thread)
        self._news.hear(event, turn)
        if isinstance(event, messages.UsageUpdated):
            if work and thread in work.children:
                self.usage.uses_model(thread, work.children[thread].model)
            spent = self._news.spent(event)
            if spent and turn:
                turn.run.emit(spent)
            elif spent and work:
                work.line.emit(spent)
        if work:
            work.hear(event, followed=turn is not None and turn.tracker.following)
            for subagent, task, model in spawned(event):
                self._owners.adopt(subagent, thread, task, model)
        if turn:
            turn.hear(event)

    async def answer(self, request: ServerRequest) -> Any:
        thread = request.params.get("threadId")
        if not (self._news.is_handled(request) and isinstance(thread, str)):
            return await refuse(request)
        work = await self._owners.owner_of(thread)
        if work is None and self._shared:
            # The first answer counts, so ours would decide for the client whose request it is.
            await anyio.sleep_forever()
        if work is None:
            return await refuse(request)
        if thread in work.children:
            return await requests.answer_subagent(request, work.children[thread])
        turn_id = request.params.get("turnId")
        await work.wait_until(lambda: not work.unclaimed.has(turn_id), _RUN_WAIT_S)
        turn = self.turns.get(thread)
        if self._shared and thread not in self._owners.by_thread:
            await anyio.sleep_forever()  # It has been left to another host meanwhile.
        if turn is None or turn.link is None:
            return await refuse(request)
        return await turn.answer(
            request, lambda: requests.answer(request, turn, self._tools, self._guard)
        )

    async def must_skip(self, call: HookCall) -> bool:
        """The guard's question. A subagent would never see the steer, so its tools go on."""
        work = self._owners.by_thread.get(call.session_id)
        if work is None or call.agent_id:
            return False
        await work.wait_until(lambda: not work.unclaimed.running, _GUARD_WAIT_S)
        turn = self.turns.get(call.session_id)
        if turn is None:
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
