"""`CodexRuntime`: many sessions' runs on one supervised app-server."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import protocol
from harness.errors import ConfigError, HarnessClosed, StartupError
from harness.queue.model import Ending
from harness.runtimes.codex.arguments import Arguments
from harness.runtimes.codex.launch import Launcher, PathLike, listed_urls
from harness.runtimes.contract import Run
from harness.runtimes.setup import Setup, check_permissions
from harness.runtimes.streaming import Fork, Snapshot, StreamsForks
from harness.runtimes.tools import Tool
from protocol.messages import MAX_INPUT_CHARS

if TYPE_CHECKING:
    from harness.runtimes.codex.servers import Servers
    from protocol.cassettes import Player, Recorder

_SETTINGS = ("cwd", "model", "effort", "sandbox", "approval_policy", "instructions", "config")


class CodexRuntime(StreamsForks):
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
        """Call any method of the running app-server, such as `account/read`.

        Of several, it is the one that has the thread in `threadId`, or else the first.
        """
        return await self._opened().request(method, params)

    async def run(self, run: Run) -> Ending:
        return await self._opened().run(run)

    async def let_go(self, session: str) -> None:
        """End what the session has left running, and stop listening to its thread."""
        if self._servers:
            await self._servers.let_go(session)

    async def stream_fork(
        self, thread: str | None, source: Snapshot, before: str | None, setup: Setup
    ) -> Fork:
        return await self._opened().stream_fork(thread, source, before, setup)

    async def check_thread(self, thread: str) -> None:
        await self._opened().check_thread(thread)

    async def delete_threads(self, threads: Sequence[str]) -> None:
        """With their subagents and reviews. What a fork reads of one is kept for that fork."""
        await self._opened().delete_threads(threads)

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        # Only here, so that a program on another runtime never loads what works Codex.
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
