"""`Harness`: the public face of many chat sessions on one runtime."""

import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

import anyio
from anyio.abc import TaskGroup

from harness.errors import ConfigError, HarnessClosed, check_type
from harness.events import Event
from harness.intake.admission import Authorize, Intake
from harness.intake.commands import CANCELLED
from harness.intake.lifetime import drain, open_harness
from harness.intake.limits import Image, check_key
from harness.queue import prompt
from harness.queue.entry import Kind, Message, Reason, Result
from harness.queue.model import Priority, Route
from harness.queue.settings import Mode, Override, QueueSettings, choose, read_override
from harness.queue.text import encodable
from harness.receipts import Receipt
from harness.runtimes import Runtime
from harness.runtimes.tools import Tool
from harness.sessions.approvals import Approvals, unknown_request
from harness.sessions.journal import Journal
from harness.sessions.lanes import MAIN, Lane, Lanes, default_priority, lane_within
from harness.sessions.run import current_run
from harness.sessions.session import Hub, Session
from harness.sessions.status import Load, Status, Stopping, StopReport, status_of

_DEFAULT_QUEUE = QueueSettings()


class Harness(anyio.AsyncContextManagerMixin):
    """Owns every task and process for the length of its `async with`.

    With `state_dir` it is durable. `channels` overrides `queue` by `Route.channel`.
    `max_concurrent` is the limit of the lane `main`. `authorize(message, command)` decides who may
    use which chat command; without it, anyone may, except that `/approve` is for the sender who
    started the run. Leaving the block lets accepted work run for `drain_s`, then stops it.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        queue: QueueSettings = _DEFAULT_QUEUE,
        channels: Mapping[str, Override] | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        max_concurrent: int = 8,
        lanes: Mapping[str, Lane | int] | None = None,
        tools: Sequence[Tool] = (),
        authorize: Authorize | None = None,
        run_timeout_s: float = 3600,
        approval_timeout_s: float = 600,
        ageing_s: float = 30,
        drain_s: float = 5,
        keep_events: int = 100_000,
    ) -> None:
        for name, value in (
            ("max_concurrent", max_concurrent),
            ("run_timeout_s", run_timeout_s),
            ("approval_timeout_s", approval_timeout_s),
            ("ageing_s", ageing_s),
            ("keep_events", keep_events),
        ):
            if not (isinstance(value, int | float) and value > 0):
                raise ConfigError(f"{name} must be a number above 0, not {value!r}")
        check_type("runtime", runtime, Runtime, "a runtime, such as CodexRuntime()")
        check_type("queue", queue, QueueSettings, "a QueueSettings")
        check_type("drain_s", drain_s, int | float, "a number")
        for tool in tools:
            check_type("each of tools", tool, Tool, "a Tool")
        for name, values in (channels or {}).items():
            check_type(f"channel {name}", values, Mapping, 'a mapping, such as {"mode": "queue"}')
        for name, lane in (lanes or {}).items():
            check_type(f"lane {name}", lane, Lane | int, "a Lane or a number of slots")
        if state_dir == "":
            raise ConfigError("state_dir is empty: give a path, or None to keep nothing")
        names = [tool.name for tool in tools]
        if doubled := {name for name in names if names.count(name) > 1}:
            raise ConfigError(f"two tools have the name {doubled.pop()}")
        limits = {MAIN: max_concurrent, **(lanes or {})}
        self.runtime = runtime
        self._queue = queue
        self._channels = {name: read_override(values) for name, values in (channels or {}).items()}
        self._state_dir = None if state_dir is None else Path(state_dir).expanduser()
        self._lanes = {k: Lane(v) if isinstance(v, int) else v for k, v in limits.items()}
        self._tools = tuple(tools)
        self._authorize = authorize
        self._run_timeout_s = run_timeout_s
        self._approval_timeout_s = approval_timeout_s
        self._ageing_s = ageing_s
        self._drain_s = drain_s
        self._keep_events = keep_events
        self._opened: Intake | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        def make_hub(journal: Journal, tasks: TaskGroup) -> Hub:
            lanes = Lanes(self._lanes, self._run_timeout_s, self._ageing_s)
            settings = self._queue, self._channels, self._approval_timeout_s
            return Hub(self.runtime, journal, lanes, tasks, *settings)

        async with open_harness(
            self.runtime,
            self._tools,
            make_hub,
            state_dir=self._state_dir,
            keep_events=self._keep_events,
            authorize=self._authorize,
            drain_s=self._drain_s,
        ) as self._opened:
            yield self

    # Giving work

    async def submit(
        self,
        session: str,
        text: str = "",
        *,
        sender: str | None = None,
        route: Route | None = None,
        message_id: str | None = None,
        images: Sequence[Image] = (),
        mode: Mode | str | None = None,
        commands: bool = True,
        lane: str | None = None,
        priority: Priority | str | None = None,
    ) -> Receipt:
        """Accept a message, and return its receipt once it is stored. Never waits for a run.

        Content that cannot be used gives a `rejected` receipt. A repeated `message_id` gives the
        first receipt. Raises `ConfigError` for a wrong argument, and `StoreError`.
        """
        check_type("images", images, list | tuple, "a list of images")
        message = self._message(Kind.CHAT, session, text, sender, route, message_id, lane, priority)
        chosen = None if mode is None else choose(Mode, mode)
        return await self._intake.accept(message, tuple(images), chosen, commands)

    async def review(
        self,
        session: str,
        instructions: str = "",
        *,
        sender: str | None = None,
        route: Route | None = None,
        message_id: str | None = None,
    ) -> Receipt:
        """Queue a review as a run of its own. Without instructions: the uncommitted changes."""
        message = self._message(Kind.REVIEW, session, instructions, sender, route, message_id)
        return await self._intake.accept(message)

    async def compact(self, session: str, *, message_id: str | None = None) -> Receipt:
        """Queue a compaction of the session's history as a run of its own."""
        return await self._intake.accept(self._message(Kind.COMPACT, session, "", id=message_id))

    async def report(
        self,
        session: str,
        text: str,
        *,
        run_id: str | None = None,
        ended_at: float | None = None,
        created_at: float | None = None,
        metadata: Mapping[str, object] | None = None,
        route: Route | None = None,
    ) -> Receipt:
        """Hand a finished subagent's result to its parent session, as data.

        The times are Unix times, and order the results. A repeated `run_id` is a duplicate.
        """
        check_type("text", text, str, "a str")
        check_type("metadata", metadata, Mapping | None, "a mapping")
        for name, value in (("ended_at", ended_at), ("created_at", created_at)):
            check_type(name, value, int | float | None, "a Unix time")
        run_id = run_id or self._intake.hub.new_id()
        check_key("run_id", run_id)
        ended_at = time.time() if ended_at is None else ended_at
        created_at = ended_at if created_at is None else created_at
        if not abs(ended_at) + abs(created_at) < float("inf"):
            raise ConfigError("ended_at and created_at must be finite numbers")
        fields = {encodable(str(k)): encodable(str(v)) for k, v in (metadata or {}).items()}
        result = Result(ended_at, created_at, run_id, prompt.metadata_line(fields))
        text = encodable(prompt.clip_result(text))
        message = self._message(
            Kind.RESULT, session, text, None, route, f"result:{run_id}", result=result
        )
        return await self._intake.accept(message)

    # Taking it back

    async def stop(self, session: str) -> StopReport:
        """Cancel what waits and abort the run. Returns once that has really ended."""
        stopping = Stopping(self._session(session))
        if stopping.run:
            await stopping.run.over.wait()
        await self._intake.hub.journal.flush()
        return await stopping.report()

    async def cancel(self, session: str, message_id: str) -> bool:
        """Withdraw one message. False if it no longer waits."""
        check_key("message_id", message_id)
        found = self._session(session)
        if not found.machine.cancel(message_id, CANCELLED):
            return False
        found.step()
        await self._hub.journal.flush()
        return True

    async def clear_lane(self, lane: str) -> int:
        """Reject the lane's waiting messages, and return how many. Runs go on."""
        reason, sessions = Reason("lane_cleared", f"lane {lane} was cleared"), self._active()
        count = sum(session.machine.reject_waiting(reason, lane) for session in sessions)
        for session in sessions:
            session.step()
        await self._hub.journal.flush()
        return count

    async def drain(self, timeout_s: float | None = None) -> None:
        """Refuse new work for good, and wait up to `timeout_s` (`drain_s`) for the rest."""
        await drain(self._intake, self._drain_s if timeout_s is None else timeout_s)

    # Approvals. Each raises `UnknownRequest` unless that request is open in that session.

    async def approve(self, session: str, request_id: str) -> None:
        self._approvals(session, request_id).approve(request_id)

    async def deny(self, session: str, request_id: str) -> None:
        self._approvals(session, request_id).deny(request_id)

    async def answer(
        self, session: str, request_id: str, answers: Mapping[str, str | Sequence[str]]
    ) -> None:
        """`answers` maps the ids of the request's questions to their answers."""
        self._approvals(session, request_id).answer(request_id, answers)

    # Looking

    @asynccontextmanager
    async def events(
        self, session: str | None = None, *, after: int | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Follow one session, which need not exist yet, or all. Ends when the harness closes.

        `after` is the `seq` to resume from, and 0 the oldest that is kept. Raises `EventsMissed`.
        """
        if session is not None:
            check_key("session", session)
        check_type("after", after, int | None, "an event's seq")
        with self._hub.journal.bus.subscribe(session, after) as subscription:
            yield subscription

    async def status(self, session: str) -> Status:
        return status_of(self._session(session))

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        """Find a receipt again, also after a restart."""
        check_key("session", session)
        check_key("message_id", message_id)
        await self._hub.journal.flush()
        return self._hub.journal.receipt(session, message_id)

    async def sessions(self, *, after: str = "", limit: int = 100) -> list[str]:
        """One page of the known sessions' keys, in sorted order."""
        await self._hub.journal.flush()
        return self._hub.journal.store.sessions(after, limit)

    def load(self) -> Load:
        intake, sessions = self._intake, list(self._intake.hub.active.values())
        return Load(
            accepting=not (intake.draining or intake.hub.journal.failure),
            active_sessions=len(sessions),
            runs=sum(session.run is not None for session in sessions),
            waiting=sum(len(session.machine.waiting) for session in sessions),
        )

    @property
    def _intake(self) -> Intake:
        if self._opened is None:
            raise HarnessClosed("the harness is not open: use `async with Harness(...) as agent`")
        return self._opened

    @property
    def _hub(self) -> Hub:
        if self._intake.closed:
            raise HarnessClosed("the harness has closed")
        return self._intake.hub

    def _active(self) -> list[Session]:
        return list(self._hub.active.values())

    def _session(self, session: str) -> Session:
        check_key("session", session)
        return self._hub.session(session)

    def _approvals(self, session: str, request_id: str) -> Approvals:
        run = self._session(session).run
        if run is None:
            raise unknown_request(request_id)
        return run.approvals

    def _message(
        self,
        kind: Kind,
        session: str,
        text: str,
        sender: str | None = None,
        route: Route | None = None,
        id: str | None = None,
        lane: str | None = None,
        priority: Priority | str | None = None,
        result: Result | None = None,
    ) -> Message:
        id = self._intake.hub.new_id() if id is None else id
        check_key("session", session)
        check_key("message_id", id)
        check_type("text", text, str, "a str")
        check_type("route", route, Route | None, "a Route")
        if lane is not None:
            check_key("lane", lane)
        parent = current_run.get()
        if parent and not parent.over.is_set() and parent.session != session:
            lane = lane_within(parent.lane, lane)
        lane = lane or MAIN
        rank = default_priority(lane) if priority is None else choose(Priority, priority)
        return Message(id, text, session, sender, route, (), lane, rank, kind, result)
