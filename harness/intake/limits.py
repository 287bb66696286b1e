"""Checks a message before it joins a queue, where a bad one could harm its neighbours."""

import base64
import io
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeAlias

import anyio
import msgspec

from harness.errors import ConfigError
from harness.queue.entry import Message, Reason
from harness.queue.prompt import chat_part
from harness.queue.text import encodable

MAX_NAME_CHARS = 512
MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * 1024 * 1024
"""Of all the images of one message."""
MAX_IMAGE_PIXELS = 64_000_000

Image: TypeAlias = os.PathLike[str] | bytes | str
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


class Rejected(Exception):
    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.reason = Reason(code, encodable(text))


def check_key(name: str, value: object) -> None:
    """Without a usable session or id there is nowhere to put a receipt, so this raises."""
    if (
        not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS)
        or encodable(value) != value
    ):
        raise ConfigError(f"{name} must be text of 1 to {MAX_NAME_CHARS} characters: {value!a:.80}")


def check_text(message: Message, max_chars: int, *, may_be_empty: bool) -> None:
    """Raises `Rejected`."""
    route = msgspec.structs.asdict(message.route) if message.route else {}
    names = {"sender": message.sender} | {f"route's {key}": value for key, value in route.items()}
    for name, value in names.items():
        if value is not None and not (isinstance(value, str) and len(value) <= MAX_NAME_CHARS):
            raise Rejected(
                "invalid", f"the {name} must be text of up to {MAX_NAME_CHARS} characters"
            )
    size = len(message.text)
    if size <= max_chars:
        for name, value in (*names.items(), ("text", message.text)):
            if value and not value.isascii() and encodable(value) != value:
                raise Rejected(
                    "unencodable", f"the {name} cannot be encoded: it has a lone surrogate"
                )
        size = len(chat_part(message).text)
    if size > max_chars:
        raise Rejected(
            "too_large", f"too large: {size:,} characters, and the limit is {max_chars:,}"
        )
    if not (may_be_empty or message.text.strip()):
        raise Rejected("empty", "the message is empty: it has no text and no image")


def storable(message: Message) -> Message:
    """What can be kept of a rejected message, for its receipt."""

    def name(value: object) -> str | None:
        return None if value is None else encodable(str(value)[:MAX_NAME_CHARS])

    route = message.route
    if route:
        route = type(route)(**{k: name(v) for k, v in msgspec.structs.asdict(route).items()})
    text = encodable(message.text[:1000])
    return Message(message.id, text, message.session, name(message.sender), route)


async def load_images(images: Sequence[Image]) -> tuple[str, ...]:
    """Read, decode and turn each image into a data URL. Raises `Rejected`."""
    if len(images) > MAX_IMAGES:
        raise Rejected(
            "too_large", f"too many images: {len(images)}, and the limit is {MAX_IMAGES}"
        )
    return await anyio.to_thread.run_sync(_load_images, images)


def _load_images(images: Sequence[Image]) -> tuple[str, ...]:
    import PIL.Image

    urls, room = [], MAX_IMAGE_BYTES
    for number, image in enumerate(images, 1):
        try:
            data = _read(image, room)
            room -= len(data)
            with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
                if picture.width * picture.height > MAX_IMAGE_PIXELS:
                    raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
                picture.load()
                kind = "jpeg" if picture.format == "MPO" else str(picture.format).lower()
        except PIL.UnidentifiedImageError:
            raise Rejected(
                "bad_image", f"image {number} is not a {', '.join(_FORMATS)} image"
            ) from None
        except Rejected:
            raise
        except Exception as error:  # Decoders raise errors of many kinds for damaged data.
            raise Rejected("bad_image", f"image {number} is unreadable: {error}") from error
        urls.append(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    return tuple(urls)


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
        return base64.b64decode(payload)
    if isinstance(image, os.PathLike):
        path = Path(image)
        if not path.is_file():
            raise ValueError(f"{path} is not a file")
        fits(path.stat().st_size)
        return path.read_bytes()
    fits(len(image))
    return bytes(image)


class Turnstiles:
    """Keeps a session's messages in the order of their `submit` calls while images load."""

    def __init__(self) -> None:
        self._locks: dict[str, anyio.Lock] = {}

    def busy(self, session: str) -> bool:
        return session in self._locks

    @asynccontextmanager
    async def enter(self, session: str) -> AsyncIterator[None]:
        lock = self._locks.get(session) or anyio.Lock(fast_acquire=True)
        self._locks[session] = lock
        try:
            async with lock:
                yield
        finally:
            if not lock.locked() and not lock.statistics().tasks_waiting:
                self._locks.pop(session, None)
