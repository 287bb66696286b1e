"""The incoming half of a bot: decides whether an event is for the agent, and submits it.

`ChatInbox` is the `Inbox` that a platform gets. It checks the sender against `Access`, finds the
session, downloads the files, and carries out `/answer`.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import anyio

from harness import ConfigError, File, Harness, NotAllowed, Receipt, Route, UnknownRequest
from harness.connectors.command_prefixes import as_command, message_within
from harness.connectors.composer import Block, compose
from harness.connectors.indicators import Indicator, IndicatorQueue, Indicators
from harness.connectors.platform import (
    Deletion,
    Edit,
    Incoming,
    Message,
    Place,
    Platform,
    PlatformError,
    Press,
    RateLimited,
    Refused,
    RemoteFile,
    Unavailable,
)
from harness.connectors.rate_limits import RateLimiter
from harness.connectors.rooms import Rooms, session_key
from harness.connectors.tables import KnownMessage, KnownSession, Tables
from harness.events import ApprovalRequested

_NOT_STORED = ("shutdown", "overloaded")
_FULL_PAUSE_S = 1

MAX_FILES = 16
MAX_FILE_BYTES = 20 * 1024 * 1024
"""The limit on all the files of one message together."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_DOWNLOAD_PAUSES_S = (1, 4)
"""They are few and short, since later messages wait."""

_IN_DOUBT = (
    "I have not read that message. This room may be an upgrade of another, or have been replaced, "
    "but I cannot confirm that, so I do not know its profile. Invite me to each version of the "
    "room, or have its id added to my settings: "
)

_BUTTON_VALUE = re.compile(r"/(?:approve|deny) \w+|/answer \w+ #\d", re.A)

log = logging.getLogger("midturn")


class Access:
    """Which users are let in and with what role, and which profile each room has."""

    def __init__(self, users: Mapping[str, str] | Sequence[str], rooms: Mapping[str, str]) -> None:
        # A bare string would let in each of its letters.
        if not isinstance(users, Mapping | list | tuple | set):
            raise ConfigError(
                "users must be a list of user ids, or a table of them and their roles"
            )
        self.roles: dict[str, str | None] = dict.fromkeys(users)
        if isinstance(users, Mapping):
            self.roles.update(users)
        self.profiles = dict(rooms)
        for each in (*self.roles, *self.profiles):
            if not (isinstance(each, str) and each):
                raise ConfigError(f"a user's or a room's id must be text, not {each!r:.60}")

    def check(self, name: str, agent: Harness) -> None:
        """Raise `ConfigError` now for an unknown role or profile, which would reject messages."""
        for user, role in self.roles.items():
            if role is not None:
                _check_known(f"{name}: the user {user}", "role", role, agent.roles)
            elif agent.roles and agent.default_role is None:
                raise ConfigError(f"{name}: give the user {user} a role, or set default_role")
        for room, profile in self.profiles.items():
            _check_known(f"{name}: the room {room}", "profile", profile, agent.profiles)


def _check_known(owner: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        choices = ", ".join(known) or "none"
        raise ConfigError(f"{owner} has the unknown {kind} {name!r:.60}; known: {choices}")


@dataclass
class ChatInbox:
    """The `Inbox` of a `ChatConnector`. `platform.py` documents its methods."""

    agent: Harness
    name: str
    platform: Platform
    access: Access
    groups: Literal["addressed", "all"]
    tables: Tables
    rooms: Rooms
    limiter: RateLimiter
    indicator_queue: IndicatorQueue
    indicators: Indicators
    own_id: str = ""

    def lets_in(self, user: str) -> bool:
        return user in self.access.roles and user != self.own_id

    async def cursor(self, name: str = "") -> str | None:
        return await self.tables.cursors.get(self.own_id, name)

    async def move_cursor(self, value: str, name: str = "") -> None:
        await self.tables.cursors.put(value, self.own_id, name)

    async def tell_once(self, place: Place, topic: str, text: str) -> None:
        if await self.tables.told.get(place.room, topic):
            return
        [message, *_] = compose(self.platform, f"{place.room} {topic}", [Block(text)])

        async def tell() -> None:
            if not await self.tables.told.get(place.room, topic):
                await self.platform.send(place, message)
                await self.tables.told.put(True, place.room, topic)

        self.indicator_queue.show(message.key, Indicator("send", place.room, tell, is_notice=True))

    async def move_room(self, old: str, new: str) -> bool:
        return await self.rooms.move(old, new)

    async def room_ids(self, room: str) -> list[str]:
        await self.rooms.check(room)
        return self.rooms.ids(room)

    async def take(self, incoming: Incoming) -> None:
        # A backlog of events that are ignored would otherwise be read with no pause.
        await anyio.lowlevel.checkpoint()
        if not self.lets_in(incoming.sender):
            if isinstance(incoming, Message) and (incoming.direct or incoming.addressed):
                self._log_stranger(incoming)
            return
        try:
            match incoming:
                case Message():
                    await self._take_message(incoming)
                case Press():
                    await self._take_press(incoming)
                case Edit() | Deletion():
                    await self._amend(incoming)
        except (ConfigError, NotAllowed, UnicodeError) as error:
            # It would fail each time that it came, and hold up all that follows.
            log.warning("%s: skipped an event of %r: %s", self.name, incoming.sender, error)

    def _log_stranger(self, message: Message) -> None:
        if message.sender != self.own_id and not message.from_bot:
            log.info("%s: %r is not among the users, and is ignored", self.name, message.sender)

    async def _take_message(self, message: Message) -> None:
        room = message.place.room
        if message.from_bot:
            return
        await self.rooms.check(room)
        if await self._was_taken(message):
            return
        command = None
        if not (message.forwarded or message.files):
            command = as_command(message.text)
        home = await self.rooms.home(self._place_of(message))
        ignored = KnownMessage(None, message.sender)
        if not await self._is_for_us(message, home, is_command=command is not None):
            # If it comes again, its thread may have become ours in the meantime.
            await self.tables.messages.put(ignored, room, message.id)
            return
        if command and command.startswith("/answer"):
            await self._answer(home, message.id, message.sender, command)
            await self.tables.messages.put(ignored, room, message.id)
            return
        if self.rooms.is_profile_in_doubt(room):
            log.warning("%s: the upgrade of the room %r is not confirmed", self.name, room)
            self.indicators.notify(home, f"in doubt {room} {message.id}", _IN_DOUBT + room)
            await self.tables.messages.put(ignored, room, message.id)
            return
        session = await self._prepare_session(home, self.rooms.profile(room))
        try:
            images, files = await _download_files(self.platform, self.limiter, message)
        except PlatformError as error:
            text = f"I could not fetch your file, so I have not read that message: {error}"
            self.indicators.notify(home, f"unfetched {room} {message.id}", text)
            await self.tables.messages.put(ignored, room, message.id)
            return
        content = {"images": images, "files": files, "commands": not message.forwarded}
        text = command or message.text
        message_id = self.rooms.id_in_session(home, room, message.id)
        while True:
            if message_id != message.id:
                await self.tables.origins.put((room, message.id), session, message_id)
            taken = KnownMessage(session, message.sender, message_id)
            await self.tables.messages.put(taken, room, message.id)
            receipt = await self._submit(home, message_id, message.sender, text, **content)
            if receipt.code != "id_conflict":
                return
            # Someone else has used the id in this session, such as over HTTP.
            message_id += "+"

    async def _was_taken(self, message: Message) -> bool:
        known = await self.rooms.known_message(message.place.room, message.id)
        if known is None:
            return False
        if known.session is None:
            return True
        return await self._is_own(known.session, known.id_in_session or message.id, known.sender)

    async def _is_own(self, session: str, message_id: str, sender: str) -> bool:
        """Whether the session has that message, and has it from `sender`."""
        receipt = await self.agent.receipt(session, message_id)
        return receipt is not None and receipt.sender == sender

    async def _take_press(self, press: Press) -> None:
        if not _is_button_value(press.value):
            return
        await self.rooms.check(press.place.room)
        home = await self.rooms.home(press.place)
        if press.value.startswith("/answer"):
            await self._answer(home, press.id, press.sender, press.value)
        else:
            await self._submit(home, press.id, press.sender, press.value)

    async def _amend(self, change: Edit | Deletion) -> None:
        await self.rooms.check(change.room)
        known = await self.rooms.known_message(change.room, change.message_id)
        if known is None or known.session is None:
            return
        message_id = known.id_in_session or change.message_id
        if not await self._is_own(known.session, message_id, change.sender):
            return
        if isinstance(change, Edit):
            text, role = message_within(change.text), self._role(change.sender)
            await self.agent.edit(known.session, message_id, text, by=change.sender, role=role)
        else:
            # No role is given, since people may take back their own words even without `/cancel`.
            await self.agent.cancel(known.session, message_id, by=change.sender)

    def _place_of(self, message: Message) -> Place:
        place = message.place
        if self.platform.opens_threads and place.thread is None and not message.direct:
            return Place(place.room, message.id)
        return place

    def _session(self, home: Place) -> str:
        return session_key(self.name, home)

    def _role(self, user: str) -> str | None:
        return self.access.roles[user] or self.agent.default_role

    async def _is_for_us(self, message: Message, home: Place, *, is_command: bool) -> bool:
        if message.direct or message.addressed or self.groups == "all":
            return True
        if self.platform.opens_threads:
            may_be_ours = message.place.thread is not None
        else:
            may_be_ours = is_command
        if not may_be_ours:
            return False
        return await self.tables.sessions.get(self._session(home)) is not None

    async def _prepare_session(self, home: Place, wanted: str | None) -> str:
        """Gives the session its room's profile, but not again: that would undo a `/profile`."""
        session = self._session(home)
        known = await self.tables.sessions.get(session) or KnownSession(home, None)
        was_forgotten = wanted and (await self.agent.status(session)).profile is None
        if wanted != known.profile or was_forgotten:
            await self.agent.configure(session, profile=wanted)
        await self.tables.sessions.put(KnownSession(home, wanted), session)
        self.rooms.note_session(home)
        return session

    async def _answer(self, home: Place, event_id: str, sender: str, command: str) -> None:
        session, argument = self._session(home), command.removeprefix("/answer")
        outcome = await _answer_request(self.agent, session, argument, sender, self._role(sender))
        self.indicators.notify(home, f"answer {home.room} {event_id}", outcome)

    async def _submit(
        self, home: Place, message_id: str, sender: str, text: str, **content: Any
    ) -> Receipt:
        """Waits while the harness is full. While it drains, that is for good: the cursor stays."""
        # With no `reply_to`, a thread is one route: its posts keep their order, and its messages
        # can share a run. For the same reasons, the route does not change when the room moves.
        route = Route(channel=self.name, to=home.room, thread=home.thread)
        submit = partial(self.agent.submit, self._session(home), text, **content)
        role = self._role(sender)
        while True:
            receipt = await submit(sender=sender, route=route, message_id=message_id, role=role)
            if receipt.code not in _NOT_STORED:
                return receipt
            if await self.agent.receipt(receipt.session, message_id):
                return receipt
            await anyio.sleep(_FULL_PAUSE_S)


async def _download_files(
    platform: Platform, limiter: RateLimiter, message: Message
) -> tuple[list[bytes], list[File]]:
    """Return the message's images and its other files. Raises `PlatformError`."""
    if len(message.files) > MAX_FILES:
        raise Refused(f"a message may have {MAX_FILES} files at most")
    if sum(remote.size or 0 for remote in message.files) > MAX_FILE_BYTES:
        raise Refused(f"a message's files may have {MAX_FILE_BYTES:,} bytes at most")
    images, files, bytes_left = [], [], MAX_FILE_BYTES
    for remote in message.files:
        data = await _download(platform, limiter, message.place.room, remote, bytes_left)
        bytes_left -= len(data)
        if remote.media_type in _IMAGE_TYPES:
            images.append(data)
        else:
            files.append(File(remote.name, data))
    return images, files


async def _download(
    platform: Platform, limiter: RateLimiter, room: str, remote: RemoteFile, max_bytes: int
) -> bytes:
    download = partial(platform.download, remote, max_bytes)
    for pause_s in _DOWNLOAD_PAUSES_S:
        try:
            return await limiter.call("download", room, download)
        except (RateLimited, Unavailable):
            await anyio.sleep(pause_s)
    return await limiter.call("download", room, download)


def _is_button_value(value: str) -> bool:
    return _BUTTON_VALUE.fullmatch(value) is not None


async def _answer_request(
    agent: Harness, session: str, argument: str, by: str, role: str | None
) -> str:
    """Carry out `/answer ID TEXT`, and return what to say."""
    words = argument.split(maxsplit=1)
    try:
        if len(words) < 2:
            raise ConfigError("give the request's id, and then the answer")
        request = await _find_request(agent, session, words[0].lower())
        if role is None and by != request.sender:
            raise NotAllowed("only the person who started the run may answer")
        await agent.answer(
            session, request.request_id, _parse_answers(request, words[1]), by=by, role=role
        )
    except (ConfigError, NotAllowed, UnknownRequest) as error:
        return f"Nothing changed: {error}."
    return f"Answered {request.request_id}."


async def _find_request(agent: Harness, session: str, request_id: str) -> ApprovalRequested:
    for request in (await agent.status(session)).approvals:
        if request.request_id == request_id:
            return request
    raise UnknownRequest(f"no request {request_id!r:.60} is open in this session")


def _parse_answers(request: ApprovalRequested, text: str) -> dict[str, str]:
    questions, lines = request.questions, [text.strip()]
    if not questions:
        return {}  # The harness says what to do instead.
    if len(questions) > 1:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) != len(questions):
        raise ConfigError(f"there are {len(questions)} questions: give one line for each")
    answers = {}
    for question, line in zip(questions, lines, strict=True):
        options = {f"#{number}": option for number, option in enumerate(question.options, 1)}
        answers[question.id] = options.get(line, line)
    return answers
