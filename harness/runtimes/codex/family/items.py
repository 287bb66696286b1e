"""Reads a thread's items, and says what they show about the model, its answers and its tools.

Items reach us in two ways: live, as Codex announces them, and from the stored history after a time
in which we were not connected. Both go through `ItemReader`, so they are cut into the same replies.
A replay only leaves out what the chat has been told already.

This module is pure: it has no I/O and no clock.
"""

import base64
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from harness import events
from harness.queue.facts import Entered, Seen
from harness.queue.model import RunKind
from harness.runtimes.codex.names import ITEMS, TOOL_NAMES, Use
from harness.runtimes.codex.records import Bookmark, digest_of
from harness.runtimes.codex.stored_turns import History
from harness.runtimes.contract import SKIPPED
from harness.runtimes.facts import Attached, Replies
from protocol import messages
from protocol.messages import Item, Turn

_OUTPUTS = {*TOOL_NAMES, *(kind for kind, use in ITEMS.items() if use is Use.OUTPUT)}
_IMAGE_FORMATS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_MEDIA = {"inputImage": "image", "inputAudio": "audio"}


class Deliveries(NamedTuple):
    """The deliveries without an outcome, oldest first, and those of them that have a reply."""

    pending: Sequence[str]
    answered: Collection[str] = ()


class ItemReader(Replies):
    """Turns the items of one run's turn into facts, each once."""

    def __init__(self, kind: RunKind, opening_id: str | None, pending: Iterable[str]) -> None:
        super().__init__()
        self.stopping = False
        self.deliveries = set(pending)
        """Our own. A thread also holds the messages of earlier runs, and of other clients."""
        if opening_id:
            self.deliveries.add(opening_id)
        self.unechoed: dict[str, set[str]] = {}
        """The texts of each delivery that this run has sent, until Codex says it is stored."""
        self.half_echoed: set[str] = set()
        """Codex has begun to echo these deliveries, so they enter unless it is killed."""
        self.open_tools: dict[str, Item] = {}
        self.skipped: set[str] = set()
        """The tool calls that were declined because a steer was waiting."""
        self.is_unproven = False
        """The turn was found running, and nothing has shown yet that it is the run's own."""
        self.keeps_bookmark = False
        self.bookmark: Bookmark | None = None
        self._kind = kind
        self._opening_id = opening_id
        self._steered: set[str] = set()
        """The deliveries that entered in the middle of our turn."""
        self._plan = ""
        """Codex cuts a plan out of its message. The plan waits here to rejoin that message."""
        self._held_id = ""
        self._commentary: set[str] = set()
        """The messages that a tool was heard to follow. The stored order may not show that."""
        self._begun: set[str] = set()
        self._replay: _Replay | None = None
        self._had_gap = False
        self._is_in_review = kind is RunKind.REVIEW
        """Codex writes a review's prompt itself, and shows it as a message with no client's id."""
        self._is_past_own_turn = False
        """A turn that has completed answered our deliveries. What a later turn says, as for a goal,
        is a reply to no message."""

    # Live

    def enter_turn(self, turn_id: str) -> None:
        known = self.bookmark
        if known and known.turn == turn_id and known.closed is not None:
            return
        if self.keeps_bookmark:
            self.bookmark = Bookmark(turn_id)

    def hear(self, event: messages.ThreadEvent) -> None:
        match event:
            case messages.ItemStarted():
                if event.raw.get("id") not in self.open_tools:
                    self._start(event.item)
            case messages.ItemCompleted():
                self._make_up_for_gap(event.item)
                self._complete(event.item)
            case messages.TextDelta():
                self.stream(event.delta)
            case messages.ReasoningDelta():
                self.facts.append(events.ReasoningDelta(text=event.delta))
            case messages.PlanUpdated():
                self.calling_tool()
                steps = tuple(events.PlanStep(step.step, step.status) for step in event.plan)
                self.facts.append(events.PlanUpdated(steps=steps, explanation=event.explanation))
            case messages.DiffUpdated():
                self.facts.append(events.DiffUpdated(diff=event.diff))
            case messages.ErrorReported(will_retry=True):
                self.retrying(event.error.message)

    def asked(self, call_id: str) -> None:
        """A question, or a request for permissions, is output of the model that has no item."""
        self.end_retrying()
        self._report_seen(Item(id=call_id))

    def finish(self, *, completed: bool) -> None:
        self._hold_plan()
        if not completed and self._kind is RunKind.REVIEW:
            self.held = None
        super().finish(completed=completed)

    def _make_up_for_gap(self, item: Item) -> None:
        """The item's start may have fallen into the time in which we were not connected."""
        if not self._had_gap:
            return
        if is_tool(item):
            self._open_tool(item)  # We cannot tell when it began, so it proves no steer seen.
        elif item.id not in self._begun:
            self._start(item)
        if item.type == "exitedReviewMode" and not self.stopping:
            # The output that led to it may have been missed, and a reply is to what was seen.
            self.facts.append(Seen())

    # From the stored history

    def replay(
        self, history: History, deliveries: Deliveries, own_turn: str | None, *, failed: bool
    ) -> None:
        """Report what entered and was seen, and the tools and replies that never reached us.

        `own_turn` is the turn whose end is the run's. If it is the newest, its last message stays
        held as it would live, unless that turn has `failed` or was cut short.
        """
        self._had_gap, self._is_past_own_turn, self._plan = True, False, ""
        self.deliveries.update(deliveries.pending)
        if self._kind is RunKind.REVIEW:
            for _, item in history.items:
                if item.type == "exitedReviewMode":
                    self._make_up_for_gap(item)
                    self._complete(item)
            return
        replay = self._replay = _Replay(history, deliveries, own_turn, self.bookmark)
        replay.unfinished, still_streaming = self._take_unfinished(history)
        for turn, item in history.items:
            if turn.id != replay.turn.id:
                self._leave_stored_turn(replay)
                replay.enter(turn)
                if self.keeps_bookmark:
                    self.bookmark = Bookmark(turn.id)
            self._start(item)
            if item.status != "inProgress":
                self._complete(item)
        if not replay.is_own_turn:
            self._leave_stored_turn(replay)
        elif failed or not replay.is_due(_with_plan(self.held, self._plan)):
            self._hold_plan()
            self._drop_held()
        self._replay, self.streamed = None, still_streaming

    def _take_unfinished(self, history: History) -> tuple[str | None, list[str]]:
        """Return the whole text of the message that was held or streaming when the gap began.

        If a streaming one has not been stored, its deltas are returned as well.
        """
        held, streamed = self.held, self.streamed
        self.held, self.streamed = None, []
        start = "".join(streamed)
        for _, item in reversed(history.items):
            if start and item.type == "agentMessage" and item.text.startswith(start):
                return item.text, []
        return held, streamed

    def _leave_stored_turn(self, replay: "_Replay") -> None:
        self._hold_plan()
        if replay.turn.status != "completed":
            self._drop_held()
            return
        self.close_message()
        if replay.newest_has_answer:
            self._is_past_own_turn = True

    # One item, live or stored

    def _start(self, item: Item) -> None:
        replay = self._replay
        if item.client_id in self.unechoed:
            self.half_echoed.add(item.client_id)
        is_out_of_order = replay is not None and replay.began_before_last_answer(item)
        if _is_delegation(item) or (is_tool(item) and not is_out_of_order):
            self.calling_tool()
        elif item.type == "agentMessage" and replay and not replay.is_unread:
            # Such a turn gives a delivery one answer at most, and the later one is the better.
            self._drop_held()
        elif item.type == "agentMessage" and self._kind is not RunKind.REVIEW:
            self.close_message()
        if is_output(item):
            self.end_retrying()
            self._report_seen(item)
        if not is_tool(item):
            self._begun.add(item.id)
        elif replay is None or replay.reports_tool(item, self._kind):
            self._open_tool(item)

    def _report_seen(self, output: Item) -> None:
        if self._replay:
            if self._replay.entered:
                self.facts.append(Seen(self._replay.in_view_of(output)))
        elif _is_scripted(output):
            self.facts.append(Seen(frozenset(self.deliveries - self._steered)))
        # A stopped review ends with a message of Codex's own, which is no output of the model.
        elif not (self._kind is RunKind.REVIEW and self.stopping):
            self.facts.append(Seen())

    def _open_tool(self, item: Item) -> None:
        if not (self._had_gap and item.id in self._begun):
            self._begun.add(item.id)
            self.open_tools[item.id] = item
            self.facts.append(tool_started(item))

    def _complete(self, item: Item) -> None:
        if item.type in ("enteredReviewMode", "exitedReviewMode"):
            self._is_in_review = item.type == "enteredReviewMode"
        if item.type == "userMessage":
            self._hold_plan()
            self.close_message()
            if item.client_id in self.deliveries:
                self._enter(item.client_id)
            elif item.text and (item.client_id or not self._is_in_review):
                self._report_outside_message(item)
        elif item.type == "exitedReviewMode" and self._kind is RunKind.REVIEW:
            self.held, self.streamed = item.review, []
        elif item.type == "contextCompaction" and self._kind is RunKind.COMPACT:
            if self.is_unproven and self._opening_id:
                self._enter(self._opening_id)
        elif item.type == "plan":
            self._plan = item.text
        elif item.type == "agentMessage" and self._kind is not RunKind.REVIEW:
            self._complete_message(item)
        elif self.open_tools.pop(item.id, None):
            ended = tool_ended(item, skipped=item.id in self.skipped, stopped=self.stopping)
            self.facts.append(ended)
            if item.type == "imageGeneration" and ended.status == "completed":
                self.facts.append(image_of(item))

    def _enter(self, delivery_id: str) -> None:
        """Codex has stored a message only when its echo completes, not when that starts."""
        replay = self._replay
        self.unechoed.pop(delivery_id, None)
        self.half_echoed.discard(delivery_id)
        if replay and delivery_id not in replay.pending:
            return
        self.facts.append(Entered(delivery_id))
        self._is_past_own_turn = self.is_unproven = False
        is_steer = delivery_id != self._opening_id
        if replay:
            replay.note_entered(delivery_id, is_steer=is_steer)
        if is_steer and (replay is None or replay.is_own_turn):
            self._steered.add(delivery_id)

    def _report_outside_message(self, item: Item) -> None:
        """The bookmark counts it as it does a reply, so that it too is reported once."""
        replay, counted_as = self._replay, f"user: {item.text}"
        if replay is None or replay.is_unpublished(counted_as):
            self.facts.append(events.OutsideMessage(id=item.id, text=item.text))
        self._count(counted_as)

    def _complete_message(self, item: Item) -> None:
        self.hold(item.text)
        self._held_id = item.id
        if item.phase == "commentary":
            self.calling_tool()
            return
        if self._replay:
            self._replay.newest_message = item
        self._hold_plan()
        if item.phase:
            self.close_message()
        elif self._replay and item.id in self._commentary:
            self.calling_tool()

    # The held message becomes commentary, a reply, or nothing

    def calling_tool(self) -> None:
        text, replay = self.held, self._replay
        if text and replay is None:
            self._commentary.add(self._held_id)
        if replay and text and text != replay.unfinished:
            self.held = None  # Commentary is of no use once it is late.
        elif replay and text:
            replay.unfinished = None  # The chat has seen this one begin, so it must see it end.
        super().calling_tool()
        self._count(text)

    def close_message(self) -> None:
        text = self.held
        super().close_message()
        self._count(text)

    def reply(self, text: str) -> None:
        if self._replay and not self._replay.take_answer(text):
            return
        if not (self._is_past_own_turn or self.is_unproven):
            super().reply(text)
        elif text.strip():
            self.facts.append(events.Reply(text=text))

    def _drop_held(self) -> None:
        text, self.held = self.held, None
        self._count(text)

    def _hold_plan(self) -> None:
        if self._plan:
            self.held, self._plan = _with_plan(self.held, self._plan), ""

    def _count(self, text: str | None) -> None:
        if text and self._replay:
            self._replay.published[digest_of(text)] -= 1
        if text and self.bookmark:
            self.bookmark = self.bookmark.with_message(text)


class _Replay:
    """Where a pass over stored items stands, and what the chat has been told of them already."""

    def __init__(
        self,
        history: History,
        deliveries: Deliveries,
        own_turn: str | None,
        bookmark: Bookmark | None,
    ) -> None:
        self.turn = Turn("")
        """The one that is being read."""
        self.pending = deliveries.pending
        self.entered: list[str] = []
        """The pending deliveries among the items so far."""
        self.newest_has_answer = False
        self.newest_message: Item | None = None
        self.unfinished: str | None = None
        """The message that was held or streaming when the gap began."""
        self.published: Counter[str] = Counter()
        """The bookmark's digests for this turn that no stored message has matched yet."""
        self._own_turn = own_turn
        self._unread = history.unread
        self._bookmark = bookmark
        self._answered = set(deliveries.answered)
        self._steers: set[str] = set()
        """The deliveries that entered in the middle of this turn."""
        self._last_messages = {
            turn.id: item for turn, item in history.items if item.type == "agentMessage"
        }

    @property
    def is_own_turn(self) -> bool:
        return self.turn.id == self._own_turn

    @property
    def is_unread(self) -> bool:
        return self.turn.id in self._unread

    def enter(self, turn: Turn) -> None:
        self.turn, self.published, self._steers = turn, Counter(), set()
        if self._bookmark and self._bookmark.turn == turn.id:
            self.published.update(self._bookmark.closed or ())

    def note_entered(self, delivery_id: str, *, is_steer: bool) -> None:
        self.entered.append(delivery_id)
        self.newest_has_answer = False
        if is_steer:
            self._steers.add(delivery_id)

    def in_view_of(self, output: Item) -> frozenset[str]:
        if _is_stored_late(output):
            return frozenset(self.entered) - self._steers
        return frozenset(self.entered)

    def began_before_last_answer(self, tool: Item) -> bool:
        """If so, the tool does not show that the message before it was commentary."""
        is_past_last_message = self.newest_message is self._last_messages.get(self.turn.id)
        return _is_stored_late(tool) and is_past_last_message and self.turn.status == "completed"

    def reports_tool(self, tool: Item, kind: RunKind) -> bool:
        """A tool that ended before the host's restart may have been reported by the last host."""
        return self.is_own_turn and (tool.status == "inProgress" or kind is not RunKind.RECOVER)

    def is_unpublished(self, text: str) -> bool:
        return self.is_unread and self.published[digest_of(text)] <= 0

    def is_due(self, answer: str) -> bool:
        if self.is_unread:
            return self.is_unpublished(answer)
        return bool(self.entered) and self.entered[-1] not in self._answered

    def take_answer(self, answer: str) -> bool:
        """Note that the deliveries so far have this answer, and say whether to publish it."""
        is_due = self.is_due(answer)
        if is_due:
            self._answered.update(self.entered)
        self.newest_has_answer = bool(self.entered)
        return is_due


# Kinds of item


def is_output(item: Item) -> bool:
    """Whether only the model can have produced it. A kind that we do not know proves nothing."""
    return item.type in _OUTPUTS


def is_tool(item: Item) -> bool:
    return item.type in TOOL_NAMES


def is_command(item: Item) -> bool:
    """One that had to be approved was announced before it had a process, and not again."""
    return item.type == "commandExecution" or item.process_id is not None


def _is_delegation(item: Item) -> bool:
    """This is the only trace of the model's call to a subagent of the second generation."""
    return item.type == "subAgentActivity" and item.kind in ("started", "interacted", "interrupted")


def _is_scripted(item: Item) -> bool:
    """A script of the model's called this tool, which can be long after the model wrote it."""
    return item.id.startswith("exec-")


def _is_stored_late(item: Item) -> bool:
    """A command is stored where it ended, so it may have begun before a steer or an answer."""
    has_ended = item.type == "commandExecution" and item.status != "inProgress"
    return has_ended or _is_scripted(item)


def _with_plan(message: str | None, plan: str) -> str:
    return "\n\n".join(filter(None, (message, plan)))


# A tool's events


def tool_started(item: Item) -> events.ToolStarted:
    return events.ToolStarted(call=item.id, name=_name(item), detail=_detail_of(item))


def tool_ended(item: Item, *, skipped: bool = False, stopped: bool = False) -> events.ToolEnded:
    status: events.ToolStatus = "completed"
    output = _output_of(item)
    if skipped:
        status, output = "skipped", SKIPPED
    elif item.status == "declined":
        status = "declined"
    elif item.status == "failed" and stopped:
        status = "cancelled"
    elif item.status == "failed":
        status = "failed"
    return events.ToolEnded(
        call=item.id,
        name=_name(item),
        detail=_detail_of(item),
        status=status,
        output=output,
        changed_files=tuple(change.path for change in item.changes if status == "completed"),
    )


def _name(item: Item) -> str:
    return item.tool or TOOL_NAMES[item.type]


def _detail_of(item: Item) -> str:
    if item.arguments is not None:
        return _as_json(item.arguments)
    if item.type == "webSearch" and not item.query and isinstance(item.action, dict):
        return str(item.action.get("url") or "")
    if item.type == "sleep" and item.duration_ms is not None:
        return f"{item.duration_ms} ms"
    named = item.command or item.query or item.path or item.prompt or item.revised_prompt
    return named or ", ".join(change.path for change in item.changes)


def _output_of(item: Item) -> str:
    if isinstance(item.error, dict):
        return str(item.error.get("message", ""))
    if item.failure:
        return _as_json(item.failure)
    if item.type == "mcpToolCall" and isinstance(item.result, dict):
        text = _text_of(item.result.get("content"))
        structured = item.result.get("structuredContent")
        if not text and structured is not None:
            return _as_json(structured)
        return text
    if item.results:
        return _as_json(item.results)
    return item.aggregated_output or _text_of(item.content_items)


def image_of(item: Item) -> Attached | events.Notice:
    """From the item's own data. Its `savedPath` is never read: the model could put a link there."""
    try:
        data = base64.b64decode(item.result, validate=True)
    except (TypeError, ValueError):
        data = b""
    for start, name in _IMAGE_FORMATS.items():
        if data.startswith(start):
            return Attached(f"image.{name}", f"image/{name}", data)
    text = "The model made an image, but Codex did not send it."
    return events.Notice(code="image_missing", text=text)


def _text_of(parts: Any) -> str:
    if not isinstance(parts, list):
        return ""
    return "\n".join(_part_text(part) for part in parts if isinstance(part, dict))


def _part_text(part: dict[str, Any]) -> str:
    """Media are only named: their data would swamp the event."""
    if isinstance(part.get("resource"), dict):
        part = {"type": "resource", **part["resource"]}
    if "text" in part:
        return str(part["text"])
    kind = str(part.get("type"))
    return f"[{part.get('uri') or _MEDIA.get(kind, kind)}]"


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
