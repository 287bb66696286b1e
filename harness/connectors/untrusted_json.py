"""Decodes a product's JSON, in which strangers' events lie beside those of our users.

Decode into structs that name only what is used, and leave each event of a batch as `msgspec.Raw`.
The rest is then skipped unbuilt, and an event of the wrong shape fails alone.
"""

import re
from typing import TypeVar

import anyio
import msgspec

Shape = TypeVar("Shape")

_MAX_DEPTH = 64
_BRACKET_OR_STRING = re.compile(rb'[\[\]{}]|"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f]..)|\\.", re.IGNORECASE)


async def decode_batch(data: bytes, shape: type[Shape]) -> Shape | None:
    """`None` if it is not JSON of that shape.

    Two things in one event would fail the whole batch, each time that it came: nesting past
    Python's recursion limit, and half a surrogate pair. Those are taken out.
    """
    batch = decode(data, shape)
    if batch is None:
        return decode(await anyio.to_thread.run_sync(_repair, data), shape)
    return batch


def decode(data: bytes | msgspec.Raw, shape: type[Shape]) -> Shape | None:
    """`None` if it is not JSON of that shape."""
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _repair(data: bytes) -> bytes:
    """What lies too deep becomes null, and half a surrogate pair the replacement character."""
    kept, copied_to, depth = bytearray(), 0, 0
    for token in _BRACKET_OR_STRING.finditer(data):
        depth += token[0] in (b"[", b"{")
        if depth <= _MAX_DEPTH:
            kept += data[copied_to : token.start()] + _ESCAPE.sub(_without_lone_surrogate, token[0])
        elif depth == _MAX_DEPTH + 1 and token[0] in (b"[", b"{"):
            kept += data[copied_to : token.start()] + b"null"
        depth -= token[0] in (b"]", b"}")
        copied_to = token.end()
    return bytes(kept) + data[copied_to:]


def _without_lone_surrogate(escape: re.Match[bytes]) -> bytes:
    if escape["lone"]:
        return rb"\ufffd"
    return escape[0]
