"""Turns a message's images into checked data URLs, off the event loop."""

import base64
import logging
import os
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import anyio
from anyio.lowlevel import RunVar

from harness.intake.image_check import BadImage, check_image
from harness.intake.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES, Rejected

Image: TypeAlias = os.PathLike[str] | bytes | str
_PIECE_BYTES = 3 * 4 * 65_536
"""Whole groups of base64, before and after encoding."""
_NOT_BASE64 = bytes(range(128)).translate(None, f"{string.ascii_letters}0123456789+/=".encode())
_limiter = RunVar[anyio.CapacityLimiter]("image limiter")

log = logging.getLogger("midturn")


async def load_images(images: Sequence[Image]) -> tuple[str, ...]:
    """Read, check and turn each image into a data URL. Raises `Rejected`."""
    if len(images) > MAX_IMAGES:
        raise Rejected(
            "too_large", f"too many images: {len(images)}, and the limit is {MAX_IMAGES}"
        )
    urls, bytes_left = [], MAX_IMAGE_BYTES
    for number, image in enumerate(images, 1):
        url, size = await anyio.to_thread.run_sync(
            _load, number, image, bytes_left, limiter=_one_at_a_time()
        )
        urls.append(url)
        bytes_left -= size
    return tuple(urls)


def _one_at_a_time() -> anyio.CapacityLimiter:
    """Images are checked one at a time, so that many cost no more memory than one."""
    limiter = _limiter.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(1)
        _limiter.set(limiter)
    return limiter


def _load(number: int, image: Image, bytes_left: int) -> tuple[str, int]:
    try:
        data = _read(image, bytes_left)
    except (ValueError, TypeError, OSError) as error:
        raise Rejected("bad_image", f"image {number} is unreadable: {error}") from error
    try:
        kind = check_image(data, MAX_IMAGE_PIXELS)
    except BadImage as error:
        raise Rejected("bad_image", f"image {number} {error}") from error
    except OSError as error:
        log.error("the process that checks an image failed: %s", error)
        text = f"image {number} could not be checked; the log says why"
        raise Rejected("overloaded", text) from error
    encoded = [base64.b64encode(piece).decode() for piece in _pieces(data)]
    return "".join([f"data:image/{kind};base64,", *encoded]), len(data)


def _pieces(data: bytes) -> Iterator[bytes]:
    """base64 holds the GIL, and with it the event loop, for as long as one call takes."""
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]


def _read(image: Image, bytes_left: int) -> bytes:
    def check_size(size: int) -> None:
        if size > bytes_left:
            raise Rejected("too_large", f"the images are too large: over {MAX_IMAGE_BYTES:,} bytes")

    if isinstance(image, str):
        head, _, payload = image.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise ValueError(
                "text must be a base64 data URL, and is never read as a path or fetched"
            )
        check_size(len(payload) * 3 // 4 - 2)
        encoded = payload.encode("ascii").translate(None, delete=_NOT_BASE64)
        return b"".join([base64.b64decode(piece) for piece in _pieces(encoded)])
    if isinstance(image, os.PathLike):
        path = Path(image)
        if not path.is_file():
            raise ValueError(f"{path} is not a file")
        check_size(path.stat().st_size)
        return path.read_bytes()
    check_size(len(image))
    return bytes(image)
