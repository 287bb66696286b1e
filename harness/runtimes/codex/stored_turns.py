"""Reads a thread's stored turns, which say what became of each delivery after a crash or a gap.

A turn can hold any number of items, and one item can be a message with 20 MB of images. So turns
are listed without their items, and the items are then read one to a request. A thread that an old
Codex began cannot be read so: for it, every Codex offers only whole turns.
"""

import re
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.runtimes.codex.names import TOOL_NAMES
from harness.runtimes.codex.records import Bookmark
from protocol import CodexClient, FrameTooLarge, ProtocolViolation, RpcError
from protocol.messages import Item, Thread, Turn, parse_item

MAX_SNAPSHOT_BYTES = 8 * 1024 * 1024
"""A running turn is asked for whole only while its stored items are smaller than this.

In a larger one, a tool that began in a gap is announced only when it ends, and its approval shows
no diff.
"""
MAX_OUTPUT_BYTES = 32 * 1024 * 1024
"""Of the tools' results that one reading keeps. It keeps the newest."""

_PAGE_TURNS = 20
_PAGE_WHOLE_TURNS = 2
_RECENT_TURNS = 6
_NO_TURNS = "not materialized"
_CANNOT_LIST_ITEMS = "not supported"
_DELIVERY_ID = re.compile("[0-9a-f]{16}")
"""As every release of Midturn has made them. Codex's terminal client gives its messages UUIDs."""
_LEFT_OUT = "[Left out: the tools gave too much output while Codex was out of sight.]"

RawItem: TypeAlias = dict[str, Any]
T = TypeVar("T")


class StoredItem(NamedTuple):
    turn: Turn
    item: Item


class History(NamedTuple):
    items: Sequence[StoredItem]
    """Oldest first."""
    unread: Collection[str] = ()
    """The turns from the bookmark on. Each of their replies is due unless the bookmark has it.

    Of an earlier turn, all that is known is which deliveries have a reply.
    """
    has_interrupted: bool = False
    """A turn that was read has been interrupted, perhaps before it had stored any item."""


class _TurnPage(Struct, rename="camel"):
    data: list[Turn] = []
    next_cursor: str | None = None


class _Listed(Struct):
    item: dict[str, Any]


class _ItemPage(Struct, rename="camel"):
    data: list[_Listed]
    next_cursor: str | None = None


class Resumed(msgspec.Struct, rename="camel"):
    """A thread at the instant of subscribing: the connection hears all that follows, no more."""

    thread: Thread
    initial_turns_page: _TurnPage | None = None
    has_other_permissions: bool = False
    """They differ from what the resume asked for. This is our finding, and not in Codex's reply."""

    @property
    def busy(self) -> bool:
        return self.thread.status.type == "active"

    @property
    def newest(self) -> Turn | None:
        if self.initial_turns_page is None:
            return None
        return next(iter(self.initial_turns_page.data), None)

    @property
    def running(self) -> Turn | None:
        """If it came with its items, they include the tools that have started and not ended."""
        if not self.busy or self.initial_turns_page is None:
            return None
        turns = self.initial_turns_page.data
        return next((turn for turn in turns if turn.status == "inProgress"), None)


class Turns:
    """Iterates over a thread's stored turns, newest first. `Items` gives what each holds."""

    def __init__(
        self, client: CodexClient, thread: str, whole_turns_a_page: int = _PAGE_WHOLE_TURNS
    ) -> None:
        self._client = client
        self._thread = thread
        self._whole_turns_a_page = whole_turns_a_page
        self._view: dict[str, Any] | None = None
        self._page: deque[Turn] = deque()
        self._cursor: str | None = None
        self._has_more = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Turn:
        while self._has_more and not self._page:
            page = await self._next_page()
            self._page, self._cursor = deque(page.data), page.next_cursor
            self._has_more = page.next_cursor is not None
        if not self._page:
            raise StopAsyncIteration
        return self._page.popleft()

    async def _next_page(self) -> _TurnPage:
        if self._view is None:
            self._view = {"limit": _PAGE_TURNS, "itemsView": "notLoaded"}
            if not await _lists_items(self._client, self._thread):
                self._view = {"limit": self._whole_turns_a_page, "itemsView": "full"}
        params = {"threadId": self._thread, "sortDirection": "desc", "cursor": self._cursor}
        try:
            return await _ask(self._client, "thread/turns/list", params | self._view, _TurnPage)
        except RpcError as error:
            if _NO_TURNS in error.message:
                return _TurnPage([])
            raise


class Items:
    """Iterates over a turn's items, newest first. Keep no more of each than is needed."""

    def __init__(self, client: CodexClient, thread: str, turn: Turn) -> None:
        self._client = client
        self._params = {"threadId": thread, "turnId": turn.id, "sortDirection": "desc", "limit": 1}
        self._page: deque[RawItem] = deque(reversed(turn.items))
        self._cursor: str | None = None
        self._has_more = turn.items_view == "notLoaded"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RawItem:
        while self._has_more and not self._page:
            page = await self._next_page()
            self._page, self._cursor = deque(each.item for each in page.data), page.next_cursor
            self._has_more = page.next_cursor is not None
        if not self._page:
            raise StopAsyncIteration
        return self._page.popleft()

    async def _next_page(self) -> _ItemPage:
        method, params = "thread/items/list", self._params | {"cursor": self._cursor}
        try:
            return await _ask(self._client, method, params, _ItemPage)
        except FrameTooLarge as error:
            # The page has only this item, so what was left out lies within it.
            return _convert(method, msgspec.json.decode(error.abridged), _ItemPage)


async def resume(
    client: CodexClient,
    thread: str,
    options: Mapping[str, Any],
    *,
    with_turn: bool,
    load: Callable[[str, dict[str, Any]], Awaitable[Any]] | None = None,
) -> tuple[Resumed, dict[str, Any]]:
    """Also return the whole reply, which has the thread's settings.

    `load` sends the resume itself, which may take longer than any other request.
    """
    params = {"threadId": thread, "excludeTurns": True, **options}
    if with_turn:
        view = await _view(client, thread)
        params["initialTurnsPage"] = {"limit": 1, "sortDirection": "desc", "itemsView": view}
    reply = await (load or client.request)("thread/resume", params)
    resumed = _convert("thread/resume", reply, Resumed)
    if resumed.busy:
        # After a review, that reply calls the thread active until its next turn.
        resumed.thread = await client.read_thread(thread)
    return resumed, reply


async def _view(client: CodexClient, thread: str) -> str:
    """How much of the newest turn a resume asks for.

    Only a whole running turn shows the tools that have started and not ended, such as an edit that
    waits for approval. So it is worth having, if it is small.
    """
    with suppress(RpcError):  # The resume will say what is wrong with the thread.
        if not await _lists_items(client, thread):
            return "full"
        if (await client.read_thread(thread)).status.type != "active":
            return "notLoaded"
        newest = await client.last_turn(thread)
        if newest is None or await _is_small(Items(client, thread, newest)):
            return "full"
    return "notLoaded"


async def _is_small(items: Items) -> bool:
    size = 0
    async for raw in items:
        size += len(msgspec.json.encode(raw))
        if size > MAX_SNAPSHOT_BYTES:
            return False
    return True


async def _lists_items(client: CodexClient, thread: str) -> bool:
    try:
        # No turn has this id, so the answer is empty.
        await client.request("thread/items/list", {"threadId": thread, "turnId": "-", "limit": 1})
    except RpcError as error:
        if _CANNOT_LIST_ITEMS in error.message:
            return False
        raise
    return True


def is_delivery(raw: RawItem) -> bool:
    """Whether Midturn sent this message, in any run and from any host."""
    return _DELIVERY_ID.fullmatch(str(raw.get("clientId"))) is not None


def drop_content(raw: RawItem) -> None:
    """A message repeats its images. All that stays is another client's words, as `text`."""
    content = raw.pop("content", None)
    if raw.get("type") == "userMessage" and isinstance(content, list) and not is_delivery(raw):
        raw["text"] = "\n".join(filter(None, map(_words_of, content)))


def _words_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "localImage"}:
            return "[image]"
    return ""


class _Reader:
    """Reads items without what makes them large."""

    def __init__(self, client: CodexClient, thread: str) -> None:
        self._client = client
        self._thread = thread
        self._output_bytes = 0

    async def items_of(self, turn: Turn) -> list[Item]:
        """Newest first."""
        return [self._keep(raw, turn) async for raw in Items(self._client, self._thread, turn)]

    def _keep(self, raw: RawItem, turn: Turn) -> Item:
        is_review_prompt = turn.root_turn_id not in (None, turn.id) and not raw.get("clientId")
        if not is_review_prompt:  # Codex wrote that, so it is read with no text.
            drop_content(raw)
        item = parse_item(raw)
        if item.type not in TOOL_NAMES or item.status == "inProgress":
            return item
        self._output_bytes += len(msgspec.json.encode(raw))
        if self._output_bytes <= MAX_OUTPUT_BYTES:
            return item
        changes = [replace(change, diff="") for change in item.changes]
        emptied = replace(item, changes=changes, result=None, results=None, content_items=None)
        return replace(emptied, aggregated_output=_LEFT_OUT)


async def read_back(
    client: CodexClient,
    thread: str,
    wanted: Collection[str],
    running: Turn | None = None,
    steers: Collection[str] = (),
    bookmark: Bookmark | None = None,
) -> History:
    """The items from the oldest of the wanted deliveries on, or from the bookmark if that is older.

    `steers` are newer than the others, so the whole thread need not be searched for a lost one.
    """
    reader, turns = _Reader(client, thread), Turns(client, thread)
    items: list[StoredItem] = []
    sought, oldest = set(wanted), 0
    turn_ids: list[str] = []
    unread: list[str] | None = None
    has_interrupted = False

    async def take(turn: Turn) -> None:
        nonlocal oldest, unread, has_interrupted
        is_marked = bookmark is not None and turn.id == bookmark.turn
        if bookmark and is_marked and bookmark.closed is None:
            unread, oldest = list(turn_ids), len(items)
        else:
            has_interrupted |= turn.status == "interrupted"
        turn_ids.append(turn.id)
        for item in await reader.items_of(turn):
            items.append(StoredItem(turn, item))
            if item.client_id in sought:
                sought.remove(item.client_id)
                oldest = len(items)
        if is_marked and unread is None:
            unread, oldest = list(turn_ids), len(items)

    others = sought.difference(steers) or set(sought)
    if running:
        await take(running)
    while sought & others or (bookmark and unread is None):
        turn = await anext(turns, None)
        if turn is None:
            break
        if not (running and turn.id == running.id):
            await take(turn)
    if bookmark and bookmark.turn is None:
        unread, oldest = turn_ids, len(items)
    # Without its turn, which another client may have taken back, a bookmark says nothing.
    return History(items[:oldest][::-1], frozenset(unread or ()), has_interrupted)


async def before_goal(client: CodexClient, thread: str) -> Bookmark | None:
    """Where the thread's last series of turns without input begins, if it ends with one."""
    bookmark = None
    async for turn in Turns(client, thread):
        async for raw in Items(client, thread, turn):
            if raw.get("type") in ("userMessage", "enteredReviewMode"):
                return bookmark
        bookmark = Bookmark(turn.id)
    return bookmark


async def newest_turn(client: CodexClient, thread: str) -> str | None:
    try:
        last = await client.last_turn(thread)
    except RpcError as error:
        if _NO_TURNS in error.message:
            return None
        raise
    if last is None:
        return None
    return last.id


async def recent_turn(client: CodexClient, thread: str, turn_id: str) -> list[StoredItem]:
    """For a turn without a client id. A review is stored as two turns, in either order."""
    turns = Turns(client, thread)
    for _ in range(_RECENT_TURNS):
        turn = await anext(turns, None)
        if turn and turn.id == turn_id:
            items = await _Reader(client, thread).items_of(turn)
            return [StoredItem(turn, item) for item in reversed(items)]
    return []


async def may_be_continuation(client: CodexClient, thread: str, turn: Turn) -> bool:
    """Whether the turn may be one that we began with no input, and have not steered.

    Another client may have steered such a turn, but no message can have opened it.
    """
    opens_with_message = False
    async for raw in Items(client, thread, turn):
        if is_delivery(raw):
            return False
        if raw.get("type") != "contextCompaction":  # Codex may compact before it takes the input.
            opens_with_message = raw.get("type") == "userMessage"
    return not opens_with_message


async def _ask(client: CodexClient, method: str, params: Mapping[str, Any], reply: type[T]) -> T:
    given = {name: value for name, value in params.items() if value is not None}
    return _convert(method, await client.request(method, given), reply)


def _convert(method: str, result: Any, reply: type[T]) -> T:
    try:
        return msgspec.convert(result, reply)
    except msgspec.ValidationError as error:
        raise ProtocolViolation(f"Codex's reply to {method} is malformed: {error}") from error
