"""The incoming half of a bot: decides whether an event is for the agent, and submits it.

`ChatInbox` is the `Inbox` that a platform gets. It checks the sender against `Access`, finds the
session, adds the context, and carries out `/answer`. What cannot be done at once, such as a
download, goes through the `Backlog`.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import anyio

from harness import Config, ConfigError, Harness, NotAllowed, Receipt, Route, State, UnknownRequest
from harness.connectors.backlog import (
    Backlog,
    Storable,
    has_forward,
    is_control,
    join,
    next_part_s,
    room_of,
)
from harness.connectors.command_prefixes import as_command, message_within
from harness.connectors.composer import Block, compose
from harness.connectors.context import (
    Downloads,
    UnseenMessages,
    quotes_of,
    with_names,
    without_files,
)
from harness.connectors.indicators import Indicator, IndicatorQueue, Indicators
from harness.connectors.platform import (
    FORWARDED,
    Deletion,
    Edit,
    Incoming,
    Message,
    Place,
    Platform,
    PlatformError,
    Press,
    Quoted,
)
from harness.connectors.rate_limits import RateLimiter
from harness.connectors.rooms import Rooms, session_key
from harness.connectors.tables import KnownMessage, KnownSession, Tables
from harness.events import ApprovalRequested

Users: TypeAlias = Mapping[Any, str] | Sequence[Any]
"""Each id is text, or a whole number where the product's ids are."""

_NOT_STORED = ("shutdown", "overloaded")
_FULL_PAUSE_S = 1

_BAD_FILES = ("bad_file", "bad_image", "too_large", "unsupported")
_MAX_FAILURES_NAMED = 3

_STRANGER = "I have not read your message, since you are not among my users. Your id is "
_IN_PARTS = (
    "That message came in several parts, so I cannot apply an edit. Delete it, or cancel it."
)
_WITHOUT_FILES = "I am reading your message without the files of the messages before it."
_IN_DOUBT = (
    "I have not read that message. This room may be an upgrade of another, or have been replaced, "
    "but I cannot confirm that, so I do not know its profile. Invite me to each version of the "
    "room, or have its id added to my settings: "
)

_BUTTON_VALUE = re.compile(r"/approve \w+(?: session)?|/deny \w+|/answer \w+ #\d", re.A)

log = logging.getLogger("midturn")


class Access:
    """Which users are let in and with what role, and which profile each room has."""

    def __init__(self, users: Users, rooms: Mapping[str, str], platform: Platform) -> None:
        # A bare string would let in each of its letters.
        if not isinstance(users, Mapping | list | tuple | set):
            raise ConfigError(
                "users must be a list of user ids, or a table of them and their roles"
            )
        self.roles: dict[str, str | None] = {
            str(user) if type(user) is int else user: users[user]
            if isinstance(users, Mapping)
            else None
            for user in users
        }
        self.profiles = dict(rooms)
        for each in (*self.roles, *self.profiles):
            if not (isinstance(each, str) and each):
                raise ConfigError(f"a user's or a room's id must be text, not {each!r:.60}")
        for user in self.roles:
            platform.check_user(user)

    def adopt(self, other: "Access") -> None:
        """Become `other`. `profiles` changes in place, since `Rooms` holds it."""
        self.roles = other.roles
        self.profiles.clear()
        self.profiles.update(other.profiles)

    def roles_with(self, default_role: str | None) -> dict[str, str | None]:
        """Return each user's role, which for some is `default_role`."""
        return {user: role or default_role for user, role in self.roles.items()}

    def check(self, name: str, agent: Harness | Config) -> None:
        """Raise `ConfigError` now for an unknown role or profile, which would reject messages."""
        for user, role in self.roles.items():
            if role is not None:
                _check_known(f"{name}: the user {user}", "role", role, agent.roles or ())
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
    backlog: Backlog
    context_from: Literal["users", "everyone"]
    own_id: str = ""

    def __post_init__(self) -> None:
        self._unseen = UnseenMessages(self.agent, self.name, self.platform, self.overhears)

    def overhears(self, user: str) -> bool:
        return user != self.own_id and (self.context_from == "everyone" or self.lets_in(user))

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

    def hold(self, room: str, seconds: float) -> None:
        self.backlog.hold(room, seconds)

    async def take(self, incoming: Incoming, *, missed: bool = False) -> None:
        # A long run of events that are ignored would otherwise be read with no pause.
        await anyio.lowlevel.checkpoint()
        if incoming.sender == self.own_id:
            return
        with self._skipping_bad(incoming.sender):
            if isinstance(incoming, Message | Edit | Deletion):
                await self._take_in_order(incoming, missed=missed)
            elif not self.lets_in(incoming.sender):
                return
            elif isinstance(incoming, Press):
                await self._take_press(incoming)
            elif press := await self.indicators.open_posts.press_of(incoming):
                await self._take_press(replace(press, message_id=incoming.message_id))

    async def work_off_backlog(self) -> None:
        """Handle what `take` has stored for later, until cancelled."""
        await self.backlog.run(self._handle)

    @contextmanager
    def _skipping_bad(self, sender: str) -> Iterator[None]:
        try:
            yield
        except (ConfigError, NotAllowed, UnicodeError) as error:
            # It would fail each time that it came, and hold up all that follows.
            log.warning("%s: skipped an event of %r: %s", self.name, sender, error)

    async def _take_in_order(self, incoming: Storable, *, missed: bool) -> None:
        if not self.overhears(incoming.sender):
            if isinstance(incoming, Message):
                await self._turn_away(incoming)
        elif await self._must_wait(incoming, missed=missed) and not await self._is_secret(incoming):
            # A draining harness may be about to lose its store, so the product keeps the event.
            while not self.agent.load().accepting:
                await anyio.sleep(_FULL_PAUSE_S)
            await self.backlog.add(incoming, missed=missed)
        else:
            await self._handle([incoming])

    async def _must_wait(self, incoming: Storable, *, missed: bool) -> bool:
        has_queue = self.backlog.has_queue(room_of(incoming), missed=missed)
        if not isinstance(incoming, Message):
            # A change of a message that was submitted must reach it before it runs.
            room, target = incoming.room, incoming.message_id
            if not has_queue or self.backlog.concerns(room, target):
                return has_queue
            return await self.rooms.known_message(room, target) is None
        place = self._place_of(incoming)
        if is_control(incoming):
            # A stop overtakes the room's other conversations, but not what it is meant to stop.
            waiting = (e for e in self.backlog.waiting(place.room) if isinstance(e, Message))
            if has_queue and any(self._place_of(each) == place for each in waiting):
                return True
        elif has_queue or incoming.files or next_part_s(self.platform, incoming):
            return True
        home = await self.rooms.home(place)
        if self._calls_us(incoming) and await self._is_new_thread(incoming, home):
            return True
        quotes = quotes_of(incoming, await self._unseen.stored(self._own_session(home)))
        return not is_control(incoming) and any(quote.files for quote in quotes)

    async def _is_secret(self, incoming: Storable) -> bool:
        """What may be meant for a secret question must not be stored, even for a moment."""
        if not isinstance(incoming, Message) or incoming.files:
            return False
        home = await self.rooms.home(self._place_of(incoming))
        session = await self._session(home, incoming.replies_to)
        if await self.tables.sessions.get(session) is None:
            return False
        requests = (await self.agent.status(session)).approvals
        return any(question.secret for each in requests for question in each.questions)

    async def _handle(self, events: Sequence[Storable]) -> None:
        """`events` is one edit or deletion, or the parts of one send."""
        with self._skipping_bad(events[0].sender):
            await self.rooms.check(room_of(events[0]))
            parts = []
            for each in events:
                if not isinstance(each, Message):
                    await self._amend(each)
                elif not await self._was_taken(each):
                    parts.append(_with_forward_as_quote(each))
            if parts:
                await self._take_send(parts)

    async def _turn_away(self, message: Message) -> None:
        """Say once to someone who is not let in that the bot does not read them."""
        place = self._place_of(message)
        if (message.direct or message.addressed) and not message.from_bot:
            log.info("%s: %r is not among the users, and is ignored", self.name, message.sender)
            if self.platform.answers_strangers:
                text = _STRANGER + message.sender
                await self.tell_once(place, f"stranger {message.sender}", text)
        if message.direct or self.overhears(message.sender):
            return
        if self.platform.opens_threads and message.place.thread is None:
            return
        home = await self.rooms.home(place)
        if await self._follows(home):
            await self._unseen.add_withheld(self._own_session(home))

    async def _take_send(self, parts: Sequence[Message]) -> None:
        message = join(parts)
        home = await self.rooms.home(self._place_of(message))
        session = await self._session(home, message.replies_to)
        if not self.lets_in(message.sender):
            await self._turn_away(message)
        elif not message.from_bot and await self._is_for_us(message, home, session):
            if not await self._take_message(parts, home, session):
                await self._remember(parts, KnownMessage(None, message.sender))
            return
        # The messages of a thread that is not ours are read from the product if it becomes so.
        is_kept = self.overhears(message.sender) and not message.direct
        if is_kept and self.platform.opens_threads:
            is_kept = await self._follows(home)
        key = self._own_session(home) if is_kept else None
        if key:
            for part in parts:
                await self._unseen.add(key, part)
        # If it comes again, its thread may have become ours in the meantime.
        await self._remember(parts, KnownMessage(None, message.sender, unseen_in=key))

    async def _remember(self, parts: Sequence[Message], known: KnownMessage) -> None:
        for part in parts:
            await self.tables.messages.put(known, part.place.room, part.id)

    async def _take_message(self, parts: Sequence[Message], home: Place, session: str) -> bool:
        """Submit a send that is for the agent. Returns False if it was dealt with here."""
        message = join(parts)
        room = message.place.room
        say = partial(self._say, home, message)
        command = None if message.files else as_command(message.text)
        if command and command.startswith("/answer"):
            await self._answer(home, session, message.id, message.sender, command)
            return False
        if self.rooms.is_profile_in_doubt(room):
            log.warning("%s: the upgrade of the room %r is not confirmed", self.name, room)
            say("in doubt", _IN_DOUBT + room)
            return False
        if message.unread:
            say("unread", f"I have not read {' and '.join(dict.fromkeys(message.unread))}.")
            if not (message.text or message.files or has_forward(message)):
                return False
        if await self._is_new_thread(message, home):
            key = self._own_session(home)
            if not await self._unseen.read_thread(key, message.place, message.id):
                say("thread", "I could not read the earlier messages of this thread.")
        await self._prepare_session(session, home, self.rooms.profile(room))
        downloads = Downloads(self.platform, self.limiter, room)
        try:
            await downloads.fetch(message.files)
        except PlatformError as error:
            say(
                "unfetched",
                f"I could not fetch your file, so I have not read that message: {error}",
            )
            return False
        await self._submit_with_context(parts, command or message.text, home, session, downloads)
        return True

    def _say(self, home: Place, message: Message, topic: str, text: str) -> None:
        self.indicators.notify(home, f"{topic} {message.place.room} {message.id}", text)

    async def _submit_with_context(
        self, parts: Sequence[Message], text: str, home: Place, session: str, downloads: Downloads
    ) -> None:
        message, key = join(parts), self._own_session(home)
        room = message.place.room
        role = self.access.roles.get(message.sender) or self.agent.default_role
        due = await self._unseen.due(key, role)
        if await self._replies_to_command(message):
            forwards = tuple(each for each in message.quotes if each.source == FORWARDED)
            message = replace(message, quotes=forwards)
        quotes = await with_names(self.platform, message, quotes_of(message, due))
        plain = {
            "sender_name": message.sender_name or await self.platform.user_name(message.sender),
            "images": list(downloads.images),
            "files": list(downloads.files),
            "context": without_files(quotes),
        }
        content = plain
        if any(each.files for each in quotes) and await self._takes_files(message, session):
            context = await downloads.fetch_quoted(quotes)
            content = plain | {"images": downloads.images, "files": downloads.files}
            content["context"] = context
            if failures := downloads.failures[:_MAX_FAILURES_NAMED]:
                count = len(downloads.failures)
                told = f"I could not fetch {count} of the earlier files: {', '.join(failures)}."
                self._say(home, message, "unfetched", told)
        message_id = self.rooms.id_in_session(home, room, message.id)
        if session != key:
            message_id = f"{message.id}@{room}"  # Other rooms may write to this session too.
        in_parts = sum(bool(part.text) for part in parts) > 1
        # A command passes no context on, so whichever message has it now keeps it.
        is_command = is_control(message) and as_command(text) is not None
        while self.lets_in(message.sender):
            if message_id != message.id:
                await self.tables.origins.put((room, message.id), key, message_id)
            known = KnownMessage(session, message.sender, message_id, in_parts=in_parts)
            await self._remember(parts, known)
            if not is_command:
                await self._unseen.hand_to(key, due, message, role, (session, message_id))
            receipt = await self._submit(home, session, message_id, message.sender, text, **content)
            has_others_files = content is not plain and len(downloads) > len(message.files)
            if receipt.code in _BAD_FILES and has_others_files:
                # Someone else's broken picture must not keep this message out.
                self._say(home, message, "without files", _WITHOUT_FILES)
                content = plain
            elif receipt.code != "id_conflict":
                return
            # The id is used up, by that rejection or by someone else, such as over HTTP.
            message_id += "+"
        await self._turn_away(message)

    async def _replies_to_command(self, message: Message) -> bool:
        """What the harness has handled itself may be a secret, which a reply must not bring in."""
        if message.replies_to is None:
            return False
        if any((as_command(each.text) or "").startswith("/answer") for each in message.quotes):
            return True
        known = await self.rooms.known_message(message.place.room, message.replies_to)
        if known is None or known.session is None:
            return False
        receipt = await self.agent.receipt(known.session, known.id_in_session or message.replies_to)
        return receipt is not None and receipt.state is State.HANDLED

    async def _takes_files(self, message: Message, session: str) -> bool:
        """With a file, a command or the answer to a question would become text for the model."""
        if message.files:
            return True
        if is_control(message):
            return False
        return not (await self.agent.status(session)).approvals

    async def _was_taken(self, message: Message) -> bool:
        known = await self.rooms.known_message(message.place.room, message.id)
        if known is None:
            return False
        if known.session is None:
            return True
        receipt = await self.agent.receipt(known.session, known.id_in_session or message.id)
        return receipt is not None and receipt.sender == known.sender

    async def _take_press(self, press: Press) -> None:
        if not _is_button_value(press.value):
            return
        await self.rooms.check(press.place.room)
        home = await self.rooms.home(press.place)
        session = await self._session(home, press.message_id)
        if press.value.startswith("/answer"):
            await self._answer(home, session, press.id, press.sender, press.value)
        else:
            await self._submit(home, session, press.id, press.sender, press.value)

    async def _amend(self, change: Edit | Deletion) -> None:
        known = await self.rooms.known_message(change.room, change.message_id)
        if known and known.unseen_in:
            # What a moderator deletes should not go in either.
            if isinstance(change, Deletion):
                await self._unseen.amend(known.unseen_in, change.message_id, None)
            elif known.sender == change.sender:
                await self._unseen.amend(known.unseen_in, change.message_id, change.text)
        if known is None or known.session is None or not self.lets_in(change.sender):
            return
        message_id = known.id_in_session or change.message_id
        receipt = await self.agent.receipt(known.session, message_id)
        if receipt is None or receipt.sender != change.sender:
            return
        if isinstance(change, Deletion):
            # No role is given, since people may take back their own words even without `/cancel`.
            await self.agent.cancel(known.session, message_id, by=change.sender)
        elif not known.in_parts:
            text, role = message_within(change.text), self._role(change.sender)
            await self.agent.edit(known.session, message_id, text, by=change.sender, role=role)
        elif receipt.state is State.QUEUED and (
            its := await self.tables.sessions.get(known.session)
        ):
            self.indicators.notify(its.place, f"in parts {change.room} {message_id}", _IN_PARTS)

    def _place_of(self, message: Message) -> Place:
        place = message.place
        if self.platform.opens_threads and place.thread is None and not message.direct:
            return Place(place.room, message.id)
        return place

    def _own_session(self, home: Place) -> str:
        return session_key(self.name, home)

    async def _session(self, home: Place, replies_to: str | None) -> str:
        """A reply to the post of another session, such as a program's, goes on in that one."""
        own = self._own_session(home)
        if replies_to and (session := await self.rooms.session_of_post(home, replies_to)):
            return session
        if not (self.platform.opens_threads and home.thread):
            return own
        session = await self.rooms.session_of_post(home, home.thread)
        if session is None or await self.tables.sessions.get(own):
            return own
        return session

    def _role(self, user: str) -> str | None:
        if user not in self.access.roles:  # A reload came while their event was being read.
            raise NotAllowed("they are no longer among the users")
        return self.access.roles[user] or self.agent.default_role

    def _calls_us(self, message: Message) -> bool:
        return message.direct or message.addressed or self.groups == "all"

    async def _is_new_thread(self, message: Message, home: Place) -> bool:
        """Whether `message` is in a thread that the bot has not followed so far."""
        if not (self.platform.opens_threads and message.place.thread):
            return False
        return not await self._follows(home)

    async def _follows(self, home: Place) -> bool:
        key = self._own_session(home)
        return await self.tables.sessions.get(key) is not None or await self._unseen.follows(key)

    async def _is_for_us(self, message: Message, home: Place, session: str) -> bool:
        if message.direct or message.addressed:
            return True
        is_command = not message.files and as_command(message.text) is not None
        if message.mentions and not is_command:
            return False  # People are talking to each other.
        if self.groups == "all" or session != self._own_session(home):
            return True
        if self.platform.opens_threads and message.place.thread is None:
            return False
        if await self.tables.sessions.get(session) is None:
            return False
        if self.platform.opens_threads or is_command:
            return True
        # Where a whole group is one session, plain words count only while the agent awaits them.
        status = await self.agent.status(session)
        if is_control(message):
            return status.run is not None
        return any(each.questions and each.sender == message.sender for each in status.approvals)

    async def _prepare_session(self, session: str, home: Place, wanted: str | None) -> None:
        """Gives the session its room's profile, but not again: that would undo a `/profile`."""
        if session != self._own_session(home):
            # A program's session keeps its profile. The thread that the reply opens goes on in it.
            await self.rooms.note_thread(session, self.rooms.current(home))
            await self._unseen.follow(self._own_session(home))
            known = await self.tables.sessions.get(session)
            if known is None or session != self._own_session(known.place):
                await self.tables.sessions.put(KnownSession(home, None), session)
                return
            if known.place.room != home.room:
                return
            home = known.place  # It is another thread's of this room, so it has the room's profile.
        known = await self.tables.sessions.get(session) or KnownSession(home, None)
        was_forgotten = wanted and (await self.agent.status(session)).profile is None
        if wanted != known.profile or was_forgotten:
            await self.agent.configure(session, profile=wanted)
        await self.tables.sessions.put(KnownSession(home, wanted), session)
        self.rooms.note_session(home)

    async def _answer(
        self, home: Place, session: str, event_id: str, sender: str, command: str
    ) -> None:
        argument = command.removeprefix("/answer")
        outcome = await _answer_request(self.agent, session, argument, sender, self._role(sender))
        self.indicators.notify(home, f"answer {home.room} {event_id}", outcome)

    async def _submit(
        self, home: Place, session: str, message_id: str, sender: str, text: str, **content: Any
    ) -> Receipt:
        """Waits while the harness is full. While it drains, that is for good: the cursor stays."""
        # With no `reply_to`, a thread is one route: its posts keep their order, and its messages
        # can share a run. For the same reasons, the route does not change when the room moves.
        route = Route(channel=self.name, to=home.room, thread=home.thread)
        submit = partial(self.agent.submit, session, text, **content)
        role = self._role(sender)
        while True:
            receipt = await submit(sender=sender, route=route, message_id=message_id, role=role)
            if receipt.code not in _NOT_STORED:
                return receipt
            if await self.agent.receipt(receipt.session, message_id):
                return receipt
            await anyio.sleep(_FULL_PAUSE_S)


def _with_forward_as_quote(message: Message) -> Message:
    if not message.forwarded:
        return message
    quote = Quoted(FORWARDED, message.text, files=message.files)
    return replace(message, text="", files=(), forwarded=False, quotes=(*message.quotes, quote))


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
        if any(question.secret for question in request.questions):
            raise NotAllowed("a secret is never taken from the chat")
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
