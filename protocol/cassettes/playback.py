"""Decides what a cassette answers. It has no I/O and no clock.

A server frame is held until the client has sent the frames before it. For those of its own thread
that is absolute. Those of other threads hold it too, which keeps the recorded order between
sessions, but not once the client has shown that it takes its sessions in another order: by
overtaking them with a frame of this thread, or by falling silent (`loose`).

Sessions start with identical frames, so which recorded thread a `thread/start` gets is a guess.
When a later frame proves it wrong, the session trades tracks with another. The client keeps the ids
that it was given, and the recorded ones are renamed to suit.
"""

from bisect import bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher

from protocol.cassettes.compare import explain, show
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame, thread_of
from protocol.cassettes.scrub import Scrubber
from protocol.cassettes.take import Aliases, Attempt, Sent, Take
from protocol.cassettes.tracks import Step, split


class Playback:
    def __init__(self, cassette: Cassette, scrubber: Scrubber, name: str) -> None:
        self.loose = False
        """Whether each thread has been let go on by itself."""
        self._name = name
        self._takes = {key: Take(track, scrubber) for key, track in split(cassette).items()}
        self._aliases = Aliases()
        self._ended: set[int] = set()

    def accept(self, sent: Sent) -> None:
        """Take a frame from the client. Raises `ReplayMismatch`."""
        thread = thread_of(sent.raw)
        key = self._aliases.recorded.get(thread, thread or "")
        own = [self._takes[key]] if key in self._takes else self._by_next_frame()
        if any(take.accept(sent, self._aliases) for take in own):
            return
        attempts = [attempt for take in own for attempt in take.attempts(sent, self._aliases)]
        for other, mine, theirs, aliases in self._trades(key):
            if mine.accept(sent, aliases):
                self._takes |= {other: mine, key: theirs}
                self._aliases = aliases
                return
            attempts += mine.attempts(sent, aliases)
        raise self._mismatch(sent, attempts, own)

    def release(self) -> list[tuple[Step, Frame]]:
        """The server's frames that nothing holds any more, in their recorded order."""
        unsent = [step.line for step in self._unsent()]
        free: list[tuple[Step, Take]] = []
        for take in self._takes.values():
            for step in take.pending.values():
                if step.entry.connection in self._ended:
                    continue
                held = bisect_right(unsent, step.since) < bisect_right(unsent, step.line)
                if step.from_client or (held and not (self.loose and step.since)):
                    break
                free.append((step, take))
        free.sort(key=lambda pair: pair[0].line)
        return [(step, take.play(step, self._aliases)) for step, take in free]

    def end(self, connection: int) -> None:
        """The client has left this connection, so what remains of it holds nothing back."""
        self._ended.add(connection)

    def awaited(self) -> Step | None:
        """The first frame that the client has yet to send."""
        return next(iter(self._unsent()), None)

    def unplayed(self) -> list[Step]:
        return [step for take in self._takes.values() for step in take.pending.values()]

    def _unsent(self) -> list[Step]:
        steps = (step for take in self._takes.values() for step in take.unsent)
        live = (step for step in steps if step.entry.connection not in self._ended)
        return sorted(live, key=lambda step: step.line)

    def _by_next_frame(self) -> list[Take]:
        waiting = (take for take in self._takes.values() if take.unsent)
        return sorted(waiting, key=lambda take: take.unsent[0].line)

    def _trades(self, key: str) -> Iterator[tuple[str | int, Take, Take, Aliases]]:
        """Each way in which this thread and another could have been mistaken for each other."""
        if key not in self._takes:
            return
        take = self._takes[key]
        for other, twin in self._takes.items():
            if twin is take or not twin.track[0].method == take.track[0].method == "thread/start":
                continue
            aliases = Aliases(self._aliases)
            mine = take.moved_to(twin.track, aliases)
            if mine and (theirs := twin.moved_to(take.track, aliases)):
                yield other, mine, theirs, aliases

    def _mismatch(self, sent: Sent, attempts: list[Attempt], own: list[Take]) -> ReplayMismatch:
        attempts = attempts or [
            take.attempt(take.unsent[0], sent, self._aliases) for take in own[:1] if take.unsent
        ]
        if not attempts:
            about = " for this thread" if thread_of(sent.raw) else ""
            return ReplayMismatch(
                f"{self._name}: the client sent a frame that was not recorded\n"
                f"  expected: nothing more{about}\n  actual:   {show(sent.clean)}"
            )
        nearest = min(attempts, key=_distance)
        return ReplayMismatch(
            f"{self._name}, line {nearest.step.line}: the client sent another frame than was "
            f"recorded\n{explain(nearest.expected, sent.clean, nearest.differences)}"
        )


def _distance(attempt: Attempt) -> float:
    pairs = ((show(one.expected), show(one.actual)) for one in attempt.differences[:20])
    return sum(2 - SequenceMatcher(None, *pair).ratio() for pair in pairs)
