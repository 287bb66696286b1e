"""All that a chat product has to supply: a `Platform`. `matrix/` is the example.

A platform only translates. It turns the product's events into `Message`, `Edit`, `Deletion` and
`Press`, makes one API call for each method, and turns the SDK's errors into the four kinds below.
`ChatConnector` does the rest: who is let in, sessions, commands, requests, splitting, retries and
rate limits. So turn the SDK's own retries off.

If a room's id can change, report that with `Inbox.move_room`, and implement `Platform.successor`
for the notices that are missed. Always give and take the product's ids as they are at the time.

To have `midturn serve` start it, add a section to `ConnectorsSection` in `config/sections.py`,
and give the package `harness/connectors/NAME/` a function `from_config(section) -> Platform`.
Import its SDK under `needing_extra`.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Protocol, TypeAlias

from harness import File, MidturnError
from harness.connectors.markdown import Form

# What comes in. Every id is the product's own, as text.


@dataclass(frozen=True)
class Place:
    """One session: a `room` (or channel, or chat), or one `thread` (or topic) in it."""

    room: str
    thread: str | None = None


@dataclass(frozen=True)
class RemoteFile:
    """A photo or file. It is downloaded only if its message is taken.

    `name`, `media_type` and `size`, in bytes, are what the product says of it.
    """

    ref: str
    """Whatever `Platform.download` needs."""
    name: str
    media_type: str = ""
    size: int | None = None


REPLIED_TO = "replied to"
FORWARDED = "forwarded"


@dataclass(frozen=True)
class Quoted:
    """Another message, which a `Message` replies to, quotes or forwards, whoever wrote it."""

    source: str
    """How it came here, for the model to read, such as `REPLIED_TO` or `FORWARDED`."""
    text: str
    sender: str | None = None
    sender_name: str | None = None
    files: tuple[RemoteFile, ...] = ()


@dataclass(frozen=True)
class Message:
    """A new message, written in `place`. One that is `from_bot` is never answered."""

    id: str
    """Unique in its room, the same each time that it is delivered, and what `react` is given."""
    place: Place
    sender: str
    """A user id that its owner cannot choose. Never a display name."""
    text: str
    """As it was typed: with the product's escapes undone, and without a leading mention of us."""
    direct: bool = False
    """The chat is between the sender and the bot alone."""
    addressed: bool = False
    """It mentions the bot, or replies to it."""
    from_bot: bool = False
    forwarded: bool = False
    """Its text and files are someone else's. If the product says whose, use `quotes` instead."""
    files: tuple[RemoteFile, ...] = ()
    sender_name: str | None = None
    """The display name, which the model reads beside the id. It decides nothing."""
    replies_to: str | None = None
    """The id of the message that it answers. That message's content goes in `quotes`."""
    quotes: tuple[Quoted, ...] = ()
    mentions: tuple[str, ...] = ()
    """The other people whom it mentions. Unless it is `addressed`, it is then for them."""
    unread: tuple[str, ...] = ()
    """What else it has, such as "a sticker". The sender is told that this was not read."""
    album: str | None = None
    """The id that the parts of one album share."""
    joint: str | None = None
    """If the client may have cut a long text here, what goes between it and the next part."""
    sent_at: float = 0
    """In seconds, by the product's clock. It shows which messages were sent together."""


@dataclass(frozen=True)
class Edit:
    """`sender` has changed the message `message_id` in `room`, which now reads `text`."""

    room: str
    message_id: str
    sender: str
    text: str


@dataclass(frozen=True)
class Deletion:
    """The message `message_id` in `room` was deleted. If it still waits, it is cancelled."""

    room: str
    message_id: str
    sender: str
    """Who deleted it. Where the product does not say, its author."""


@dataclass(frozen=True)
class Press:
    """`sender` has pressed the `Button` that has this `value`.

    The outcome is posted, so just acknowledge the press to the product.
    """

    id: str
    """Of this press, and of no message."""
    place: Place
    """Of the message that has the button, as it was given to `send`."""
    sender: str
    value: str
    message_id: str | None = None
    """Of the message that has the button."""


@dataclass(frozen=True)
class Reaction:
    """`sender` has put `emoji` on the message `message_id` in `room`. It can decide a request."""

    id: str
    """Of this reaction, and of no message."""
    room: str
    message_id: str
    sender: str
    emoji: str


Incoming: TypeAlias = Message | Edit | Deletion | Press | Reaction


class Inbox(Protocol):
    """What `Platform.listen` is given."""

    async def take(self, incoming: Incoming, *, missed: bool = False) -> None:
        """Hand over an event, and return once it is stored or ignored.

        Only then acknowledge `incoming`, or move a cursor past it. Give it everything, strangers'
        and bots' messages too. Giving something twice is harmless. Await each in its room's order;
        rooms may go side by side. It waits for no download. Let what it raises pass.

        `missed` is for an event from a room's history, which goes before those that are on `hold`.
        """

    def hold(self, room: str, seconds: float) -> None:
        """While the history of `room` is read, store its new events and keep them back.

        That ends after `seconds`, or with a call that gives 0. Commands are not kept back.
        """

    def overhears(self, user: str) -> bool:
        """Whether the words of `user` are read at all. If not, `take` needs none of their text."""

    def lets_in(self, user: str) -> bool:
        """Whether `user` may use the bot. Ask this about what `take` does not see, such as an
        invitation.
        """

    async def cursor(self, name: str = "") -> str | None:
        """Return the stored position in the product's events, or `None` at the first start.

        Use `name` to keep several, such as one for each room.
        """

    async def move_cursor(self, value: str, name: str = "") -> None:
        """Store `value` as the position that `cursor(name)` returns, also after a restart."""

    async def tell_once(self, place: Place, topic: str, text: str) -> None:
        """Say the plain `text` in `place` soon, unless its room has been told about `topic`."""

    async def move_room(self, old: str, new: str) -> bool:
        """Report that the room `old` has been replaced by `new`. Reporting it twice is harmless.

        That must be the word of the product or of the old room, never of the new room alone.
        Returns whether `old` has moved, which with `names_predecessor` the new room must confirm.
        """

    async def room_ids(self, room: str) -> list[str]:
        """Return all the ids that `room` has had, oldest first, such as to find its cursor."""


# What goes out


@dataclass(frozen=True)
class Button:
    """A button under a message, for a platform that `has_buttons`."""

    label: str
    """Plain text, of up to 60 characters."""
    value: str
    """Comes back in a `Press`. ASCII, of up to 64 characters."""


@dataclass(frozen=True)
class Outgoing:
    """One message that fits the platform's `limit`."""

    key: str
    """The same each time that it is tried, also after a crash: the idempotency key. Hex digits."""
    text: str
    """In the platform's `form`. It must ping nobody but `mentions`, and preview no link."""
    plain: str
    """The same with no markup and no escapes, for a product that wants a fallback."""
    buttons: tuple[Button, ...] = ()
    about: str | None = None
    """The id of the message whose lack of an answer it explains. Quote that, if you can."""
    mentions: tuple[str, ...] = ()
    """The users to notify. `text` has a `Form.mention` of each."""
    is_retry: bool = False
    """An earlier try may have posted it. For a product with no idempotency key, to look first."""


class Mark(Enum):
    """The reaction that shows where a message stands."""

    WAITING = auto()
    SEEN = auto()
    DONE = auto()
    UNANSWERED = auto()


# What goes wrong. The text is logged and kept: give the product's error code, and no secret.


class PlatformError(MidturnError):
    """Any other exception from a platform counts as `Unavailable`."""


class Scope(Enum):
    """What a rate limit holds up. A method is one of `Platform`'s. The last two spare downloads."""

    METHOD_IN_ROOM = auto()
    METHOD = auto()
    ROOM = auto()
    ACCOUNT = auto()


class RateLimited(PlatformError):
    """The calls within `scope` must wait for `after_s` seconds. They are then tried again."""

    def __init__(self, after_s: float, scope: Scope) -> None:
        super().__init__(f"rate limited for {after_s:g} s")
        self.after_s = after_s
        self.scope = scope


class Refused(PlatformError):
    """This call will never work, though others may. Its post is given up."""


class RoomGone(PlatformError):
    """The bot was kicked or blocked, or the room is closed. The room's posts are given up."""


class Unavailable(PlatformError):
    """It may pass: the network, a 5xx, a token that was revoked. Posts are kept and tried again."""


class Platform(ABC):
    """One chat product. Set its attributes, and implement each method as one API call.

    Each call has a deadline put on it, and calls may run side by side. Raise a `PlatformError` for
    a failure.
    """

    name: str
    """The default name of the connector: its channel, its outbox and the start of its sessions."""
    form: Form = Form()
    renders_markdown: bool = True
    """If not, a reply is shown as the model wrote it."""
    limit: int = 4000
    """Of `Outgoing.text`, in `units`."""
    units: Literal["utf-16", "code-points", "bytes"] = "utf-16"
    opens_threads: bool = False
    """Whether any message can be the root of a thread, whose id is then that message's. If so, the
    bot answers a group in threads, and needs no mention in those. Topics are not such threads."""
    has_buttons: bool = False
    answers_strangers: bool = False
    """Whether an unlisted person who addresses the bot is told their id, or is only logged."""
    takes_reactions: bool = False
    """Whether `listen` reports each `Reaction`, so that people can be told to decide by one."""
    deduplicates: bool = False
    """Whether `send` with a key that it has had before only returns the first message's id."""
    command_prefix: Literal["/", "!"] = "/"
    """What people are told to type. Both always work."""
    sign_gap_s: float = 1
    """The least time between two reactions or progress edits in one room."""
    typing_s: float | None = None
    """How often `typing` must be renewed. `None` if the product has no such thing."""
    part_s: float = 2
    """How long to wait for the next part of an album or of a text that was cut."""
    comment_s: float = 0
    """If a forward's comment comes first, as a message of its own: how long to wait after any."""
    splits_uploads: bool = False
    """Whether files that are sent together come as several messages with no `album`."""
    moves_keep_messages: bool = False
    """Whether a room whose id changes keeps its messages and threads, under their old ids."""
    names_predecessor: bool = False
    """Whether people can name any room as a successor, so that `predecessor` must confirm it."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[str]:
        """Open the SDK's client, check the token and its scopes, and give the bot's own user id.

        Raise `StartupError`, saying what to do, for what a person must put right. After any other
        error, here or in `listen`, the block is left, and entered again after a pause.
        """

    @abstractmethod
    async def listen(self, inbox: Inbox) -> None:
        """Give `inbox` all that has come since the cursor, and then what comes, until cancelled.

        Leave out a room's history from before the bot joined it.
        """

    @abstractmethod
    async def send(self, place: Place, message: Outgoing) -> str:
        """Post `message` in `place`, and return the new message's id."""

    @abstractmethod
    async def edit(self, place: Place, message_id: str, message: Outgoing) -> None:
        """Give the bot's message `message_id` in `place` the text and buttons of `message`."""

    @abstractmethod
    async def upload(self, place: Place, key: str, file: File, media_type: str) -> None:
        """Post `file`, of the type `media_type`, in `place`. `key` is as in `Outgoing`."""

    @abstractmethod
    async def download(self, file: RemoteFile, max_bytes: int) -> bytes:
        """Return the content of `file`. Raise `Refused` rather than read more than `max_bytes`."""

    @abstractmethod
    async def react(self, place: Place, message_id: str, mark: Mark, before: Mark | None) -> None:
        """Put the reaction for `mark` on the message `message_id` in `place`.

        Take away the one for `before`, which may be there. Marks may be skipped or repeated.
        """

    async def mention_label(self, room: str, user: str) -> str | None:
        """Return what a mention of `user` in `room` should read, if not their id."""
        return None

    async def typing(self, place: Place, active: bool) -> None:
        """Show in `place` that the bot types while `active`. Needed only with `typing_s`."""
        raise NotImplementedError

    def check_user(self, user: str) -> None:
        """Raise `ConfigError`, with the cause, if `user` cannot be the id of a user."""
        return

    async def user_name(self, user: str) -> str | None:
        """Return the display name of `user`, where events lack it. Never wait long, or raise."""
        return None

    async def describe(self, file: RemoteFile) -> RemoteFile:
        """Return `file` with the name and the type that its event has left out."""
        return file

    async def thread(self, place: Place, before: str, count: int) -> list[Message]:
        """Return the root of the thread `place`, and its last `count` replies before `before`.

        Put the oldest first, and leave the bot's own replies out. Needed with `opens_threads`.
        """
        return []

    async def successor(self, room: str) -> str | None:
        """Return the id of the room that has replaced `room`, or `None` if none has."""
        return None

    async def predecessor(self, room: str) -> str | None:
        """Return the id of the room that `room` claims to replace, for `names_predecessor`.

        Raise `RoomGone` if the bot has not been let into `room`.
        """
        raise NotImplementedError

    def may_replace(self, new: str, old: str) -> bool:
        """Whether, by their ids, `new` could be the successor of `old`.

        Without `names_predecessor`, this picks the known rooms to ask when a new one turns up.
        """
        return False
