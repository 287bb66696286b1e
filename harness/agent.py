"""`Harness`: the public face of many chat sessions on one runtime."""

import math
import os
import secrets
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import anyio
from msgspec import UNSET, UnsetType

from harness import traces
from harness.conversations import UndoReport
from harness.errors import ConfigError, HarnessClosed, check_type
from harness.events import Event
from harness.host import options
from harness.host.contract import Answer, Arguments, Host, Method
from harness.host.options import Options
from harness.host.session_calls import SessionCalls
from harness.intake.chat_commands import Authorize
from harness.intake.images import Image
from harness.intake.limits import check_key
from harness.intake.submission import GivenFile, Submission, make_message, make_result, second_try
from harness.outbox.consumer import Consumer, consume
from harness.outbox.outboxes import LEASE_S, MAX_AGE_S, Outboxes, Wanted
from harness.queue.message import Kind
from harness.queue.model import Priority, Route
from harness.queue.settings import (
    Mode,
    Override,
    QueueSettings,
    choose,
)
from harness.receipts import Receipt
from harness.runtimes import Runtime
from harness.runtimes.tools import Tool
from harness.sessions.approvals import Decider
from harness.sessions.lanes import Lane, read_lanes
from harness.sessions.status import Load, Status
from harness.sessions.stopping import StopReport
from harness.store.contract import Store
from harness.store.notes import Notes
from harness.store.posts import PostStatus
from harness.store.records import MAX_HISTORY_PAGE, HistoryItem, Retention, TokenCount
from harness.team import Profile, Role

_DEFAULT_QUEUE = QueueSettings()


class Harness(anyio.AsyncContextManagerMixin):
    """Owns every task and process for the length of its `async with`.

    With `state_dir` it is durable. `channels` overrides `queue` by `Route.channel`.
    `max_concurrent` is the limit of the lane `main`. `authorize(message, command)` decides who may
    use which chat command; without it, anyone may, except that `/approve` is for the sender who
    started the run. `profiles` say where and how sessions work, and `roles` what senders may do.
    With `store`, a postgresql:// URL, it is one of several hosts, and `lease_s` is how long the
    others wait for it when it dies.
    Leaving the block lets accepted work run for `drain_s`, then stops it.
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
        profiles: Mapping[str, Profile] | None = None,
        roles: Mapping[str, Role] | None = None,
        default_role: str | None = None,
        keep_history_s: float = 30 * 86_400,
        store: str | None = None,
        lease_s: float = 10,
    ) -> None:
        options.check_above_zero(
            max_concurrent=max_concurrent,
            run_timeout_s=run_timeout_s,
            approval_timeout_s=approval_timeout_s,
            ageing_s=ageing_s,
            keep_events=keep_events,
            keep_receipts_s=keep_receipts_s,
        )
        if keep_history_s != 0:
            options.check_above_zero(keep_history_s=keep_history_s)
        check_type("drain_s", drain_s, int | float, "a number")
        check_type("bot_name", bot_name, str | None, "a str")
        options.check_store(store, lease_s)
        self.runtime = runtime
        self._options = Options(
            settings=options.read_settings(queue, channels or {}),
            team=options.read_team(runtime, tools, channels or {}, profiles, roles, default_role),
            tools=tuple(tools),
            state_dir=options.read_state_dir(state_dir),
            store=store,
            lease_s=lease_s,
            lanes=read_lanes(max_concurrent, lanes or {}),
            retention=Retention(
                math.ceil(min(keep_events, sys.maxsize)), keep_receipts_s, history_s=keep_history_s
            ),
            authorize=authorize,
            bot_name=bot_name,
            run_timeout_s=run_timeout_s,
            approval_timeout_s=approval_timeout_s,
            ageing_s=ageing_s,
            drain_s=drain_s,
        )
        self.state_dir = self._options.state_dir
        self.profiles, self.roles = tuple(profiles or ()), tuple(roles or ())
        self.default_role = default_role
        self._host: Host | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._options.team.check_folders()
        async with _open_host(self._options) as self._host:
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
        role: str | None = None,
        files: Sequence[GivenFile] = (),
        output_schema: Mapping[str, Any] | None = None,
    ) -> Receipt:
        """Accept a message, and return its receipt once it is stored. Never waits for a run.

        Content that cannot be used gives a `rejected` receipt. A repeated `message_id` gives the
        first receipt. Raises `ConfigError` for a wrong argument, and `StoreError`.
        """
        check_type("images", images, list | tuple, "a list of images")
        check_type("files", files, list | tuple, "a list of files")
        message = make_message(
            Kind.CHAT,
            session,
            text,
            sender=sender,
            route=route,
            message_id=message_id,
            lane=lane,
            priority=priority,
            role=role,
            output_schema=output_schema,
        )
        submission = Submission(message, tuple(images), tuple(files), may_be_command=commands)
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
        role: str | None = None,
    ) -> Receipt:
        """Queue a review as a run of its own. Without instructions: the uncommitted changes."""
        message = make_message(
            Kind.REVIEW,
            session,
            instructions,
            sender=sender,
            route=route,
            message_id=message_id,
            role=role,
        )
        return await self._accept(Submission(message))

    async def compact(
        self, session: str, *, message_id: str | None = None, role: str | None = None
    ) -> Receipt:
        """Queue a compaction of the session's history as a run of its own."""
        message = make_message(Kind.COMPACT, session, "", message_id=message_id, role=role)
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
        role: str | None = None,
    ) -> Receipt:
        """Hand a finished subagent's result to its parent session, as data.

        The times are Unix times, and order the results. A repeated `run_id` is a duplicate.
        """
        run_id = run_id or secrets.token_hex(8)
        message = make_result(session, text, run_id, ended_at, created_at, metadata, route, role)
        return await self._accept(Submission(message))

    async def retry(self, session: str, message_id: str) -> Receipt:
        """Send a failed message again. Asking twice gives the same new receipt."""
        receipt = await self.receipt(session, message_id)
        past = await self._require_open().store.past_message(session, message_id)
        return await self._accept(Submission(second_try(message_id, receipt, past)))

    # Changing it, and taking it back

    async def edit(self, session: str, message_id: str, text: str) -> bool:
        """Change a message's text in its place. False if it no longer waits."""
        check_key("message_id", message_id)
        check_type("text", text, str, "a str")
        return await self._call(SessionCalls.edit, session, message_id, text)

    async def promote(self, session: str, message_id: str) -> bool:
        """Send a message now: as a steer, or else as the next run. False if it no longer waits."""
        check_key("message_id", message_id)
        return await self._call(SessionCalls.promote, session, message_id)

    async def stop(
        self, session: str, *, background: bool = False, role: str | None = None
    ) -> StopReport:
        """Cancel what waits, pause the goal, and end the run and the subagents.

        With `background`, also end the commands that earlier runs left running. With `role`, spare
        what that role may not end. Returns once all the rest has really ended.
        """
        self._options.team.roles.get(role)
        return await self._call(SessionCalls.stop, session, bool(background), role)

    async def cancel(self, session: str, message_id: str) -> bool:
        """Withdraw one message. False if it no longer waits."""
        check_key("message_id", message_id)
        return await self._call(SessionCalls.cancel, session, message_id)

    async def clear_lane(self, lane: str) -> int:
        """Reject the lane's waiting messages, and return how many. Runs go on."""
        return await self._require_open().clear_lane(lane)

    async def drain(self, timeout_s: float | None = None) -> None:
        """Refuse new work for good, and wait up to `timeout_s` (`drain_s`) for the rest."""
        if timeout_s is None:
            timeout_s = self._options.drain_s
        await self._require_opened().drain(timeout_s)

    # Approvals. Each returns once the decision is stored, and raises `UnknownRequest` unless that
    # request is open in that session. `by` is recorded. With `role`, they raise `NotAllowed` unless
    # that role may settle the request.

    async def approve(
        self, session: str, request_id: str, *, by: str | None = None, role: str | None = None
    ) -> None:
        await self._call(SessionCalls.approve, session, request_id, _decider(by, role))

    async def deny(
        self, session: str, request_id: str, *, by: str | None = None, role: str | None = None
    ) -> None:
        await self._call(SessionCalls.deny, session, request_id, _decider(by, role))

    async def answer(
        self,
        session: str,
        request_id: str,
        answers: Mapping[str, str | Sequence[str]],
        *,
        by: str | None = None,
        role: str | None = None,
    ) -> None:
        """`answers` maps the ids of the request's questions to their answers."""
        await self._call(
            SessionCalls.answer, session, request_id, dict(answers), _decider(by, role)
        )

    # A session as a whole. Each raises `ConfigError` with the reason, and has then changed nothing.

    async def configure(
        self,
        session: str,
        *,
        profile: str | UnsetType | None = UNSET,
        model: str | UnsetType | None = UNSET,
        effort: str | UnsetType | None = UNSET,
    ) -> None:
        """In force from the next run. What is left out stays, and `None` takes a choice back."""
        given = {"profile": profile, "model": model, "effort": effort}
        changes = {name: value for name, value in given.items() if value is not UNSET}
        await self._call(SessionCalls.configure, session, changes)

    async def fork(self, session: str, new_session: str, *, before: str | None = None) -> None:
        """Copy the conversation: all its finished runs, or those before that message's."""
        check_key("new_session", new_session)
        if before is not None:
            check_key("before", before)
        await self._call(SessionCalls.fork, session, new_session, before)

    async def attach(self, session: str, thread: str) -> None:
        """Go on in a thread that was started elsewhere. The session must be idle."""
        check_key("thread", thread)
        await self._call(SessionCalls.attach, session, thread)

    async def forget(self, session: str) -> None:
        """Stop the session, and delete all that is kept of it."""
        await self._call(SessionCalls.forget, session)

    async def undo(self, session: str, *, role: str | None = None) -> UndoReport:
        """Take back an idle session's last run, in its worktree and in its conversation.

        With `role`, raises `NotAllowed` unless that role may steer the run's.
        """
        self._options.team.roles.get(role)
        return await self._call(SessionCalls.undo, session, role)

    # What chats should be told

    def outbox(
        self,
        name: str,
        *,
        channel: str | None = None,
        prefix: str = "",
        lease_s: float = LEASE_S,
        max_age_s: float = MAX_AGE_S,
        limit: int | None = None,
    ) -> AbstractAsyncContextManager[Consumer]:
        """The posts for `name`, from its first use on, of that `channel` and session `prefix`.

        Each route has one post out at a time, and `limit` are out at most: by default, as many as
        the limit of open files allows. One that is not settled in `lease_s` comes again. One that
        is older than `max_age_s` is given up.
        """
        return consume(self.outboxes, Wanted(name, channel, lease_s, max_age_s, limit, prefix))

    @property
    def outboxes(self) -> Outboxes:
        """For `backlogs()`, `given_up(name)`, `resend(name, key)` and `remove(name)`."""
        return self._require_opened().outboxes

    async def posts(self, session: str, message_id: str) -> list[PostStatus]:
        """What became of the posts for a message, in each outbox."""
        check_key("session", session)
        check_key("message_id", message_id)
        return await self.outboxes.of_message(session, message_id)

    # For a gateway that runs on several hosts, or must outlive its process

    def notes(self, name: str, *, keep: int | None = None) -> Notes:
        """Small values in the store. With `keep`, only what the last `keep` writes wrote stays."""
        return Notes(self._require_open().store.notes, name, keep)

    def duty(self, name: str) -> AbstractAsyncContextManager[object]:
        """Wait until no block of that name is open on any host, and keep the others waiting.

        If this host loses its lease, the block is cut short with a `StoreError`.
        """
        check_key("name", name)
        return self._require_open().duty(name)

    # Looking

    async def diff(self, session: str) -> str:
        """A patch of all that has changed in the session's worktree since its branch began."""
        return await self._call(SessionCalls.diff, session)

    @property
    def store_id(self) -> str:
        """Names the store in which `seq` is counted. Without `state_dir`, it is new each time."""
        return self._require_opened().store.id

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
        host = self._require_open()
        await host.hear_others()
        async with host.subscribers.subscribe(session, after, store_id) as subscription:
            yield subscription

    async def status(self, session: str) -> Status:
        return await self._call(SessionCalls.status, session)

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        """Find a receipt again, also after a restart."""
        check_key("session", session)
        check_key("message_id", message_id)
        return await self._require_open().receipt(session, message_id)

    async def history(self, session: str, *, after: int = 0, limit: int = 100) -> list[HistoryItem]:
        """Whole messages and replies, oldest first. Read on after the last `seq` until none."""
        if not (isinstance(after, int) and 0 <= after <= sys.maxsize):
            raise ConfigError(f"after must be an item's seq, not {after!r:.60}")
        if not (isinstance(limit, int) and 1 <= limit <= MAX_HISTORY_PAGE):
            raise ConfigError(
                f"limit must be a whole number from 1 to {MAX_HISTORY_PAGE}: {limit!r:.60}"
            )
        return await self._call(SessionCalls.history, session, after, limit)

    async def usage(self, session: str) -> list[TokenCount]:
        """The session's tokens, by the model and by the sender who started each run."""
        check_key("session", session)
        store = await self._flushed_store()
        return await store.usage(session)

    async def attachment(
        self, session: str, attachment_id: str, *, start: int = 0, size: int | None = None
    ) -> bytes | None:
        """The file that an `attachment` event announced, or a part. `None` if it is not kept."""
        check_key("session", session)
        check_key("attachment_id", attachment_id)
        if not (isinstance(start, int) and 0 <= start <= sys.maxsize):
            raise ConfigError(f"start must be a whole number from 0: {start!r:.60}")
        if not (size is None or (isinstance(size, int) and 1 <= size <= sys.maxsize)):
            raise ConfigError(f"size must be a whole number from 1: {size!r:.60}")
        store = await self._flushed_store()
        return await store.attachment(session, attachment_id, start, size)

    async def sessions(self, *, after: str = "", limit: int = 100) -> list[str]:
        """One page of the known sessions' keys, in sorted order."""
        check_type("after", after, str, "a session's key")
        check_type("limit", limit, int, "a whole number")
        store = await self._flushed_store()
        return await store.sessions(after, limit)

    def load(self) -> Load:
        return self._require_opened().load()

    async def _accept(self, submission: Submission) -> Receipt:
        submission.message = traces.in_current_trace(submission.message)
        return await self._require_opened().accept(submission)

    async def _call(
        self,
        method: Method[Arguments, Answer],
        session: str,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer:
        check_key("session", session)
        return await self._require_open().call(method, session, *args, **kwargs)

    async def _flushed_store(self) -> Store:
        host = self._require_open()
        await host.flush()
        return host.store

    def _require_opened(self) -> Host:
        """It may have closed since."""
        if self._host is None:
            raise HarnessClosed("the harness is not open: use `async with Harness(...) as agent`")
        return self._host

    def _require_open(self) -> Host:
        host = self._require_opened()
        if host.closed:
            raise HarnessClosed("the harness has closed")
        return host


def _open_host(given: Options) -> AbstractAsyncContextManager[Host]:
    """A program loads only the store that it uses."""
    if given.store is None:
        from harness.host.sole import open_sole_host

        return open_sole_host(given)
    from harness.cluster.opening import open_shared_host

    return open_shared_host(given, given.store)


def _decider(by: str | None, role: str | None) -> Decider:
    if by is not None:
        check_key("by", by)
    return Decider(by, role)
