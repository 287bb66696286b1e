"""Turns an ACP tool call, which arrives as a series of patches, into events and approvals."""

import difflib
import json
import operator
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, Literal

from msgspec import structs

from harness.events import ApprovalRequested, ToolEnded, ToolStarted, ToolStatus
from harness.queue.text import MAX_OUTPUT_CHARS
from harness.runtimes.acp.messages import Update, dig, text_at

_MAX_OUTPUT_CHARS = 4000
_CONTEXT_LINES = 3
_DIFF_STEPS = 60_000
"""For all the files of one request. A step compares two lines."""
_MAX_DIFF_LINES = 300_000
_BLOCK_CHARS = 32 * 1024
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

    @property
    def is_running_command(self) -> bool:
        is_command = self.known.kind == "execute"
        return is_command and self.known.status == "in_progress" and not self.declined

    def left_running(self) -> ToolEnded:
        return structs.replace(self.ended(stopping=False), status="left_running")

    def request(self) -> ApprovalRequested:
        known = self.known
        kind: Literal["command", "file_change", "permissions"] = "permissions"
        detail = _as_json(known.raw_input)
        if known.kind == "execute":
            kind, detail = "command", self._detail
        elif known.kind in _EDITS:
            edits = [block for block in known.blocks if block.get("type") == "diff"]
            diffs = [_diff(block, _DIFF_STEPS // len(edits)) for block in edits]
            kind, detail = "file_change", "".join(diffs) or detail
        return ApprovalRequested(kind=kind, summary=known.title or self._name, detail=detail)

    @property
    def images(self) -> list[Any]:
        """The images that the tool made. One that it only read is not for the chat."""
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


class _BoundedMatcher(difflib.SequenceMatcher[str]):
    """Matching takes cubic time at worst. What is left once the steps are spent shows as replaced.

    That is still a true diff, though not the shortest.
    """

    b2j: dict[str, list[int]]

    def __init__(self, old: list[str], new: list[str], steps: int) -> None:
        self._old = old
        self._steps = steps
        super().__init__(None, old, new)

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if self._steps > 0:
            self._steps -= sum(1 + len(self.b2j.get(line, ())) for line in self._old[alo:ahi])
        if self._steps <= 0:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _diff(block: dict[str, Any], steps: int) -> str:
    """A unified diff, in a time that `steps` bounds."""
    path = text_at(block, "path")
    header = f"--- {path}\n+++ {path}\n"
    skipped, *texts = _without_equal_ends(text_at(block, "oldText"), text_at(block, "newText"))
    if _are_too_large(texts):
        sizes = f"{len(texts[0]):,} characters are replaced by {len(texts[1]):,}"
        return f"{header}[Too large to show: {sizes}.]\n"
    old, new = (text.splitlines() for text in texts)
    if old == new:
        return "\n"
    # The steps are not spent on the lines that both begin and end with.
    head = max(0, _count_equal(old, new) - _CONTEXT_LINES)
    old, new, skipped = old[head:], new[head:], skipped + head
    tail = max(0, _count_equal(old[::-1], new[::-1]) - 2 * _CONTEXT_LINES)
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    hunks: Iterable[Sequence[tuple[str, int, int, int, int]]]
    if len(old) + len(new) > steps:
        hunks = [[("replace", 0, len(old), 0, len(new))]]
    else:
        hunks = _BoundedMatcher(old, new, steps).get_grouped_opcodes(_CONTEXT_LINES)
    parts = [header]
    for hunk in hunks:
        first, last = hunk[0], hunk[-1]
        before = _span(skipped + first[1], skipped + last[2])
        after = _span(skipped + first[3], skipped + last[4])
        parts.append(f"@@ -{before} +{after} @@\n")
        for kind, old_start, old_end, new_start, new_end in hunk:
            if kind == "equal":
                parts.append(_marked(" ", old[old_start:old_end]))
            else:
                parts.append(_marked("-", old[old_start:old_end]))
                parts.append(_marked("+", new[new_start:new_end]))
    return "".join(parts)


def _without_equal_ends(old: str, new: str) -> tuple[int, str, str]:
    """Drops most of what both begin and end with, and gives the lines dropped from the start.

    An agent sends the whole file twice, and splitting a long one into lines would be slow.
    """
    start = end = 0
    room = min(len(old), len(new)) - _BLOCK_CHARS
    while start < room and old.startswith(new[start : start + _BLOCK_CHARS], start):
        start += _BLOCK_CHARS
    while start + end < room and old.endswith(
        new[len(new) - end - _BLOCK_CHARS : len(new) - end], 0, len(old) - end
    ):
        end += _BLOCK_CHARS
    # Both cuts move outwards, to keep whole lines and the context.
    for _ in range(_CONTEXT_LINES + 1):
        start = max(0, old.rfind("\n", 0, start))
        end = len(old) - (old.find("\n", len(old) - end) + 1 or len(old))
    if start:
        start += len("\n")
    return old.count("\n", 0, start), old[start : len(old) - end], new[start : len(new) - end]


def _are_too_large(texts: list[str]) -> bool:
    if sum(map(len, texts)) > MAX_OUTPUT_CHARS:
        return True
    return sum(text.count("\n") for text in texts) > _MAX_DIFF_LINES


def _count_equal(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, old, new)))


def _span(start: int, end: int) -> str:
    if end - start == 1:
        return str(end)
    return f"{min(start + 1, end)},{end - start}"


def _marked(mark: str, lines: list[str]) -> str:
    if not lines:
        return ""
    return mark + f"\n{mark}".join(lines) + "\n"
