"""How far a thread's answers have been given, so that a gap neither loses nor repeats one."""

import hashlib

from msgspec import Struct

_DIGEST_CHARS = 12


class Bookmark(Struct, frozen=True, omit_defaults=True):
    """The turns before `turn` are done with, and nothing has been given of those after it."""

    turn: str | None
    """`None` stands before the thread's first turn."""
    closed: tuple[str, ...] | None = ()
    """A digest of each message in it that has been taken for an answer or for commentary.

    Ids would not do, since older versions of Codex number stored messages afresh. `None` if the
    whole turn is done with.
    """

    def with_message(self, text: str) -> "Bookmark":
        if self.closed is None:
            return self
        return Bookmark(self.turn, (*self.closed, digest(text)))


def after_turn(turn: str | None) -> Bookmark:
    return Bookmark(turn, closed=None)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
