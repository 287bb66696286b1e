"""`Harness`: the public face of many chat sessions on one runtime."""

import math
import os
import secrets
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

import anyio

from harness.errors import ConfigError, HarnessClosed, StoreError, check_type
from harness.events import Event
from harness.intake.admission import Intake, Submission
from harness.intake.arguments import make_message, make_result
from harness.intake.images import Image
from harness.intake.limits import check_key
from harness.intake.permissions import Authorize, Permissions
from harness.outbox.subscriptions import Subscribers
from harness.queue import facts
from harness.queue.message import Kind
from harness.queue.model import Priority, Route
from harness.queue.settings import (
    HostSettings,
    Mode,
    Override,
    QueueSettings,
    choose,
    read_override,
)
from harness.receipts import Receipt
from harness.runtimes import Runtime
from harness.runtimes.contract import abilities_of
from harness.runtimes.host_calls import open_host_calls
from harness.runtimes.tools import Tool
from harness.sessions.approvals import Approvals, unknown_request
from harness.sessions.journal import open_journal
from harness.sessions.lanes import Lane, Lanes, read_lanes
from harness.sessions.lifetime import open_sessions
from harness.sessions.registry import Service, Sessions
from harness.sessions.session import Session
from harness.sessions.status import Load, Status, status_of
from harness.sessions.stopping import Stopping, StopReport
from harness.store.records import Retention
from harness.store.sqlite import open_store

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
        keep_receipts_s: float = 7 * 86_400,
        bot_name: str | None = None,
    ) -> None:
        for name, value in (
            ("max_concurrent", max_concurrent),
            ("run_timeout_s", run_timeout_s),
            ("approval_timeout_s", approval_timeout_s),
            ("ageing_s", ageing_s),
            ("keep_events", keep_events),
            ("keep_receipts_s", keep_receipts_s),
        ):
            if not (isinstance(value, int | float) and value > 0):
                raise ConfigError(f"{name} must be a number above 0, not {value!r}")
        check_type("runtime", runtime, Runtime, "a runtime, such as CodexRuntime()")
        check_type("queue", queue, QueueSettings, "a QueueSettings")
        check_type("drain_s", drain_s, int | float, "a number")
        check_type("bot_name", bot_name, str | None, "a str")
        for tool in tools:
            check_type("each of tools", tool, Tool, "a Tool")
        for name, values in (channels or {}).items():
            check_type(f"channel {name}", values, Mapping, 'a mapping, such as {"mode": "queue"}')
        if state_dir == "":
            raise ConfigError("state_dir is empty: give a path, or None to keep nothing")
        names = [tool.name for tool in tools]
        for name in names:
            if names.count(name) > 1:
                raise ConfigError(f"two tools have the name {name}")
        overrides = {name: read_override(values) for name, values in (channels or {}).items()}
        self.runtime = runtime
        self._settings = HostSettings(queue, overrides)
        self._state_dir: Path | None = None
        if state_dir is not None:
            self._state_dir = Path(state_dir).expanduser()
        self._lanes = read_lanes(max_concurrent, lanes or {})
        self._tools = tuple(tools)
        self._authorize = authorize
        self._bot_name = bot_name
        self._run_timeout_s = run_timeout_s
        self._approval_timeout_s = approval_timeout_s
        self._ageing_s = ageing_s
        self._drain_s = drain_s
        self._retention = Retention(math.ceil(min(keep_events, sys.maxsize)), keep_receipts_s)
        self._sessions: Sessions | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        runtime, settings = self.runtime, self._settings
        lanes = Lanes(self._lanes, self._run_timeout_s, self._ageing_s)
        async with open_host_calls() as host_calls, open_store(self._state_dir) as store:
            subscribers = Subscribers(store, await store.last_seq())
            async with (
                runtime.open(self._tools),
                open_journal(store, subscribers, self._retention) as journal,
                open_sessions(
                    runtime, store, journal, lanes, host_calls, settings, self._approval_timeout_s
                ) as sessions,
            ):
                allowed = Permissions(self._authorize, host_calls)
                self._intake = Intake(
                    sessions, journal, settings, allowed, abilities_of(runtime), self._bot_name
                )
                self._store, self._subscribers = store, subscribers
                self._journal, self._sessions = journal, sessions
                yield self
                await sessions.drain(self._drain_s)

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
        message = make_message(
            Kind.CHAT,
            session,
            text,
            sender=sender,
            route=route,
            message_id=message_id,
            lane=lane,
            priority=priority,
        )
        submission = Submission(message, tuple(images), may_be_command=commands)
        if mode is not None:
            submission.mode = choose(Mode, mode)
        return await self._accept(submission)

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
        message = make_message(
            Kind.REVIEW, session, instructions, sender=sender, route=route, message_id=message_id
        )
        return await self._accept(Submission(message))

    async def compact(self, session: str, *, message_id: str | None = None) -> Receipt:
        """Queue a compaction of the session's history as a run of its own."""
        message = make_message(Kind.COMPACT, session, "", message_id=message_id)
        return await self._accept(Submission(message))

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
        run_id = run_id or secrets.token_hex(8)
        message = make_result(session, text, run_id, ended_at, created_at, metadata, route)
        return await self._accept(Submission(message))

    # Taking it back

    async def stop(self, session: str, *, background: bool = False) -> StopReport:
        """Cancel what waits, pause the goal, and end the run and the subagents.

        With `background`, also end the commands that earlier runs left running. Returns once all
        that has really ended.
        """
        found = self._find_session(session)
        self._intake.turnstiles.stop(session)
        background = background and abilities_of(self.runtime).has_background
        if found is None and not background:
            await self._journal.flush()
            return StopReport(was_running=False)
        async with self._require_open().hold(session) as held:
            self._require_open()
            stopping = Stopping(held, background=background)
        await stopping.wait()
        await self._journal.flush()
        return await stopping.report()

    async def cancel(self, session: str, message_id: str) -> bool:
        """Withdraw one message. False if it no longer waits."""
        check_key("message_id", message_id)
        found = self._find_session(session)
        waits = found is not None and found.queue.entries.waiting.get(message_id) is not None
        if found and waits:
            found.apply(facts.Cancel(message_id))
        await self._journal.flush()
        return waits

    async def clear_lane(self, lane: str) -> int:
        """Reject the lane's waiting messages, and return how many. Runs go on."""
        sessions, before = self._require_open(), self.load().waiting
        sessions.tell_all(facts.ClearLane(lane))
        cleared = before - self.load().waiting
        await self._journal.flush()
        return cleared

    async def drain(self, timeout_s: float | None = None) -> None:
        """Refuse new work for good, and wait up to `timeout_s` (`drain_s`) for the rest."""
        if timeout_s is None:
            timeout_s = self._drain_s
        await self._require_opened().drain(timeout_s)
        with suppress(StoreError):
            await self._journal.flush()

    # Approvals. Each returns once the decision is stored, and raises `UnknownRequest` unless that
    # request is open in that session.

    async def approve(self, session: str, request_id: str) -> None:
        self._approvals(session, request_id).approve(request_id)
        await self._journal.flush()

    async def deny(self, session: str, request_id: str) -> None:
        self._approvals(session, request_id).deny(request_id)
        await self._journal.flush()

    async def answer(
        self, session: str, request_id: str, answers: Mapping[str, str | Sequence[str]]
    ) -> None:
        """`answers` maps the ids of the request's questions to their answers."""
        self._approvals(session, request_id).answer(request_id, answers)
        await self._journal.flush()

    # Looking

    @property
    def store_id(self) -> str:
        """Names the store in which `seq` is counted. Without `state_dir`, it is new each time."""
        self._require_opened()
        return self._store.id

    @asynccontextmanager
    async def events(
        self, session: str | None = None, *, after: int | None = None, store_id: str | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Follow one session, which need not exist yet, or all. Ends when the harness closes.

        `after` is the `seq` to resume from, and 0 the oldest that is kept. `store_id` says in which
        store it was counted. Raises `EventsMissed`.
        """
        if session is not None:
            check_key("session", session)
        check_type("after", after, int | None, "an event's seq")
        self._require_open()
        async with self._subscribers.subscribe(session, after, store_id) as subscription:
            yield subscription

    async def status(self, session: str) -> Status:
        check_key("session", session)
        await anyio.lowlevel.checkpoint()
        async with self._require_open().hold(session) as held:
            return status_of(held, self._settings.resolve(None, held.journal.record.override))

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        """Find a receipt again, also after a restart."""
        check_key("session", session)
        check_key("message_id", message_id)
        self._require_open()
        receipt = await self._journal.receipt(session, message_id)
        await self._journal.flush()
        return receipt

    async def attachment(self, session: str, attachment_id: str) -> bytes | None:
        """The file that an `attachment` event announced. `None` if it is not kept."""
        check_key("session", session)
        check_key("attachment_id", attachment_id)
        self._require_open()
        await self._journal.flush()
        return await self._store.attachment(session, attachment_id)

    async def sessions(self, *, after: str = "", limit: int = 100) -> list[str]:
        """One page of the known sessions' keys, in sorted order."""
        check_type("after", after, str, "a session's key")
        check_type("limit", limit, int, "a whole number")
        self._require_open()
        await self._journal.flush()
        return await self._store.sessions(after, limit)

    def load(self) -> Load:
        sessions = self._require_opened()
        busy = sessions.busy.values()
        return Load(
            accepting=sessions.service is Service.OPEN and not self._journal.failure,
            active_sessions=len(busy),
            runs=sum(session.run is not None for session in busy),
            waiting=sum(len(session.queue.entries.waiting) for session in busy),
            paused=sum(session.queue.paused is not None for session in busy),
        )

    async def _accept(self, submission: Submission) -> Receipt:
        self._require_opened()
        return await self._intake.accept(submission)

    def _require_opened(self) -> Sessions:
        """It may have closed since."""
        if self._sessions is None:
            raise HarnessClosed("the harness is not open: use `async with Harness(...) as agent`")
        return self._sessions

    def _require_open(self) -> Sessions:
        sessions = self._require_opened()
        if sessions.closed:
            raise HarnessClosed("the harness has closed")
        return sessions

    def _find_session(self, session: str) -> Session | None:
        check_key("session", session)
        return self._require_open().find(session)

    def _approvals(self, session: str, request_id: str) -> Approvals:
        found = self._find_session(session)
        if found is None:
            raise unknown_request(request_id)
        return found.approvals
