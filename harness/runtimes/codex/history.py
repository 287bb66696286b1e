"""After a crash or a lost reply, the thread's stored turns say what became of each delivery."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from harness.runtimes.codex.in_force import InForce, read_in_force
from harness.runtimes.codex.tracking.bookmark import Bookmark
from harness.runtimes.codex.tracking.stored import History, Resumed, Stored
from protocol import CodexClient, ProtocolViolation, RpcError
from protocol.messages import Turn, parse_item

_NEWEST_TURN = {"limit": 1, "sortDirection": "desc", "itemsView": "full"}
_PAGE_TURNS = 2
_NO_TURNS = "not materialized"


async def resume(
    client: CodexClient, thread: str, options: Mapping[str, Any], *, with_turn: bool
) -> tuple[Resumed, InForce]:
    page = None
    if with_turn:
        page = _NEWEST_TURN
    params = {"threadId": thread, "excludeTurns": True, "initialTurnsPage": page, **options}
    reply = await client.request(
        "thread/resume", {k: v for k, v in params.items() if v is not None}
    )
    try:
        resumed = msgspec.convert(reply, Resumed)
    except msgspec.ValidationError as error:
        raise ProtocolViolation(f"Codex's reply to thread/resume is malformed: {error}") from error
    if resumed.busy:
        # After a review, that reply calls the thread active until its next turn.
        resumed.thread = await client.read_thread(thread)
    return resumed, read_in_force("thread/resume", reply)[1]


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
    items: list[Stored] = []
    sought, oldest = set(wanted), 0
    turn_ids: list[str] = []
    unread: list[str] | None = None

    def take(turn: Turn) -> None:
        nonlocal oldest, unread
        is_marked = bookmark is not None and turn.id == bookmark.turn
        if bookmark and is_marked and bookmark.closed is None:
            unread, oldest = list(turn_ids), len(items)
        turn_ids.append(turn.id)
        for item in map(parse_item, reversed(turn.items)):
            items.append(Stored(turn, item))
            if item.client_id in sought:
                sought.remove(item.client_id)
                oldest = len(items)
        if is_marked and unread is None:
            unread, oldest = list(turn_ids), len(items)

    others, cursor = sought.difference(steers) or set(sought), None
    if running:
        take(running)
    while sought & others or (bookmark and unread is None):
        turns, cursor = await _page(client, thread, cursor)
        for turn in turns:
            if not (running and turn.id == running.id):
                take(turn)
        if cursor is None:
            break
    if bookmark and bookmark.turn is None:
        unread, oldest = turn_ids, len(items)
    # Without its turn, which another client may have taken back, a bookmark says nothing.
    return History(items[:oldest][::-1], frozenset(unread or ()))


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


async def recent_turn(client: CodexClient, thread: str, turn_id: str) -> list[Stored]:
    """For a turn without a client id. A review is stored as two turns, in either order."""
    turns, _ = await _page(client, thread, None)
    return [Stored(t, parse_item(raw)) for t in turns if t.id == turn_id for raw in t.items]


async def _page(
    client: CodexClient, thread: str, cursor: str | None
) -> tuple[list[Turn], str | None]:
    try:
        return await client.list_turns(thread, cursor=cursor, limit=_PAGE_TURNS)
    except RpcError as error:
        if _NO_TURNS in error.message:
            return [], None
        raise
