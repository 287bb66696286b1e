"""Renders a post, and cuts it into messages that fit a platform's limit."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import anyio

from harness.connectors.markdown import PLAIN, Form, render_literal
from harness.connectors.platform import Button, Outgoing, Platform
from harness.markdown.splitting import iter_pieces

# These could hide a part of a command from the person who is asked to approve it.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u202d\u202e\ud800-\udfff]")
_LEAST_LIMIT = 8
_TURN_S = 0.02


class Block(NamedTuple):
    """A part of a post, and the function that renders it."""

    text: str
    render: Callable[[Form, str], str] = render_literal


class _Piece(NamedTuple):
    rendered: str
    plain: str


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

    async def compose(
        self, key: str, blocks: Sequence[Block], buttons: Sequence[Button] = ()
    ) -> list[Outgoing]:
        """Do what the function `compose` does, for a text of any length."""
        messages: list[Outgoing] = []
        pieces = _all_pieces(self._platform, blocks)

        def take_turn() -> bool:
            """Returns whether pieces may be left."""
            deadline = time.monotonic() + _TURN_S
            for piece in pieces:
                _add(self._platform, key, messages, piece)
                if time.monotonic() > deadline:
                    return True
            return False

        while await anyio.to_thread.run_sync(take_turn, limiter=self._thread):
            pass
        return _with_buttons(messages, buttons)


def compose(
    platform: Platform, key: str, blocks: Sequence[Block], buttons: Sequence[Button] = ()
) -> list[Outgoing]:
    """Turn `blocks` into messages for `platform`. It does not yield, so the text must be short.

    The same `key` and blocks always give the same messages. The last one has the `buttons`.
    """
    messages: list[Outgoing] = []
    for piece in _all_pieces(platform, blocks):
        _add(platform, key, messages, piece)
    return _with_buttons(messages, buttons)


def _with_buttons(messages: list[Outgoing], buttons: Sequence[Button]) -> list[Outgoing]:
    if messages:
        messages[-1] = replace(messages[-1], buttons=tuple(buttons))
    return messages


def _add(platform: Platform, key: str, messages: list[Outgoing], piece: _Piece) -> None:
    """Joins it to the last message, if both fit there."""
    if messages:
        last = messages[-1]
        rendered = platform.form.join([last.text, piece.rendered])
        plain = PLAIN.join([last.plain, piece.plain])
        if _fits(platform, rendered) and _fits(platform, plain):
            messages[-1] = Outgoing(last.key, rendered, plain)
            return
    messages.append(Outgoing(key_of(key, len(messages)), piece.rendered, piece.plain))


def _all_pieces(platform: Platform, blocks: Sequence[Block]) -> Iterator[_Piece]:
    for block in blocks:
        text = block.text.replace("\r\n", "\n")
        yield from _pieces(platform, Block(text, block.render), platform.limit)


def _pieces(platform: Platform, block: Block, limit: int) -> Iterator[_Piece]:
    """Markup and escapes make a piece grow. One that outgrows the limit is cut again."""
    for cut in iter_pieces(block.text, limit, platform.units):
        text = _INVISIBLE.sub("\N{REPLACEMENT CHARACTER}", cut)
        piece = _Piece(block.render(platform.form, text), block.render(PLAIN, text))
        if limit < _LEAST_LIMIT or all(_fits(platform, each) for each in piece):
            yield piece
        else:
            yield from _pieces(platform, Block(text, block.render), limit // 2)


def _fits(platform: Platform, text: str) -> bool:
    if platform.units == "bytes":
        return len(text.encode()) <= platform.limit
    if platform.units == "utf-16":
        return len(text.encode("utf-16-le")) // 2 <= platform.limit
    return len(text) <= platform.limit
