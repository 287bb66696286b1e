"""Polls for updates, and translates them.

The cursor is Telegram's own: it keeps an update, for up to a day, until a poll asks for later ones.
"""

import logging
from contextlib import suppress

import anyio
from aiogram.methods import AnswerCallbackQuery, GetUpdates
from msgspec import Raw, Struct, field

from harness.connectors.platform import (
    Edit,
    Inbox,
    Incoming,
    PlatformError,
    Press,
    RateLimited,
    Scope,
    Unavailable,
)
from harness.connectors.telegram.client import Client
from harness.connectors.telegram.messages import Peer, Posted, Reader, Received
from harness.connectors.untrusted_json import decode
from protocol.tasks import background

_POLL_S = 30
_TOAST_S = 5
_MAX_TOASTS = 100
_KINDS = ["message", "edited_message", "callback_query"]

log = logging.getLogger("midturn")


class _Query(Struct):
    id: str
    sender: Peer = field(name="from")
    message: Posted | None = None
    data: str | None = None


class _Numbered(Struct):
    update_id: int


class _Update(Struct):
    message: Received | None = None
    edited_message: Received | None = None
    callback_query: _Query | None = None


class Updates:
    """Hands a bot's updates to the inbox."""

    def __init__(self, client: Client, username: str, inbox: Inbox) -> None:
        self._client = client
        self._reader = Reader(client.own_id, username.lower())
        self._inbox = inbox
        self._toasts = anyio.Semaphore(_MAX_TOASTS)

    async def run(self) -> None:
        """Poll until cancelled."""
        offset = None
        async with background() as self._tasks:
            while True:
                updates = await self._poll(offset)
                # It is sent only once, since ids begin anew, at random, after a quiet week.
                offset = None
                for raw in updates:
                    numbered = decode(raw, _Numbered)
                    if numbered is None:
                        raise Unavailable("an update has no id")
                    await self._take(numbered.update_id, raw)
                    offset = numbered.update_id + 1

    async def _poll(self, offset: int | None) -> list[Raw]:
        method = GetUpdates(offset=offset, timeout=_POLL_S, allowed_updates=_KINDS)
        while True:
            try:
                return await self._client.call(method, list[Raw], Scope.METHOD, _POLL_S + 15)
            except RateLimited as limit:
                await anyio.sleep(limit.after_s)

    async def _take(self, update_id: int, raw: Raw) -> None:
        update = decode(raw, _Update)
        if update is None:
            log.warning("telegram: skipped update %s, which has an unknown shape", update_id)
            return
        if update.message:
            await self._take_migration(update.message)
        incoming = self._translate(update)
        await anyio.lowlevel.checkpoint()
        if incoming:
            await self._inbox.take(incoming)
        if update.callback_query:
            await self._toasts.acquire()
            self._tasks.start_soon(self._stop_spinner, update.callback_query.id)

    async def _stop_spinner(self, query_id: str) -> None:
        """Telegram refuses this for a press that has waited."""
        method = AnswerCallbackQuery(callback_query_id=query_id)
        with suppress(PlatformError), anyio.move_on_after(_TOAST_S):
            await self._client.call(method, Raw, Scope.METHOD)
        self._toasts.release()

    async def _take_migration(self, message: Received) -> None:
        """Telegram itself writes a notice in each of the two chats, whoever it names as sender."""
        chat = str(message.chat.id)
        if message.migrate_to_chat_id:
            await self._inbox.move_room(chat, str(message.migrate_to_chat_id))
        elif message.migrate_from_chat_id:
            await self._inbox.move_room(str(message.migrate_from_chat_id), chat)

    def _translate(self, update: _Update) -> Incoming | None:
        query = update.callback_query
        if query and query.message and query.data:
            post, sender = query.message, str(query.sender.id)
            return Press(f"press-{query.id}", post.place, sender, query.data, str(post.message_id))
        message = update.message or update.edited_message
        if message is None or message.sender is None:
            return None
        sender = str(message.sender.id)
        if not self._inbox.overhears(sender):
            return self._reader.envelope(message, message.sender)
        if update.message:
            return self._reader.message(message, message.sender)
        # A live location is edited all the time, and has no text.
        if not message.is_forwarded and (text := self._reader.text(message)):
            return Edit(str(message.chat.id), str(message.message_id), sender, text)
        return None
