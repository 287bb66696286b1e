"""`CodexRuntime`: many sessions' runs on one supervised app-server."""

import inspect
import os
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

import protocol
from harness.errors import ConfigError, HarnessClosed, StartupError
from harness.queue.model import End, Ending, RunKind
from harness.runtimes import commands
from harness.runtimes.codex import descriptors
from harness.runtimes.codex.guard import Guard, open_guard
from harness.runtimes.codex.launch import Launcher, PathLike, listed_urls, provider_args
from harness.runtimes.codex.loading import ThreadLoader
from harness.runtimes.codex.login import Login
from harness.runtimes.codex.opening import Opening, unless_stopped
from harness.runtimes.codex.options import ThreadOptions
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.upkeep import ThreadUpkeep
from harness.runtimes.codex.placement import server_for
from harness.runtimes.codex.requests import tool_spec
from harness.runtimes.codex.router import Router
from harness.runtimes.codex.runner import Runner
from harness.runtimes.codex.server import Supervisor, Unavailable, Upkeep
from harness.runtimes.codex.settings import Settings
from harness.runtimes.codex.threads import StoredThreads
from harness.runtimes.codex.travel import items, traveller
from harness.runtimes.contract import Run
from harness.runtimes.setup import Conversation, Setup, check_permissions
from harness.runtimes.tools import Tool
from protocol.messages import MAX_INPUT_CHARS
from protocol.redaction import Redactor
from protocol.tasks import background

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

_SETTINGS = ("cwd", "model", "effort", "sandbox", "approval_policy", "instructions", "config")


class CodexRuntime:
    """Starts Codex, or with `url` connects to one that runs already, or to a list of them.

    A setting that is `None` is left to the user's own Codex configuration. `config` holds further
    keys of that configuration. With `guard`, no tool starts while a steer is waiting.
    With `strict`, a frame that breaks the binary's own schemas fails this and every later run.
    `on_notification` gets every notification as it arrives, and must not block.
    """

    max_input_chars = MAX_INPUT_CHARS
    has_goals = True
    has_background = True
    takes = frozenset({*_SETTINGS, "output_schema"})

    def __init__(
        self,
        *,
        binary: PathLike | None = None,
        home: PathLike | None = None,
        cwd: PathLike | None = None,
        model: str | None = None,
        sandbox: str | None = None,
        approval_policy: str | Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        guard: bool = False,
        strict: bool = False,
        record: "PathLike | Recorder | None" = None,
        replay: "PathLike | Player | None" = None,
        on_notification: Callable[[protocol.Notification], object] | None = None,
        request_timeout_s: float = 30,
        interrupt_timeout_s: float = 10,
        restart_wait_s: float = 120,
        reconnect_s: float = 60,
        probe_s: float = 15,
        idle_s: float = 600,
        background_s: float = 86_400,
    ) -> None:
        check_permissions(sandbox, approval_policy)
        if not (isinstance(background_s, int | float) and background_s > 0):
            raise ConfigError(f"background_s must be a number above 0, not {background_s!r}")
        if inspect.iscoroutinefunction(on_notification):
            raise ConfigError("on_notification must be a plain function: it is never awaited")
        if guard and replay:
            raise ConfigError("guard cannot be replayed: its hook talks outside the protocol")
        if guard and any("hooks" in key.split(".")[:2] for key in config or ()):
            raise ConfigError(
                "with guard, set hooks in Codex's own files: config would replace ours"
            )
        urls = listed_urls(url, has_cassette=bool(record or replay))
        folder = None
        if not url:
            folder = Path(cwd or "").expanduser().resolve()
        elif cwd:
            folder = Path(cwd)  # It is on the server's machine, so it cannot be resolved here.
        self._launchers = [
            Launcher(binary, home, folder, each, token, record, replay, strict) for each in urls
        ]
        self._guard = guard
        self._options: dict[str, Any] = {
            "cwd": None,
            "model": model,
            "sandbox": sandbox,
            "approvalPolicy": approval_policy,
        }
        if folder:
            self._options["cwd"] = str(folder)
        self.has_local_files = not url
        self.own_setup = Setup(
            cwd=self._options["cwd"], model=model, sandbox=sandbox, approval_policy=approval_policy
        )
        self._config = dict(config or {})
        self._on_notification = on_notification
        self._request_timeout_s = request_timeout_s
        self._interrupt_timeout_s = interrupt_timeout_s
        self._upkeep = Upkeep(probe_s, restart_wait_s, outage_s=0)
        self._idle_s: float | None = idle_s
        self._background_s = background_s
        # Upkeep happens at times that no replay could reproduce.
        if record or replay:
            self._idle_s = None
        if replay:
            self._upkeep = replace(self._upkeep, probe_s=None)
        elif url:
            self._upkeep = replace(self._upkeep, outage_s=reconnect_s)
        self._in_use = False
        self._openings: list[Opening] = []

    @property
    def restarts(self) -> int:
        """How often Codex has been started, or connected to, again."""
        return sum(opening.supervisor.restarts for opening in self._openings)

    async def request(self, method: str, params: Any = None) -> Any:
        """Call any method of the running app-server, such as `account/read`.

        Of several, it is the one that has the thread in `threadId`, or else the first.
        """
        opening = self._opened()[0]
        if isinstance(params, Mapping) and params.get("threadId"):
            opening = await server_for(self._opened(), "", params["threadId"])
        link = await opening.supervisor.link()
        return await link.client.request(method, params)

    async def run(self, run: Run) -> Ending:
        openings = self._opened()
        if len(openings) == 1:
            return await openings[0].run(run)
        try:
            found = await unless_stopped(run, lambda: server_for(openings, run.session, run.thread))
        except Unavailable as error:
            if run.kind in (RunKind.RECOVER, RunKind.STOP):
                return Ending(End.ABANDONED, str(error))
            return Ending(End.FAILED, str(error))
        if found is None:
            return Ending(End.INTERRUPTED)
        return await found.run(run)

    async def let_go(self, session: str) -> None:
        """End what the session has left running, and stop listening to its thread."""
        for opening in self._openings:
            await opening.let_go(session)

    async def fork_thread(
        self, source: Conversation, before: str | None, setup: Setup
    ) -> Conversation:
        if items.has_rollout(source.transcript):
            return await traveller.fork(source, before)
        return await (await self._holder(source.thread)).threads.fork(source, before, setup)

    async def check_thread(self, thread: str) -> None:
        opening = await self._holder(thread)
        await opening.threads.check(thread)
        opening.doubt([thread])

    async def delete_threads(self, threads: Sequence[str]) -> None:
        """One that has a copy is only archived, and is deleted with the last of its copies."""
        for thread in threads:
            opening = await self._holder(thread)
            opening.doubt([thread])
            await opening.threads.delete([thread])

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        if self._in_use:
            raise StartupError("this CodexRuntime is open already: give each Harness its own")
        self._in_use = True
        try:
            async with AsyncExitStack() as stack:
                failures: list[str] = []
                openings = [
                    await stack.enter_async_context(self._running(launcher, tools, failures))
                    for launcher in self._launchers
                ]
                if len(failures) == len(openings):
                    raise StartupError("; ".join(failures))
                self._openings = openings
                try:
                    yield
                finally:
                    self._openings = []
        finally:
            self._in_use = False

    @asynccontextmanager
    async def _running(
        self, launcher: Launcher, tools: Sequence[Tool], failures: list[str]
    ) -> AsyncIterator[Opening]:
        """One of several servers may be away at the start. It then adds to `failures`."""
        if self._guard and launcher.url:
            raise StartupError("the tool guard cannot be installed on a remote Codex")
        if launcher.local and launcher.cwd and not launcher.cwd.is_dir():
            raise StartupError(f"the working folder {launcher.cwd} does not exist")
        launcher.prepare()
        redactor = Redactor(os.environ, self._config, {"token": launcher.token})
        redact = redactor.redact
        owners, remote = Owners(), bool(launcher.url and not launcher.replay)
        router = Router(tools, self._guard, self._on_notification, redact, owners, shared=remote)
        threads = ThreadUpkeep(
            owners, router.deliver, self._idle_s, self._background_s, launcher.local, remote
        )
        options = ThreadOptions(self._options, self._config, [tool_spec(tool) for tool in tools])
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
            if self._guard:
                guard = await stack.enter_async_context(open_guard(router.must_skip))
            supervisor = Supervisor(
                lambda: self._connect(launcher, mark, router, guard, options, login),
                router.connected,
                launcher.is_final,
                redact,
                self._upkeep,
                threads,
            )
            local_folder = None
            if launcher.local:
                local_folder = launcher.cwd
            tasks = await stack.enter_async_context(background())
            try:
                failure = await tasks.start(supervisor.run, len(self._launchers) == 1)
            except protocol.CodexError as error:
                raise StartupError(redact(str(error))) from error
            if failure:
                failures.append(redact(str(failure)))
            timeout_s = self._interrupt_timeout_s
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
            if launcher.local and self._idle_s and descriptors.are_scarce():
                room = descriptors.Room(threads.release_oldest)
            stored = StoredThreads(supervisor, owners, settings, redactor)
            parts = supervisor, owners, runner, stored, router.usage, redactor, travel, room
            yield Opening(launcher.url, *parts, timeout_s)

    @asynccontextmanager
    async def _connect(
        self,
        launcher: Launcher,
        mark: str,
        router: Router,
        guard: Guard | None,
        options: ThreadOptions,
        login: Login,
    ) -> AsyncIterator[protocol.CodexClient]:
        args = provider_args(self._config) + descriptors.launch_args()
        if guard:
            args += guard.args
        async with protocol.connect(
            launcher.connection(args, {commands.MARK: mark}),
            on_notification=router.hear,
            on_request=router.answer,
            timeout_s=self._request_timeout_s,
        ) as client:
            if launcher.local:
                descriptors.raise_limit(client.connection.pid)
            login.connected(client)
            if guard and launcher.cwd:
                options.guard_config = await guard.trust(client, launcher.cwd)
            yield client

    async def _holder(self, thread: str | None) -> Opening:
        try:
            return await server_for(self._opened(), "", thread)
        except Unavailable as error:
            raise ConfigError(str(error)) from None

    def _opened(self) -> list[Opening]:
        if not self._openings:
            raise HarnessClosed("the runtime is not open")
        return self._openings


def _end_strays(travel: traveller.Traveller | None, mark: str) -> None:
    """Codex ends its commands as it exits, but not those that have detached themselves.

    This host's sessions now go to others, and such a command would work on beside their runs.
    """
    if travel and travel.has_run:
        commands.end_marked(mark)
