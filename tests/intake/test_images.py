"""Images are judged as a full decoding would judge them. `benchmarks/inputs.py` has the cost."""

import base64
import io
import random
import struct
import threading
import tracemalloc
import zlib

import anyio
import PIL.Image
import pytest

from harness.intake import image_formats, images
from harness.intake.image_formats import check_image
from harness.intake.limits import Rejected

NOISE = PIL.Image.frombytes("RGB", (97, 83), random.Random(1).randbytes(97 * 83 * 3))
KINDS = [
    *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    ("PNG", "RGB", {"save_all": True, "append_images": [NOISE.rotate(9)]}),
    *(("JPEG", mode, {}) for mode in ("L", "RGB", "CMYK")),
    ("JPEG", "RGB", {"progressive": True}),
    ("JPEG", "RGB", {"progressive": True, "restart_marker_rows": 1, "comment": b"\xff\xda"}),
    ("MPO", "RGB", {"save_all": True, "append_images": [NOISE.rotate(9)]}),
    ("GIF", "P", {"comment": b",;!" * 200, "disposal": 2, "interlace": True}),
    ("WEBP", "RGB", {}),
    ("WEBP", "RGBA", {"lossless": True}),
]


def saved(picture, kind, **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def png(width, height, rows, *, interlaced=False, extra=()):
    """Grey, with 8 bits a pixel."""
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, interlaced)
    data = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, *extra, b"IDAT" + zlib.compress(rows, 1), b"IEND"):
        data += (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return data


def is_accepted(data):
    try:
        return check_image(data) is not None
    except Exception:
        return False


@pytest.mark.parametrize(("kind", "mode", "options"), KINDS)
def test_a_whole_image_is_accepted_and_one_cut_short_is_not(kind, mode, options):
    data = saved(NOISE.convert("L").convert(mode), kind, **options)
    assert check_image(data) == kind.lower().replace("mpo", "jpeg")
    first_frame = len(data) // (1 + 2 * len(options.get("append_images", ()))) - 30
    assert not any(is_accepted(data[:end]) for end in range(0, first_frame, 37))


@pytest.mark.parametrize(("kind", "mode", "options"), KINDS)
def test_damage_that_a_full_decoding_finds_in_the_pixels_is_found(kind, mode, options):
    data, chance = saved(NOISE.convert("L").convert(mode), kind, **options), random.Random(2)
    found = []
    for _ in range(40):
        at = chance.randrange(700, len(data) // 2 + 700)
        damaged = data[:at] + chance.randbytes(200) + data[at + 250 :]
        try:
            PIL.Image.open(io.BytesIO(damaged)).load()
        except Exception:
            found.append(damaged)
    assert found
    assert not any(map(is_accepted, found))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (png(2, 2, b"\0ab\5cd"), "pixels are damaged"),
        (png(2, 2, b"\0ab\0c"), "fewer pixels"),
        (png(2, 2, b"\0ab\0cd", interlaced=True), "pixels are damaged"),
        (png(70_000, 2, bytes(70_001) + b"\5" + bytes(70_000)), "pixels are damaged"),
        (png(0, 2, b"\0\0"), "no pixels"),
        (png(8001, 8000, b""), "64,000,000 pixels"),
    ],
    ids=range(6),
)
def test_a_png_with_right_checksums_can_still_be_damaged(data, cause):
    with pytest.raises(ValueError, match=cause):
        check_image(data)


def test_an_interlaced_png_is_accepted():
    data = png(3, 3, b"\0a\0b\0cd\0e\0f\0ghi", interlaced=True)
    assert PIL.Image.open(io.BytesIO(data)).tobytes() == b"aebghicfd"
    assert check_image(data) == "png"


def test_neither_the_pixels_nor_the_texts_of_a_png_are_kept():
    text = b"zTXtkey\0\0" + zlib.compress(bytes(1_000_000))
    data = png(4000, 4000, bytes(4001 * 4000), extra=[text] * 10)
    tracemalloc.start()
    assert check_image(data) == "png"
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("kind", "options", "most_pixels"),
    [
        ("JPEG", {}, 300 * 300),
        ("JPEG", {"progressive": True}, 2400 * 16),
        ("WEBP", {"lossless": True, "method": 0}, 0),
    ],
)
def test_few_pixels_of_a_large_image_are_made(kind, options, most_pixels, monkeypatch):
    data, made = saved(PIL.Image.new("L", (2400, 2400)), kind, **options), [0]
    new = PIL.Image.core.new

    def counted(mode, size):
        made.append(size[0] * size[1])
        return new(mode, size)

    monkeypatch.setattr(PIL.Image.core, "new", counted)
    assert check_image(data) == kind.lower()
    assert max(made) == most_pixels
    assert not is_accepted(data[:-9])


@pytest.mark.anyio
async def test_images_are_checked_one_at_a_time_and_a_wait_can_be_cancelled(monkeypatch):
    begun, go_on = [], threading.Event()

    def held(data):
        begun.append(data)
        go_on.wait()

    async def load(data, scope):
        with scope, pytest.raises(Rejected):
            await images.load_images([data])

    monkeypatch.setattr(images, "check_image", held)
    scopes = {data: anyio.CancelScope() for data in (b"1", b"2", b"3")}
    async with anyio.create_task_group() as tasks:
        for data, scope in scopes.items():
            tasks.start_soon(load, data, scope)
            await anyio.wait_all_tasks_blocked()
        scopes[b"2"].cancel()
        await anyio.wait_all_tasks_blocked()
        go_on.set()
    assert begun == [b"1", b"3"]


def with_repeated(data, before, part, count):
    at = data.rindex(before)
    return data[:at] + part * count + data[at:]


def test_an_image_of_countless_parts_is_refused_and_stray_bytes_are_skipped(monkeypatch):
    monkeypatch.setattr(image_formats, "MAX_PARTS", 1000)
    dot = PIL.Image.new("L", (1, 1))
    jpeg, progressive = saved(dot, "JPEG"), saved(dot, "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for data, cause in [
        (png(1, 1, b"\0a", extra=[b"tEXt"] * 1000), "1,000 parts"),
        (with_repeated(jpeg, b"\xff\xdb", b"\xff\xfe\0\2", 1000), "1,000 parts"),
        (with_repeated(saved(dot, "GIF"), b",", b"\0", 1001), "1,000 parts"),
        (
            with_repeated(saved(dot, "GIF"), b",", b"!\xfe" + b"\1a" * 1000 + b"\0", 1),
            "1,000 parts",
        ),
        (with_repeated(progressive, b"\xff\xd9", last_scan, 2000), "2,000 scans"),
    ]:
        with pytest.raises(ValueError, match=cause):
            check_image(data)
    for stray in range(65_533, 65_539):
        assert check_image(with_repeated(jpeg, b"\xff\xdb", b"\xff", stray)) == "jpeg"


@pytest.mark.anyio
async def test_a_long_data_url_with_line_breaks_comes_through_whole():
    data = saved(NOISE, "PNG") + random.Random(3).randbytes(2_000_000)
    [url] = await images.load_images([f"data:;base64,{base64.encodebytes(data).decode()}"])
    assert url == f"data:image/png;base64,{base64.b64encode(data).decode()}"
