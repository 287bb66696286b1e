"""Reads and checks a message's images, off the event loop."""

import base64
import os
import string
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import anyio
from anyio.lowlevel import RunVar

from harness.intake.image_formats import check_image
from harness.intake.limits import MAX_IMAGE_BYTES, MAX_IMAGES, Rejected

Image: TypeAlias = os.PathLike[str] | bytes | str
_PIECE_BYTES = 3 * 4 * 65_536
"""Whole groups of base64, before and after encoding."""
_NOT_BASE64 = bytes(range(128)).translate(None, f"{string.ascii_letters}0123456789+/=".encode())
_limiter = RunVar[anyio.CapacityLimiter]("image limiter")


async def load_images(images: Sequence[Image]) -> tuple[str, ...]:
    """Read, check and turn each image into a data URL. Raises `Rejected`."""
    if len(images) > MAX_IMAGES:
        raise Rejected(
            "too_large", f"too many images: {len(images)}, and the limit is {MAX_IMAGES}"
        )
    urls, room = [], MAX_IMAGE_BYTES
    for number, image in enumerate(images, 1):
        url, size = await anyio.to_thread.run_sync(_load, number, image, room, limiter=_turn())
        urls.append(url)
        room -= size
    return tuple(urls)


def _turn() -> anyio.CapacityLimiter:
    """Images are checked one at a time, so that many cost no more memory than one."""
    limiter = _limiter.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(1)
        _limiter.set(limiter)
    return limiter


def _load(number: int, image: Image, room: int) -> tuple[str, int]:
    try:
        data = _read(image, room)
        # The C library keeps freed memory by thread, and a new thread takes over that of the last
        # one that ended. Each of the shared worker threads would keep a canvas of its own.
        with ThreadPoolExecutor(1) as thread:
            kind = thread.submit(check_image, data).result()
    except Rejected:
        raise
    except Exception as error:  # Decoders raise errors of many kinds for damaged data.
        # Its frames hold the pixels, and would live on beside those of the next image.
        traceback.clear_frames(error.__traceback__)
        raise Rejected("bad_image", f"image {number} is unreadable: {error}") from error
    if kind is None:
        raise Rejected("bad_image", f"image {number} is not a PNG, JPEG, GIF, WEBP image")
    encoded = [base64.b64encode(piece).decode() for piece in _pieces(data)]
    return "".join([f"data:image/{kind};base64,", *encoded]), len(data)


def _pieces(data: bytes) -> Iterator[bytes]:
    """base64 holds the GIL, and with it the event loop, for as long as one call takes."""
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]


def _read(image: Image, room: int) -> bytes:
    def fits(size: int) -> None:
        if size > room:
            raise Rejected("too_large", f"the images are too large: over {MAX_IMAGE_BYTES:,} bytes")

    if isinstance(image, str):
        head, _, payload = image.partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise ValueError(
                "text must be a base64 data URL, and is never read as a path or fetched"
            )
        fits(len(payload) * 3 // 4 - 2)
        encoded = payload.encode("ascii").translate(None, delete=_NOT_BASE64)
        return b"".join([base64.b64decode(piece) for piece in _pieces(encoded)])
    if isinstance(image, os.PathLike):
        path = Path(image)
        if not path.is_file():
            raise ValueError(f"{path} is not a file")
        fits(path.stat().st_size)
        return path.read_bytes()
    fits(len(image))
    return bytes(image)
