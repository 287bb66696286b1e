"""Follows a room whose id changes, such as a Telegram group that becomes a supergroup.

Two facts are stored: the successor that an old room names, and the predecessor that a new room
names. The room has *moved* only where both agree, and a move is never undone. So no room can take
another's profile or conversation, or push its own on another, by its word alone.

Nothing is renamed in a move. A conversation's session and route keep the place in which it began,
its *home*. The inbox translates a message's place to that home, and the poster translates back.

A notice of a move can come late or never, so the platform is also asked about each room before its
first message or post. All of this is held in memory too, which is safe because only the host that
runs the connector writes it.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import anyio

from harness import Harness
from harness.connectors.platform import Place, Platform, RateLimited, Refused, RoomGone
from harness.connectors.tables import KnownMessage, Tables

_LOOKUP_S = 30
_SESSIONS_PAGE = 1000

log = logging.getLogger("midturn")


def session_key(connector: str, home: Place) -> str:
    """Return the key of the session whose conversation began in `home`."""
    return f"{connector}:{home.room}:{home.thread or ''}"


def home_of_session(connector: str, session: str) -> Place | None:
    """Undo `session_key`. Returns `None` for a session that is not this connector's."""
    name, _, rest = session.partition(":")
    if name != connector:
        return None
    room, _, thread = rest.rpartition(":")
    return Place(room, thread or None)


class Rooms:
    """The rooms of the connector `name`. `profiles` is the config's table. Call `load` first."""

    def __init__(
        self,
        agent: Harness,
        name: str,
        platform: Platform,
        tables: Tables,
        profiles: Mapping[str, str],
    ) -> None:
        self._agent = agent
        self._name = name
        self._platform = platform
        self._tables = tables
        self._profiles = profiles
        self._successors: dict[str, str] = {}
        self._predecessors: dict[str, str] = {}
        """An empty value means that the room has none. A room that is missing has not said."""
        self._thread_homes: dict[Place, Place] = {}
        """The home of each thread that continues one from an earlier room."""
        self._in_use: set[str] = set()
        """The rooms that have sessions."""
        self._asked_for_successor: set[str] = set()
        self._asked_for_predecessor: set[str] = set()
        self._writing = anyio.Lock()

    async def load(self) -> None:
        """Read what is stored."""
        self._successors = dict(await self._tables.successors.values())
        self._predecessors = dict(await self._tables.predecessors.values())
        self._thread_homes = dict(await self._tables.thread_homes.values())
        after = f"{self._name}:"
        while after.startswith(f"{self._name}:"):
            sessions = await self._agent.sessions(after=after, limit=_SESSIONS_PAGE)
            for session in sessions:
                if home := home_of_session(self._name, session):
                    self._in_use.add(home.room)
            if len(sessions) < _SESSIONS_PAGE:
                return
            after = sessions[-1]

    # What is known

    def ids(self, room: str) -> list[str]:
        """Return all the ids of the room that has or had the id `room`, oldest first."""
        ids = [room]
        # Two rooms can name each other in both directions.
        while (old := self._moved_from(ids[0])) and old not in ids:
            ids.insert(0, old)
        while (new := self._moved_to(ids[-1])) and new not in ids:
            ids.append(new)
        return ids

    def _moved_to(self, old: str) -> str | None:
        new = self._successors.get(old)
        if new and self._predecessors.get(new) == old:
            return new
        return None

    def _moved_from(self, new: str) -> str | None:
        old = self._predecessors.get(new)
        if old and self._successors.get(old) == new:
            return old
        return None

    def is_moving(self, room: str) -> bool:
        """Whether `room` has been replaced by one that the bot cannot read yet."""
        new = self._successors.get(self.ids(room)[-1])
        return bool(new) and new not in self._predecessors

    def profile(self, room: str) -> str | None:
        """Return the profile of this id, or else of the nearest earlier one, or of a later one."""
        ids = self.ids(room)
        later = ids.index(room) + 1
        for each in (*reversed(ids[:later]), *ids[later:]):
            if each in self._profiles:
                return self._profiles[each]
        return None

    def is_profile_in_doubt(self, room: str) -> bool:
        """Whether `room` has no profile, but would have one if an unconfirmed move were real.

        Such a room must get neither that profile nor the default, which may be wider.
        """
        if self.profile(room):
            return False
        ids = self.ids(room)
        for configured in map(self.ids, self._profiles):
            if self._may_follow(ids, configured) or self._may_follow(configured, ids):
                return True
        return False

    def _may_follow(self, later: list[str], earlier: list[str]) -> bool:
        """Whether the room with the ids `later` may be an upgrade of the one with `earlier`."""
        claimed, named = self._predecessors.get(later[0]), self._successors.get(earlier[-1])
        if claimed in earlier or named in later:
            return True
        # The two may also be the ends of a chain whose middle the bot cannot read. A room that
        # already has sessions of its own is not put in doubt by that guess.
        is_new = self._in_use.isdisjoint(later)
        return bool(claimed) and is_new and self.is_moving(earlier[-1])

    # Places and messages

    async def home(self, place: Place) -> Place:
        """Return the place in which the conversation that goes on in `place` began."""
        if place.thread and not self._platform.moves_keep_messages:
            return self._thread_homes.get(place, place)
        first, *later = (Place(room, place.thread) for room in self.ids(place.room))
        # A conversation that began under a later id before the move was known stays as it is.
        for home in reversed(later):
            if await self._tables.sessions.get(session_key(self._name, home)):
                return home
        return first

    def note_session(self, home: Place) -> None:
        """Note that a session has its home in `home`."""
        self._in_use.add(home.room)

    def current(self, home: Place) -> Place:
        """Return the place in which the conversation that began in `home` goes on."""
        room = self.ids(home.room)[-1]
        if room == home.room or self._platform.moves_keep_messages:
            return Place(room, home.thread)
        for thread, its_home in self._thread_homes.items():
            if (thread.room, its_home) == (room, home):
                return thread
        return Place(room)

    async def note_sent(self, home: Place, place: Place, message_id: str) -> None:
        """If a move has left the thread `home` behind, the bot's message begins it anew."""
        if home.thread and not place.thread and self._platform.opens_threads:
            thread = Place(place.room, message_id)
            await self._tables.thread_homes.put((thread, home), place.room, message_id)
            self._thread_homes[thread] = home

    async def note_post(self, session: str, home: Place, place: Place, message_id: str) -> None:
        """Remember whose post `message_id` is, unless a reply would find `session` anyway."""
        is_own = session == session_key(self._name, home)
        if not (is_own and await self._tables.sessions.get(session)):
            await self._tables.posts.put(session, place.room, message_id)
            await self.note_thread(session, place)
        elif place.thread and self._platform.opens_threads:
            # People can reply to it from outside its thread.
            await self._tables.posts.put(session, place.room, message_id)

    async def note_thread(self, session: str, place: Place) -> None:
        """Let the thread `place` go on in `session`, for as long as it has none of its own."""
        if place.thread and self._platform.opens_threads:
            await self._tables.posts.put(session, place.room, place.thread)

    async def session_of_post(self, home: Place, message_id: str) -> str | None:
        """Return the session that was noted for a post, or for a thread's root."""
        for room in self._sharing_messages(self.ids(home.room)[-1]):
            if session := await self._tables.posts.get(room, message_id):
                return session
        return None

    async def known_message(self, room: str, message_id: str) -> KnownMessage | None:
        """Return what is stored of a message in `room`, also from before the room moved."""
        for each in reversed(self._sharing_messages(room)):
            if known := await self._tables.messages.get(each, message_id):
                return known
        return None

    def _sharing_messages(self, room: str) -> list[str]:
        """Return the ids under which the messages of `room` are or were found, oldest first."""
        if self._platform.moves_keep_messages:
            return self.ids(room)
        return [room]

    def locate(self, place: Place) -> Place:
        """Return where a message that was written in `place` is now."""
        return Place(self._sharing_messages(place.room)[-1], place.thread)

    def id_in_session(self, home: Place, room: str, message_id: str) -> str:
        """Return the id that a message from `room` has in the session of `home`.

        A new room may count its messages from 1 again, and they would pass for duplicates.
        """
        if room in self._sharing_messages(home.room):
            return message_id
        return f"{message_id}@{room}"

    async def origin(self, home: Place, id_in_session: str) -> tuple[Place, str]:
        """Return where a message of the session of `home` is, and the platform's id for it."""
        stored = await self._tables.origins.get(session_key(self._name, home), id_in_session)
        room, message_id = stored or (home.room, id_in_session)
        if room in self._sharing_messages(home.room):
            return self.locate(home), message_id
        return Place(room), message_id

    # Learning of moves. Each of these raises `Unavailable` if the platform cannot be asked.

    async def move(self, old: str, new: str) -> bool:
        """Record that `old` names `new` as its successor. Returns whether `old` has moved."""
        if self._moved_to(old):
            return True
        if self._platform.names_predecessor:
            await self._read_predecessor(new)
        else:
            await self._set_predecessor(new, old)
        await self._set_successor(old, new)
        if not self._moved_to(old):
            return False
        log.info("%s: the room %r is now %r", self._name, old, new)
        return True

    async def check(self, room: str) -> None:
        """Find the earlier and the later ids of `room`. The platform is asked only once."""
        if self._platform.names_predecessor and room not in self._predecessors:
            self._asked_for_predecessor.discard(room)  # The bot may have joined it since.
        while (first := self.ids(room)[0]) not in self._asked_for_predecessor:
            await self._find_predecessor(first)
            self._asked_for_predecessor.add(first)
        await self.follow(room)

    async def follow(self, room: str, *, again: bool = False) -> None:
        """Find the later ids of `room`. The platform is asked only once, unless `again` is set."""
        if again:
            self._asked_for_successor.discard(self.ids(room)[-1])
        while (last := self.ids(room)[-1]) not in self._asked_for_successor:
            await self._find_successor(last)
            self._asked_for_successor.add(last)

    async def check_configured(self) -> None:
        """Find the other ids of each room that the config names."""
        for room in list(self._profiles):  # A reload can change them meanwhile.
            await self.check(room)

    async def _find_successor(self, old: str) -> None:
        named_before = self._successors.get(old)
        with suppress(Refused, RoomGone):
            if new := await _ask(self._platform.successor, old):
                await self.move(old, new)
            elif named_before:
                await self._set_successor(old, "")

    async def _find_predecessor(self, new: str) -> None:
        if self._platform.names_predecessor:
            await self._read_predecessor(new)
        elif new not in self._predecessors:
            known = sorted({*self._in_use, *self._profiles})
            candidates = [old for old in known if self._platform.may_replace(new, old)]
            for old in candidates:
                await self.follow(old, again=not self._moved_to(old))
            if candidates:
                await self._set_predecessor(new, "")
        claimed = self._predecessors.get(new)
        if claimed and not self._moved_to(claimed):
            await self._find_successor(claimed)

    async def _read_predecessor(self, new: str) -> None:
        if new not in self._predecessors:
            with suppress(Refused, RoomGone):
                await self._set_predecessor(new, await _ask(self._platform.predecessor, new) or "")

    async def _set_predecessor(self, new: str, old: str) -> None:
        async with self._writing:
            if not self._predecessors.get(new):
                await self._tables.predecessors.put((new, old), new)
                self._predecessors[new] = old

    async def _set_successor(self, old: str, new: str) -> None:
        async with self._writing:
            if not self._moved_to(old) and self._successors.get(old) != new:
                await self._tables.successors.put((old, new), old)
                self._successors[old] = new


async def _ask(question: Callable[[str], Awaitable[str | None]], room: str) -> str | None:
    while True:
        try:
            with anyio.fail_after(_LOOKUP_S):
                return await question(room)
        except RateLimited as limit:
            await anyio.sleep(limit.after_s)
