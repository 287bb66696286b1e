"""Finds out whether an image is whole, in memory that does not follow the size that it declares.

A few dozen bytes can declare 64 megapixels, and decoding those takes up to a gigabyte. So each
format is read in a way that keeps few of its pixels, and none of its metadata unpacked.

All sessions' images are checked in turn, so the number of parts that one may have is bounded too.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from harness.intake.limits import MAX_IMAGE_PIXELS

if TYPE_CHECKING:
    import PIL.Image

MAX_DECODED_WEBP_PIXELS = 4_000_000
"""WebP can only be decoded whole, at 16 bytes a pixel."""

MAX_PARTS = 200_000
"""Chunks, segments or blocks. At the size limit a GIF, which has the smallest, has 82,000."""
MAX_JPEG_SCANS = 2000
"""An encoder writes about ten. A video that is appended to a photo has hundreds of look-alikes."""

_PIECE_BYTES = 64 * 1024
_PNG_CHANNELS_AND_DEPTHS = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    3: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
"""By colour type."""
_PNG_INTERLACED_PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
"""The first column and row of each, and its steps across and down."""
_PNG_FILTERS = bytes(range(5))
_JPEG_SEGMENT = re.compile(rb"\xff([^\x00\xd0-\xd7\xff])(..)", re.DOTALL)
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SEQUENTIAL_FRAMES = (0xC0, 0xC1, 0xC9)
_JPEG_SCAN = 0xDA
_JPEG_END = b"\xff\xd9"
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}
_JPEG_KEPT_ROWS = 16
_JPEG_MAX_TABLE_BYTES = 256 * 1024


def check_image(data: bytes) -> str | None:
    """Gives the format as a media type has it, or `None`. Damage raises errors of many kinds."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        _check_png(data)
        return "png"
    if data.startswith(b"\xff\xd8\xff"):
        _check_jpeg(data)
        return "jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        _check_gif(data)
        return "gif"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        _check_webp(data)
        return "webp"
    return None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
    if not (width and height):
        raise ValueError("it has no pixels")


def _open(file: io.BytesIO, kind: str) -> "PIL.Image.Image":
    import PIL.Image

    try:
        picture = PIL.Image.open(file, formats=[kind])
    except PIL.UnidentifiedImageError:
        raise ValueError("its header is damaged") from None
    _check_size(*picture.size)
    return picture


def _part(data: bytes, start: int, size: int) -> memoryview:
    if start + size > len(data):
        raise ValueError("it is cut short")
    return memoryview(data)[start : start + size]


def _count_parts() -> Iterator[int]:
    yield from range(MAX_PARTS)
    raise ValueError(f"it has more than {MAX_PARTS:,} parts")


def _check_png(data: bytes) -> None:
    """Unpacks the rows a piece at a time. Each begins with the number of its filter."""
    chunks = _png_chunks(data)
    name, header = next(chunks)
    if name != b"IHDR" or len(header) != 13:
        raise ValueError("its header is damaged")
    pieces, piece = _png_pixels(chunks), b""
    for rows, row_bytes in _png_passes(header):
        done, size = 0, rows * row_bytes
        while done < size:
            piece = piece or next(pieces)
            taken, piece = piece[: size - done], piece[size - done :]
            if taken[-done % row_bytes :: row_bytes].translate(None, delete=_PNG_FILTERS):
                raise ValueError("its pixels are damaged")
            done += len(taken)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Raises at the end of the file, since it is read only for as long as pixels are missing."""
    at = 8
    for _ in _count_parts():
        size = int.from_bytes(_part(data, at, 4))
        chunk = _part(data, at + 4, 4 + size)
        if zlib.crc32(chunk) != int.from_bytes(_part(data, at + 8 + size, 4)):
            raise ValueError("a checksum is wrong")
        yield bytes(chunk[:4]), chunk[4:]
        at += 12 + size


def _png_passes(header: memoryview) -> Iterator[tuple[int, int]]:
    """The number of rows of each, and the bytes of a row."""
    width, height, depth, colour, _, filtering, interlaced = struct.unpack(">IIBBBBB", header)
    _check_size(width, height)
    channels, depths = _PNG_CHANNELS_AND_DEPTHS.get(colour, (0, ()))
    if depth not in depths or filtering:
        raise ValueError("its header is damaged")
    for left, top, across, down in _PNG_INTERLACED_PASSES if interlaced else [(0, 0, 1, 1)]:
        columns = len(range(left, width, across))
        if columns:
            yield len(range(top, height, down)), 1 + (columns * channels * depth + 7) // 8


def _png_pixels(chunks: Iterator[tuple[bytes, memoryview]]) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    for name, body in chunks:
        if name != b"IDAT":
            continue
        for start in range(0, len(body), _PIECE_BYTES):
            piece = stream.decompress(body[start : start + _PIECE_BYTES], _PIECE_BYTES)
            while piece:
                yield piece
                piece = stream.decompress(stream.unconsumed_tail, _PIECE_BYTES)
            if stream.eof:
                raise ValueError("it has fewer pixels than it declares")


def _check_jpeg(data: bytes) -> None:
    """Decodes it at an eighth of its width and height, if one scan holds all of it.

    With several scans the decoder keeps every pixel at any scale, so there the copy declares only
    its first rows. Each scan is still read to its end.
    """
    copy = io.BytesIO()
    frame_at, scan_at = _copy_jpeg_tables(data, copy)
    copy.write(memoryview(data)[scan_at:])
    with copy.getbuffer() as view:
        kind, height, width, channels = struct.unpack_from(">xBxxxHHB", view, frame_at)
        _check_size(width, height)
        has_one_scan = kind in _JPEG_SEQUENTIAL_FRAMES and _part(data, scan_at, 5)[4] == channels
        if not has_one_scan:
            struct.pack_into(">H", view, frame_at + 5, min(height, _JPEG_KEPT_ROWS))
    picture = _open(copy, "JPEG")
    if has_one_scan:
        picture.draft(None, (1, 1))
    elif data.find(_JPEG_END, scan_at) < 0:
        raise ValueError("it is cut short")
    elif data.count(bytes([0xFF, _JPEG_SCAN]), scan_at) > MAX_JPEG_SCANS:
        raise ValueError(f"it has more than {MAX_JPEG_SCANS:,} scans")
    picture.load()


def _copy_jpeg_tables(data: bytes, copy: io.BytesIO) -> tuple[int, int]:
    """Gives the place of the frame's header in the copy, and of the first scan in the data."""
    at, frame_at = copy.write(data[:2]), None
    for _ in _count_parts():
        # A search holds the GIL, so stray bytes between segments are skipped a piece at a time.
        found = _JPEG_SEGMENT.search(data, at, at + _PIECE_BYTES + 3)
        if found is None and at > len(data):
            break
        if found is None:
            at += _PIECE_BYTES
            continue
        marker, size = found[1][0], 2 + int.from_bytes(found[2])
        if marker == _JPEG_SCAN and frame_at:
            return frame_at, found.start()
        if marker == _JPEG_SCAN or (marker in _JPEG_FRAMES and frame_at):
            raise ValueError("its header is damaged")
        if marker in _JPEG_FRAMES:
            frame_at = copy.tell()
        if marker not in _JPEG_METADATA:
            copy.write(_part(data, found.start(), size))
        if copy.tell() > _JPEG_MAX_TABLE_BYTES:
            raise ValueError("its header is damaged")
        at = found.start() + size
    raise ValueError("it is cut short")


def _check_gif(data: bytes) -> None:
    """Decodes the first frame, at a byte a pixel, and alone: an extension can double that."""
    screen_width, screen_height, flags = struct.unpack("<HHB", _part(data, 6, 5))
    at = 13 + _gif_palette_bytes(flags)
    parts = _count_parts()
    while (block := bytes(_part(data, at, 1))) != b",":
        next(parts)
        if block == b";":
            raise ValueError("it has no pixels")
        if block == b"!":
            at = _after_gif_blocks(data, at + 2, parts)
        else:
            at += 1
    left, top, width, height, flags = struct.unpack("<HHHHB", _part(data, at + 1, 9))
    _check_size(max(screen_width, left + width), max(screen_height, top + height))
    _check_size(width, height)
    pixels_at = at + 10 + _gif_palette_bytes(flags)
    copy = io.BytesIO()
    copy.write(struct.pack("<6sHH3xc4xHHx", b"GIF89a", width, height, b",", width, height))
    copy.write(memoryview(data)[pixels_at:])
    _open(copy, "GIF").load()


def _gif_palette_bytes(flags: int) -> int:
    if flags & 0x80:
        return 3 * (2 << (flags & 7))
    return 0


def _after_gif_blocks(data: bytes, at: int, parts: Iterator[int]) -> int:
    while size := _part(data, at, 1)[0]:
        next(parts)
        at += 1 + size
    return at + 1


def _check_webp(data: bytes) -> None:
    """Opening it checks the length of each part, and the header of each frame."""
    picture = _open(io.BytesIO(data), "WEBP")
    if picture.width * picture.height <= MAX_DECODED_WEBP_PIXELS:
        picture.load()
