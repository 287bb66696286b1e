"""What the tools of one run have done, for its end event and for the report of a stop."""

import time
from pathlib import Path

import anyio

from harness.events import ToolEnded, ToolStarted
from harness.queue.text import clip
from harness.workspaces.changes import MAX_FILES, changed_since

_MAX_OUTPUT_CHARS = 4000
_MAX_FINISHED = 200


class ToolActivity:
    def __init__(self) -> None:
        self.open: dict[str, ToolStarted] = {}
        self.finished: list[str] = []
        self.edited_files: dict[str, None] = {}
        """Those that the runtime has reported, in order."""
        self._watched: tuple[Path, float] | None = None

    def watch(self, folder: Path) -> None:
        self._watched = folder, time.time()

    def started(self, event: ToolStarted) -> None:
        self.open[event.call] = event

    def ended(self, event: ToolEnded) -> None:
        self.open.pop(event.call, None)
        event.output = event.output[:_MAX_OUTPUT_CHARS]
        if event.status in ("completed", "failed") and len(self.finished) < _MAX_FINISHED:
            self.finished.append(describe_tool(event))
        if len(self.edited_files) < MAX_FILES:
            self.edited_files |= dict.fromkeys(event.changed_files)

    def cancellations(self) -> list[ToolEnded]:
        """An end for each tool that is still open."""
        return [
            ToolEnded(call=tool.call, name=tool.name, detail=tool.detail, status="cancelled")
            for tool in self.open.values()
        ]

    async def changed_files(self) -> tuple[str, ...]:
        found = []
        if self._watched:
            found = await anyio.to_thread.run_sync(changed_since, *self._watched)
        return tuple(dict.fromkeys([*self.edited_files, *sorted(found)]))


def describe_tool(tool: ToolStarted | ToolEnded) -> str:
    if not tool.detail:
        return clip(tool.name, 200)
    return clip(f"{tool.name}: {tool.detail}", 200)
