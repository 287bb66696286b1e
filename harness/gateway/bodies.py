"""Reads a request's JSON, within limits on its time, its size and the cost of decoding it."""

import codecs
import re

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request

from harness.gateway.answers import Refusal
from harness.gateway.shapes import Input

MAX_BODY_BYTES = 72 * 1024 * 1024
"""Holds a message at all its limits at once: images and files in base64, and text in escapes."""
MAX_BODY_PARTS = 200_000
"""Strings and commas. Only an `output_schema` has many, and at its own limit it has fewer."""
MAX_BODY_ESCAPES = 3_000_000
"""The longest text has two for each character. Some encoders escape one in 30 of base64's too."""
MAX_WIDE_BYTES = 5 * 1024 * 1024
"""Of all strings that are not ASCII, with an escape as one byte. The longest text has 4 MiB."""
BODY_TIMEOUT_S = 60

_SLICE_BYTES = 32 * 1024
_WIDE_ESCAPE = re.compile(rb"\\u(?!00[0-7])")


async def read_body(request: Request, shape: type[Input]) -> Input:
    body = await _read(request)
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    await _check_cost(body)
    return _decode(body, shape)


async def _check_cost(body: bytearray) -> None:
    """Decoding is one call, which holds the event loop, and checks a value only once it is built.

    It is quick only for long strings of plain ASCII, so all else has a limit of its own.
    """
    if len(body) <= _SLICE_BYTES:
        return
    cost = _Cost()
    for start in range(0, len(body), _SLICE_BYTES):
        cost.add(body[start : start + _SLICE_BYTES])
        if cost.parts > MAX_BODY_PARTS:
            text = f"the body has too many values: over {MAX_BODY_PARTS:,} strings and commas"
            raise Refusal("invalid", text)
        if cost.escapes > MAX_BODY_ESCAPES:
            raise Refusal("too_large", f"the body has over {MAX_BODY_ESCAPES:,} escapes")
        if cost.wide_bytes > MAX_WIDE_BYTES:
            text = f"the body has over {MAX_WIDE_BYTES:,} bytes of strings that are not ASCII"
            raise Refusal("too_large", text)
        await anyio.lowlevel.checkpoint()


class _Cost:
    """Counts what is slow to decode, in JSON that is given a slice at a time."""

    def __init__(self) -> None:
        self.parts = 0
        self.escapes = 0
        self.wide_bytes = 0
        self._in_string = False
        self._is_wide = False
        self._uncounted_bytes = 0
        """Of the current string. They count once it turns out to be wide."""
        self._torn_escape = b""

    def add(self, data: bytes | bytearray) -> None:
        data = self._torn_escape + data
        self.escapes += data.count(b"\\\\")
        data = data.replace(b"\\\\", b"_")
        last_escape = data.rfind(b"\\", -len(rb"\u000"))
        self._torn_escape = b""
        if last_escape >= 0:
            data, self._torn_escape = data[:last_escape], data[last_escape:]
        self.escapes += data.count(b"\\")
        first, *rest = data.replace(b'\\"', b"_").split(b'"')
        self._add_between_quotes(first)
        for each in rest:
            self._in_string = not self._in_string
            self._is_wide, self._uncounted_bytes = False, 0
            self.parts += self._in_string
            self._add_between_quotes(each)

    def _add_between_quotes(self, data: bytes) -> None:
        if not self._in_string:
            self.parts += data.count(b",")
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


def _decode(body: bytearray, shape: type[Input]) -> Input:
    try:
        return msgspec.json.decode(body or b"{}", type=shape)
    except msgspec.ValidationError as error:
        raise Refusal("invalid", f"the body is wrong: {error!s:.300}") from None
    except RecursionError:
        raise Refusal("invalid", "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        text = f"the body is not JSON in UTF-8, or holds half a surrogate pair: {error!s:.300}"
        raise Refusal("bad_request", text) from None
