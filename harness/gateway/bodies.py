"""Reads a request's JSON, within limits on its time, its size and the cost of decoding it."""

import codecs
import re
from typing import TypeVar

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request

from harness.gateway.responses import Refusal
from harness.gateway.shapes import Input

MAX_BODY_BYTES = 72 * 1024 * 1024
"""Holds a message at all its limits at once: images and files in base64, and text in escapes."""
MAX_FIELD_BYTES = 32 * 1024 * 1024
"""Holds all the images of a message, or all its files."""
MAX_SHORTENED_BYTES = 8 * 1024 * 1024
"""Of all but the long strings."""
MAX_BODY_PARTS = 200_000
"""Strings, commas and lists. Only an `output_schema` has many, and fewer at its own limit."""
MAX_BODY_ESCAPES = 3_000_000
"""The longest text has two for each character. Some encoders escape one in 30 of base64's too."""
MAX_WIDE_BYTES = 5 * 1024 * 1024
"""Of all strings that are not ASCII, with `\\uXXXX` as one byte. The longest text has 4 MiB."""
BODY_TIMEOUT_S = 60

_Shape = TypeVar("_Shape")
_SLICE_BYTES = 32 * 1024
_LONG_STRING_BYTES = 64 * 1024
_WIDE_ESCAPE = re.compile(rb"\\u(?!00[0-7])")


async def read_body(request: Request, shape: type[Input]) -> Input:
    """Read and decode the request's body. Raises `Refusal`."""
    body = await _read(request)
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    if len(body) <= _SLICE_BYTES:
        return _decode(body or b"{}", shape)
    scan = await _scan(body)
    # Without the long strings first, since an error would quote a wrong key or value whole.
    decoded = _decode(_shortened(body, scan.long_strings), shape)
    if scan.long_strings:
        await _decode_long_fields(body, decoded)
    return decoded


async def _decode_long_fields(body: bytearray, into: Input) -> None:
    """Other tasks run between two fields."""
    await anyio.lowlevel.checkpoint()
    members = _decode(body, dict[str, msgspec.Raw])
    for field in msgspec.structs.fields(into):
        raw = members.get(field.encode_name, b"")
        if len(raw) > MAX_FIELD_BYTES:
            raise Refusal("too_large", f"{field.name} is larger than {MAX_FIELD_BYTES:,} bytes")
        if len(raw) > _LONG_STRING_BYTES:
            await anyio.lowlevel.checkpoint()
            setattr(into, field.name, _decode(raw, field.type, field.name))
            await anyio.lowlevel.checkpoint()


async def _scan(body: bytearray) -> "_Scan":
    """A call to decode holds the event loop, and checks a value only once it is built.

    It is quick only for long strings of plain ASCII, so all else has a limit of its own.
    """
    scan = _Scan()
    body += b" " * len(rb"\u000")  # So that no escape is left waiting at the end.
    for start in range(0, len(body), _SLICE_BYTES):
        scan.add(body[start : start + _SLICE_BYTES])
        if scan.parts > MAX_BODY_PARTS:
            text = (
                f"the body has too many values: over {MAX_BODY_PARTS:,} strings, commas and lists"
            )
            raise Refusal("invalid", text)
        if scan.escapes > MAX_BODY_ESCAPES:
            raise Refusal("too_large", f"the body has over {MAX_BODY_ESCAPES:,} escapes")
        if scan.wide_bytes > MAX_WIDE_BYTES:
            text = f"the body has over {MAX_WIDE_BYTES:,} bytes of strings that are not ASCII"
            raise Refusal("too_large", text)
        await anyio.lowlevel.checkpoint()
    return scan


def _shortened(body: bytearray, strings: list[tuple[int, int]]) -> bytearray:
    """Each becomes one that is too long for a name, and fits any field that a long one fits."""
    if len(body) - sum(end - start for start, end in strings) > MAX_SHORTENED_BYTES:
        text = f"beside its long strings, the body has over {MAX_SHORTENED_BYTES:,} bytes"
        raise Refusal("too_large", text)
    short, copied_to = bytearray(), 0
    for start, end in strings:
        short += body[copied_to:start] + b"a" * 1024
        copied_to = end
    return short + body[copied_to:]


class _Scan:
    """Counts what is slow to decode, in JSON that is given a slice at a time."""

    def __init__(self) -> None:
        self.parts = 0
        self.escapes = 0
        self.wide_bytes = 0
        self.long_strings: list[tuple[int, int]] = []
        """Where each begins and ends, without its quotes."""
        self._position = 0
        self._last_quote_end = 0
        self._in_string = False
        self._is_wide = False
        self._uncounted_bytes = 0
        """Of the current string. They count once it turns out to be wide."""
        self._torn_escape = b""

    def add(self, data: bytes | bytearray) -> None:
        """An escape in the last few bytes waits for the next slice, which may hold its rest."""
        data = self._torn_escape + data
        self.escapes += data.count(b"\\\\")
        data = data.replace(b"\\\\", b"__")
        last_escape = data.rfind(b"\\", -len(rb"\u000"))
        self._torn_escape = b""
        if last_escape >= 0:
            data, self._torn_escape = data[:last_escape], data[last_escape:]
        self.escapes += data.count(b"\\")
        first, *rest = data.replace(b'\\"', b"__").split(b'"')
        self._add_between_quotes(first)
        for each in rest:
            if self._in_string and self._position - self._last_quote_end > _LONG_STRING_BYTES:
                self.long_strings.append((self._last_quote_end, self._position))
            self._position = self._last_quote_end = self._position + 1
            self._in_string = not self._in_string
            self._is_wide, self._uncounted_bytes = False, 0
            self.parts += self._in_string
            self._add_between_quotes(each)

    def _add_between_quotes(self, data: bytes) -> None:
        self._position += len(data)
        if not self._in_string:
            self.parts += data.count(b",") + data.count(b"[")
            return
        self._uncounted_bytes += len(data) - len("u0000") * data.count(rb"\u")
        self._is_wide = self._is_wide or not data.isascii() or bool(_WIDE_ESCAPE.search(data))
        if self._is_wide:
            self.wide_bytes += self._uncounted_bytes
            self._uncounted_bytes = 0


async def _read(request: Request) -> bytearray:
    too_large = Refusal("too_large", f"the body is larger than {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        with anyio.fail_after(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal("timeout", f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
    return body


def _decode(
    data: bytes | bytearray | msgspec.Raw, shape: type[_Shape], what: str = "the body"
) -> _Shape:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise Refusal("invalid", f"{what} is wrong: {error!s:.300}") from None
    except RecursionError:
        raise Refusal("invalid", "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        text = f"the body is not JSON in UTF-8, or holds half a surrogate pair: {error!s:.300}"
        raise Refusal("bad_request", text) from None
