"""Room upgrades: the old room's tombstone names the new room, whose creation names the old one."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, TypeAlias
from urllib.parse import urlencode

import anyio
from msgspec import Meta, Raw, Struct
from nio import Api

from harness.connectors.matrix.client import NO_TOKEN, Client
from harness.connectors.platform import Inbox, PlatformError, Refused, RoomGone, Unavailable
from harness.connectors.untrusted_json import Shape, decode
from protocol.backoff import Backoff

TOMBSTONE = "m.room.tombstone"
_JOIN_S = 10
"""The other rooms wait for a join, and a tombstone can name a server that never answers."""
_BACKOFF = Backoff(first_s=20, longest_s=3600)

_RoomId: TypeAlias = Annotated[str, Meta(pattern="^!", max_length=255)]

log = logging.getLogger("midturn")


class _Replacement(Struct):
    replacement_room: _RoomId


class _Tombstone(Struct):
    type: str
    state_key: str
    sender: str
    content: _Replacement


class _Predecessor(Struct):
    room_id: _RoomId


class _Creation(Struct):
    predecessor: _Predecessor


class _Member(Struct):
    membership: str


async def successor(client: Client, room: str) -> str | None:
    """Return the room that the tombstone of `room` names."""
    tombstone = await read_state(client, room, TOMBSTONE, _Replacement)
    if tombstone is None:
        return None
    return tombstone.replacement_room


async def predecessor(client: Client, room: str, own_id: str) -> str | None:
    """Return the room that `room` was created to replace. Raises `RoomGone` until we join it."""
    # The state of a world-readable room can be read from outside, where the bot cannot post.
    own = await read_state(client, room, "m.room.member", _Member, own_id)
    if own is None or own.membership not in ("join", "leave"):
        raise RoomGone("the bot has not joined it")
    creation = await read_state(client, room, "m.room.create", _Creation)
    if creation is None:
        return None
    return creation.predecessor.room_id


async def read_state(
    client: Client, room: str, kind: str, shape: type[Shape], key: str = ""
) -> Shape | None:
    """Returns `None` if the room has no such state, or if its content has another shape."""
    try:
        content = await client.fetch(Api.room_get_state_event(NO_TOKEN, room, kind, key), Raw)
    except Refused as error:
        if "M_NOT_FOUND" in str(error):
            return None
        raise
    return decode(content, shape)


@dataclass
class _Upgrade:
    """An upgrade whose new room the bot has yet to join."""

    new: str = ""
    server: str = ""
    """The server of whoever upgraded the room. Ours may know no other way into the new one."""
    next_try_at: float = -math.inf
    failures: int = 0


class Upgrades:
    """Joins the successors of the rooms that the bot is in, and reports the moves to `inbox`."""

    def __init__(self, client: Client, inbox: Inbox) -> None:
        self._client = client
        self._inbox = inbox
        self._open: dict[str, _Upgrade] = {}

    def note(self, room: str, raw: Raw) -> None:
        """Remember an event from the joined `room`, if it is a tombstone."""
        event = decode(raw, _Tombstone)
        if event is None or (event.type, event.state_key) != (TOMBSTONE, ""):
            return
        upgrade = self._open.setdefault(room, _Upgrade())
        upgrade.new = event.content.replacement_room
        upgrade.server = event.sender.partition(":")[2]
        # A stream of new tombstones must not cut short the pause after a join that hung.
        if not upgrade.failures:
            upgrade.next_try_at = -math.inf

    async def follow(self, enterable: Collection[str]) -> bool:
        """Try each upgrade that is due, or whose new room is among the `enterable` ones.

        Returns whether the bot has followed a room into its successor.
        """
        has_followed = False
        for old, upgrade in list(self._open.items()):
            is_due = upgrade.new in enterable or upgrade.next_try_at <= anyio.current_time()
            if not is_due:
                continue
            # A move that is already known needs no join, which would undo a kick.
            if await self._inbox.move_room(old, upgrade.new):
                del self._open[old]
            elif await self._join(upgrade):
                has_followed |= await self._inbox.move_room(old, upgrade.new)
                del self._open[old]
        return has_followed

    async def _join(self, upgrade: _Upgrade) -> bool:
        method, path = Api.join(NO_TOKEN, upgrade.new)
        # Servers from before Matrix 1.12 know only the second name.
        query = urlencode({"via": upgrade.server, "server_name": upgrade.server})
        try:
            with anyio.move_on_after(_JOIN_S):
                await self._client.call((method, f"{path.partition('?')[0]}?{query}", "{}"))
                return True
            raise Unavailable("the homeserver did not answer in time")
        except PlatformError as error:
            log.warning("matrix: cannot join the upgraded room %r: %s", upgrade.new, error)
            if isinstance(error, Refused | RoomGone):
                upgrade.next_try_at = math.inf  # It takes an invitation.
            else:
                upgrade.next_try_at = anyio.current_time() + _BACKOFF.pause_s(upgrade.failures)
                upgrade.failures += 1
            return False
