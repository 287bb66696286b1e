"""`CodexRuntime`: many sessions' runs on one supervised app-server."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import protocol
from harness.errors import ConfigError, HarnessClosed, StartupError
from harness.queue.model import Ending
from harness.runtimes.codex.launch import Arguments, Launcher, PathLike, listed_urls
from harness.runtimes.contract import Run
from harness.runtimes.setup import Model, Setup, check_permissions
from harness.runtimes.streaming import Fork, Snapshot, StreamsForks
from harness.runtimes.tools import Tool
from protocol.messages import MAX_INPUT_CHARS
from protocol.redaction import keep_from_agents

if TYPE_CHECKING:
    from harness.runtimes.codex.servers import Servers
    from protocol.cassettes import Player, Recorder

_SETTINGS = ("cwd", "model", "effort", "sandbox", "approval_policy", "instructions", "config")


class CodexRuntime(StreamsForks):
    """Runs sessions on `codex app-server`: a child process, or servers that run already.

    A setting that is `None` is left to the user's own Codex configuration.

    Args:
        binary: The `codex` executable. By default, the bundled one or the one on `PATH`.
        home: Codex's home folder, with its login and configuration.
        cwd: The folder that the agent works in. With `url`, a path on the server.
        model: The model's name.
        sandbox: `read-only`, `workspace-write` or `danger-full-access`.
        approval_policy: `untrusted`, `on-request`, `never`, or Codex's table form.
        config: Further keys of Codex's configuration.
        url: A server that runs already, or a list of them, in place of a child.
        token: The bearer token for `url`.
        guard: Start no tool while a steer is waiting.
        strict: Fail this and every later run if a frame breaks the binary's own schemas.
        record: Write a cassette to this path, or through this `Recorder`.
        replay: Play this cassette, or this `Player`, in place of Codex.
        on_notification: Gets every notification as it arrives, and must not block.
        request_timeout_s: How long Codex gets to answer one request.
        interrupt_timeout_s: How long a turn gets to end after an interrupt.
        restart_wait_s: How long other runs get to finish when Codex must be restarted.
        reconnect_s: How long to keep trying to reach a remote server.
        probe_s: How often to check that the server still answers.
        idle_s: How long a thread stays loaded after its last run.
        background_s: The same, for a thread that has left commands running.
    """

    max_input_chars = MAX_INPUT_CHARS
    provider_name = "openai"
    has_goals = True
    can_take_out = True
    has_background = True
    takes = frozenset({*_SETTINGS, "limits", "output_schema", "plan"})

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
        options: dict[str, Any] = {
            "cwd": None,
            "model": model,
            "sandbox": sandbox,
            "approvalPolicy": approval_policy,
        }
        if folder:
            options["cwd"] = str(folder)
        self.has_local_files = not url
        self.own_setup = Setup(
            cwd=options["cwd"], model=model, sandbox=sandbox, approval_policy=approval_policy
        )
        self.private_paths: tuple[str, ...] = ()
        if not (url or replay):
            codex_home = home or os.environ.get("CODEX_HOME") or "~/.codex"
            self.private_paths = (os.path.realpath(os.path.expanduser(codex_home)),)
        keep_from_agents(token)
        release_after_s: float | None = idle_s
        if record or replay:
            release_after_s = None  # It would happen at times that no replay could reproduce.
        self._given = Arguments(
            launchers=[
                Launcher(binary, home, folder, each, token, record, replay, strict) for each in urls
            ],
            thread_options=options,
            config=dict(config or {}),
            guard=guard,
            on_notification=on_notification,
            request_timeout_s=request_timeout_s,
            interrupt_timeout_s=interrupt_timeout_s,
            restart_wait_s=restart_wait_s,
            reconnect_s=reconnect_s,
            probe_s=probe_s,
            idle_s=release_after_s,
            background_s=background_s,
        )
        self._in_use = False
        self._servers: Servers | None = None

    @property
    def restarts(self) -> int:
        """How often Codex has been started, or connected to, again."""
        if self._servers is None:
            return 0
        return self._servers.restarts

    async def request(self, method: str, params: Any = None) -> Any:
        """Call any `method` of the app-server with `params`, and return its result as JSON values.

        Of several servers, it goes to the one that has the thread in `threadId`, or else the first.
        """
        return await self._opened().request(method, params)

    async def run(self, run: Run) -> Ending:
        """Carry out one `run` for the harness, and return how it ended."""
        return await self._opened().run(run)

    async def check_limits(self) -> None:
        """Raise `ConfigError` if Codex's sandbox does not work on its machine."""
        await self._opened().check_limits()

    async def list_models(self, setup: Setup) -> Sequence[Model]:
        """Return Codex's catalogue, or nothing if that is not of the provider in `setup`."""
        return await self._opened().list_models(setup)

    async def let_go(self, session: str) -> None:
        """End what `session` has left running, and stop listening to its thread."""
        if self._servers:
            await self._servers.let_go(session)

    async def stream_fork(
        self, thread: str | None, source: Snapshot, before: str | None, setup: Setup
    ) -> Fork:
        """Copy `thread` and its records in `source`, up to the mark `before`, under `setup`."""
        return await self._opened().stream_fork(thread, source, before, setup)

    async def check_thread(self, thread: str) -> None:
        """Raise `ConfigError` unless a session could go on in `thread`."""
        await self._opened().check_thread(thread)

    async def delete_threads(self, threads: Sequence[str]) -> None:
        """Delete `threads` with their subagents and reviews, but for what a fork reads of one."""
        await self._opened().delete_threads(threads)

    async def forks_begun_at(self, threads: Sequence[str], moment: float) -> Sequence[str]:
        """Return the copies of `threads` that were made just after the Unix time `moment`."""
        return await self._opened().forks_begun_at(threads, moment)

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        """Start or reach Codex for the length of the block, and offer it the host's `tools`."""
        # Only here, so that a program on another runtime does not import the rest of this package.
        from harness.runtimes.codex.servers import open_servers

        if self._in_use:
            raise StartupError("this CodexRuntime is open already: give each Harness its own")
        self._in_use = True
        try:
            async with open_servers(self._given, tools) as self._servers:
                try:
                    yield
                finally:
                    self._servers = None
        finally:
            self._in_use = False

    def _opened(self) -> "Servers":
        if self._servers is None:
            raise HarnessClosed("the runtime is not open")
        return self._servers
