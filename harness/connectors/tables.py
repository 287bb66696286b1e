"""What a connector keeps in the harness's notes: cursors, and where messages and rooms went."""

import hashlib
import time
from typing import Generic, TypeVar

import msgspec

from harness import Harness
from harness.connectors.platform import Place

MAX_ROWS = 100_000
"""Of each table. Those written longest ago make room."""

Value = TypeVar("Value")


class KnownSession(msgspec.Struct, frozen=True):
    """A session that the connector has written to."""

    place: Place
    """Where its conversation began."""
    profile: str | None
    """The room's, when the session was last written to."""


class KnownMessage(msgspec.Struct, frozen=True):
    """Where a chat message went, so that an edit or a deletion can follow it."""

    session: str | None
    """`None` if it was not for the agent."""
    sender: str
    id_in_session: str | None = None
    """`None` stands for the platform's own id."""
    in_parts: bool = False
    """Its text was joined with that of other messages, so an edit cannot replace the whole."""
    unseen_in: str | None = None
    """The conversation for which it is kept as context."""
    at: float = msgspec.field(default_factory=time.time)
    """The Unix time at which it was taken."""


class OpenPost(msgspec.Struct, frozen=True):
    """A message of the bot's that must be edited once its `subject`, a run or a request, ends."""

    key: str
    session: str
    subject: str
    place: Place
    message_id: str | None = None
    """`None` until the platform has confirmed the message."""
    run_began: float | None = None
    """Unix time. `None` for a request."""
    text: str = ""
    plain: str = ""
    """These two are the part that stays above the ending."""
    choices: dict[str, str] = {}
    """The command that each reaction stands for."""


class ShownMarks(msgspec.Struct, frozen=True):
    """The names of the marks that may be on the message `id` of `session`, which is unsettled."""

    session: str
    id: str
    marks: tuple[str, ...]


class Table(Generic[Value]):
    """Values of the type `kind` in the notes called `name`, of which `keep` are kept."""

    def __init__(self, agent: Harness, name: str, kind: type[Value], keep: int | None) -> None:
        self._notes = agent.notes(name, keep=keep)
        self._kind = kind

    async def get(self, *key: str) -> Value | None:
        """Return the value under `key`, or `None`."""
        data = await self._notes.get(_digest(key))
        if data is None:
            return None
        return msgspec.json.decode(data, type=self._kind)

    async def values(self) -> list[Value]:
        """Return all values, which suits only a small table."""
        notes = await self._notes.items()
        return [msgspec.json.decode(data, type=self._kind) for data in notes.values()]

    async def put(self, value: Value, *key: str) -> None:
        """Store `value` under `key`."""
        await self._notes.put(_digest(key), msgspec.json.encode(value))

    async def remove(self, *key: str) -> None:
        """Delete the value under `key`, if there is one."""
        await self._notes.remove(_digest(key))


class Tables:
    """The tables of the connector `name`. Their names are part of the stored format."""

    def __init__(self, agent: Harness, name: str) -> None:
        book = f"midturn.connector.{name}"
        # A cursor is rewritten all the time, which must not push a quiet room's out.
        self.cursors = Table(agent, f"{book}.cursors", str, None)
        self.sessions = Table(agent, f"{book}.sessions", KnownSession, MAX_ROWS)
        self.messages = Table(agent, f"{book}.messages", KnownMessage, MAX_ROWS)
        # The room and the platform's id, for each message that has another id in its session.
        self.origins = Table(agent, f"{book}.origins", tuple[str, str], MAX_ROWS)
        # The session of each post that is in a thread, or is not from its place's own session.
        self.posts = Table(agent, f"{book}.posts", str, MAX_ROWS)
        self.told = Table(agent, f"{book}.told", bool, MAX_ROWS)
        self.open_posts = Table(agent, f"{book}.open_posts", OpenPost, MAX_ROWS)
        self.marks = Table(agent, f"{book}.marks", ShownMarks, MAX_ROWS)
        # These are read whole, so each value is a pair that begins with its key.
        self.successors = Table(agent, f"{book}.successors", tuple[str, str], None)
        self.predecessors = Table(agent, f"{book}.predecessors", tuple[str, str], None)
        self.thread_homes = Table(agent, f"{book}.thread_homes", tuple[Place, Place], None)


def _digest(key: tuple[str, ...]) -> str:
    """A platform's ids may be longer than a note's key."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
