"""Decides what a cassette answers. It has no I/O and no clock.

A server frame is held until the client has sent the frames before it. For those of its own thread
that is absolute. Those of other threads hold it too, which keeps the recorded order between
sessions, but not once the client has shown that it handles its sessions in another order: by
overtaking them with a frame of this thread, or by falling silent (`independent`).

Sessions start with identical frames, so which recorded thread a `thread/start` gets is a guess.
When a later frame proves it wrong, the session swaps recorded threads with another. The client
keeps the ids that it was given, and the recorded ones are renamed to suit.

A recorded request that the client need not send holds frames like any other, until it is skipped.
"""

import re
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any, NamedTuple

from protocol.cassettes.compare import Difference, MismatchErrors, show
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import (
    DELIVERY_LABEL,
    TURN_ENDED,
    WHAT_RUNS,
    Frame,
    dig,
    drives_turn,
    is_request,
    label_in,
    messages_in,
    text_at,
    thread_of,
)
from protocol.cassettes.matching import LEVELS, Match, Matching, Pair, pairs
from protocol.cassettes.scrub import Scrubber
from protocol.cassettes.steps import RecordedThread, Step, roots_of_subagents, steps_by_thread

MESSAGE_ID = "clientUserMessageId"
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Aliases:
    """What the client knows the server's ids as. It is a permutation, so no two ever collide."""

    def __init__(self, other: "Aliases | None" = None) -> None:
        self.live: dict[Any, Any] = {}
        self.recorded: dict[Any, Any] = {}
        self.texts: dict[str, str] = {}
        """The client's own labels and objectives, by the recorded ones. The server echoes them."""
        if other:
            self.texts.update(other.texts)
            self.live.update(other.live)
            self.recorded.update(other.recorded)

    def learn(self, recorded: Any, live: Any, key: str = "") -> None:
        """Pair the ids of a recorded value with those of the one that the client got instead."""
        if isinstance(recorded, dict) and isinstance(live, dict):
            for name in recorded:
                self.learn(recorded[name], live.get(name), name)
        elif _is_id(key, recorded) and _is_id(key, live):
            old, other = self.live.get(recorded, recorded), self.recorded.get(live, live)
            if old != live:
                self.live |= {recorded: live, other: old}
                self.recorded |= {live: recorded, old: other}


def _is_id(key: str, value: Any) -> bool:
    if key == "requestId":
        return isinstance(value, int | str)
    named = key.endswith("Id") and key not in ("clientId", MESSAGE_ID)
    # Pi knows a conversation by its file.
    return (named or key in ("id", "sessionFile", "sessionPath")) and isinstance(value, str)


@dataclass(frozen=True)
class Sent:
    """A frame from the client."""

    connection: int
    method: str
    """For a reply, this is the method of its request."""
    raw: Frame
    clean: Frame


@dataclass(frozen=True)
class Attempt:
    """A sent frame, compared with one recorded frame."""

    step: Step
    differences: list[Difference]


class ThreadReplay:
    """One recorded thread as it is being played, with the ids that this run uses."""

    def __init__(self, thread: RecordedThread, scrubber: Scrubber, matching: Matching) -> None:
        self.thread = thread
        self.pending = OrderedDict((step.line, step) for step in thread)
        self.unsent = [step for step in thread if step.from_client]
        self.log: list[Sent | tuple[Step, Frame]] = []
        """What the client has sent and been given here, in order."""
        self.has_begun = False
        """Whether the client has sent it a frame."""
        self.passed_over: dict[Step, Sent] = {}
        """Unsent frames, each with a request of its method that was taken for a later one."""
        self._scrubber = scrubber
        self._matching = matching
        self._messages: list[Pair] = []
        self._request_ids: dict[Step, int | str] = {}
        self._message_ids: dict[str, str] = {}
        self._work: str | None = None

    def attempts(self, sent: Sent, aliases: Aliases) -> Iterator[Attempt]:
        """Compare `sent` with each recorded frame that it could be."""
        thread = thread_of(sent.raw)
        thread = aliases.recorded.get(thread, thread)
        for step in self.unsent:
            if step.entry.connection != sent.connection or thread_of(step.frame) != thread:
                continue
            if drives_turn(step.frame) and sent.method in WHAT_RUNS & self._matching.extra:
                return  # What was recorded after that frame is about a later moment.
            if drives_turn(sent.raw) and drives_turn(step.frame):
                yield self.attempt(step, sent, aliases)
                return
            if step.frame.get("method") == sent.raw.get("method"):
                yield self.attempt(step, sent, aliases)

    def attempt(
        self, step: Step, sent: Sent, aliases: Aliases, match: Match | None = None
    ) -> Attempt:
        expected = self._render(step, aliases, _labels(step.frame, sent.raw), restore=False)
        if is_request(expected) and is_request(sent.raw):
            expected["id"] = sent.raw["id"]
        recorded, live = (text_at(f, "params", MESSAGE_ID) for f in (step.frame, sent.raw))
        if recorded and live:
            fresh = recorded not in self._message_ids and live not in self._message_ids.values()
            if fresh or self._message_ids.get(recorded) == live:
                expected["params"][MESSAGE_ID] = dig(sent.clean, "params", MESSAGE_ID)
            else:
                expected["params"][MESSAGE_ID] = self._message_ids.get(recorded, "<a new id>")
        match = match or self._matching.match
        found = self._matching.differences(match, step.method, expected, sent.clean, self._messages)
        return Attempt(step, found)

    def accept(self, sent: Sent, aliases: Aliases) -> bool:
        """Mark the recorded frame that `sent` is as sent, if there is one."""
        step = next((a.step for a in self.attempts(sent, aliases) if not a.differences), None)
        if step is None:
            return False
        for earlier in self.unsent[: self.unsent.index(step)]:
            if is_request(earlier.frame) and _is_same_call(earlier, step):
                self.passed_over.setdefault(earlier, sent)
        self.passed_over.pop(step, None)
        del self.pending[step.line]
        self.unsent.remove(step)
        self.log.append(sent)
        self.has_begun = True
        self._messages += pairs(step.frame, sent.clean)
        aliases.texts |= _labels(step.frame, sent.raw)
        recorded, live = (text_at(f, "params", "objective") for f in (step.frame, sent.raw))
        if recorded and live:
            aliases.texts[recorded] = live
        if is_request(sent.raw):
            self._request_ids[step] = sent.raw["id"]
        recorded, live = (text_at(f, "params", MESSAGE_ID) for f in (step.frame, sent.raw))
        if recorded and live:
            self._message_ids[recorded] = live
        work = text_at(sent.raw, "params", "cwd")
        if work and work.startswith("/"):
            self._work = work.rstrip("/")
        return True

    def play(self, step: Step, aliases: Aliases) -> Frame:
        """Mark a server frame as played, and return it as the client is to get it."""
        del self.pending[step.line]
        frame = self._render(step, aliases, aliases.texts, restore=True)
        self.log.append((step, frame))
        return frame

    def moved_to(self, thread: RecordedThread, aliases: Aliases) -> "ThreadReplay | None":
        """This replay as if it had been of `thread` all along, if the client's frames fit that too.

        Each server frame that the client was given stands for the next of its kind in `thread`, and
        `aliases` learns their ids. One that follows an unsent frame there has to say the same, too:
        then the two merely crossed on the wire.
        """
        moved = ThreadReplay(thread, self._scrubber, self._matching)
        alike: dict[object, deque[Step]] = defaultdict(deque)
        for step in thread:
            if not step.from_client:
                alike[_kind(step)].append(step)
        for event in self.log:
            if isinstance(event, Sent):
                if not moved.accept(event, aliases):
                    return None
                continue
            moved.log.append(event)
            given, frame = event
            steps = alike[_kind(given)]
            due = steps and not (moved.unsent and moved.unsent[0].line < steps[0].line)
            if due or (steps and _without_ids("", steps[0].frame) == _without_ids("", given.frame)):
                step = moved.pending.pop(steps.popleft().line)
                for part in ("params", "result"):
                    aliases.learn(step.frame.get(part), frame.get(part))
                if is_request(frame):
                    aliases.learn(step.frame["id"], frame["id"], "requestId")
            elif "id" in frame or given.method in TURN_ENDED:
                return None
        return moved

    def _render(
        self, step: Step, aliases: Aliases, texts: dict[str, str], *, restore: bool
    ) -> Frame:
        def render(key: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {render("", k): render(k, v) for k, v in value.items()}
            if isinstance(value, list):
                return [render(key, item) for item in value]
            if _is_id(key, value) and value in aliases.live:
                return aliases.live[value]
            if not isinstance(value, str):
                return value
            if key == "clientId":
                return self._message_ids.get(value, value)
            if key == "objective" and value in texts:
                return texts[value]
            if texts:
                value = DELIVERY_LABEL.sub(lambda found: texts.get(found[0], found[0]), value)
            if aliases.live:
                value = _UUID.sub(lambda found: str(aliases.live.get(found[0], found[0])), value)
            if restore:
                return self._scrubber.restore(value, self._work)
            return value

        frame = dict(step.frame)
        for key, value in step.frame.items():
            if key != "id":
                frame[key] = render(key, value)
        if step.request in self._request_ids:
            frame["id"] = self._request_ids[step.request]
        elif "id" in frame and not (step.request or step).from_client:
            frame["id"] = render("requestId", frame["id"])
        return frame


def _labels(recorded: Frame, sent: Frame) -> dict[str, str]:
    old, new = label_in(recorded), label_in(sent)
    if old and new:
        return {old: new}
    return {}


def _is_same_call(one: Step, other: Step) -> bool:
    return one.method == other.method and thread_of(one.frame) == thread_of(other.frame)


def _kind(step: Step) -> object:
    item = text_at(step.frame, "params", "item", "type")
    return step.entry.connection, step.subagent, step.method, item, tuple(sorted(step.frame))


def _without_ids(key: str, value: Any) -> Any:
    """A value without what differs from one thread to the next: ids, times and counts."""
    if isinstance(value, dict):
        return {k: _without_ids(k, v) for k, v in value.items()}
    if isinstance(value, list):
        return [_without_ids(key, item) for item in value]
    if key == "id" or key.endswith("Id") or type(value) in (int, float):
        return None
    return value


class _Candidate(NamedTuple):
    replay: ThreadReplay
    aliases: Aliases
    attempt: Attempt


class Playback:
    """All the threads of one cassette, and the order between them."""

    def __init__(
        self, cassette: Cassette, scrubber: Scrubber, matching: Matching, errors: MismatchErrors
    ) -> None:
        self.independent = False
        """Whether threads have stopped waiting for the frames of other threads."""
        self._matching = matching
        self._errors = errors
        self._roots = roots_of_subagents(cassette)
        self._replays = {
            key: ThreadReplay(thread, scrubber, matching)
            for key, thread in steps_by_thread(cassette, self._roots).items()
        }
        self._aliases = Aliases()
        self._ended: set[int] = set()
        self._skipped: set[Step] = set()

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
        candidates = [one for replay in own for one in _candidates(replay, sent, self._aliases)]
        for other, mine, theirs, aliases in self._swaps(key):
            if mine.accept(sent, aliases):
                self._replays |= {other: mine, key: theirs}
                self._aliases = aliases
                return
            candidates += _candidates(mine, sent, aliases)
        raise self._mismatch(sent, candidates, own)

    def release(self) -> list[tuple[Step, Frame]]:
        """The server's frames that nothing holds any more, in their recorded order."""
        unsent = [step.line for step in self._unsent()]
        free: list[tuple[Step, ThreadReplay]] = []
        for replay in self._replays.values():
            free += [(step, replay) for step in self._free(replay, unsent)]
        free.sort(key=lambda pair: pair[0].line)
        return [(step, replay.play(step, self._aliases)) for step, replay in free]

    def skippable(self) -> list[Step]:
        """The recorded requests that hold frames back, and that the client need not send."""
        first = list(takewhile(self._is_optional, self._unsent()))
        for replay in self._replays.values():
            reads = []
            for step in replay.pending.values():
                if self._counts(step, replay) and self._is_optional(step):
                    reads.append(step)
                elif self._counts(step, replay):
                    first += [one for one in reads if one.from_client and not step.from_client]
                    break
        return first

    def skip(self) -> None:
        """Go on without the `skippable` requests. They are still answered if they come."""
        self._skipped.update(self.skippable())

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
                tried = _Candidate(replay, self._aliases, replay.attempt(step, sent, self._aliases))
                found = tried.attempt.differences
                if found and self._counts(step, replay) and not self._is_optional(step):
                    return self._errors.differs(step, found, _advice(tried, sent))
        return None

    def unplayed(self, last_connection: int) -> list[Step]:
        """The steps that are left up to there, apart from requests that need not be sent."""
        left = [step for replay in self._replays.values() for step in replay.pending.values()]
        left = [step for step in left if step.entry.connection <= last_connection]
        owed = [step for step in left if not self._is_optional(step)]
        if owed != left and not any(step.from_client for step in owed):
            return []  # It left before those were skipped.
        return owed

    def _free(self, replay: ThreadReplay, unsent: list[int]) -> list[Step]:
        free = []
        steps = (step for step in replay.pending.values() if self._counts(step, replay))
        for step in steps:
            held = bisect_right(unsent, step.since) < bisect_right(unsent, step.line)
            if step.from_client or (held and not (self.independent and replay.has_begun)):
                break
            free.append(step)
        if self.independent:  # A read-only request may come earlier than it was recorded.
            answers = (step for step in steps if step.request and self._is_optional(step))
            free += [step for step in answers if step.request not in replay.unsent]
        return free

    def _counts(self, step: Step, replay: ThreadReplay) -> bool:
        request = step.request or step
        is_skipped = request in self._skipped and request in replay.unsent
        return not is_skipped and step.entry.connection not in self._ended

    def _is_optional(self, step: Step) -> bool:
        return step.method in self._matching.optional or step.line in self._matching.repeated_lines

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

    def _swaps(self, key: str) -> Iterator[tuple[str | int, ThreadReplay, ThreadReplay, Aliases]]:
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
        self, sent: Sent, candidates: list[_Candidate], own: list[ThreadReplay]
    ) -> ReplayMismatch:
        if not candidates:
            owed = [step for replay in own[:1] for step in replay.unsent]
            owed = [step for step in owed if not self._is_optional(step)]
            if drives_turn(sent.raw):
                owed = [step for step in owed if drives_turn(step.frame)]
            if not owed:
                return self._errors.unrecorded(sent.clean, sent.method)
            candidates = [
                _Candidate(own[0], self._aliases, own[0].attempt(owed[0], sent, self._aliases))
            ]
        nearest = min(candidates, key=lambda one: _distance(one.attempt))
        step = nearest.attempt.step
        if step.frame.get("method") != sent.raw.get("method"):
            return self._errors.other_method(step, sent.clean, sent.method)
        if len(messages_in(step.frame)) != len(messages_in(sent.clean)):
            return self._errors.other_count(step, sent.clean)
        return self._errors.differs(step, nearest.attempt.differences, _advice(nearest, sent))


def _candidates(replay: ThreadReplay, sent: Sent, aliases: Aliases) -> list[_Candidate]:
    return [_Candidate(replay, aliases, attempt) for attempt in replay.attempts(sent, aliases)]


def _advice(tried: _Candidate, sent: Sent) -> str | None:
    """The first level at which the frame would pass, or else why no level lets a message pass."""
    for match in LEVELS:
        found = tried.replay.attempt(tried.attempt.step, sent, tried.aliases, match).differences
        if not found:
            return f'match="{match}" lets this pass'
    return next((one.why for one in found if one.why), None)


def _distance(attempt: Attempt) -> float:
    pairs = ((show(one.expected), show(one.actual)) for one in attempt.differences[:20])
    return sum(2 - SequenceMatcher(None, *pair).ratio() for pair in pairs)
