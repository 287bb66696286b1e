"""After a crash or a lost reply, the thread's stored turns say what became of each delivery."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from harness.runtimes.contract import Run
from protocol import CodexClient, ProtocolViolation, RpcError
from protocol.messages import Item, Thread, Turn, parse_item

_NEWEST_TURN = {"limit": 1, "sortDirection": "desc", "itemsView": "full"}
_PAGE_TURNS = 2


class Stored(NamedTuple):
    turn: Turn
    item: Item


class _Page(msgspec.Struct):
    data: list[Turn] = []


class Resumed(msgspec.Struct, rename="camel"):
    """A thread at the instant of subscribing: the connection hears all that follows, no more."""

    thread: Thread
    initial_turns_page: _Page | None = None

    @property
    def busy(self) -> bool:
        return self.thread.status.type == "active"

    @property
    def newest(self) -> Turn | None:
        return next(iter(self.initial_turns_page.data), None) if self.initial_turns_page else None

    @property
    def running(self) -> Turn | None:
        """Only here does Codex list the tools that have started and not ended."""
        turns = self.initial_turns_page.data if self.busy and self.initial_turns_page else []
        return next((turn for turn in turns if turn.status == "inProgress"), None)


async def resume(
    client: CodexClient, thread: str, options: Mapping[str, Any], *, with_turn: bool
) -> Resumed:
    page = _NEWEST_TURN if with_turn else None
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
    return resumed


async def read_back(
    client: CodexClient,
    thread: str,
    wanted: Collection[str],
    running: Turn | None = None,
    steers: Collection[str] = (),
) -> list[Stored]:
    """The items from the oldest of the wanted deliveries on, oldest first.

    `steers` are newer than the others, so the whole thread need not be searched for a lost one.
    """
    items: list[Stored] = []
    sought, oldest = set(wanted), 0

    def take(turn: Turn) -> None:
        nonlocal oldest
        for item in map(parse_item, reversed(turn.items)):
            items.append(Stored(turn, item))
            if item.client_id in sought:
                sought.remove(item.client_id)
                oldest = len(items)

    others, cursor = sought.difference(steers) or set(sought), None
    if running:
        take(running)
    while sought & others:
        turns, cursor = await _page(client, thread, cursor)
        for turn in turns:
            if not (running and turn.id == running.id):
                take(turn)
        if cursor is None:
            break
    return items[:oldest][::-1]


async def recent_turn(client: CodexClient, thread: str, turn_id: str) -> list[Stored]:
    """For a turn without a client id. A review is stored as two turns, in either order."""
    turns, _ = await _page(client, thread, None)
    return [Stored(t, parse_item(raw)) for t in turns if t.id == turn_id for raw in t.items]


def report_missing(run: Run, items: Sequence[Stored], unsent: str | None = None) -> None:
    """`unsent` is a delivery that never left us, so that its next try is not a second one."""
    found = {unsent, *(item.client_id for _, item in items)}
    for delivery_id in run.pending():
        if delivery_id not in found:
            run.missing(delivery_id)


async def _page(
    client: CodexClient, thread: str, cursor: str | None
) -> tuple[list[Turn], str | None]:
    try:
        return await client.list_turns(thread, cursor=cursor, limit=_PAGE_TURNS)
    except RpcError as error:
        if "not materialized" in error.message:
            return [], None
        raise
