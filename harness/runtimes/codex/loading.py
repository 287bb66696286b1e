"""Waits for a thread to start, resume or fork, which a required MCP server can hold up.

Codex answers only once each required server has started, and says nothing meanwhile. To ask again
would only start those servers once more. So when a load is slow we look for such servers, tell the
chat, and give them the time that their configuration allows.

A stop ends that wait, unless the run is recovering a turn or copying its thread.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from harness.events import Notice
from harness.runtimes.codex.config import config_of_thread
from harness.runtimes.codex.supervisor import Link, Unavailable
from harness.runtimes.contract import Run
from protocol import CodexError, RequestTimeout, RpcError
from protocol.connection import off_record
from protocol.tasks import Signal, background

_SLOW_AFTER_S = 5
_MCP_STARTUP_S = 30
"""For a server whose configuration names no time."""
_MCP_TRIES = 2
"""Codex 0.177 starts a server once more if it has run out of time."""
_PATH_VANISHED = "error building bubblewrap command: No such file"
"""Codex reads AGENTS.md in a sandbox, which fails if a path goes away while it is being set up."""
_SANDBOX_RETRIES = 4

T = TypeVar("T")


class LoadStopped(Exception):
    """The run was stopped while it waited for an MCP server."""


class Loader:
    def __init__(self, timeout_s: float) -> None:
        """`timeout_s` is the deadline of any other request."""
        self._timeout_s = timeout_s
        self._abandoned: dict[str, _Load] = {}
        """By thread, the resumes that a stop has given up on."""

    async def request(
        self, link: Link, method: str, params: dict[str, Any], run: Run | None, *, can_stop: bool
    ) -> Any:
        """Return Codex's reply. With `can_stop`, a stop of `run` raises `LoadStopped`."""
        if link.tasks is None:
            raise await link.connection.wait_closed()
        load = _Load(link, method, params)
        # The task belongs to the connection, since it may have to outlive the run.
        link.tasks.start_soon(load.carry_out, self._timeout_s)
        try:
            await load.wait(run, can_stop=can_stop)
        except LoadStopped:
            load.is_wanted = False
            self._abandoned = {id: it for id, it in self._abandoned.items() if not it.is_over}
            if "threadId" in params:
                self._abandoned[params["threadId"]] = load
            raise
        if load.error:
            raise load.error
        if load.reply is None:
            raise await link.connection.wait_closed()
        return load.reply

    async def finish_abandoned(self, run: Run) -> None:
        """Such a resume ends by unsubscribing, which must not hit the next one of its thread."""
        if load := self._abandoned.get(run.thread or ""):
            await load.wait(run, can_stop=True)


class _Load:
    def __init__(self, link: Link, method: str, params: dict[str, Any]) -> None:
        self.reply: Any = None
        self.error: CodexError | None = None
        self.is_wanted = True
        self.is_over = False
        self._client = link.client
        self._method = method
        self._params = params
        self._slow_servers = ""
        self._changed = Signal()

    async def wait(self, run: Run | None, *, can_stop: bool) -> None:
        await self._changed.until(lambda: self.is_over or self._slow_servers)
        if run and not self.is_over:
            text = f"Waiting for the MCP server {self._slow_servers} to start."
            run.emit(Notice(code="mcp_starting", text=text))
            if can_stop:
                await unless_stopped(run, lambda: self._changed.until(lambda: self.is_over))
                if not self.is_over:
                    raise LoadStopped
        await self._changed.until(lambda: self.is_over)

    async def carry_out(self, timeout_s: float) -> None:
        try:
            self.reply = await self._ask_with_retries(timeout_s)
            if not self.is_wanted:
                thread = self.reply.get("thread", {}).get("id")
                await self._client.request("thread/unsubscribe", {"threadId": thread})
        except CodexError as error:
            self.error = error
        finally:
            self.is_over = True
            self._changed.notify()

    async def _ask_with_retries(self, timeout_s: float) -> Any:
        for _ in range(_SANDBOX_RETRIES):
            try:
                return await self._ask(timeout_s)
            except RpcError as error:
                if _PATH_VANISHED not in error.message:
                    raise
        return await self._ask(timeout_s)

    async def _ask(self, timeout_s: float) -> Any:
        with anyio.move_on_after(timeout_s) as scope:
            async with background() as tasks:
                tasks.start_soon(self._allow_for_servers, scope, min(_SLOW_AFTER_S, timeout_s / 2))
                return await self._client.request(self._method, self._params, timeout_s=math.inf)
        if self._slow_servers:
            raise Unavailable(f"the MCP server {self._slow_servers} did not start in time")
        raise RequestTimeout(f"Codex did not answer {self._method} in {timeout_s:g} s")

    async def _allow_for_servers(self, scope: anyio.CancelScope, after_s: float) -> None:
        await anyio.sleep(after_s)
        # If this fails, the load itself fails or runs out of time.
        with off_record(), suppress(CodexError):
            config = await config_of_thread(self._client, self._params)
            required = {
                name: server.get("startup_timeout_sec") or _MCP_STARTUP_S
                for name, server in (config.get("mcp_servers") or {}).items()
                if server.get("required") and server.get("enabled", True)
            }
            if required:
                scope.deadline += _MCP_TRIES * max(required.values())
                self._slow_servers = ", ".join(required)
                self._changed.notify()


async def unless_stopped(run: Run, wait: Callable[[], Awaitable[T]]) -> T | None:
    """Return `None` if the run is stopped first."""
    async with background() as tasks:

        async def give_up() -> None:
            await run.wait_stopping()
            tasks.cancel_scope.cancel()

        tasks.start_soon(give_up)
        return await wait()
    return None
