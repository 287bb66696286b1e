"""After a crash or a lost reply, the thread's stored turns say what became of each delivery.

Items are read as parts of their turns: `thread/items/list` is refused by Codex 0.144, and by later
versions for a thread that it began.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from harness.runtimes.contract import Run
from protocol import CodexClient, ProtocolViolation, RpcError
from protocol.messages import Item, Thread, Turn, parse_item

T = TypeVar("T")

_NEWEST_FIRST = {"sortDirection": "desc", "itemsView": "full"}
_PAGE_TURNS = 2


class Stored(NamedTuple):
    turn: Turn
    item: Item


class _Page(msgspec.Struct, rename="camel"):
    data: list[Turn] = []
    next_cursor: str | None = None


class Resumed(msgspec.Struct, rename="camel"):
    """A thread at the instant of subscribing: the connection hears all that follows, no more."""

    thread: Thread
    initial_turns_page: _Page | None = None

    @property
    def busy(self) -> bool:
        return self.thread.status.type == "active"

    @property
    def running(self) -> Turn | None:
        """Only here does Codex list the tools that have started and not ended."""
        turns = self.initial_turns_page.data if self.busy and self.initial_turns_page else []
        return next((turn for turn in turns if turn.status == "inProgress"), None)


async def resume(
    client: CodexClient, thread: str, options: Mapping[str, Any], *, with_turn: bool
) -> Resumed:
    page = {"limit": 1, **_NEWEST_FIRST} if with_turn else None
    params = {"threadId": thread, "excludeTurns": True, "initialTurnsPage": page, **options}
    return await _ask(client, "thread/resume", params, Resumed)


async def read_back(
    client: CodexClient, thread: str, wanted: Collection[str], running: Turn | None = None
) -> list[Stored]:
    """The items from the oldest of the wanted deliveries on, oldest first."""
    items: list[Stored] = []
    sought, oldest = set(wanted), 0

    def take(turn: Turn) -> None:
        nonlocal oldest
        for item in map(parse_item, reversed(turn.items)):
            items.append(Stored(turn, item))
            if item.client_id in sought:
                sought.remove(item.client_id)
                oldest = len(items)

    if running:
        take(running)
    cursor = None
    while sought:
        page = await _page(client, thread, cursor)
        for turn in page.data:
            if not (running and turn.id == running.id):
                take(turn)
        if (cursor := page.next_cursor) is None:
            break
    return items[:oldest][::-1]


async def recent_turn(client: CodexClient, thread: str, turn_id: str) -> list[Stored]:
    """For a turn without a client id. A review is stored as two turns, in either order."""
    turns = [turn for turn in (await _page(client, thread, None)).data if turn.id == turn_id]
    return [Stored(turn, parse_item(raw)) for turn in turns for raw in turn.items]


def report_missing(run: Run, items: Sequence[Stored], unsent: str | None = None) -> None:
    """`unsent` is a delivery that never left us, so that its next try is not a second one."""
    found = {unsent, *(item.client_id for _, item in items)}
    for delivery_id in run.pending():
        if delivery_id not in found:
            run.missing(delivery_id)


async def _page(client: CodexClient, thread: str, cursor: str | None) -> _Page:
    params = {"threadId": thread, "cursor": cursor, "limit": _PAGE_TURNS, **_NEWEST_FIRST}
    try:
        return await _ask(client, "thread/turns/list", params, _Page)
    except RpcError as error:
        if "not materialized" in error.message:
            return _Page()
        raise


async def _ask(client: CodexClient, method: str, params: dict[str, Any], reply: type[T]) -> T:
    given = {key: value for key, value in params.items() if value is not None}
    try:
        return msgspec.convert(await client.request(method, given), reply)
    except msgspec.ValidationError as error:
        raise ProtocolViolation(f"Codex's reply to {method} is malformed: {error}") from error
