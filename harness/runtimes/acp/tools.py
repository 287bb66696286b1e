"""An ACP tool call, which is told in patches, as events and as a request for approval."""

import difflib
import json
from typing import Any, Literal

from msgspec import structs

from harness.events import ApprovalRequested, ToolEnded, ToolStarted, ToolStatus
from harness.runtimes.acp.messages import Update, dig, text_at

_MAX_OUTPUT_CHARS = 4000
_EDITS = ("edit", "delete", "move")


class ToolCall:
    def __init__(self) -> None:
        self.known = Update()
        self.announced = False
        self.declined = False
        self._printed = ""

    def patch(self, update: Update) -> None:
        given = {key: value for key, value in structs.asdict(update).items() if value is not None}
        self.known = structs.replace(self.known, **given)
        if len(self._printed) < _MAX_OUTPUT_CHARS:
            self._printed += text_at(update.meta, "terminal_output_delta", "data")

    def started(self) -> ToolStarted:
        self.announced = True
        return ToolStarted(call=self.known.tool_call_id, name=self._name, detail=self._detail)

    def ended(self, *, stopping: bool) -> ToolEnded:
        status: ToolStatus = "failed"
        if self.declined:
            status = "declined"
        elif stopping and self.known.kind == "execute":
            status = "cancelled"  # OpenCode calls a command that it has killed completed.
        elif self.known.status == "completed":
            status = "completed"
        elif stopping:
            status = "cancelled"
        changed: tuple[str, ...] = ()
        if status == "completed" and self.known.kind in _EDITS:
            changed = self._paths
        return ToolEnded(
            call=self.known.tool_call_id,
            name=self._name,
            status=status,
            detail=self._detail,
            output=self._output,
            changed_files=changed,
        )

    def request(self) -> ApprovalRequested:
        known = self.known
        kind: Literal["command", "file_change", "permissions"] = "permissions"
        detail = _as_json(known.raw_input)
        if known.kind == "execute":
            kind, detail = "command", self._detail
        elif known.kind in _EDITS:
            diffs = [_diff(block) for block in known.blocks if block.get("type") == "diff"]
            kind, detail = "file_change", "".join(diffs) or detail
        return ApprovalRequested(kind=kind, summary=known.title or self._name, detail=detail)

    @property
    def images(self) -> list[Any]:
        """Those that it made. One that it only looked at is nothing to post."""
        if self.known.kind == "read":
            return []
        blocks = [block.get("content") for block in self.known.blocks]
        return [block for block in blocks if dig(block, "type") == "image"]

    @property
    def _name(self) -> str:
        known = self.known
        if known.name is None and known.kind in (None, "other"):
            return known.title or "tool"
        return known.name or known.kind or "tool"

    @property
    def _paths(self) -> tuple[str, ...]:
        paths = [location.path for location in self.known.locations or ()]
        paths += [text_at(block, "path") for block in self.known.blocks]
        return tuple(dict.fromkeys(filter(None, paths)))

    @property
    def _detail(self) -> str:
        known = self.known
        if known.kind == "execute" and text_at(known.raw_input, "command"):
            return text_at(known.raw_input, "command")
        if known.kind in (*_EDITS, "read") and self._paths:
            return ", ".join(self._paths)
        return _as_json(known.raw_input) or known.title or ""

    @property
    def _output(self) -> str:
        texts = [text_at(block, "content", "text") for block in self.known.blocks]
        return self._printed or "\n".join(filter(None, texts)) or _as_json(self.known.raw_output)


def _as_json(value: object) -> str:
    if not value:
        return ""
    return text_at(value) or json.dumps(value, ensure_ascii=False)


def _diff(block: dict[str, Any]) -> str:
    old, new = (text_at(block, key).splitlines() for key in ("oldText", "newText"))
    path = text_at(block, "path")
    return "\n".join(difflib.unified_diff(old, new, path, path, lineterm="")) + "\n"
