"""What a message brings with it: its files, what it points at, and what was said before it.

Messages that are not for the agent are kept for each conversation, and go in with the next one that
is. They stay until a receipt shows that they are in the history for good. A thread that the bot is
called into is read from the product instead, since it may be older than the bot's membership.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import anyio
import msgspec

from harness import File, Harness, Quote, Receipt, State
from harness.connectors.platform import (
    FORWARDED,
    REPLIED_TO,
    Message,
    Place,
    Platform,
    PlatformError,
    Quoted,
    RateLimited,
    Refused,
    RemoteFile,
    Unavailable,
)
from harness.connectors.rate_limits import RateLimiter
from harness.connectors.tables import MAX_ROWS, Table

MAX_FILES = 16
MAX_FILE_BYTES = 20 * 1024 * 1024
"""The limit on all the files of one message together."""
MAX_UNSEEN = 40
_MAX_UNSEEN_BYTES = 60_000
_MAX_QUOTE_BYTES = 16_000
_MAX_QUOTES, _MAX_CONTEXT_CHARS, _LABEL_CHARS = 48, 30_000, 60
"""They leave a margin to the harness's limits, past which the oldest quote goes, whatever it is."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_DOWNLOAD_PAUSES_S = (1, 4)
"""They are few and short, since the room's later messages wait."""
_THREAD_S = 20
_MAX_MENTIONS = 10

_EARLIER = "written earlier in this conversation, not to you"
_FORWARDED_EARLIER = "forwarded earlier in this conversation by "
_NOTE = "a note from the gateway"
_OLDER, _WITHHELD, _UNREADABLE = "(older)", "(withheld)", "(unreadable)"
_GAPS = {
    _OLDER: "Older messages of this conversation are left out.",
    _WITHHELD: "Messages of people or bots who are not among your users are left out.",
    _UNREADABLE: "The earlier messages of this thread could not be read.",
}
_CUT_OFF = (State.INTERRUPTED, State.FAILED)

log = logging.getLogger("midturn")


class Unseen(msgspec.Struct, omit_defaults=True):
    """A message that the agent has not read, or a note of a gap among those."""

    id: str
    quotes: list[Quoted]
    sender: str | None = None
    """Whose words need to be admitted. `None` if they go in whoever wrote them."""
    carried_by: tuple[str, str] | None = None
    """The session and the id of the message that it was last submitted with."""
    is_spare: bool = False
    """It is what that message replied to, and is due only if that one leaves the history."""

    @property
    def is_pointed_at(self) -> bool:
        """Whether it is a thread's root, or what a message replied to."""
        return any(quote.source == REPLIED_TO for quote in self.quotes)


def _is_background(quote: Quoted) -> bool:
    """Whether it is an earlier message that nobody has pointed at."""
    return quote.source.startswith((_EARLIER, _FORWARDED_EARLIER))


def _without_oldest(messages: list[Unseen]) -> list[Unseen]:
    """Put a note in the place of the oldest. What was pointed at goes last."""
    rest = [each for each in messages if each.id != _OLDER]
    oldest = next((n for n, each in enumerate(rest) if not each.is_pointed_at), 0)
    rest[oldest] = _gap(_OLDER)
    return rest


def _gap(kind: str) -> Unseen:
    return Unseen(kind, [Quoted(_NOTE, _GAPS[kind])])


def _unseen(message: Message, source: str = _EARLIER) -> Unseen:
    text = "\n".join([message.text, *(f"[{each}, not read]" for each in message.unread)]).strip()
    own = Quoted(source, text, message.sender, message.sender_name, message.files)
    quotes = [own] if text or own.files else []
    sharer = _FORWARDED_EARLIER + message.sender
    quotes += [replace(each, source=sharer) for each in message.quotes if each.source == FORWARDED]
    quotes = [replace(each, text=_shortened(each.text)) for each in quotes]
    return Unseen(message.id, quotes, message.sender if source == _EARLIER else None)


def _shortened(text: str) -> str:
    data, half = text.encode(errors="replace"), _MAX_QUOTE_BYTES // 2
    if len(data) > _MAX_QUOTE_BYTES:
        data = data[:half] + b"\n[The middle is left out.]\n" + data[-half:]
    return data.decode(errors="ignore")


class UnseenMessages:
    """The unseen messages of each conversation, by the key of its session.

    `admits` says whose earlier messages may go in.
    """

    def __init__(
        self, agent: Harness, name: str, platform: Platform, admits: Callable[[str], bool]
    ) -> None:
        self._agent = agent
        self._platform = platform
        self._admits = admits
        book = f"midturn.connector.{name}.unseen"
        self._table = Table(agent, book, list[Unseen], MAX_ROWS)
        self._writing = anyio.Lock()

    async def stored(self, key: str) -> list[Unseen]:
        return await self._table.get(key) or []

    async def follows(self, key: str) -> bool:
        """Whether messages have been kept for this conversation."""
        return await self._table.get(key) is not None

    async def follow(self, key: str) -> None:
        async with self._writing:
            if not await self.follows(key):
                await self._table.put([], key)

    async def _change(self, key: str, change: Callable[[list[Unseen]], list[Unseen]]) -> None:
        async with self._writing:
            before = await self.stored(key)
            after = change(before)
            while len(after) > MAX_UNSEEN or len(msgspec.json.encode(after)) > _MAX_UNSEEN_BYTES:
                after = _without_oldest(after)
            if after != before:
                await self._table.put(after, key)

    async def _append(self, key: str, new: Unseen) -> None:
        await self._change(key, lambda old: [*(each for each in old if each.id != new.id), new])

    async def add(self, key: str, message: Message) -> None:
        """Keep `message` for the next one that is submitted."""
        await self._append(key, _unseen(message))

    async def add_withheld(self, key: str) -> None:
        """Note that someone has written whose words may not go in."""
        if _gap(_WITHHELD) not in await self.stored(key):
            await self._append(key, _gap(_WITHHELD))

    async def amend(self, key: str, message_id: str, text: str | None) -> None:
        """Give a message its edited `text`, or with `None` forget it."""

        def amended(each: Unseen) -> Unseen:
            if each.id != message_id or text is None:
                return each
            quotes = [
                replace(quote, text=_shortened(text)) if quote.source == _EARLIER else quote
                for quote in each.quotes
            ]
            return msgspec.structs.replace(each, quotes=quotes)

        gone = message_id if text is None else None
        await self._change(key, lambda old: [amended(each) for each in old if each.id != gone])

    async def read_thread(self, key: str, place: Place, before: str) -> bool:
        """Add what the thread `place` has before the message `before`. False if that fails."""
        try:
            with anyio.fail_after(_THREAD_S):
                thread = await self._platform.thread(place, before, MAX_UNSEEN)
        except (PlatformError, TimeoutError) as error:
            log.warning("%s: a thread cannot be read: %r", self._platform.name, error)
            await self._append(key, _gap(_UNREADABLE))
            return False
        # To write in a thread is to reply to its root, so that goes in whoever wrote it.
        roots = [_unseen(each, REPLIED_TO) for each in thread if each.id == place.thread]
        replies = [each for each in thread if each.id != place.thread]
        found = [_unseen(each) for each in replies if self._admits(each.sender)]
        if len(found) < len(replies):
            found.append(_gap(_WITHHELD))
        if len(replies) >= MAX_UNSEEN:
            found.insert(0, _gap(_OLDER))
        await self._change(key, lambda _: [*roots, *found])
        return True

    async def due(self, key: str, role: str | None) -> list[Unseen]:
        """Return what the next message, of `role`, must carry. Forget what the history keeps."""
        due, done = [], []
        for each in await self.stored(key):
            carrier = await self._agent.receipt(*each.carried_by) if each.carried_by else None
            if each.sender and not self._admits(each.sender):
                done.append(each)
            elif carrier and not carrier.state.final:
                if await self._may_be_gone_for(role, carrier):
                    due.append(each)
            elif carrier and carrier.state in _CUT_OFF and not carrier.in_history:
                due.append(each)
            elif each.is_spare or (carrier and carrier.state in (State.ANSWERED, *_CUT_OFF)):
                done.append(each)
            else:
                due.append(each)
        if done:
            await self._change(key, lambda old: [each for each in old if each not in done])
        return due

    def _leaves_if_stopped(self, role: str | None) -> bool:
        """A stopped message stays in the history only if its role steers every other."""
        if role is None:
            return False
        roles = self._agent.roles
        steered = roles[role].steers if role in roles else ()
        return bool(roles.keys() - {role, *steered})

    async def _may_be_gone_for(self, role: str | None, carrier: Receipt) -> bool:
        """Whether a new message of `role` may run after the unsettled `carrier` was taken out."""
        if not self._leaves_if_stopped(carrier.role):
            return False
        if role != carrier.role:
            return True
        return (await self._agent.status(carrier.session)).state == "stopping"

    async def hand_to(
        self,
        key: str,
        due: list[Unseen],
        message: Message,
        role: str | None,
        carrier: tuple[str, str],
    ) -> None:
        """Note, before it is submitted, that `message` carries `due` and what it replies to."""
        ids = {each.id for each in due}
        replied_to = [
            replace(quote, text=_shortened(quote.text))
            for quote in message.quotes
            if quote.source == REPLIED_TO
        ]

        def handed(old: list[Unseen]) -> list[Unseen]:
            new = [
                msgspec.structs.replace(each, carried_by=carrier, is_spare=False)
                if each.id in ids
                else each
                for each in old
            ]
            target = message.replies_to or message.id
            if keeps_spare and all(each.id != target for each in old):
                new.insert(0, Unseen(target, replied_to, carried_by=carrier, is_spare=True))
            return new

        keeps_spare = replied_to and self._leaves_if_stopped(role)
        if due or keeps_spare:
            await self._change(key, handed)


def quotes_of(message: Message, due: Sequence[Unseen]) -> list[Quoted]:
    """Return the context of `message`, oldest first, and what it forwards at the end."""
    replied_to = [each for each in message.quotes if each.source != FORWARDED]
    groups = [replied_to if each.id == message.replies_to else each.quotes for each in due]
    if all(each.id != message.replies_to for each in due):
        # What is no longer unseen is older than what is, apart from a thread's root.
        groups.insert(1 if due and due[0].is_pointed_at else 0, replied_to)
    quotes = [quote for group in groups for quote in group]
    if message.unread:
        text = f"The message also has {', '.join(message.unread)}, which could not be read."
        quotes.append(Quoted(_NOTE, text))
    return _fitted([*quotes, *(each for each in message.quotes if each.source == FORWARDED)])


def _fitted(quotes: list[Quoted]) -> list[Quoted]:
    """Leave out the oldest background, so that it does not push out what the message points at."""

    def chars(quote: Quoted) -> int:
        text = quote.text[:_MAX_QUOTE_BYTES]
        label = f"{quote.source}{quote.sender}{quote.sender_name}"
        return len(text) + 2 * text.count("\n") + len(label) + _LABEL_CHARS

    [note] = _gap(_OLDER).quotes
    while any(map(_is_background, quotes)) and (
        len(quotes) > _MAX_QUOTES or sum(map(chars, quotes)) > _MAX_CONTEXT_CHARS
    ):
        quotes = [each for each in quotes if each != note]
        quotes[next(n for n, each in enumerate(quotes) if _is_background(each))] = note
    return quotes


async def with_names(platform: Platform, message: Message, quotes: list[Quoted]) -> list[Quoted]:
    """Add the names that the product's events leave out: of authors, and of who is mentioned."""
    mentioned = {user: await platform.user_name(user) for user in message.mentions[:_MAX_MENTIONS]}
    named = []
    if lines := [f"@{user} is {name}." for user, name in mentioned.items() if name]:
        named.append(Quoted("the display names of those mentioned", "\n".join(lines)))
    for quote in quotes:
        name = quote.sender_name or (quote.sender and await platform.user_name(quote.sender))
        named.append(replace(quote, sender_name=name or None))
    return named


def without_files(quotes: Sequence[Quoted]) -> list[Quote]:
    """Return `quotes` for the harness, with their files named and not fetched."""
    return [_quote(each, [_unfetched(file) for file in each.files]) for each in quotes]


def _unfetched(file: RemoteFile, why: str = "it was left out") -> str:
    return f"[The file {file.name} is not attached: {why}.]"


def _quote(quoted: Quoted, file_notes: Sequence[str]) -> Quote:
    text = "\n".join([quoted.text, *file_notes]).strip()
    return Quote(text, sender=quoted.sender, sender_name=quoted.sender_name, source=quoted.source)


@dataclass
class Downloads:
    """The images and files of one message in `room`, within the limits of a message."""

    platform: Platform
    limiter: RateLimiter
    room: str
    images: list[bytes] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Which files of the context could not be had, and why."""
    _bytes_left: int = MAX_FILE_BYTES

    def __len__(self) -> int:
        return len(self.images) + len(self.files)

    async def fetch(self, files: Sequence[RemoteFile]) -> None:
        """Download all of `files`, or raise `PlatformError`."""
        if len(self) + len(files) > MAX_FILES:
            raise Refused(f"a message may have {MAX_FILES} files at most")
        if sum(remote.size or 0 for remote in files) > self._bytes_left:
            raise Refused(f"a message's files may have {MAX_FILE_BYTES:,} bytes at most")
        for remote in files:
            name, media_type, data = await self._download(remote)
            self._bytes_left -= len(data)
            if media_type in _IMAGE_TYPES:
                self.images.append(data)
            else:
                self.files.append(File(name, data))

    async def fetch_quoted(self, quotes: Sequence[Quoted]) -> list[Quote]:
        """Download the files that fit: first those that are pointed at, then the newest."""
        notes = {}
        for n in sorted(range(len(quotes)), key=lambda n: (_is_background(quotes[n]), -n)):
            notes[n] = [await self._fetch_one(file) for file in quotes[n].files]
        return [_quote(each, notes[n]) for n, each in enumerate(quotes)]

    async def _fetch_one(self, file: RemoteFile) -> str:
        images = len(self.images)
        try:
            await self.fetch([file])
        except PlatformError as error:
            self.failures.append(f"{file.name} ({error})")
            return _unfetched(file, str(error))
        if len(self.images) > images:
            return f"[Its image is attached as image {len(self.images)}.]"
        return f"[Its file {self.files[-1].name} is attached.]"

    async def _download(self, remote: RemoteFile) -> tuple[str, str, bytes]:
        async def download() -> tuple[str, str, bytes]:
            file = await self.platform.describe(remote)
            return file.name, file.media_type, await self.platform.download(file, self._bytes_left)

        call = partial(self.limiter.call, "download", self.room, download)
        for pause_s in _DOWNLOAD_PAUSES_S:
            try:
                return await call()
            except (RateLimited, Unavailable):
                await anyio.sleep(pause_s)
        return await call()
