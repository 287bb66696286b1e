"""How text and bytes become the values of columns."""

import hashlib
from collections.abc import Mapping, Sequence

import msgspec

_LONGEST_KEY = 256


def key(text: str) -> bytes:
    """For an index, whose rows are small. It cannot be read back."""
    data = text.encode()
    if len(data) <= _LONGEST_KEY:
        return data
    return b"\xff" + hashlib.sha256(data).digest()  # No UTF-8 begins so.


def text_of(data: bytes | None) -> str | None:
    if data is None:
        return None
    return data.decode()


def in_json(data: bytes | str | None) -> str | None:
    """The form in which PostgreSQL reads a `bytea` out of JSON."""
    if data is None:
        return None
    if isinstance(data, str):
        data = data.encode()
    return "\\x" + data.hex()


def key_in_json(text: str | None) -> str | None:
    if text is None:
        return None
    return in_json(key(text))


def as_json(rows: Sequence[object] | Mapping[str, object]) -> str | None:
    if not rows:
        return None
    return msgspec.json.encode(rows).decode()
