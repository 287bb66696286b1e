"""Wires the parts together that work one app-server."""

import os
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import protocol
from harness.errors import StartupError
from harness.runtimes import commands
from harness.runtimes.codex import descriptors
from harness.runtimes.codex.arguments import Arguments
from harness.runtimes.codex.guard import Guard, open_guard
from harness.runtimes.codex.launch import Launcher, provider_args
from harness.runtimes.codex.loading import ThreadLoader
from harness.runtimes.codex.login import Login
from harness.runtimes.codex.opening import Opening
from harness.runtimes.codex.options import ThreadOptions
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.upkeep import ThreadUpkeep
from harness.runtimes.codex.requests import tool_spec
from harness.runtimes.codex.router import Router
from harness.runtimes.codex.runner import Runner
from harness.runtimes.codex.server import Supervisor, Upkeep
from harness.runtimes.codex.settings import Settings
from harness.runtimes.codex.threads import StoredThreads
from harness.runtimes.codex.travel import traveller
from harness.runtimes.tools import Tool
from protocol.redaction import Redactor
from protocol.tasks import background


@asynccontextmanager
async def open_server(
    given: Arguments, launcher: Launcher, tools: Sequence[Tool], failures: list[str]
) -> AsyncIterator[Opening]:
    """One of several servers may be away at the start. It then adds to `failures`."""
    if given.guard and launcher.url:
        raise StartupError("the tool guard cannot be installed on a remote Codex")
    if launcher.local and launcher.cwd and not launcher.cwd.is_dir():
        raise StartupError(f"the working folder {launcher.cwd} does not exist")
    launcher.prepare()
    redactor = Redactor(os.environ, given.config, {"token": launcher.token})
    redact = redactor.redact
    owners, remote = Owners(), bool(launcher.url and not launcher.replay)
    router = Router(tools, given.guard, given.on_notification, redact, owners, shared=remote)
    threads = ThreadUpkeep(
        owners, router.deliver, given.idle_s, given.background_s, launcher.local, remote
    )
    options = ThreadOptions(given.thread_options, given.config, [tool_spec(tool) for tool in tools])
    settings = Settings(
        options,
        launcher.config(),
        router.usage,
        can_ask=launcher.starts_spare_threads,
        on_cassette=bool(launcher.record or launcher.replay),
    )
    login = Login(local=launcher.local, recorded=bool(launcher.record))
    mark, travel = uuid.uuid4().hex, None
    async with launcher.playing(), AsyncExitStack() as stack:
        stack.callback(lambda: _end_strays(travel, mark))
        guard = None
        if given.guard:
            guard = await stack.enter_async_context(open_guard(router.must_skip))
        supervisor = Supervisor(
            lambda: _connect(given, launcher, mark, router, guard, options, login),
            router.connected,
            launcher.is_final,
            redact,
            _upkeep(given, launcher),
            threads,
        )
        local_folder = None
        if launcher.local:
            local_folder = launcher.cwd
        tasks = await stack.enter_async_context(background())
        try:
            failure = await tasks.start(supervisor.run, len(given.launchers) == 1)
        except protocol.CodexError as error:
            raise StartupError(redact(str(error))) from error
        if failure:
            failures.append(redact(str(failure)))
        timeout_s = given.interrupt_timeout_s
        loader = ThreadLoader(supervisor, owners, settings, login, timeout_s, remote=remote)
        runner = Runner(
            supervisor,
            router.turns,
            owners,
            loader,
            local_folder,
            timeout_s,
            redact,
            remote=bool(launcher.url),
        )
        room = None
        if launcher.local:
            travel = traveller.Traveller(runner, owners)
        if launcher.local and given.idle_s and descriptors.are_scarce():
            room = descriptors.Room(threads.release_oldest)
        stored = StoredThreads(supervisor, owners, settings, redactor)
        parts = supervisor, owners, runner, stored, router.usage, redactor, travel, room
        yield Opening(launcher.url, *parts, timeout_s)


@asynccontextmanager
async def _connect(
    given: Arguments,
    launcher: Launcher,
    mark: str,
    router: Router,
    guard: Guard | None,
    options: ThreadOptions,
    login: Login,
) -> AsyncIterator[protocol.CodexClient]:
    args = provider_args(given.config) + descriptors.launch_args()
    if guard:
        args += guard.args
    async with protocol.connect(
        launcher.connection(args, {commands.MARK: mark}),
        on_notification=router.hear,
        on_request=router.answer,
        timeout_s=given.request_timeout_s,
    ) as client:
        if launcher.local:
            descriptors.raise_limit(client.connection.pid)
        login.connected(client)
        if guard and launcher.cwd:
            options.guard_config = await guard.trust(client, launcher.cwd)
        yield client


def _upkeep(given: Arguments, launcher: Launcher) -> Upkeep:
    if launcher.replay:  # Probes happen at times that no replay could reproduce.
        return Upkeep(None, given.restart_wait_s, outage_s=0)
    if launcher.url:
        return Upkeep(given.probe_s, given.restart_wait_s, outage_s=given.reconnect_s)
    return Upkeep(given.probe_s, given.restart_wait_s, outage_s=0)


def _end_strays(travel: traveller.Traveller | None, mark: str) -> None:
    """Codex ends its commands as it exits, but not those that have detached themselves.

    This host's sessions now go to others, and such a command would work on beside their runs.
    """
    if travel and travel.has_run:
        commands.end_marked(mark)
