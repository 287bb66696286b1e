"""Words a post, and cuts it into messages that fit a platform once they are rendered."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness import split_text
from harness.connectors.markdown import PLAIN, Form, render_literal
from harness.connectors.platform import Button, Outgoing, Platform

# These could hide a part of a command from the person who is asked to approve it.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u202d\u202e\ud800-\udfff]")
_LEAST_LIMIT = 8


class Block(NamedTuple):
    text: str
    render: Callable[[Form, str], str] = render_literal


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def compose(
    platform: Platform, key: str, blocks: Sequence[Block], buttons: Sequence[Button] = ()
) -> list[Outgoing]:
    """The same blocks always give the same messages. The last one has the buttons."""
    messages: list[Outgoing] = []
    for block in blocks:
        text = _INVISIBLE.sub("\N{REPLACEMENT CHARACTER}", block.text.replace("\r\n", "\n"))
        for piece in _pieces(platform, Block(text, block.render), platform.limit):
            rendered, plain = block.render(platform.form, piece), block.render(PLAIN, piece)
            if messages:
                joined = platform.form.join([messages[-1].text, rendered])
                joined_plain = PLAIN.join([messages[-1].plain, plain])
                if _fits(platform, joined) and _fits(platform, joined_plain):
                    messages.pop()
                    rendered, plain = joined, joined_plain
            messages.append(Outgoing(key_of(key, len(messages)), rendered, plain))
    if messages:
        messages[-1] = replace(messages[-1], buttons=tuple(buttons))
    return messages


def _pieces(platform: Platform, block: Block, limit: int) -> Iterator[str]:
    """Markup and escapes make a piece grow. One that outgrows the limit is cut again."""
    for piece in split_text(block.text, limit, units=platform.units):
        renderings = (block.render(form, piece) for form in (platform.form, PLAIN))
        if limit < _LEAST_LIMIT or all(_fits(platform, each) for each in renderings):
            yield piece
        else:
            yield from _pieces(platform, Block(piece, block.render), limit // 2)


def _fits(platform: Platform, text: str) -> bool:
    if platform.units == "bytes":
        return len(text.encode()) <= platform.limit
    if platform.units == "utf-16":
        return len(text.encode("utf-16-le")) // 2 <= platform.limit
    return len(text) <= platform.limit
