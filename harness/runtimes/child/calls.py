"""What an agent asks of a run, from tasks that belong to its connection: tools and approvals."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from harness.events import ApprovalRequested
from harness.runtimes.contract import Decision, Run
from harness.runtimes.tools import Tool, ToolResult


class RunCalls:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: dict[anyio.CancelScope, anyio.Event] = {}
        self._ended = False

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        if not (self._ended or self._run.stopping):
            with self._call():
                return await self._run.invoke(tool, arguments)
        return ToolResult("The run was stopped.", failed=True)

    async def ask(self, request: ApprovalRequested) -> Decision:
        if not (self._ended or self._run.stopping):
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
