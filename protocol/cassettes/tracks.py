"""A cassette taken apart by thread, since only the frames of one thread have a fixed order."""

from collections import defaultdict
from dataclasses import dataclass

from protocol.cassettes.format import Cassette, Entry
from protocol.cassettes.frames import Frame, is_request, text_at, thread_of

REPEATED = "thread/backgroundTerminals/clean"
"""Clients send this until the commands have ended. How often is chance, so a series counts once."""


@dataclass(eq=False)
class Step:
    line: int
    entry: Entry
    pause_ms: int
    """For a client frame, the time since the one before; for the rest, since any entry."""
    request: "Step | None" = None
    """What this frame answers."""
    since: int = 0
    """The line of the last client frame before it in its track, or 0."""

    @property
    def frame(self) -> Frame:
        return self.entry.frame

    @property
    def from_client(self) -> bool:
        return self.entry.client is not None

    @property
    def method(self) -> str:
        """Its own, or that of the request which it answers."""
        return str((self.request or self).frame.get("method", ""))


Track = list[Step]


def split(cassette: Cassette) -> dict[str | int, Track]:
    """A track for each thread, by its id. Any other frame has one with its reply, by its line."""
    steps = steps_of(cassette)
    started = {
        step.request: text_at(step.frame, "result", "thread", "id")
        for step in steps
        if step.request and step.method == "thread/start"
    }
    tracks: dict[str | int, Track] = defaultdict(list)
    last_sent: dict[tuple[int, str | None], str] = {}
    repeats = set()
    for step in steps:
        first = step.request or step
        if step.from_client:
            place = step.entry.connection, thread_of(step.frame)
            if last_sent.get(place) == step.method == REPEATED:
                repeats.add(step)
            last_sent[place] = step.method
        if first in repeats:
            continue
        # What the server says of itself, unasked, shares track 0.
        rest = first.line if first.from_client or is_request(first.frame) else 0
        track = tracks[thread_of(first.frame) or started.get(first) or rest]
        if track:
            step.since = track[-1].line if track[-1].from_client else track[-1].since
        track.append(step)
    return dict(tracks)


def steps_of(cassette: Cassette) -> list[Step]:
    steps = []
    asked: dict[tuple[int, bool, int | str], Step] = {}
    last_ms = last_client_ms = 0
    for line, entry in cassette.entries.items():
        step = Step(
            line, entry, max(0, entry.at_ms - (last_client_ms if entry.client else last_ms))
        )
        last_ms = entry.at_ms
        if step.from_client:
            last_client_ms = entry.at_ms
        if is_request(step.frame):
            asked[entry.connection, step.from_client, step.frame["id"]] = step
        elif "id" in step.frame:
            step.request = asked.get((entry.connection, not step.from_client, step.frame["id"]))
        steps.append(step)
    return steps
