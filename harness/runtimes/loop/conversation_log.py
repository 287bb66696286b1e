"""A session's conversation, and the log that it is stored as.

The log only grows, until a compaction replaces it. A result is written the moment its tool ends,
so that a crash keeps it, and taking something back is a record of its own. Playing the log back
gives the messages, with the results in the order of their calls. So the log up to the start of a
run is the conversation as it was then.
"""

import hashlib
from collections.abc import Collection
from enum import IntEnum
from itertools import takewhile
from typing import Self, TypeAlias

import anyio
import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from harness.errors import ConfigError, StoreError
from harness.queue.model import Part
from harness.queue.text import encodable
from harness.runtimes import streaming
from harness.runtimes.contract import Transcript
from harness.runtimes.loop.model import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolMessage,
    UserMessage,
)

VERSION = 1
LOST = "The host stopped before this call's result was recorded. It may or may not have run."
REMOVED = "[Removed: the provider rejected this.]"
IMAGE_REMOVED = "[Image removed: the provider rejected it.]"
_LARGE_BYTES = 1024 * 1024


class Cut(IntEnum):
    """How much to leave out for a provider that rejects the history. Each includes the last."""

    UNANSWERED_IMAGES = 1
    IMAGES_AND_STATE = 2
    UNANSWERED_TEXT = 3


class Withdrawn(Struct, tag="withdrawn", omit_defaults=True):
    """These deliveries were taken back before the model had answered them."""

    deliveries: tuple[str, ...]
    with_work: bool = False
    """All that follows the first of them goes too, since the model did it for them."""

    def has(self, message: Message) -> bool:
        return isinstance(message, UserMessage) and message.delivery in self.deliveries


class ContentRemoved(Struct, tag="pared"):
    """The provider took the history only after this cut."""

    cut: Cut
    spared: tuple[str, ...]


class Stopped(Struct, tag="stopped"):
    """A run was stopped here."""


Entry: TypeAlias = Message | Withdrawn | ContentRemoved | Stopped


class _Record(Struct):
    version: int
    entry: Raw


_entries: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


def _encode(entry: Entry) -> bytes:
    return msgspec.json.encode({"version": VERSION, "entry": entry})


def _decode(item: bytes) -> Entry:
    try:
        record = msgspec.json.decode(item, type=_Record)
        if record.version == VERSION:
            return _entries.decode(record.entry)
        fault = f"has format version {record.version}, and this Midturn reads {VERSION}"
    except msgspec.DecodeError as error:
        fault = f"is damaged ({error})"
    raise StoreError(f"The stored conversation {fault}. /new starts a fresh one.")


async def _pause_if_large(item: bytes) -> None:
    """Reading 20 MiB of images, decoding them and hashing them each hold the event loop."""
    if len(item) > _LARGE_BYTES:
        await anyio.lowlevel.checkpoint()


class _LogEnd:
    """Follows the end of a log that is being read."""

    def __init__(self) -> None:
        self.length = 0
        self._first = self._last = b""

    def advance(self, item: bytes) -> None:
        if not self.length:
            self._first = item
        self._last = item
        self.length += 1

    async def place(self) -> str:
        """The length, and a digest by which to tell it from a log that a compaction began anew."""
        digest = hashlib.sha256()
        for item in self._first, self._last:
            for start in range(0, len(item), _LARGE_BYTES):
                digest.update(item[start : start + _LARGE_BYTES])
                await _pause_if_large(item)
        return f"{self.length}:{digest.hexdigest()[:16]}"


async def length_before(log: streaming.Snapshot, place: str | None) -> int:
    """How many items the log had at that place, or has now."""
    end, wanted = _LogEnd(), (place or "").partition(":")[0]
    async for item in log:
        if str(end.length) == wanted:
            break
        end.advance(item)
    if place not in (None, await end.place()):
        raise ConfigError(
            "the conversation cannot go back to that run: it has been compacted since"
        )
    return end.length


async def first_items(log: streaming.Snapshot, count: int) -> streaming.Items:
    items = aiter(log)
    for _ in range(count):
        yield await anext(items)


def synthetic_message(text: str) -> UserMessage:
    """A user message that is not from a user."""
    return UserMessage((Part(encodable(text)),))


class History:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self.messages: list[Message] = []
        self.stopped = False
        """The last thing that happened is that a run was stopped."""
        self.place = ""
        """Where the log ended when it was loaded, for `length_before`."""

    @classmethod
    async def load(cls, transcript: Transcript, *, with_content: bool = True) -> Self:
        """Read the log, and give a result to every call that a crash left without one."""
        history, end = cls(transcript), _LogEnd()
        async for item in await streaming.snapshot(transcript):
            end.advance(item)
            await _pause_if_large(item)
            entry = _decode(item)
            await _pause_if_large(item)
            if not with_content:
                entry = _without_content(entry)
            history._apply(entry)
        history.place = await end.place()
        answered = {m.call for m in history._unanswered() if isinstance(m, ToolMessage)}
        for call in history._last_calls():
            if call.id not in answered:
                history.add(ToolMessage(call.id, LOST, failed=True))
        return history

    def add(self, entry: Entry) -> None:
        self._transcript.append(_encode(entry))
        self._apply(entry)

    def restart(self, message: UserMessage) -> None:
        self._transcript.replace([_encode(message)])
        self.messages = [message]

    def deliveries(self) -> dict[str, bool]:
        """Each delivery in the history, and whether the model has spoken since."""
        start = self._unanswered_start()
        return {
            message.delivery: index < start
            for index, message in enumerate(self.messages)
            if isinstance(message, UserMessage) and message.delivery
        }

    def with_content_removed(self, cut: Cut, spared: Collection[str]) -> list[Message]:
        """The messages after `cut`, which leaves the deliveries in `spared` whole."""
        start = self._unanswered_start()
        messages: list[Message] = []
        for index, message in enumerate(self.messages):
            if isinstance(message, UserMessage) and message.delivery in spared:
                messages.append(message)
            else:
                messages.append(_after_cut(message, cut, unanswered=index >= start))
        return messages

    def _apply(self, entry: Entry) -> None:
        self.stopped = isinstance(entry, Stopped)
        match entry:
            case Stopped():
                pass
            case Withdrawn(with_work=True):
                self.messages = list(takewhile(lambda each: not entry.has(each), self.messages))
            case Withdrawn():
                self.messages = [each for each in self.messages if not entry.has(each)]
            case ContentRemoved():
                self.messages = self.with_content_removed(entry.cut, entry.spared)
            case ToolMessage():
                order = [call.id for call in self._last_calls()]
                earlier = set(order[: order.index(entry.call)])
                ahead = sum(
                    isinstance(m, ToolMessage) and m.call in earlier for m in self._unanswered()
                )
                self.messages.insert(self._unanswered_start() + ahead, entry)
            case _:
                self.messages.append(entry)

    def _unanswered_start(self) -> int:
        """Where the messages begin that the model has not answered."""
        index = len(self.messages)
        while index and not isinstance(self.messages[index - 1], AssistantMessage):
            index -= 1
        return index

    def _unanswered(self) -> list[Message]:
        return self.messages[self._unanswered_start() :]

    def _last_calls(self) -> tuple[ToolCall, ...]:
        start = self._unanswered_start()
        if not start:
            return ()
        last = self.messages[start - 1]
        assert isinstance(last, AssistantMessage)
        return last.calls


def _after_cut(message: Message, cut: Cut, *, unanswered: bool) -> Message:
    blank = unanswered and cut >= Cut.UNANSWERED_TEXT
    match message:
        case UserMessage() if blank and message.delivery:
            return replace(message, parts=(Part(REMOVED),))
        case UserMessage() if unanswered or cut >= Cut.IMAGES_AND_STATE:
            return replace(message, parts=tuple(map(_without_images, message.parts)))
        case ToolMessage() if blank:
            return replace(message, text=REMOVED)
        case AssistantMessage() if cut >= Cut.IMAGES_AND_STATE:
            return replace(message, state={})
    return message


def _without_content(entry: Entry) -> Entry:
    """All that a recovery needs: who spoke, and which calls have their results."""
    match entry:
        case UserMessage():
            return replace(entry, parts=())
        case ToolMessage():
            return replace(entry, text="")
        case AssistantMessage():
            return AssistantMessage(calls=tuple(replace(c, arguments="") for c in entry.calls))
    return entry


def _without_images(part: Part) -> Part:
    if not part.images:
        return part
    return Part(f"{part.text}\n{IMAGE_REMOVED}")
