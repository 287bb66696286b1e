"""Reads a request's JSON, within limits on its time, its size and the memory to decode it."""

import codecs
import re
from itertools import islice

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request

from harness.gateway.answers import Refusal
from harness.gateway.shapes import Input

MAX_BODY_BYTES = 72 * 1024 * 1024
"""Holds a message at all its limits at once: images and files in base64, and text in escapes."""
MAX_BODY_PARTS = 200_000
"""Strings and commas. Only an `output_schema` has many, and at its own limit it has fewer."""
BODY_TIMEOUT_S = 60

_PART = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|,', re.DOTALL)


async def read_body(request: Request, shape: type[Input]) -> Input:
    body = await _read(request)
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    _check_parts(body)
    return _decode(body, shape)


def _check_parts(body: bytearray) -> None:
    """A list's length is checked only once it is built, and a short item grows tenfold in it."""
    if body.count(b",") + body.count(b'"') <= MAX_BODY_PARTS:
        return  # Counting is far quicker than telling what is inside a string.
    if any(islice(_PART.finditer(body), MAX_BODY_PARTS, None)):
        text = f"the body has too many values: over {MAX_BODY_PARTS:,} strings and commas"
        raise Refusal("invalid", text)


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
        raise Refusal("invalid", f"the body is wrong: {error}") from None
    except RecursionError:
        raise Refusal("invalid", "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        text = f"the body is not JSON in UTF-8, or holds half a surrogate pair: {error}"
        raise Refusal("bad_request", text) from None
