"""A cassette taken apart by thread, since only the frames of one thread have a fixed order.

A subagent's frames count as those of the thread that it descends from.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from protocol.cassettes.format import Cassette, Entry
from protocol.cassettes.frames import REPEATED, Frame, dig, is_request, text_at, thread_of


@dataclass(eq=False)
class Step:
    """One entry of a cassette, with its place among the others."""

    line: int
    entry: Entry
    pause_ms: int
    """For a client frame, the time since the one before; for the rest, since any entry."""
    request: "Step | None" = None
    """What this frame answers."""
    reply: "Step | None" = field(default=None, repr=False)
    since: int = 0
    """The line of the last client frame before it in its thread, or 0."""
    subagent: int = 0
    """Which of its thread's subagents it is about, counting from 1."""

    @property
    def frame(self) -> Frame:
        return self.entry.frame

    @property
    def from_client(self) -> bool:
        return self.entry.client is not None

    @property
    def method(self) -> str:
        """For a reply, this is the method of its request."""
        return str((self.request or self).frame.get("method", ""))


RecordedThread = list[Step]


def steps_by_thread(cassette: Cassette, roots: dict[str, str]) -> dict[str | int, RecordedThread]:
    """By the thread's id. A frame of no thread stands alone with its reply, by its line."""
    steps = steps_of(cassette)
    started = {
        step.request: text_at(step.frame, "result", "thread", "id")
        for step in steps
        if step.request and step.method == "thread/start"
    }
    threads: dict[str | int, RecordedThread] = defaultdict(list)
    last_sent: dict[tuple[int, str | None], str] = {}
    repeats = set()
    subagents: dict[str, list[str]] = defaultdict(list)
    for subagent, root in roots.items():
        subagents[root].append(subagent)
    for step in steps:
        first = step.request or step
        if step.from_client:
            place = step.entry.connection, thread_of(step.frame)
            if last_sent.get(place) == step.method and step.method in REPEATED:
                repeats.add(step)
            last_sent[place] = step.method
        if first in repeats:
            continue
        key = thread_of(first.frame) or started.get(first)
        if key in roots:
            step.subagent = subagents[roots[key]].index(key) + 1
            key = roots[key]
        thread = threads[key or _key_without_thread(first)]
        if thread and thread[-1].from_client:
            step.since = thread[-1].line
        elif thread:
            step.since = thread[-1].since
        thread.append(step)
    return dict(threads)


def roots_of_subagents(cassette: Cassette) -> dict[str, str]:
    """For each subagent's thread, the one that it descends from and that is no subagent's."""
    roots: dict[str, str] = {}
    known: set[str] = set()
    for entry in cassette.entries.values():
        for parent, child in _descents(entry.frame):
            if parent and isinstance(child, str) and child not in known and child != parent:
                roots[child] = roots.get(parent, parent)
                known |= {parent, child}
    return {child: roots.get(root, root) for child, root in roots.items()}


def _descents(frame: Frame) -> Iterator[tuple[str | None, object]]:
    for part in ("params", "result"):
        yield text_at(frame, part, "thread", "parentThreadId"), dig(frame, part, "thread", "id")
    item = dig(frame, "params", "item")
    yield thread_of(frame), dig(item, "agentThreadId")
    receivers = dig(item, "receiverThreadIds")
    if isinstance(receivers, list):
        yield from ((thread_of(frame), child) for child in receivers)


def _key_without_thread(step: Step) -> int:
    if step.from_client or is_request(step.frame):
        return step.line
    return 0  # What the server says of itself, unasked, stays together.


def steps_of(cassette: Cassette) -> list[Step]:
    steps = []
    asked: dict[tuple[int, bool, int | str], Step] = {}
    last_ms = last_client_ms = 0
    for line, entry in cassette.entries.items():
        paused_since_ms = last_ms
        if entry.client:
            paused_since_ms = last_client_ms
        step = Step(line, entry, max(0, entry.at_ms - paused_since_ms))
        last_ms = entry.at_ms
        if step.from_client:
            last_client_ms = entry.at_ms
        if is_request(step.frame):
            asked[entry.connection, step.from_client, step.frame["id"]] = step
        elif "id" in step.frame:
            step.request = asked.get((entry.connection, not step.from_client, step.frame["id"]))
        if step.request:
            step.request.reply = step
        steps.append(step)
    return steps
