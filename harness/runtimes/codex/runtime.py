"""`CodexRuntime`: many sessions' runs on one supervised app-server."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import protocol
from harness.errors import ConfigError, HarnessClosed, StartupError
from harness.queue.model import Ending
from harness.runtimes.codex.guard import Guard, open_guard
from harness.runtimes.codex.launch import Launcher, PathLike, provider_args
from harness.runtimes.codex.loading import ThreadLoader
from harness.runtimes.codex.login import Login
from harness.runtimes.codex.options import ThreadOptions
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.upkeep import ThreadUpkeep
from harness.runtimes.codex.requests import tool_spec
from harness.runtimes.codex.router import Router
from harness.runtimes.codex.runner import Runner
from harness.runtimes.codex.server import Supervisor, Upkeep
from harness.runtimes.codex.settings import Settings
from harness.runtimes.codex.threads import StoredThreads
from harness.runtimes.contract import Run
from harness.runtimes.setup import Conversation, Setup, check_permissions
from harness.runtimes.tools import Tool
from protocol.messages import MAX_INPUT_CHARS
from protocol.redaction import Redactor
from protocol.tasks import background

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

_SETTINGS = ("cwd", "model", "effort", "sandbox", "approval_policy", "instructions", "config")


class _Opening(NamedTuple):
    runner: Runner
    threads: StoredThreads
    redactor: Redactor


class CodexRuntime:
    """Starts Codex, or with `url` connects to one that runs already.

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
        url: str | None = None,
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
        folder = None
        if not url:
            folder = Path(cwd or "").expanduser().resolve()
        elif cwd:
            folder = Path(cwd)  # It is on the server's machine, so it cannot be resolved here.
        self._launcher = Launcher(binary, home, folder, url, token, record, replay, strict)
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
        self._opening: _Opening | None = None

    @property
    def restarts(self) -> int:
        """How often Codex has been started, or connected to, again."""
        if self._opening is None:
            return 0
        return self._opening.runner.supervisor.restarts

    async def request(self, method: str, params: Any = None) -> Any:
        """Call any method of the running app-server, such as `account/read`."""
        link = await self._opened().runner.supervisor.link()
        return await link.client.request(method, params)

    async def run(self, run: Run) -> Ending:
        opening = self._opened()
        if run.setup.config:
            opening.redactor.learn(run.setup.config)
        return await opening.runner.run(run)

    async def fork_thread(
        self, source: Conversation, before: str | None, setup: Setup
    ) -> Conversation:
        return await self._opened().threads.fork(source, before, setup)

    async def check_thread(self, thread: str) -> None:
        await self._opened().threads.check(thread)

    async def delete_threads(self, threads: Sequence[str]) -> None:
        """One that has a copy is only archived, and is deleted with the last of its copies."""
        await self._opened().threads.delete(threads)

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        if self._in_use:
            raise StartupError("this CodexRuntime is open already: give each Harness its own")
        self._in_use = True
        try:
            async with self._running(tools) as self._opening:
                try:
                    yield
                finally:
                    self._opening = None
        finally:
            self._in_use = False

    @asynccontextmanager
    async def _running(self, tools: Sequence[Tool]) -> AsyncIterator[_Opening]:
        launcher = self._launcher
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
            options, launcher.config(), router.usage, can_ask=launcher.starts_spare_threads
        )
        login = Login(local=launcher.local, recorded=bool(launcher.record))
        async with launcher.playing(), AsyncExitStack() as stack:
            guard = None
            if self._guard:
                guard = await stack.enter_async_context(open_guard(router.must_skip))
            supervisor = Supervisor(
                lambda: self._connect(router, guard, options, login),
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
                await tasks.start(supervisor.run)
            except protocol.CodexError as error:
                raise StartupError(redact(str(error))) from error
            timeout_s = self._interrupt_timeout_s
            loader = ThreadLoader(supervisor, owners, settings, login, timeout_s, remote=remote)
            runner = Runner(
                supervisor, router.turns, owners, loader, local_folder, timeout_s, redact
            )
            yield _Opening(runner, StoredThreads(supervisor, owners, settings, redactor), redactor)

    @asynccontextmanager
    async def _connect(
        self, router: Router, guard: Guard | None, options: ThreadOptions, login: Login
    ) -> AsyncIterator[protocol.CodexClient]:
        args = provider_args(self._config)
        if guard:
            args += guard.args
        async with protocol.connect(
            self._launcher.connection(args),
            on_notification=router.hear,
            on_request=router.answer,
            timeout_s=self._request_timeout_s,
        ) as client:
            login.connected(client)
            if guard and self._launcher.cwd:
                options.guard_config = await guard.trust(client, self._launcher.cwd)
            yield client

    def _opened(self) -> _Opening:
        if self._opening is None:
            raise HarnessClosed("the runtime is not open")
        return self._opening
