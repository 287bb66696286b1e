"""One app-server of an open `CodexRuntime`: its parts, its runs, and its idle threads."""

import os
import uuid
from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

import protocol
from harness.errors import StartupError
from harness.queue.model import Ending, RunKind
from harness.queue.work import Activity
from harness.runtimes import commands, sent_files
from harness.runtimes.codex import descriptors
from harness.runtimes.codex.agents_md import AgentsMd, Files, LocalFiles, RemoteFiles
from harness.runtimes.codex.config import LocalConfig, Login, RemoteConfig, Unwatched
from harness.runtimes.codex.family import state
from harness.runtimes.codex.family.owner import Owner, Shared
from harness.runtimes.codex.family.runner import Runner
from harness.runtimes.codex.guard import (
    MustSkip,
    ReplayedGuard,
    open_guard,
    recorded,
    refuse_if_hooks_are_off,
)
from harness.runtimes.codex.launch import Arguments, Launcher, check_version
from harness.runtimes.codex.loading import Loader, unless_stopped
from harness.runtimes.codex.machine import Machine
from harness.runtimes.codex.names import IGNORED_NOTIFICATIONS
from harness.runtimes.codex.notices import Notices
from harness.runtimes.codex.permissions import PROTECTED
from harness.runtimes.codex.records import Records
from harness.runtimes.codex.requests import tool_spec
from harness.runtimes.codex.router import Router
from harness.runtimes.codex.settings import Settings, ThreadOptions
from harness.runtimes.codex.supervisor import Link, Supervisor
from harness.runtimes.codex.threads import StoredThreads
from harness.runtimes.codex.travel import Travel
from harness.runtimes.contract import Run
from harness.runtimes.tools import Tool, ToolResult
from protocol import CodexError
from protocol.redaction import Redactor
from protocol.tasks import Signal, background

MAX_IDLE_THREADS = 200
_MAX_PLACEHOLDERS = 1024
_LOOK_EVERY_S = 5
_LOOK_WHEN_FULL_S = 0.5
_RELEASED_AT_ONCE = 32
"""One at a time would fall ever further behind many short sessions."""
_UNLOAD_WAIT_S = 5
_UNLOAD_POLL_S = 0.2


class _IdleThread(NamedTuple):
    owner: Owner
    root: state.Member


class Server:
    def __init__(self, given: Arguments, launcher: Launcher, tools: Sequence[Tool]) -> None:
        self.url = launcher.url
        self._given = given
        self._launcher = launcher
        self._redactor = Redactor(os.environ, given.config, {"token": launcher.token})
        redact, is_remote = self._redactor.redact, launcher.url is not None
        self._notices = Notices(redact, launcher.cwd)
        self.router = Router(
            tools,
            self._notices,
            given.on_notification,
            self._send_file,
            has_guard=given.guard,
            is_shared=is_remote,
        )
        self.supervisor = Supervisor(self._connect, self.router, given, launcher, redact)
        config = given.config
        has_few_descriptors = bool(launcher.local and given.idle_s and descriptors.are_scarce())
        if has_few_descriptors:
            config = descriptors.UNLOAD_SOON | config
        own_tools = []
        if not is_remote and all(tool.name != sent_files.NAME for tool in tools):
            own_tools.append({"type": "function", **sent_files.SPEC})
        self.machine = Machine(is_replay=bool(launcher.replay))
        self.settings = Settings(
            ThreadOptions(
                given.thread_options, config, [tool_spec(tool) for tool in tools], own_tools
            ),
            _watch_config(launcher),
            self._notices.usage,
            Loader(given.request_timeout_s),
            AgentsMd(_watch_files(launcher), is_remote=is_remote),
            self.machine,
            on_cassette=bool(launcher.record or launcher.replay),
            is_remote=is_remote,
        )
        self.threads = StoredThreads(self.supervisor, self.settings, self._redactor)
        self._login = Login(
            local=launcher.local, recorded=bool(launcher.record), strict=launcher.strict
        )
        self._mark = uuid.uuid4().hex
        self._travel = Travel(self.supervisor, self._unload_now)
        self._releasing: dict[str, Owner] = {}
        self._released = Signal()
        self._placeholders: set[str] = set()
        self._limiter: descriptors.LoadLimiter | None = None
        if has_few_descriptors:
            self._limiter = descriptors.LoadLimiter(self._unload_oldest, self._has_threads)
        folder = None
        if launcher.local:
            folder = launcher.cwd
        self._shared = Shared(
            self.supervisor,
            self.router,
            self.settings,
            folder,
            is_remote,
            given.interrupt_timeout_s,
            redact,
        )

    @property
    def is_local(self) -> bool:
        return self._launcher.local

    @asynccontextmanager
    async def open(self, *, must_start: bool) -> AsyncIterator[str | None]:
        """One of several servers may be away at the start. This then yields the reason."""
        given, launcher = self._given, self._launcher
        if given.guard and launcher.url:
            raise StartupError("the tool guard cannot be installed on a remote Codex")
        if launcher.local and launcher.cwd and not launcher.cwd.is_dir():
            raise StartupError(f"the working folder {launcher.cwd} does not exist")
        launcher.prepare()
        async with launcher.playing(), AsyncExitStack() as stack:
            stack.callback(self._end_detached_commands)
            self.router.player = launcher.player
            if given.guard and launcher.player:
                self.settings.options.guard = ReplayedGuard()
            elif given.guard:
                must_skip: MustSkip = self.router.must_skip
                if launcher.recorder:
                    must_skip = recorded(must_skip, launcher.recorder)
                self.settings.options.guard = await stack.enter_async_context(open_guard(must_skip))
            tasks = await stack.enter_async_context(background())
            try:
                failure = await tasks.start(self.supervisor.run, must_start)
            except CodexError as error:
                raise StartupError(self._redactor.redact(str(error))) from error
            if given.idle_s:
                tasks.start_soon(self._keep_releasing, given.idle_s)
            yield failure and self._redactor.redact(str(failure))

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[protocol.CodexClient]:
        given, launcher, guard = self._given, self._launcher, self.settings.options.guard
        env = {commands.MARK: self._mark}
        if guard:
            env |= guard.env
        opt_out = IGNORED_NOTIFICATIONS
        if given.on_notification or launcher.strict or launcher.record or launcher.replay:
            opt_out = []  # A cassette needs every frame too, since its replay may have an observer.
        async with protocol.connect(
            launcher.connection(await launcher.args(given.config), env),
            on_notification=self._hear,
            on_request=self.router.answer,
            timeout_s=given.request_timeout_s,
            opt_out=opt_out,
        ) as client:
            if not launcher.replay:
                check_version(client.server.version)
            if launcher.local:
                descriptors.raise_limit(client.connection.pid)
            self._login.connected(client)
            self.settings.agents_md.connected()
            if guard:
                await refuse_if_hooks_are_off(client)
            yield client

    def _hear(self, notification: protocol.Notification) -> None:
        self.settings.agents_md.hear(notification)
        self.router.hear(notification)

    def _end_detached_commands(self) -> None:
        """Codex ends its commands as it exits, but not those that have detached themselves.

        This host's sessions now go to others, and such a command would work on beside their runs.
        """
        if self._travel.has_run:
            commands.end_marked(self._mark)

    # Runs

    async def run(self, run: Run) -> Ending:
        if run.setup.config:
            self._redactor.learn(run.setup.config)
        limiter, link = self._limiter, self.supervisor.current
        is_loaded = run.thread in self.router.by_thread
        if limiter and link and not is_loaded:
            if run.kind in (RunKind.RECOVER, RunKind.AGENT):
                await limiter.wait_for_room(link)  # It has work to end, so it cannot give up.
            elif run.kind is not RunKind.STOP:
                await unless_stopped(run, lambda: limiter.wait_for_room(link))
        if run.travels and run.thread and not is_loaded:
            self._notices.usage.forget(run.thread)  # Another host has counted what it spent since.
        if run.travels and self.is_local:
            return await self._travel.run(run, self._carry_out)
        return await self._carry_out(Records(run))

    async def _carry_out(self, records: Records) -> Ending:
        run, router = records.run, self.router
        await self._finish_releases(run.session, run.thread)
        owner = router.by_session.get(run.session)
        if owner is None:
            owner = router.by_session[run.session] = Owner(run.session, run.own_work, self._shared)
        self._note_placeholders(run)
        try:
            return await Runner(records, owner, self._shared, self._login, self._notices).run()
        except anyio.get_cancelled_exc_class():
            if run.travels and self.url:
                # The next host may be following this turn already, so we must refuse nothing of it.
                owner.forget_all()
            raise
        finally:
            self._remove_placeholders()

    def _note_placeholders(self, run: Run) -> None:
        """A sandbox that is killed leaves its mount points behind, as empty folders.

        Codex 0.167 kills the one in which it reads AGENTS.md, at every load of a thread.
        """
        if not self.is_local or len(self._placeholders) >= _MAX_PLACEHOLDERS:
            return
        cwd = os.path.realpath(run.setup.cwd or str(self._launcher.cwd))
        folders = {cwd}
        # Each folder on the way to a hidden or sealed path is mounted too. Those outside the
        # working folder, as in /tmp, are left alone, since other programs' sandboxes share them.
        if limits := run.setup.limits:
            for path in (*limits.hidden, *limits.sealed):
                if path.startswith(f"{cwd}/"):
                    folders.update(str(up) for up in Path(path).parents if up.is_relative_to(cwd))
        paths = (f"{folder}/{name}" for folder in folders for name in PROTECTED)
        self._placeholders.update(path for path in paths if not os.path.lexists(path))

    def _remove_placeholders(self) -> None:
        """To remove one under a running command would lift its protection, so this awaits quiet."""
        nothing = Activity()
        for owner in self.router.by_session.values():
            if owner.active or owner.family.published != nothing:
                return
        while self._placeholders:
            with suppress(OSError):
                os.rmdir(self._placeholders.pop())

    async def _send_file(self, run: Run, arguments: object) -> ToolResult:
        if self._launcher.replay:
            return sent_files.SENT  # No command has run, so there is no file.
        permissions = self.settings.permissions_of(run.thread)
        if permissions is None or not self.is_local:
            return ToolResult("No file can be sent from here.", failed=True)
        cwd = run.setup.cwd or str(self._launcher.cwd)
        may_read = partial(permissions.may_read, resolve=os.path.realpath)
        return await sent_files.send(run, arguments, cwd, may_read)

    async def let_go(self, session: str) -> None:
        self._travel.let_go(session)
        await self._finish_releases(session, None)
        if owner := self.router.by_session.get(session):
            await owner.let_go()

    def forget_conversations(self, threads: Collection[str]) -> None:
        """These are about to be attached or deleted, either of which empties a transcript."""
        self._travel.forget(threads)

    def forget_thread(self, thread: str) -> None:
        self.settings.forget(thread)
        if owner := self.router.by_thread.get(thread):
            owner.observe(state.ForgetThread(thread))

    async def _unload_now(self, link: Link, thread: str) -> None:
        if thread in self.router.by_thread:
            await self.settings.unsubscribe(link, thread)
            self.forget_thread(thread)

    # Releasing idle threads. None is released under a live subagent, and one with commands is kept
    # for `background_s`.

    async def _keep_releasing(self, idle_s: float) -> None:
        while True:
            pause_s = min(idle_s, self._given.background_s, _LOOK_EVERY_S)
            if len(self.router.by_thread) >= MAX_IDLE_THREADS:
                pause_s = min(pause_s, _LOOK_WHEN_FULL_S)
            await anyio.sleep(pause_s)
            idle = self._idle_threads()
            excess = len(idle) - MAX_IDLE_THREADS
            due: deque[_IdleThread] = deque()
            for each in idle:
                if self._is_due(each, idle_s) or (len(due) < excess and self._is_due(each, 0)):
                    due.append(each)
            async with anyio.create_task_group() as tasks:
                for _ in range(min(len(due), _RELEASED_AT_ONCE)):
                    tasks.start_soon(self._release_in_turn, due, anyio.current_time())

    async def _release_in_turn(self, due: deque[_IdleThread], found_at: float) -> None:
        while due:
            idle, link = due.popleft(), self.supervisor.current
            # It may have had a run since it was found.
            if link and self._is_due(idle, anyio.current_time() - found_at):
                await self._release(link, idle)

    def _idle_threads(self) -> list[_IdleThread]:
        """The one that has been idle longest comes first."""
        idle = [
            _IdleThread(owner, owner.family.members[thread])
            for thread, owner in self.router.by_thread.items()
            if owner.family.members[thread].idle_since is not None
        ]
        return sorted(idle, key=lambda each: each.root.idle_since or 0)

    def _is_due(self, idle: _IdleThread, idle_s: float) -> bool:
        owner, root = idle
        is_known = owner.family.members.get(root.id) is root
        is_busy = owner.active or owner in self._releasing.values()
        if is_busy or root.idle_since is None or not is_known:
            return False
        left = owner.family.activity(root.id)
        if left.background:
            idle_s = self._given.background_s
        return (
            not (left.turn or left.subagents) and anyio.current_time() >= root.idle_since + idle_s
        )

    async def _release(
        self, link: Link, idle: _IdleThread, *, until_unloaded: bool = False
    ) -> None:
        owner, thread = idle.owner, idle.root.id
        self._releasing[thread] = owner
        try:
            await owner.release(link, thread, f"{self._given.background_s:g} s after the last run")
            with anyio.move_on_after(_UNLOAD_WAIT_S), suppress(CodexError):
                while until_unloaded:
                    if (await link.client.read_thread(thread)).status.type == "notLoaded":
                        return
                    await anyio.sleep(_UNLOAD_POLL_S)
        finally:
            del self._releasing[thread]
            self._released.notify()

    async def _finish_releases(self, session: str, thread: str | None) -> None:
        def is_releasing() -> bool:
            owners = self._releasing.values()
            return thread in self._releasing or any(each.session == session for each in owners)

        await self._released.until(lambda: not is_releasing())

    async def _unload_oldest(self, link: Link, count: int) -> None:
        """Of the threads that have nothing running. Returns once Codex has unloaded them."""

        def is_unused(idle: _IdleThread) -> bool:
            return self._is_due(idle, 0) and idle.owner.family.activity(idle.root.id) == Activity()

        async def unload(idle: _IdleThread) -> None:
            if is_unused(idle):
                await self._release(link, idle, until_unloaded=True)

        async with anyio.create_task_group() as tasks:
            for idle in list(filter(is_unused, self._idle_threads()))[:count]:
                tasks.start_soon(unload, idle)

    def _has_threads(self) -> bool:
        return bool(self.router.by_thread or self._releasing)


def _watch_config(launcher: Launcher) -> Unwatched:
    if launcher.local and launcher.cwd:
        return LocalConfig(launcher.cwd)
    if launcher.url and not launcher.replay:
        return RemoteConfig(launcher.cwd)
    return Unwatched()


def _watch_files(launcher: Launcher) -> Files:
    if launcher.local:
        return LocalFiles()
    if launcher.url and not launcher.replay:
        return RemoteFiles()
    return Files()
