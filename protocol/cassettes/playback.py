"""Decides what a cassette answers. It has no I/O and no clock.

A server frame is held until the client has sent the frames before it. For those of its own thread
that is absolute. Those of other threads hold it too, which keeps the recorded order between
sessions, but not once the client has shown that it handles its sessions in another order: by
overtaking them with a frame of this thread, or by falling silent (`loose`).

Sessions start with identical frames, so which recorded thread a `thread/start` gets is a guess.
When a later frame proves it wrong, the session trades recorded threads with another. The client
keeps the ids that it was given, and the recorded ones are renamed to suit.
"""

from bisect import bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher

from protocol.cassettes.additions import ADDED_SINCE
from protocol.cassettes.compare import explain, show
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame, thread_of
from protocol.cassettes.scrub import Scrubber
from protocol.cassettes.steps import Step, steps_by_thread
from protocol.cassettes.thread_replay import Aliases, Attempt, Sent, ThreadReplay


class Playback:
    def __init__(self, cassette: Cassette, scrubber: Scrubber, name: str) -> None:
        self.loose = False
        """Whether each thread has been let go on by itself."""
        self._name = name
        self.additions = ADDED_SINCE[cassette.header.cassette]
        self._replays = {
            key: ThreadReplay(thread, scrubber, self.additions)
            for key, thread in steps_by_thread(cassette).items()
        }
        self._aliases = Aliases()
        self._ended: set[int] = set()

    def accept(self, sent: Sent) -> None:
        """Accept a frame from the client. Raises `ReplayMismatch`."""
        thread = thread_of(sent.raw)
        key = self._aliases.recorded.get(thread, thread or "")
        if key in self._replays:
            own = [self._replays[key]]
        else:
            own = self._by_next_frame()
        if any(replay.accept(sent, self._aliases) for replay in own):
            return
        attempts = [attempt for replay in own for attempt in replay.attempts(sent, self._aliases)]
        for other, mine, theirs, aliases in self._trades(key):
            if mine.accept(sent, aliases):
                self._replays |= {other: mine, key: theirs}
                self._aliases = aliases
                return
            attempts += mine.attempts(sent, aliases)
        raise self._mismatch(sent, attempts, own)

    def release(self) -> list[tuple[Step, Frame]]:
        """The server's frames that nothing holds any more, in their recorded order."""
        unsent = [step.line for step in self._unsent()]
        free: list[tuple[Step, ThreadReplay]] = []
        for replay in self._replays.values():
            for step in replay.pending.values():
                if step.entry.connection in self._ended:
                    continue
                held = bisect_right(unsent, step.since) < bisect_right(unsent, step.line)
                if step.from_client or (held and not (self.loose and step.since)):
                    break
                free.append((step, replay))
        free.sort(key=lambda pair: pair[0].line)
        return [(step, replay.play(step, self._aliases)) for step, replay in free]

    def end(self, connection: int) -> None:
        """The client has left this connection, so what remains of it holds nothing back."""
        self._ended.add(connection)

    def awaited(self) -> Step | None:
        """The first frame that the client has yet to send."""
        return next(iter(self._unsent()), None)

    def unplayed(self) -> list[Step]:
        return [step for replay in self._replays.values() for step in replay.pending.values()]

    def _unsent(self) -> list[Step]:
        steps = (step for replay in self._replays.values() for step in replay.unsent)
        live = (step for step in steps if step.entry.connection not in self._ended)
        return sorted(live, key=lambda step: step.line)

    def _by_next_frame(self) -> list[ThreadReplay]:
        waiting = (replay for replay in self._replays.values() if replay.unsent)
        return sorted(waiting, key=lambda replay: replay.unsent[0].line)

    def _trades(self, key: str) -> Iterator[tuple[str | int, ThreadReplay, ThreadReplay, Aliases]]:
        """Each way in which this thread and another could have been mistaken for each other."""
        if key not in self._replays:
            return
        replay = self._replays[key]
        for other, twin in self._replays.items():
            if (
                twin is replay
                or not twin.thread[0].method == replay.thread[0].method == "thread/start"
            ):
                continue
            aliases = Aliases(self._aliases)
            mine = replay.moved_to(twin.thread, aliases)
            if mine is None:
                continue
            theirs = twin.moved_to(replay.thread, aliases)
            if theirs:
                yield other, mine, theirs, aliases

    def _mismatch(
        self, sent: Sent, attempts: list[Attempt], own: list[ThreadReplay]
    ) -> ReplayMismatch:
        attempts = attempts or [
            replay.attempt(replay.unsent[0], sent, self._aliases)
            for replay in own[:1]
            if replay.unsent
        ]
        if not attempts:
            expected = "nothing more"
            if thread_of(sent.raw):
                expected += " for this thread"
            return ReplayMismatch(
                f"{self._name}: the client sent a frame that was not recorded\n"
                f"  expected: {expected}\n  actual:   {show(sent.clean)}"
            )
        nearest = min(attempts, key=_distance)
        return ReplayMismatch(
            f"{self._name}, line {nearest.step.line}: the client sent another frame than was "
            f"recorded\n{explain(nearest.expected, sent.clean, nearest.differences)}"
        )


def _distance(attempt: Attempt) -> float:
    pairs = ((show(one.expected), show(one.actual)) for one in attempt.differences[:20])
    return sum(2 - SequenceMatcher(None, *pair).ratio() for pair in pairs)
