"""Decides what a cassette answers. It has no I/O and no clock.

A server frame is held until the client has sent the frames before it. For those of its own thread
that is absolute. Those of other threads hold it too, which keeps the recorded order between
sessions, but not once the client has shown that it handles its sessions in another order: by
overtaking them with a frame of this thread, or by falling silent (`loose`).

Sessions start with identical frames, so which recorded thread a `thread/start` gets is a guess.
When a later frame proves it wrong, the session trades recorded threads with another. The client
keeps the ids that it was given, and the recorded ones are renamed to suit.

A recorded request that the client need not send holds frames like any other, until it is waived.
"""

from bisect import bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile
from typing import NamedTuple

from protocol.cassettes.compare import show
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame, thread_of
from protocol.cassettes.matching import LEVELS, Matching
from protocol.cassettes.methods import drives_turn
from protocol.cassettes.misses import Misses
from protocol.cassettes.scrub import Scrubber
from protocol.cassettes.steps import Step, roots_of_subagents, steps_by_thread
from protocol.cassettes.thread_replay import Aliases, Attempt, Sent, ThreadReplay
from protocol.cassettes.wording import messages_in


class _Tried(NamedTuple):
    replay: ThreadReplay
    aliases: Aliases
    attempt: Attempt


class Playback:
    def __init__(
        self, cassette: Cassette, scrubber: Scrubber, matching: Matching, misses: Misses
    ) -> None:
        self.loose = False
        """Whether each thread has been let go on by itself."""
        self._matching = matching
        self._misses = misses
        self._roots = roots_of_subagents(cassette)
        self._replays = {
            key: ThreadReplay(thread, scrubber, matching)
            for key, thread in steps_by_thread(cassette, self._roots).items()
        }
        self._aliases = Aliases()
        self._ended: set[int] = set()
        self._waived: set[Step] = set()

    def accept(self, sent: Sent) -> None:
        """Accept a frame from the client. Raises `ReplayMismatch`."""
        thread = thread_of(sent.raw)
        key = self._aliases.recorded.get(thread, thread or "")
        key = self._roots.get(key, key)
        if key in self._replays:
            own = [self._replays[key]]
        else:
            own = self._by_next_frame()
        if any(replay.accept(sent, self._aliases) for replay in own):
            return
        tried = [one for replay in own for one in _tries(replay, sent, self._aliases)]
        for other, mine, theirs, aliases in self._trades(key):
            if mine.accept(sent, aliases):
                self._replays |= {other: mine, key: theirs}
                self._aliases = aliases
                return
            tried += _tries(mine, sent, aliases)
        raise self._mismatch(sent, tried, own)

    def release(self) -> list[tuple[Step, Frame]]:
        """The server's frames that nothing holds any more, in their recorded order."""
        unsent = [step.line for step in self._unsent()]
        free: list[tuple[Step, ThreadReplay]] = []
        for replay in self._replays.values():
            free += [(step, replay) for step in self._free(replay, unsent)]
        free.sort(key=lambda pair: pair[0].line)
        return [(step, replay.play(step, self._aliases)) for step, replay in free]

    def waivable(self) -> list[Step]:
        """The recorded requests that hold frames back, and that the client need not send."""
        first = list(takewhile(self._is_optional, self._unsent()))
        for replay in self._replays.values():
            questions = []
            for step in replay.pending.values():
                if self._counts(step, replay) and self._is_optional(step):
                    questions.append(step)
                elif self._counts(step, replay):
                    first += [one for one in questions if one.from_client and not step.from_client]
                    break
        return first

    def waive(self) -> None:
        """Go on without those. They are still answered if they come."""
        self._waived.update(self.waivable())

    def end(self, connection: int) -> None:
        """The client has left this connection, so what remains of it holds nothing back."""
        self._ended.add(connection)

    def awaited(self) -> Step | None:
        """The first frame that the client has yet to send."""
        return next(iter(self._unsent()), None)

    def mistaken_for_later(self) -> ReplayMismatch | None:
        """Why a replay has stalled, if a changed request happened to equal a later recorded one.

        A thread's requests may race, so that was no miss when it came.
        """
        for replay in self._replays.values():
            for step, sent in replay.passed_over.items():
                tried = _Tried(replay, self._aliases, replay.attempt(step, sent, self._aliases))
                found = tried.attempt.differences
                if found and self._counts(step, replay) and not self._is_optional(step):
                    return self._misses.differs(step, found, _advice(tried, sent))
        return None

    def unplayed(self) -> list[Step]:
        """What is left. Of a client's frames, only those that it must send."""
        left = [step for replay in self._replays.values() for step in replay.pending.values()]
        owed = [step for step in left if not self._is_optional(step)]
        if owed != left and not any(step.from_client for step in owed):
            return []  # It left before those were waived.
        return owed

    def _free(self, replay: ThreadReplay, unsent: list[int]) -> list[Step]:
        free = []
        steps = (step for step in replay.pending.values() if self._counts(step, replay))
        for step in steps:
            held = bisect_right(unsent, step.since) < bisect_right(unsent, step.line)
            if step.from_client or (held and not (self.loose and replay.has_begun)):
                break
            free.append(step)
        if self.loose:  # A question may come earlier than it was recorded.
            answers = (step for step in steps if step.request and self._is_optional(step))
            free += [step for step in answers if step.request not in replay.unsent]
        return free

    def _counts(self, step: Step, replay: ThreadReplay) -> bool:
        request = step.request or step
        is_waived = request in self._waived and request in replay.unsent
        return not is_waived and step.entry.connection not in self._ended

    def _is_optional(self, step: Step) -> bool:
        return step.method in self._matching.optional

    def _unsent(self) -> list[Step]:
        steps = (
            step
            for replay in self._replays.values()
            for step in replay.unsent
            if self._counts(step, replay)
        )
        return sorted(steps, key=lambda step: step.line)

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

    def _mismatch(self, sent: Sent, tried: list[_Tried], own: list[ThreadReplay]) -> ReplayMismatch:
        if not tried:
            owed = [step for replay in own[:1] for step in replay.unsent]
            owed = [step for step in owed if not self._is_optional(step)]
            if drives_turn(sent.raw):
                owed = [step for step in owed if drives_turn(step.frame)]
            if not owed:
                return self._misses.unrecorded(sent.clean, sent.method)
            tried = [_Tried(own[0], self._aliases, own[0].attempt(owed[0], sent, self._aliases))]
        nearest = min(tried, key=lambda one: _distance(one.attempt))
        step = nearest.attempt.step
        if step.frame.get("method") != sent.raw.get("method"):
            return self._misses.other_method(step, sent.clean, sent.method)
        if len(messages_in(step.frame)) != len(messages_in(sent.clean)):
            return self._misses.other_count(step, sent.clean)
        return self._misses.differs(step, nearest.attempt.differences, _advice(nearest, sent))


def _tries(replay: ThreadReplay, sent: Sent, aliases: Aliases) -> list[_Tried]:
    return [_Tried(replay, aliases, attempt) for attempt in replay.attempts(sent, aliases)]


def _advice(tried: _Tried, sent: Sent) -> str | None:
    """The first level at which the frame would pass, or else why no level lets a message pass."""
    for match in LEVELS:
        found = tried.replay.attempt(tried.attempt.step, sent, tried.aliases, match).differences
        if not found:
            return f'match="{match}" lets this pass'
    return next((one.why for one in found if one.why), None)


def _distance(attempt: Attempt) -> float:
    pairs = ((show(one.expected), show(one.actual)) for one in attempt.differences[:20])
    return sum(2 - SequenceMatcher(None, *pair).ratio() for pair in pairs)
