"""Reads, writes and forks a transcript a page at a time, since it can be larger than memory.

`Transcript` and `fork_thread` deal in whole lists, which is all that most runtimes need. The
built-in ones use this module instead, and still work with any `Transcript` that they are given.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple, TypeAlias

from harness.runtimes.contract import Transcript
from harness.runtimes.setup import Conversation, Forks, Setup

Items: TypeAlias = AsyncGenerator[bytes, None]
"""Whoever iterates over it must close it."""


class Page(NamedTuple):
    items: Sequence[bytes]
    next: Callable[[], Awaitable["Page"]] | None = None


class Snapshot:
    """A transcript's items as they were at one moment. It can be read any number of times."""

    def __init__(self, first: Page) -> None:
        self._first = first

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _Cursor(self._first)


class _Cursor(AsyncIterator[bytes]):
    """Unlike a generator, it can be dropped halfway without being closed."""

    def __init__(self, page: Page) -> None:
        self._items, self._next = iter(page.items), page.next

    async def __anext__(self) -> bytes:
        while (item := next(self._items, None)) is None:
            if self._next is None:
                raise StopAsyncIteration
            page = await self._next()
            self._items, self._next = iter(page.items), page.next
        return item


class PagedTranscript(ABC):
    """The harness's own `Transcript`."""

    @abstractmethod
    async def snapshot(self) -> Snapshot:
        """Reading it raises `ConfigError` if the transcript has been replaced in the meantime."""

    @abstractmethod
    async def rewrite(self, items: Items) -> None:
        """`Transcript.replace` over many commits. A crash leaves all old items or all new ones."""


async def snapshot(transcript: Transcript) -> Snapshot:
    if isinstance(transcript, PagedTranscript):
        return await transcript.snapshot()
    return Snapshot(Page(await transcript.load()))


async def rewrite(transcript: Transcript, items: Items) -> None:
    if isinstance(transcript, PagedTranscript):
        await transcript.rewrite(items)
    else:
        transcript.replace(await _collect(items))


class Fork(NamedTuple):
    thread: str | None
    items: Items

    @classmethod
    def of(cls, conversation: Conversation) -> "Fork":
        async def items() -> Items:
            for item in conversation.transcript:
                yield item

        return cls(conversation.thread, items())


class StreamsForks(ABC):
    """A runtime that can fork a conversation without holding all of it."""

    @abstractmethod
    async def stream_fork(
        self, thread: str | None, source: Snapshot, before: str | None, setup: Setup
    ) -> Fork:
        """Copy a conversation up to the mark `before`, to run with `setup`, as `fork_thread` does.

        `thread` is its name and `source` its transcript. The copy's items come as a stream.
        """

    async def fork_thread(
        self, source: Conversation, before: str | None, setup: Setup
    ) -> Conversation:
        """Copy `source` up to the mark `before`, or whole for `None`, to run with `setup`."""
        items = Snapshot(Page(source.transcript))
        copy = await self.stream_fork(source.thread, items, before, setup)
        return Conversation(copy.thread, await _collect(copy.items))


async def fork(
    runtime: Forks, thread: str | None, source: Snapshot, before: str | None, setup: Setup
) -> Fork:
    """A runtime with a `fork_thread` of its own, a subclass included, gets the whole list."""
    if isinstance(runtime, StreamsForks) and type(runtime).fork_thread is StreamsForks.fork_thread:
        return await runtime.stream_fork(thread, source, before, setup)
    whole = Conversation(thread, [item async for item in source])
    return Fork.of(await runtime.fork_thread(whole, before, setup))


async def _collect(items: Items) -> list[bytes]:
    async with aclosing(items):
        return [item async for item in items]
