"""Renders a post, and cuts it into messages that fit a platform's limit."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio

from harness.connectors.markdown import PLAIN, Form, render_literal, render_mentions
from harness.connectors.platform import Outgoing, Platform, PlatformError
from harness.markdown.splitting import iter_pieces

# These could hide a part of a command from the person who is asked to approve it.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u202d\u202e\ud800-\udfff]")
_LEAST_LIMIT = 8
_TURN_S = 0.02
_NAMES_S = 3
_NAME_CHARS = 40


class Block(NamedTuple):
    """A part of a post, and the function that renders it."""

    text: str
    render: Callable[[Form, str], str] = render_literal


class Piece(NamedTuple):
    """Text that is rendered already, and fits in a message."""

    rendered: str
    plain: str
    mentions: tuple[str, ...] = ()


def key_of(*parts: object) -> str:
    """Derive an idempotency key, which is the same whenever `parts` are."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class Composer:
    """Composes posts, which may be of any length, off the event loop.

    They take short turns on one thread. So a long post delays no other by much, and the event loop
    shares the GIL with one thread however many posts there are.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._thread = anyio.CapacityLimiter(1)

    async def compose(self, key: str, blocks: Sequence[Block]) -> list[Outgoing]:
        """Do what the function `compose` does, for a text of any length."""
        messages: list[Outgoing] = []
        pieces = _all_pieces(self._platform, blocks)

        def take_turn() -> bool:
            """Returns whether pieces may be left."""
            deadline = time.monotonic() + _TURN_S
            for piece in pieces:
                append(self._platform, key, messages, piece)
                if time.monotonic() > deadline:
                    return True
            return False

        while await anyio.to_thread.run_sync(take_turn, limiter=self._thread):
            pass
        return messages


def compose(platform: Platform, key: str, blocks: Sequence[Block]) -> list[Outgoing]:
    """Turn `blocks` into messages for `platform`. It does not yield, so the text must be short.

    The same `key` and blocks always give the same messages.
    """
    messages: list[Outgoing] = []
    for piece in _all_pieces(platform, blocks):
        append(platform, key, messages, piece)
    return messages


async def mentioning(
    platform: Platform, room: str, users: Sequence[str], before: str = "", after: str = ""
) -> Piece:
    """Mention `users` between two short texts. An id stands in for a name that cannot be had."""
    names = {user: user for user in users}
    with anyio.move_on_after(_NAMES_S):
        for user in users:
            with suppress(PlatformError):
                if name := await platform.mention_label(room, user):
                    names[user] = _visible(" ".join(name[:_NAME_CHARS].split()))
    parts = _visible(before), names, _visible(after)
    rendered, plain = render_mentions(platform.form, *parts), render_mentions(PLAIN, *parts)
    return Piece(rendered, plain, tuple(users))


def append(platform: Platform, key: str, messages: list[Outgoing], piece: Piece) -> None:
    """Join `piece` to the last of `messages` if both fit there, and else add a message."""
    if messages:
        last = messages[-1]
        if both := joined(platform, Piece(last.text, last.plain), piece):
            messages[-1] = _message(last.key, both)
            return
    messages.append(_message(key_of(key, len(messages)), piece))


def address(platform: Platform, key: str, messages: list[Outgoing], mention: Piece) -> None:
    """Put `mention` before a single message, and after several, whose cuts must stay the same."""
    if len(messages) == 1:
        [only] = messages
        if both := joined(platform, mention, Piece(only.text, only.plain)):
            messages[0] = _message(only.key, both)
            return
    append(platform, key, messages, mention)


def joined(platform: Platform, first: Piece, second: Piece) -> Piece | None:
    """Put one below the other. Returns `None` if they do not fit in one message."""
    rendered = platform.form.join([first.rendered, second.rendered])
    plain = PLAIN.join([first.plain, second.plain])
    both = Piece(rendered, plain, first.mentions + second.mentions)
    if _both_fit(platform, both):
        return both
    return None


def _message(key: str, piece: Piece) -> Outgoing:
    return Outgoing(key, piece.rendered, piece.plain, mentions=piece.mentions)


def _visible(text: str) -> str:
    return _INVISIBLE.sub("\N{REPLACEMENT CHARACTER}", text)


def _all_pieces(platform: Platform, blocks: Sequence[Block]) -> Iterator[Piece]:
    for block in blocks:
        text = block.text.replace("\r\n", "\n")
        yield from _pieces(platform, Block(text, block.render), platform.limit)


def _pieces(platform: Platform, block: Block, limit: int) -> Iterator[Piece]:
    """Markup and escapes make a piece grow. One that outgrows the limit is cut again."""
    for cut in iter_pieces(block.text, limit, platform.units):
        text = _visible(cut)
        piece = Piece(block.render(platform.form, text), block.render(PLAIN, text))
        if limit < _LEAST_LIMIT or _both_fit(platform, piece):
            yield piece
        else:
            yield from _pieces(platform, Block(text, block.render), limit // 2)


def _both_fit(platform: Platform, piece: Piece) -> bool:
    return _fits(platform, piece.rendered) and _fits(platform, piece.plain)


def _fits(platform: Platform, text: str) -> bool:
    if platform.units == "bytes":
        return len(text.encode()) <= platform.limit
    if platform.units == "utf-16":
        return len(text.encode("utf-16-le")) // 2 <= platform.limit
    return len(text) <= platform.limit
