"""What an agent asks of a run: approvals, and calls of the host's tools.

These requests arrive on tasks that belong to the agent's connection, which outlives the run. So the
run keeps a list of them, and cancels those that are still open when it ends.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import anyio

from harness.events import ApprovalRequested
from harness.runtimes.contract import Decision, Run
from harness.runtimes.tools import Tool, ToolResult


class RunCalls:
    """The agent's open requests to one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: dict[anyio.CancelScope, anyio.Event] = {}
        self._ended = False

    @property
    def is_open(self) -> bool:
        return not (self._ended or self._run.stopping)

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        if self.is_open:
            with self._call():
                fault = await self._run.check_arguments(tool, arguments)
                if fault:
                    return ToolResult(fault, failed=True)
                if self.is_open:
                    return await self._run.invoke(tool, arguments)
        return ToolResult("The run was stopped.", failed=True)

    async def ask(self, request: ApprovalRequested) -> Decision:
        if self.is_open:
            with self._call():
                return await self._run.ask(request)
        return Decision("withdrawn")

    async def end(self) -> None:
        """Cancel the calls that are open, wait for them, and take no more."""
        self._ended = True
        for scope in self._open:
            scope.cancel()
        for done in list(self._open.values()):
            await done.wait()

    @contextmanager
    def _call(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._open[scope] = anyio.Event()
            try:
                yield
            finally:
                self._open.pop(scope).set()


class ToolCommand(NamedTuple):
    """The command that starts the MCP server with the host's tools."""

    name: str
    command: str
    args: list[str]
    env: dict[str, str]
    timeout_s: float


class HostTools:
    """The tools offered to one process. A call is made as the session's current run."""

    def __init__(self, tools: Sequence[Tool], current: Callable[[], RunCalls | None]) -> None:
        self.by_name = {tool.name: tool for tool in tools}
        self.current = current

    @property
    def are_awaited(self) -> bool:
        """False once the run is ending, when the agent may or may not still take a result."""
        calls = self.current()
        return calls is not None and calls.is_open

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if name not in self.by_name:
            return ToolResult(f"There is no tool {name}.", failed=True)
        calls = self.current()
        if calls is None:
            return ToolResult("Not run: no run is going.", failed=True)
        return await calls.invoke(self.by_name[name], arguments)
