"""Finds what a room was sent while no socket was open. Slack itself retries only for minutes."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from decimal import Decimal
from typing import Any

import msgspec
from slack_sdk.web.async_client import AsyncWebClient

from harness.connectors.platform import Refused
from harness.connectors.slack.client import patiently
from harness.connectors.slack.events import Event

PAGE = 200
MAX_THREADS = 20
_DISORDER_S = 60
_MAX_TAKEN = 100


class Cursor(msgspec.Struct):
    """How far one room has been taken. A message's `ts` is its id, and its time by Slack's clock.

    Events may overtake one another, so the last minute is kept message by message.
    """

    floor: Decimal
    """All up to here has been taken, or is not for us."""
    taken: list[Decimal] = []
    threads: list[str] = []
    """Where the bot wrote last. History leaves replies out, and these roots may be far back."""

    def has(self, ts: str) -> bool:
        return Decimal(ts) <= self.floor or Decimal(ts) in self.taken

    def add(self, ts: str) -> None:
        self.taken = sorted({*self.taken, Decimal(ts)})
        self.raise_floor(max([self.taken[-1] - _DISORDER_S, *self.taken[:-_MAX_TAKEN]]))

    def raise_floor(self, ts: Decimal) -> None:
        self.floor = max(self.floor, ts)
        self.taken = [each for each in self.taken if each > self.floor]

    def watch(self, thread: str) -> None:
        self.threads = [*(each for each in self.threads if each != thread), thread][-MAX_THREADS:]


async def own_rooms(web: AsyncWebClient) -> list[str]:
    kinds = "public_channel,private_channel,im,mpim"
    pages = _pages(web.users_conversations, "channels", types=kinds, exclude_archived=True)
    return [room["id"] async for page in pages for room in page]


async def read_roots(web: AsyncWebClient, room: str, cursor: Cursor, own_id: str) -> list[Event]:
    """All since the floor or the bot's joining, and the rest of that page, for its new replies."""
    roots = []
    async with aclosing(_pages(web.conversations_history, "messages", channel=room)) as pages:
        async for page in pages:
            roots += page
            if joined_at(page, own_id) or any(Decimal(root["ts"]) <= cursor.floor for root in page):
                break
    return roots


async def read_missed(
    web: AsyncWebClient, room: str, cursor: Cursor, roots: list[Event]
) -> list[Event]:
    """The roots and the replies that the cursor does not have, oldest first."""
    messages = {root["ts"]: root for root in roots}
    threads = [thread for thread in cursor.threads if thread not in messages]
    threads += [root["ts"] for root in roots if Decimal(root.get("latest_reply", 0)) > cursor.floor]
    for thread in threads:
        wanted = {"channel": room, "ts": thread, "oldest": f"{cursor.floor:.6f}"}
        try:
            async for page in _pages(web.conversations_replies, "messages", **wanted):
                messages |= {reply["ts"]: reply for reply in page}
        except Refused:
            continue  # It has been deleted.
    return [messages[ts] for ts in sorted(messages, key=Decimal) if not cursor.has(ts)]


def newest(roots: list[Event]) -> Decimal:
    return max((Decimal(root.get("latest_reply", root["ts"])) for root in roots), default=Decimal())


def joined_at(roots: list[Event], user: str) -> Decimal | None:
    for root in roots:
        if root.get("subtype") in ("channel_join", "group_join") and root.get("user") == user:
            return Decimal(root["ts"])
    return None


async def _pages(
    method: Callable[..., Awaitable[Any]], key: str, **arguments: Any
) -> AsyncGenerator[list[Any], None]:
    while True:
        answer = await patiently(method, limit=PAGE, **arguments)
        yield answer[key]
        arguments["cursor"] = answer.get("response_metadata", {}).get("next_cursor")
        if not arguments["cursor"]:
            return
