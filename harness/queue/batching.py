"""Which waiting messages travel together, and how many of them fit."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from msgspec.structs import astuple

from harness.queue import prompt
from harness.queue.entry import Entry
from harness.queue.message import Kind, image_chars
from harness.queue.model import Part
from harness.queue.settings import Mode
from harness.queue.transitions import Stage

MAX_BATCH_IMAGE_CHARS = 32 * 1024 * 1024
"""Of data URLs in one delivery. Codex echoes them, and the echo must fit in a frame."""

_MERGING = (Mode.STEER, Mode.STEER_BACKLOG)


class Batch(NamedTuple):
    entries: list[Entry]
    parts: tuple[Part, ...]


def _merges(entry: Entry) -> bool:
    return entry.mode in _MERGING and entry.stage is not Stage.SUSPECT


def _collects(entry: Entry) -> bool:
    return entry.mode is Mode.COLLECT and entry.stage is not Stage.SUSPECT


def steer_candidates(steers: Iterable[Entry]) -> Iterator[Entry]:
    """The first steer, and all that follow until one that must go by itself."""
    rest = iter(steers)
    first = next(rest)
    yield first
    for entry in rest:
        if not (_merges(first) and _merges(entry)):
            return
        yield entry


def run_candidates(waiting: Iterable[Entry]) -> Iterator[Entry]:
    """The first message, and those of its route and role that may join it and keep their order."""
    rest = iter(waiting)
    first = next(rest)
    yield first
    if _collects(first):
        joins = _collects
    elif _merges(first):
        joins = _merges
    else:
        return
    for entry in rest:
        if first.mode.steers and not entry.mode.steers:
            continue  # A steer passes whatever waits for a later run.
        if entry.runs_alone:
            return
        if entry.message.route != first.message.route or entry.role != first.role:
            continue
        if not joins(entry) or entry.message.lane != first.message.lane:
            return
        yield entry


def pack(candidates: Iterable[Entry], summary: Entry | None, room: int, max_chars: int) -> Batch:
    """Take candidates in order while they fit: at most `room`, in `max_chars`.

    The summary leads, and subagent results close the batch as one part. Whatever comes first is
    always taken, so the queue moves. What must travel alone does so without the summary, too.
    """
    rest = iter(candidates)
    first = next(rest, None)
    if first:
        rest = chain([first], rest)
        if first.stage is Stage.SUSPECT or first.runs_alone:
            summary = None

    entries: list[Entry] = []
    parts: list[Part] = []
    chars = url_chars = 0
    if summary and summary.overflow:
        entries.append(summary)
        parts.append(prompt.summary_part(summary.overflow))
        chars = len(parts[0].text)

    results = []
    for entry in rest:
        if entry.kind is Kind.RESULT:
            results.append(entry)
            continue
        part = _part(entry)
        chars += len(part.text)
        url_chars += image_chars(part.images)
        if entries and (room == 0 or chars > max_chars or url_chars > MAX_BATCH_IMAGE_CHARS):
            break
        entries.append(entry)
        parts.append(part)
        room -= 1

    sections: list[str] = []
    left = min(prompt.MAX_MERGED_CHARS, max_chars - chars) - len(prompt.RESULTS_HEADER)
    for entry in sorted(results, key=_result_order)[:room]:
        section = prompt.result_section(entry.message)
        left -= len(section) + 2
        if entries and left < 0:
            break
        entries.append(entry)
        sections.append(section)
    if sections:
        parts.append(prompt.results_part(sections))
    return Batch(entries, tuple(parts))


def _part(entry: Entry) -> Part:
    if entry.runs_alone:
        return Part(entry.message.text)
    return prompt.chat_part(entry.message)


def _result_order(entry: Entry) -> tuple[object, ...]:
    assert entry.message.result
    return astuple(entry.message.result)
