"""Where a session's processes come from. `recording` and `replaying` put a cassette in between."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TypeAlias

from harness.runtimes.child.calls import HostTools
from harness.runtimes.child.link import Launch, ToolCommand
from protocol.transports.base import Opener


class Source:
    """Starts the agent's program."""

    def offer(
        self, tools: HostTools, scratch: Path
    ) -> AbstractAsyncContextManager[ToolCommand | None]:
        if not tools.by_name:
            return nullcontext()
        from harness.runtimes.child.tool_server import serve_tools

        return serve_tools(tools, scratch)

    def process(self, spawn: Opener, launch: Launch, tools: HostTools) -> Opener:
        return spawn

    async def has_file(self, path: str) -> bool:
        return os.path.isabs(path) and os.path.isfile(path)


Sources: TypeAlias = Callable[[str | None], Source]
"""By session. `None` is for the process that only shows that the agent starts."""
