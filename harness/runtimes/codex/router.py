"""Routes what the server sends to the owner of the thread that it is about.

- `hear` runs on the connection's reading task, so it never waits, and nothing that the host's
  observer raises gets past it.
- Codex does not always name a subagent: a parent that is interrupted while it spawns one leaves no
  item. And a shared server also sends other clients' subagents. So an unknown thread that begins a
  turn is looked up, and its frames wait in order until the answer has come.
- What nobody owns is not reported.
"""

import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from harness.events import ToolEnded, ToolStarted
from harness.runtimes import sent_files
from harness.runtimes.codex import requests, stored_turns
from harness.runtimes.codex.bounded import remember
from harness.runtimes.codex.family import state
from harness.runtimes.codex.family.owner import ActiveRun, Owner, unless_refused
from harness.runtimes.codex.guard import QUESTION, HookCall, as_recorded
from harness.runtimes.codex.notices import Notices
from harness.runtimes.codex.supervisor import Link
from harness.runtimes.contract import SKIPPED, Run
from harness.runtimes.tools import Tool, ToolResult
from protocol import (
    CodexClient,
    CodexError,
    Notification,
    ProtocolViolation,
    ServerRequest,
    messages,
    refuse,
)

if TYPE_CHECKING:
    from protocol.cassettes import Player

_RUN_WAIT_S = 300
"""For the run of a turn that has just begun. It is stored first, and the store may be locked."""
_GUARD_WAIT_S = 10
_MAX_STRANGERS = 4096
_MAX_HELD_FRAMES = 10_000
_SKIPPED_TOOL = ToolResult(SKIPPED, failed=True)
_CUT_OFF_TOOL = ToolResult(
    "The host was interrupted during this call, and its result is lost. "
    "It may have had some effect, so check before you call it again.",
    failed=True,
)

log = logging.getLogger("midturn.codex")


class _Lookup:
    def __init__(self) -> None:
        self.frames: list[messages.ThreadEvent] = []
        self.done = anyio.Event()


class Router:
    def __init__(
        self,
        tools: Sequence[Tool],
        notices: Notices,
        observer: Callable[[Notification], object] | None,
        send_file: Callable[[Run, object], Awaitable[ToolResult]],
        *,
        has_guard: bool,
        is_shared: bool,
    ) -> None:
        """On a shared server, a thread that is not ours may be another client's."""
        self.by_thread: dict[str, Owner] = {}
        self.by_session: dict[str, Owner] = {}
        """Those that have a run or a loaded thread."""
        self.player: Player | None = None
        """In a replay, it knows which tools the guard skipped."""
        self._tools = {tool.name: tool for tool in tools}
        self._notices = notices
        self._observer = observer
        self._send_file = send_file
        self._has_guard = has_guard
        self._is_shared = is_shared
        self._link: Link | None = None
        self._lookups: dict[str, _Lookup] = {}
        self._scanning = anyio.Lock(fast_acquire=True)
        self._strangers: OrderedDict[str, tuple[str | None, ...]] = OrderedDict()
        """The threads that were nobody's when they were looked up, each with its ancestors."""

    def connected(self, link: Link) -> None:
        self._link = link
        self._notices.connected(link)
        if self._observer is None:  # An observer is promised every frame as it came.
            link.client.connection.on_text = self._hear_text
        for owner in list(self.by_session.values()):
            owner.observe(state.Connected())

    async def connection_lost(self, cause: CodexError) -> None:
        for owner in list(self.by_session.values()):
            await owner.connection_lost(cause)

    def update(self, owner: Owner, gained: Iterable[str], lost: Iterable[str]) -> None:
        for thread in lost:
            if self.by_thread.get(thread) is owner:
                del self.by_thread[thread]
        for thread in gained:
            if earlier := self.by_thread.get(thread):
                earlier.observe(state.ForgetThread(thread))  # That session had it before `/new`.
            self.by_thread[thread] = owner
        is_unused = not (owner.active or owner.family.members)
        if is_unused and self.by_session.get(owner.session) is owner:
            del self.by_session[owner.session]

    # Notifications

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
            stored_turns.drop_content(event.raw)  # An event may wait long for its run.
        if event is None:
            self._notices.hear_untyped(notification)
        elif isinstance(event, messages.TextDelta):
            self._hear_text(event)
        elif isinstance(event, messages.RequestResolved) and self._link:
            self._link.client.connection.withdraw(event.request_id)
        elif not self._holds_back(event):
            self._deliver(event)

    def _hear_text(self, event: messages.TextDelta) -> None:
        owner = self.by_thread.get(event.thread_id)
        if owner:
            owner.hear_text(event)

    def _deliver(self, event: messages.ThreadEvent) -> None:
        self._notices.hear(event)
        owner = self.by_thread.get(event.thread_id)
        if isinstance(event, messages.UsageUpdated):
            self._count_usage(event, owner)
        elif owner:
            owner.hear(event)

    def _count_usage(self, event: messages.UsageUpdated, owner: Owner | None) -> None:
        usage, thread = self._notices.usage, event.thread_id
        if owner:
            usage.uses_model(thread, owner.family.members[thread].model)
        spent = usage.count(event)
        if spent and owner and _following(owner, thread):
            owner.report(spent)
        elif spent and owner:
            owner.own_work.emit(spent)

    # Unknown threads

    def _holds_back(self, event: messages.ThreadEvent) -> bool:
        """Whether the frame has to wait until it is known whose thread it is from."""
        if isinstance(event, messages.TurnStarted):
            self._begin_lookup(event.thread_id)
        lookup = self._lookups.get(event.thread_id)
        if lookup is None:
            return False
        is_delta = isinstance(event, messages.ReasoningDelta)
        if not is_delta and len(lookup.frames) < _MAX_HELD_FRAMES:
            lookup.frames.append(event)
        return True

    def _begin_lookup(self, thread: str) -> None:
        link = self._link
        if link and link.tasks and self._may_be_ours(thread):
            self._lookups[thread] = _Lookup()
            link.tasks.start_soon(self._look_up, link.client, thread)

    def _may_be_ours(self, thread: str) -> bool:
        if thread in self.by_thread or thread in self._lookups:
            return False
        ancestors = self._strangers.get(thread)
        return ancestors is None or any(each in self.by_thread for each in ancestors)

    async def _look_up(self, client: CodexClient, thread: str) -> None:
        try:
            # Without an answer it is no stranger yet: its next turn or request asks again.
            with suppress(CodexError):
                self._identify(await client.read_thread(thread), is_subscribed=True)
        finally:
            lookup = self._lookups.pop(thread)
            lookup.done.set()
        if thread in self.by_thread:
            for event in lookup.frames:
                self._deliver(event)

    def _identify(self, thread: messages.Thread, *, is_subscribed: bool) -> None:
        ancestors = (thread.parent_thread_id, thread.session_id)
        for ancestor in ancestors:
            if ancestor in self.by_thread and thread.id not in self.by_thread:
                self.by_thread[ancestor].adopt(thread, ancestor, is_subscribed=is_subscribed)
        if thread.id not in self.by_thread:
            remember(self._strangers, thread.id, ancestors, _MAX_STRANGERS)

    async def look_up_loaded(self, client: CodexClient) -> None:
        # Sessions recover together. One at a time, all but the first find each thread known.
        async with self._scanning:
            for thread in await unless_refused(client.list_all("thread/loaded/list", str)) or ():
                if self._may_be_ours(thread):
                    found = await unless_refused(client.read_thread(thread))
                    if found:
                        self._identify(found, is_subscribed=False)

    async def finish_lookups(self) -> None:
        """Each has the deadline of a request."""
        for lookup in list(self._lookups.values()):
            await lookup.done.wait()

    # Requests

    async def answer(self, request: ServerRequest) -> Any:
        if self.player and request.method == QUESTION:
            return await self._answer_replayed_hook(request, self.player)
        thread = request.params.get("threadId")
        if not (self._notices.is_handled(request) and isinstance(thread, str)):
            return await refuse(request)
        self._begin_lookup(thread)
        if thread in self._lookups:
            await self._lookups[thread].done.wait()
        owner = self.by_thread.get(thread)
        if owner and owner.family.members[thread].is_subagent:
            return await self._answer_subagent(request, owner, owner.family.members[thread])
        if owner:
            with anyio.move_on_after(_RUN_WAIT_S):
                await owner.wait_for(lambda: _is_decided(owner, thread, request))
        active = None
        if owner:
            active = _following(owner, thread)
        if owner is None or active is None or active.link is None:
            if self._is_shared:
                # The first answer counts, so ours would decide for whoever follows that turn.
                await anyio.sleep_forever()
            return await refuse(request)
        return await active.answers.get(
            request, active.link.client.connection, lambda: self._answer_run(request, owner, active)
        )

    async def _answer_run(self, request: ServerRequest, owner: Owner, active: ActiveRun) -> Any:
        params, turn = request.params, owner.family.turn
        assert turn
        if request.method == "item/tool/call" and params.get("tool") in self._tools:
            return requests.tool_reply(await self._call_tool(request, owner, active))
        if request.method == "item/tool/call" and params.get("tool") == sent_files.NAME:
            await active.records.catch_up()
            return requests.tool_reply(await self._send_file(active.run, params.get("arguments")))
        approval = requests.describe(request, turn.items.open_tools)
        if approval is None:
            return await refuse(request)
        call_id = params.get("itemId", "")
        owner.observe(state.ToolRequested(call_id, approval.kind in ("question", "permissions")))
        await active.records.catch_up()
        decision = await active.run.ask(approval, yield_to_steer=self._has_guard)
        if decision.outcome == "skipped":
            owner.observe(state.ToolSkipped(call_id))
        if approval.kind == "command" and decision.outcome == "approved":
            owner.observe(_approved_command(params))
        if decision.outcome == "expired":
            await owner.tell_of_expiry(request)
        return await requests.reply(request, approval, decision)

    async def _call_tool(
        self, request: ServerRequest, owner: Owner, active: ActiveRun
    ) -> ToolResult:
        params = request.params
        run, tool = active.run, self._tools[params["tool"]]
        complaint = await run.check_arguments(tool, params.get("arguments"))
        if complaint:
            return ToolResult(complaint, failed=True)
        await active.records.catch_up()
        if self._has_guard and await self._yields_to_steer(request, run):
            owner.observe(state.ToolSkipped(params.get("callId", "")))
            return _SKIPPED_TOOL
        if run.stopping:
            await anyio.sleep_forever()
        # Codex repeats an open request under its old id. A provider may use a call's id twice.
        if not active.records.begin_call(f"{params.get('turnId')}/{request.id}"):
            return _CUT_OFF_TOOL
        return await run.invoke(tool, params["arguments"])

    async def _yields_to_steer(self, request: ServerRequest, run: Run) -> bool:
        if self.player is None:
            return await run.checkpoint()
        was_skipped = self.player.recorded_result(request.id) == requests.tool_reply(_SKIPPED_TOOL)
        return await as_recorded(was_skipped, run.checkpoint)

    async def _answer_replayed_hook(self, request: ServerRequest, player: "Player") -> Any:
        answer = player.recorded_result(request.id)
        if answer is None:  # The recorded connection ended first.
            await anyio.sleep_forever()
        call = msgspec.convert(request.params["call"], HookCall)
        return {"skip": await as_recorded(answer["skip"], partial(self.must_skip, call))}

    async def _answer_subagent(
        self, request: ServerRequest, owner: Owner, subagent: state.Member
    ) -> Any:
        """Codex gives a subagent no host tools."""
        approval = requests.describe(request, subagent.open_edits)
        if approval is None:
            return await refuse(request)
        decision = await owner.own_work_of(subagent.id).ask(approval)
        if approval.kind == "command" and decision.outcome == "approved":
            owner.observe(_approved_command(request.params))
        if decision.outcome == "expired":
            await owner.tell_of_expiry(request)
        return await requests.reply(request, approval, decision)

    async def must_skip(self, call: HookCall) -> bool:
        """The guard's question. A subagent would never see the steer, so its tools go on."""
        owner = self.by_thread.get(call.session_id)
        if owner is None or call.agent_id:
            return False
        with anyio.move_on_after(_GUARD_WAIT_S):
            await owner.wait_for(lambda: not owner.family.unclaimed.running)
        active = _following(owner, call.session_id)
        if active is None:
            return False
        await active.records.catch_up()
        if active.run.stopping or not await active.run.checkpoint():
            return active.run.stopping
        owner.observe(state.ToolRequested(call.tool_use_id))
        detail = None
        if isinstance(call.tool_input, dict):
            detail = call.tool_input.get("command")
        fields: dict[str, Any] = {
            "call": call.tool_use_id,
            "name": {"Bash": "shell", "apply_patch": "edit"}.get(call.tool_name, call.tool_name),
            "detail": str(detail or msgspec.json.encode(call.tool_input).decode()),
        }
        owner.report(ToolStarted(**fields))
        owner.report(ToolEnded(**fields, status="skipped", output=SKIPPED))
        return True


def _following(owner: Owner, thread: str) -> ActiveRun | None:
    """The run that hears this thread's turn."""
    active = owner.active
    if active and active.link and active.run.thread == thread:
        return active
    return None


def _is_decided(owner: Owner, thread: str, request: ServerRequest) -> bool:
    """Whether a run follows the request's turn by now, or it is clear that none will.

    An approval shows the diff of an item, which a run that is catching up has yet to read.
    """
    family = owner.family
    if family.unclaimed.has(request.params.get("turnId")):
        return False
    return not (_following(owner, thread) and family.turn and family.turn.id is None)


def _approved_command(params: dict[str, Any]) -> state.CommandApproved:
    call_id, text = params.get("itemId") or "", params.get("command") or ""
    return state.CommandApproved(params["threadId"], params.get("turnId"), call_id, text)
