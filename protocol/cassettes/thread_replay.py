"""One recorded thread as it is being played, with the ids that this run uses in its frames."""

import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from protocol.cassettes.compare import Difference
from protocol.cassettes.frames import Frame, dig, is_request, text_at, thread_of
from protocol.cassettes.matching import Match, Matching
from protocol.cassettes.methods import DELIVERY_LABEL, TURN_ENDED, drives_turn, label_in
from protocol.cassettes.scrub import Scrubber
from protocol.cassettes.steps import RecordedThread, Step
from protocol.cassettes.wording import Pair, pairs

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
    """Its own, or that of the request which it answers."""
    raw: Frame
    clean: Frame


@dataclass(frozen=True)
class Attempt:
    """A sent frame, held against one recorded frame."""

    step: Step
    differences: list[Difference]


class ThreadReplay:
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
        """Hold `sent` against each recorded frame that it could be."""
        thread = thread_of(sent.raw)
        thread = aliases.recorded.get(thread, thread)
        for step in self.unsent:
            if step.entry.connection != sent.connection or thread_of(step.frame) != thread:
                continue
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
            if due or (steps and _gist("", steps[0].frame) == _gist("", given.frame)):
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


def _gist(key: str, value: Any) -> Any:
    """A value without what differs from one thread to the next: ids, times and counts."""
    if isinstance(value, dict):
        return {k: _gist(k, v) for k, v in value.items()}
    if isinstance(value, list):
        return [_gist(key, item) for item in value]
    if key == "id" or key.endswith("Id") or type(value) in (int, float):
        return None
    return value
