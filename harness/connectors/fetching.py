"""Downloads the photos and files of a message."""

from functools import partial

import anyio

from harness import File
from harness.connectors.calls import Calls
from harness.connectors.platform import (
    Message,
    Platform,
    RateLimited,
    Refused,
    RemoteFile,
    Unavailable,
)

MAX_FILES = 16
MAX_BYTES = 20 * 1024 * 1024
"""Of all the files of one message."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PAUSES_S = (1, 4)
"""Few and short, since later messages wait."""


async def fetch_files(
    platform: Platform, calls: Calls, message: Message
) -> tuple[list[bytes], list[File]]:
    """The images, and the other files. Raises `PlatformError`."""
    if len(message.files) > MAX_FILES:
        raise Refused(f"a message may have {MAX_FILES} files at most")
    if sum(remote.size or 0 for remote in message.files) > MAX_BYTES:
        raise Refused(f"a message's files may have {MAX_BYTES:,} bytes at most")
    images, files, bytes_left = [], [], MAX_BYTES
    for remote in message.files:
        data = await _download(platform, calls, message.place.room, remote, bytes_left)
        bytes_left -= len(data)
        if remote.media_type in _IMAGE_TYPES:
            images.append(data)
        else:
            files.append(File(remote.name, data))
    return images, files


async def _download(
    platform: Platform, calls: Calls, room: str, remote: RemoteFile, max_bytes: int
) -> bytes:
    download = partial(platform.download, remote, max_bytes)
    for pause_s in _PAUSES_S:
        try:
            return await calls.make("download", room, download)
        except (RateLimited, Unavailable):
            await anyio.sleep(pause_s)
    return await calls.make("download", room, download)
