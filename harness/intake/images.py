"""Reads and checks a message's images, off the event loop."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import anyio

from harness.intake.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES, Rejected

Image: TypeAlias = os.PathLike[str] | bytes | str
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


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
                # A camera's JPEG with a second frame goes by the name MPO.
                kind = str(picture.format).lower().replace("mpo", "jpeg")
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
