"""`Harness`: the public face of many chat sessions on one runtime."""

import logging
import math
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import MappingProxyType
from typing import Any, Self

import anyio
from msgspec import UNSET, UnsetType

from harness import log, traces
from harness.conversations import UndoReport
from harness.errors import ConfigError, HarnessClosed, NotAllowed, check_type
from harness.events import Event
from harness.host import options
from harness.host.contract import Answer, Arguments, Host, Method
from harness.host.options import Options
from harness.host.private import private_limits, real_paths
from harness.host.session_calls import SessionCalls
from harness.intake.chat_commands import Authorize
from harness.intake.images import Image
from harness.intake.limits import check_key
from harness.intake.submission import (
    GivenFile,
    Submission,
    make_message,
    make_result,
    make_retry,
    no_such_message,
    with_context,
)
from harness.outbox.consumer import Consumer, consume
from harness.outbox.message_stream import open_stream
from harness.outbox.outboxes import LEASE_S, MAX_AGE_S, Outboxes, Wanted
from harness.own_loop import OwnLoop
from harness.queue.message import Kind, Quote
from harness.queue.model import Priority, Route, State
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
from harness.sessions.publishing import PublishReport, SyncReport, check_title
from harness.sessions.status import Load, Status
from harness.sessions.stopping import StopReport
from harness.sessions.workspace import WorktreeStatus
from harness.store.contract import Store
from harness.store.notes import Notes
from harness.store.posts import PostStatus
from harness.store.records import (
    MAX_HISTORY_PAGE,
    USAGE_DAYS,
    HistoryItem,
    Retention,
    TokenCount,
    day_of,
)
from harness.team import MessageAction, Profile, Role
from protocol.errors import AgentError

_DEFAULT_QUEUE = QueueSettings()


class Harness(anyio.AsyncContextManagerMixin):
    """Runs many chat sessions on one runtime, and gives every message one true outcome.

    Use it with `async with`: it owns every task and process for the length of the block. Leaving
    the block lets accepted work run for `drain_s`, and then stops it.

    A `session` is any text of up to 512 characters that names one conversation. It comes to exist
    with its first message. Besides what its own docstring names, every method can raise
    `ConfigError` for a wrong argument, `StoreError`, and `HarnessClosed` outside the block or from
    another event loop or process.

    Args:
        runtime: What carries out the runs, such as `CodexRuntime()`.
        queue: What happens to a message that arrives while its session is busy.
        channels: By `Route.channel`, overrides of `queue` and a default profile, such as `{"slack":
            {"mode": "collect", "profile": "web"}}`.
        state_dir: The folder in which everything is stored. Without it or `store`, nothing outlives
            the process.
        max_concurrent: How many runs the lane `main` holds at once.
        lanes: By name, a `Lane` or the number of its slots.
        tools: The host's own tools, which the model may call.
        authorize: `authorize(message, command)` says whether that chat command may be used, and may
            be async. Without it and without `roles`, anyone may use any, except that `/approve` is
            for the sender who started the run.
        run_timeout_s: A run that takes longer is stopped, and fails.
        approval_timeout_s: A request that has no answer by then is denied.
        ageing_s: How much waiting for a slot is worth one step of priority.
        drain_s: How long accepted work may go on once the block is left.
        keep_events: How many events are kept, of all sessions together.
        keep_receipts_s: How long after its outcome a receipt is kept, and its id is a duplicate.
        bot_name: The bot's name in the chat product. A command for another bot is ignored.
        profiles: By name, where and how sessions work.
        roles: By name, what senders may do. With them, every message needs a role.
        default_role: The role of a message that names none.
        keep_history_s: How long the whole texts that `history` returns are kept. 0 keeps none.
        store: A postgresql:// URL. With it, this is one of several hosts that share the sessions.
        lease_s: How long the other hosts wait for this one when it dies, from 1 to 3600.

    Raises:
        ConfigError: An argument is wrong, or a runtime cannot enforce a profile's or a role's
            setting.
        StartupError: On entering, if a runtime cannot start or a profile's folder is missing.
        StoreError: On entering, if the store cannot be used.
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
        folder = options.read_state_dir(state_dir)
        private = private_limits(folder, store)
        self.runtime = runtime
        self._options = Options(
            settings=options.read_settings(queue, channels or {}),
            team=options.read_team(
                runtime, tools, channels or {}, profiles, roles, default_role, private
            ),
            tools=tuple(tools),
            state_dir=folder,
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
        self.profiles, self.roles = tuple(profiles or ()), MappingProxyType(dict(roles or {}))
        self.default_role = default_role
        self._host: Host | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._options.team.check_folders()
        self._own_loop = OwnLoop()
        try:
            async with _open_host(self._options) as self._host:
                yield self
        except AgentError as error:
            if not error.needs_traceback:
                error.__traceback__ = None
            raise

    def hide(self, *paths: str | os.PathLike[str]) -> None:
        """Let no sandboxed run read or write these `paths`, from each session's next run.

        Midturn hides its own and Codex's. This is for the host's, such as its settings file.
        """
        for path in paths:
            check_type("each path", path, str | os.PathLike, "a path")
        self._options.team.hide(real_paths(paths))

    async def reload(
        self,
        *,
        profiles: Mapping[str, Profile] | None = None,
        roles: Mapping[str, Role] | None = None,
        default_role: str | None = None,
    ) -> None:
        """Replace all of this host's `profiles`, `roles` and `default_role`, and interrupt no run.

        Waiting messages get the new settings. A run whose own have changed goes on with the old
        ones, and takes no further steer. If it raises, nothing has changed.

        Raises:
            ConfigError: As `Harness` does. Also for a new runtime, or the first worktrees.
            StartupError: As entering does, such as for a missing folder.
        """
        options.check_team_arguments(profiles, roles, default_role)
        team = self._options.team.changed(profiles, roles, default_role)
        await self._require_open().own_calls.reload(team)
        self.profiles, self.roles = tuple(profiles or ()), MappingProxyType(dict(roles or {}))
        self.default_role = default_role

    def restrict(self, channel: str, senders: Mapping[str, Sequence[str | None]]) -> None:
        """Leave each of `senders` only the listed roles, on the routes of `channel`, on this host.

        Their other messages are `rejected` with `revoked`, also those that wait. Their goals are
        paused, and their runs stopped. It holds until a later call names the same sender.
        """
        check_type("channel", channel, str, "a str")
        check_type("senders", senders, Mapping, "a mapping of senders to lists of roles")
        for roles in senders.values():
            check_type("a sender's roles", roles, list | tuple, "a list of names")
        sessions = self._require_open().own_calls.sessions
        self._options.team.restrict(channel, senders)
        sessions.withdraw_revoked()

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
        context: Sequence[Quote] = (),
        sender_name: str | None = None,
    ) -> Receipt:
        """Accept a message, and return its receipt once it is stored. It never waits for a run.

        A message that cannot be taken raises nothing: its receipt is `rejected`, with the reason.
        So it is for one that comes after the harness has closed.

        Args:
            session: The conversation that the message belongs to.
            text: What the sender wrote. It may be empty if there are `images`, `files` or
                `context`.
            sender: The sender's id, which the model sees too.
            route: Where in the chat product the reply goes.
            message_id: The message's id, by default a random one. Repeating an id in a session
                returns the first receipt, so a call that failed can safely be made again. With
                another `sender` or `role` than the first, it is `rejected` with `id_conflict`.
            images: Each is a `Path`, bytes or a data URL. A `str` is never read as a path.
            mode: The queue mode, for this message alone.
            commands: Whether text such as `/stop` or a bare `stop` is a command, and whether
                text can answer an open question. If not, it goes to the model.
            lane: The lane in which its run waits for a slot, by default `main`.
            priority: `foreground`, `normal` or `background`. The default depends on the lane.
            role: The sender's role. By default it is `default_role`, and inside a tool the run's.
            files: Each is a `Path` or a `File`. They are saved where the agent can read them.
            output_schema: A JSON Schema for the answer. The message then gets a run of its own, and
                `Receipt.output` has the validated value.
            context: What the message replies to, quotes or forwards, oldest first. The newest 50
                quotes are kept, within 32,000 characters, and the model is told what was left out.
            sender_name: A display name, which the model reads beside `sender`. It decides nothing.

        Raises:
            ConfigError: An argument has the wrong type, or `output_schema` is not a valid schema.
            StoreError: The message could not be stored.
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
        message = with_context(message, context, sender_name)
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
        """Queue a review as a run of its own, and return its receipt.

        Without `instructions`, the agent reviews the uncommitted changes. `session`, `sender`,
        `route`, `message_id` and `role` are as in `submit`.
        """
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
        self,
        session: str,
        *,
        message_id: str | None = None,
        role: str | None = None,
        sender: str | None = None,
    ) -> Receipt:
        """Queue a compaction of the history as a run of its own, and return its receipt.

        `session`, `message_id`, `role` and `sender` are as in `submit`. Without any role, it takes
        that of the run before it.
        """
        message = make_message(
            Kind.COMPACT, session, "", sender=sender, message_id=message_id, role=role
        )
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
        sender: str | None = None,
    ) -> Receipt:
        """Hand a finished subagent's result to its parent as data, and return its receipt.

        It steers a parent that is running, and starts one that is idle.

        Args:
            session: The parent's session.
            text: The result. It is cut to 6,000 characters.
            run_id: The id of the subagent's run, by default a random one. Repeating it returns the
                first receipt.
            ended_at: The Unix time at which the subagent ended, by default now. Waiting results are
                ordered by it.
            created_at: The Unix time at which it began, which orders results that ended together.
            metadata: Further facts that the model is shown with the result.
            route: Where the parent's reply goes.
            role: As in `submit`.
            sender: Who hands it over. Another sender's `run_id` is no duplicate, but a conflict.
        """
        run_id = run_id or secrets.token_hex(8)
        message = make_result(
            session, text, run_id, ended_at, created_at, metadata, route, role, sender
        )
        return await self._accept(Submission(message))

    async def retry(
        self, session: str, message_id: str, *, by: str | None = None, role: str | None = None
    ) -> Receipt:
        """Send the failed message `message_id` of `session` again, and return the new receipt.

        It keeps its own sender and role. Asking twice returns the same new receipt. `by` and `role`
        are as in `edit`. Raises `NotAllowed`, and `ConfigError` if the message is unknown, has not
        failed, or is no longer in the history.
        """
        if not await self._admit_change("retry", session, message_id, by, role):
            raise no_such_message(message_id)
        receipt = await self.receipt(session, message_id)
        past = await self._require_open().store.past_message(session, message_id)
        return await self._accept(Submission(make_retry(message_id, receipt, past)))

    # Changing it, and taking it back

    async def edit(
        self,
        session: str,
        message_id: str,
        text: str,
        *,
        by: str | None = None,
        role: str | None = None,
    ) -> bool:
        """Give the waiting message `message_id` of `session` a new `text`, in its place.

        Returns True if the model will get only the new text, and False if the message no longer
        waits. The new text is never a command, and runs with the message's own role.

        `by` and `role` say who edits. The receipt, the history and the model's prompt show them.
        Without `role` the call is the host's own, and may change any message.

        Raises:
            ConfigError: `submit` would reject the new text.
            NotAllowed: That role may not change this message.
        """
        check_type("text", text, str, "a str")
        if not await self._admit_change("edit", session, message_id, by, role):
            return False
        if by is None and role is None:
            return await self._call(SessionCalls.edit, session, message_id, text)
        return await self._call(SessionCalls.edit_as, session, message_id, text, by, role)

    async def promote(
        self, session: str, message_id: str, *, by: str | None = None, role: str | None = None
    ) -> bool:
        """Send the waiting message `message_id` of `session` now, ahead of all that waits.

        It steers the run if it may, and else opens the next. Returns False if it no longer waits.
        `by` and `role` are as in `edit`. Raises `NotAllowed`.
        """
        if not await self._admit_change("promote", session, message_id, by, role):
            return False
        return await self._call(SessionCalls.promote, session, message_id)

    async def stop(
        self, session: str, *, background: bool = False, role: str | None = None
    ) -> StopReport:
        """Cancel what waits in `session`, pause its goal, and end its run and its subagents.

        With `background`, also end the commands that earlier runs left running. With `role`, spare
        what that role may not end. Returns once all the rest has really ended, with a report of
        what that was.
        """
        self._options.team.roles.get(role)
        return await self._call(SessionCalls.stop, session, bool(background), role)

    async def cancel(
        self, session: str, message_id: str, *, by: str | None = None, role: str | None = None
    ) -> bool:
        """Withdraw the message `message_id` of `session`. Returns False if it no longer waits.

        `by` and `role` are as in `edit`, and the receipt's reason names `by`. Raises `NotAllowed`.
        """
        if not await self._admit_change("cancel", session, message_id, by, role):
            return False
        if by is None:
            return await self._call(SessionCalls.cancel, session, message_id)
        return await self._call(SessionCalls.cancel_as, session, message_id, by)

    async def clear_lane(self, lane: str) -> int:
        """Reject the messages that wait for `lane`, and return how many. Runs go on."""
        return await self._require_open().clear_lane(lane)

    async def drain(self, timeout_s: float | None = None) -> None:
        """Refuse new work for good, and wait for the work that has been accepted.

        It returns after `timeout_s` at the latest, by default `drain_s`, and stops nothing.
        """
        if timeout_s is None:
            timeout_s = self._options.drain_s
        await self._require_opened().drain(timeout_s)

    # Approvals and questions

    async def approve(
        self,
        session: str,
        request_id: str,
        *,
        by: str | None = None,
        role: str | None = None,
        for_session: bool = False,
    ) -> None:
        """Approve the open request `request_id` of `session`, and return once that is stored.

        `by` names who decided, for the `approval.resolved` event. Without `role` the call is the
        host's own, and may settle anything. With `for_session`, runs of the request's role are not
        asked for the same thing again in this session, until `/new`.

        Raises:
            UnknownRequest: No such request is open in that session.
            NotAllowed: That role may not approve it.
            ConfigError: The request asks questions, and so needs `answer`. Or `for_session` is
                given, and the request does not offer that.
        """
        check_type("for_session", for_session, bool, "True or False")
        method = SessionCalls.approve
        if for_session:
            method = SessionCalls.approve_for_session
        await self._call(method, session, request_id, _decider(by, role))

    async def deny(
        self,
        session: str,
        request_id: str,
        *,
        by: str | None = None,
        role: str | None = None,
        reason: str = "",
    ) -> None:
        """Deny the open request `request_id` of `session`, and return once that is stored.

        `by` and `role` are as in `approve`. A `reason` of up to 4,000 characters goes to the model
        as a steer of theirs. Raises `UnknownRequest` and `NotAllowed`.
        """
        check_type("reason", reason, str, "a str")
        decider = _decider(by, role)
        if reason.strip():
            await self._call(SessionCalls.deny_with_reason, session, request_id, decider, reason)
        else:
            await self._call(SessionCalls.deny, session, request_id, decider)

    async def answer(
        self,
        session: str,
        request_id: str,
        answers: Mapping[str, str | Sequence[str]],
        *,
        by: str | None = None,
        role: str | None = None,
    ) -> None:
        """Answer the open request `request_id` of `session`, and return once that is stored.

        `answers` maps the ids of its questions to a text or a list of texts. `by` and `role` are as
        in `approve`. Raises `UnknownRequest`, `NotAllowed`, and `ConfigError` for a question that
        was not asked, a blank answer, or one that a form does not take. The request stays open.
        """
        await self._call(
            SessionCalls.answer, session, request_id, dict(answers), _decider(by, role)
        )

    # A session as a whole

    async def configure(
        self,
        session: str,
        *,
        profile: str | UnsetType | None = UNSET,
        model: str | UnsetType | None = UNSET,
        effort: str | UnsetType | None = UNSET,
    ) -> None:
        """Choose the `profile`, the `model` and the `effort` of `session`, from its next run on.

        What is left out stays, and `None` takes a choice back. Raises `ConfigError`, and changes
        nothing, if the profile is unknown or its runtime cannot take the choice.
        """
        given = {"profile": profile, "model": model, "effort": effort}
        changes = {name: value for name, value in given.items() if value is not UNSET}
        await self._call(SessionCalls.configure, session, changes)

    async def fork(self, session: str, new_session: str, *, before: str | None = None) -> None:
        """Copy the conversation and the settings of `session` to `new_session`.

        The copy has all finished runs, or with `before`, the id of a message, those before that
        message's run. Raises `ConfigError`, and changes nothing, if `new_session` has a
        conversation already or the runtime cannot fork there.
        """
        check_key("new_session", new_session)
        if before is not None:
            check_key("before", before)
        await self._call(SessionCalls.fork, session, new_session, before)

    async def attach(self, session: str, thread: str) -> None:
        """Let `session` go on in `thread`, the runtime's id of a thread that began elsewhere.

        Raises `ConfigError`, and changes nothing, if the session has work, another session has the
        thread, or the runtime cannot take it.
        """
        check_key("thread", thread)
        await self._call(SessionCalls.attach, session, thread)

    async def forget(self, session: str) -> None:
        """Stop `session`, and delete all that the store and the runtimes keep of it.

        If a step fails, it raises `ConfigError` or `StoreError`, and can be called again.
        """
        await self._call(SessionCalls.forget, session)

    async def undo(self, session: str, *, role: str | None = None) -> UndoReport:
        """Take back the last run of `session`, in its worktree and in its conversation.

        Returns which files were put back, and where their newer state is kept.

        Raises:
            ConfigError: The session has work, has no worktree, or has no run left to take back.
            NotAllowed: `role` is given, and may not steer the role of that run.
        """
        self._options.team.roles.get(role)
        return await self._call(SessionCalls.undo, session, role)

    async def sync(self, session: str, *, role: str | None = None) -> SyncReport:
        """Bring the base branch into the worktree of `session`, from its upstream if it has one.

        A conflict is left in the files, and is named in the report. The agent is told of it.

        Raises:
            ConfigError: The session has work, has no worktree, or still has a conflict.
            NotAllowed: `role` is given, and may only read.
        """
        self._options.team.roles.get(role)
        return await self._call(SessionCalls.sync, session, role)

    async def publish(
        self, session: str, title: str, *, by: str | None = None, role: str | None = None
    ) -> PublishReport:
        """Make one commit of the work of `session`, and run its profile's `publish` command.

        `title` is the commit's. It credits those who asked for the changes, or else `by`.

        Raises:
            ConfigError: The session has work, a conflict, or nothing new; or the command has
                failed or been stopped, and publishing again would run it on the same commit.
            NotAllowed: `role` is given, and may only read.
        """
        self._options.team.roles.get(role)
        if by is not None:
            check_key("by", by)
        return await self._call(SessionCalls.publish, session, check_title(title), by, role)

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
        """Consume the posts that chats should get: `async with` gives an iterator of `Post`s.

        Each route has one post out at a time.

        Args:
            name: The outbox's name. Posts are kept for it from its first use on.
            channel: Take only the posts whose route has this channel.
            prefix: Take only the posts of sessions whose keys begin so.
            lease_s: A post that is not settled in this time comes again.
            max_age_s: A post that is older is given up.
            limit: How many posts may be out at once. By default, as many as the limit of open files
                allows.

        Raises:
            ConfigError: The name was first used with another `channel` or `prefix`.
        """
        return consume(self.outboxes, Wanted(name, channel, lease_s, max_age_s, limit, prefix))

    @property
    def outboxes(self) -> Outboxes:
        """The calls on all outboxes: `backlogs`, `given_up`, `resend` and `remove`."""
        return self._require_opened().outboxes

    async def posts(self, session: str, message_id: str) -> list[PostStatus]:
        """Return how the posts for the message `message_id` of `session` stand, in each outbox."""
        check_key("session", session)
        check_key("message_id", message_id)
        return await self.outboxes.of_message(session, message_id)

    # For a gateway that runs on several hosts, or must outlive its process

    def notes(self, name: str, *, keep: int | None = None) -> Notes:
        """Return the book of small values called `name`, which is kept in the store.

        With `keep`, only the values that the last `keep` writes have written stay.
        """
        return Notes(self._require_open().store.notes, name, keep, self._own_loop)

    def duty(self, name: str) -> AbstractAsyncContextManager[object]:
        """Return a lock called `name`, for `async with`, that one task of all hosts can hold.

        If this host loses its lease, the block is cut short with a `StoreError`.
        """
        check_key("name", name)
        return self._require_open().duty(name)

    # Reading

    async def diff(self, session: str) -> str:
        """Return a patch of all that the worktree of `session` has, and its base branch lacks.

        Raises `ConfigError` if the session's profile gives it no worktree.
        """
        return await self._call(SessionCalls.diff, session)

    async def worktree(self, session: str) -> WorktreeStatus:
        """Return the branch of `session`, how far it is behind its base, and its changed files.

        Raises `ConfigError` if the session's profile gives it no worktree.
        """
        return await self._call(SessionCalls.worktree, session)

    @property
    def store_id(self) -> str:
        """Names the store in which `seq` is counted. Without `state_dir`, it is new each time."""
        return self._require_opened().store.id

    @asynccontextmanager
    async def events(
        self, session: str | None = None, *, after: int | None = None, store_id: str | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Follow events: `async with` gives an iterator, which ends when the harness closes.

        Args:
            session: The session to follow, which need not exist yet. By default, all.
            after: The `seq` to resume from, or 0 for the oldest event that is kept. By default,
                only what happens from now on.
            store_id: The `store_id` of the harness in which `after` was counted.

        Raises:
            EventsMissed: Those events are not kept or are another store's, or the subscriber has
                fallen too far behind.
        """
        if session is not None:
            check_key("session", session)
        check_type("after", after, int | None, "an event's seq")
        host = self._require_open()
        await host.hear_others()
        async with host.subscribers.subscribe(session, after, store_id) as subscription:
            yield subscription

    async def status(self, session: str) -> Status:
        """Return a snapshot of `session`. One that has never been used is idle."""
        return await self._call(SessionCalls.status, session)

    async def receipt(self, session: str, message_id: str) -> Receipt | None:
        """Find the receipt of the message `message_id` of `session`, also after a restart.

        Returns `None` if there is no such message, or its receipt is no longer kept.
        """
        check_key("session", session)
        check_key("message_id", message_id)
        receipt = await self._require_open().receipt(session, message_id)
        if receipt:
            receipt._issuer = self
        return receipt

    async def history(self, session: str, *, after: int = 0, limit: int = 100) -> list[HistoryItem]:
        """Return a page of the whole messages and replies of `session`, oldest first.

        The page begins past the `seq` in `after`, and has `limit` items at most, up to 1,000. Large
        items end it sooner, so only an empty page is the end.
        """
        if not (isinstance(after, int) and 0 <= after <= sys.maxsize):
            raise ConfigError(f"after must be an item's seq, not {after!r:.60}")
        if not (isinstance(limit, int) and 1 <= limit <= MAX_HISTORY_PAGE):
            raise ConfigError(
                f"limit must be a whole number from 1 to {MAX_HISTORY_PAGE}: {limit!r:.60}"
            )
        return await self._call(SessionCalls.history, session, after, limit)

    async def usage(self, session: str) -> list[TokenCount]:
        """Return the tokens of `session`, by the model and by the sender who started each run."""
        check_key("session", session)
        store = await self._flushed_store()
        return await store.usage(session)

    async def total_usage(self, *, days: int = 1) -> list[TokenCount]:
        """Return the tokens of all sessions and hosts, by sender and model.

        `days` counts UTC days, of which today is the first. A limited token is one sender.
        """
        if type(days) is not int or not 1 <= days <= USAGE_DAYS:
            raise ConfigError(f"days must be a whole number from 1 to {USAGE_DAYS}")
        store = await self._flushed_store()
        return await store.usage_since(day_of(time.time()) - days + 1)

    async def attachment(
        self, session: str, attachment_id: str, *, start: int = 0, size: int | None = None
    ) -> bytes | None:
        """Return the file that an `attachment` event of `session` announced as `attachment_id`.

        `start` and `size` choose a part of its bytes. Returns `None` if it is not kept.
        """
        check_key("session", session)
        check_key("attachment_id", attachment_id)
        if not (isinstance(start, int) and 0 <= start <= sys.maxsize):
            raise ConfigError(f"start must be a whole number from 0: {start!r:.60}")
        if not (size is None or (isinstance(size, int) and 1 <= size <= sys.maxsize)):
            raise ConfigError(f"size must be a whole number from 1: {size!r:.60}")
        store = await self._flushed_store()
        return await store.attachment(session, attachment_id, start, size)

    async def sessions(self, *, after: str = "", limit: int = 100) -> list[str]:
        """Return up to `limit` keys of known sessions, in sorted order, past the key `after`."""
        check_type("after", after, str, "a session's key")
        check_type("limit", limit, int, "a whole number")
        store = await self._flushed_store()
        return await store.sessions(after, limit)

    def load(self) -> Load:
        """Return how many sessions, runs and messages are active on this host."""
        return self._require_opened().load()

    async def _admit_change(
        self, action: MessageAction, session: str, message_id: str, by: str | None, role: str | None
    ) -> bool:
        """Raise `NotAllowed` unless `role` may. Return False if it has no such message to change.

        A message's role never changes, so any host can check this from the receipt.
        """
        check_key("session", session)
        check_key("message_id", message_id)
        if by is not None:
            check_key("by", by)
        if role is not None:
            roles = self._options.team.roles
            roles.get(role)
            receipt = await self.receipt(session, message_id)
            if receipt is None:
                return False
            if not roles.may_change(role, receipt.role, action):
                raise NotAllowed(
                    f"the role {role} may not {action} a message of the role {receipt.role}"
                )
        if by is not None:
            log.write(logging.INFO, f"{action} asked by {by!r}", session, message_id=message_id)
        return True

    async def _accept(self, submission: Submission) -> Receipt:
        submission.message = traces.in_current_trace(submission.message)
        host = self._require_opened()
        before = host.subscribers.published
        receipt = await host.accept(submission)
        receipt._issuer, latest = self, receipt.snapshot()
        # Any other may be a duplicate's, and then a stream has to search for the arrival.
        if receipt._after is None and latest.state is State.QUEUED and (latest.seq or 0) > before:
            receipt._after = before
        return receipt

    @asynccontextmanager
    async def _stream(
        self, receipt: Receipt, after: int | None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        host = self._require_opened()
        if receipt.snapshot().seq:  # An outcome that was not stored needs no store.
            await self._require_open().hear_others()
        async with open_stream(receipt, after, host.store, host.subscribers) as events:
            yield events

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
        """Return the host, which may have closed since."""
        if self._host is None:
            raise HarnessClosed("the harness is not open: use `async with Harness(...) as agent`")
        if not self._host.closed:
            self._own_loop.require()
        return self._host

    def _require_open(self) -> Host:
        host = self._require_opened()
        if host.closed:
            raise HarnessClosed("the harness has closed")
        return host


def _open_host(given: Options) -> AbstractAsyncContextManager[Host]:
    """Import only the store that the program uses."""
    if given.store is None:
        from harness.host.sole import open_sole_host

        return open_sole_host(given)
    from harness.cluster.opening import open_shared_host

    return open_shared_host(given, given.store)


def _decider(by: str | None, role: str | None) -> Decider:
    if by is not None:
        check_key("by", by)
    return Decider(by, role)
