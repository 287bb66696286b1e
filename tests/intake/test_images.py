"""Images are judged as a full decoding would judge them. `benchmarks/inputs.py` has the cost."""

import base64
import io
import random
import struct
import threading
import tracemalloc
import warnings
import zlib
from unittest.mock import patch

import anyio
import PIL.Image
import PIL.PngImagePlugin
import pytest

from harness.intake import image_check, images
from harness.intake.image_check import BadImage
from harness.intake.limits import MAX_IMAGE_PIXELS, Rejected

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


def check_image(data):
    """What the child process does, but here, since the tests judge thousands of images."""
    with (
        warnings.catch_warnings(action="ignore"),
        patch.object(PIL.Image, "MAX_IMAGE_PIXELS"),
        patch.multiple(PIL.PngImagePlugin, MAX_TEXT_CHUNK=0, MAX_TEXT_MEMORY=0),
    ):
        return image_check.decode(data, MAX_IMAGE_PIXELS)


def check_in_child(data):
    return image_check.check_image(data, MAX_IMAGE_PIXELS)


def is_accepted(data):
    try:
        return check_image(data) is not None
    except BadImage:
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
        (png(2, 2, b"\0ab\5cd"), "unreadable"),
        (png(2, 2, b"\0ab\0c"), "truncated"),
        (png(2, 2, b"\0ab"), "fewer pixels"),
        (png(3, 3, b"\0a\0b\0cd\0e\0f", interlaced=True), "fewer pixels"),
        (png(2, 2, b"\0ab\0cd", interlaced=True), "unreadable"),
        (png(70_000, 2, bytes(70_001) + b"\5" + bytes(70_000)), "unreadable"),
        (png(0, 2, b"\0\0"), "header is damaged"),
        (png(8001, 8000, b""), "64,000,000 pixels"),
    ],
    ids=range(8),
)
def test_a_png_with_right_checksums_can_still_be_damaged(data, cause):
    with pytest.raises(BadImage, match=cause):
        check_image(data)


def test_an_interlaced_png_is_accepted():
    data = png(3, 3, b"\0a\0b\0cd\0e\0f\0ghi", interlaced=True)
    assert PIL.Image.open(io.BytesIO(data)).tobytes() == b"aebghicfd"
    assert check_image(data) == "png"


def test_a_png_with_a_wrong_checksum_is_refused():
    data = png(2, 2, b"\0ab\0cd")
    assert is_accepted(data)
    assert not is_accepted(data[:-16] + bytes(4) + data[-12:])


def test_the_host_holds_neither_the_pixels_nor_the_texts_of_a_png():
    text = b"zTXtkey\0\0" + zlib.compress(bytes(2_000_000))
    data = png(4000, 4000, bytes(4001 * 4000), extra=[text] * 10)
    tracemalloc.start()
    assert check_in_child(data) == "png"
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("kind", "options", "most_pixels"),
    [
        ("JPEG", {}, 300 * 300),
        ("JPEG", {"progressive": True}, 300 * 300),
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

    def held(data, max_pixels):
        begun.append(data)
        go_on.wait()
        raise BadImage("is no image")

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


def test_an_image_that_keeps_the_decoder_busy_is_refused(monkeypatch):
    monkeypatch.setattr(image_check, "MAX_CPU_S", 0.2)
    dot = saved(PIL.Image.new("L", (1, 1)), "GIF")
    with pytest.raises(BadImage, match=r"more than 0\.2 s of CPU time"):
        check_in_child(with_repeated(dot, b",", b"\0", 20_000_000))


def test_an_image_that_unpacks_past_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr(image_check, "MAX_MEMORY_MIB", 100)
    assert check_in_child(png(1, 1, b"\0a")) == "png"
    text = zlib.compress(bytes(10_000_000))
    texts = [b"zTXtkey%d\0\0%b" % (number, text) for number in range(10)]
    with pytest.raises(BadImage, match="more than 100 MiB of memory"):
        check_in_child(png(1, 1, b"\0a", extra=texts))


def test_a_gif_whose_frame_is_larger_than_its_screen_counts_by_the_frame():
    dot = saved(PIL.Image.new("L", (1, 1)), "GIF", disposal=2)
    at = dot.rindex(b",") + 5
    with pytest.raises(BadImage, match="64,000,000 pixels"):
        check_in_child(dot[:at] + b"\xff" * 4 + dot[at + 4 :])


def test_a_photo_as_a_phone_writes_it_is_accepted():
    """It has 48 megapixels and EXIF data, and a gain map and a video follow it."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photo = PIL.Image.new("L", (8064, 6048))
    data = saved(photo, "MPO", exif=exif, save_all=True, append_images=[NOISE])
    assert check_in_child(data + b"\0\0\0\x18ftypmp42" + b"\xff\xda" * 5000) == "jpeg"


@pytest.mark.anyio
async def test_a_check_that_cannot_be_run_does_not_blame_the_image(monkeypatch, caplog):
    monkeypatch.setattr("sys.path", [])  # The child then finds no Pillow.
    with pytest.raises(Rejected, match="could not be checked") as rejected:
        await images.load_images([png(1, 1, b"\0a")])
    assert rejected.value.reason.code == "overloaded"
    assert "No module named" in caplog.text


def test_stray_bytes_between_the_segments_of_a_jpeg_are_skipped():
    jpeg = saved(PIL.Image.new("L", (1, 1)), "JPEG")
    for stray in range(65_533, 65_539):
        assert check_image(with_repeated(jpeg, b"\xff\xdb", b"\xff", stray)) == "jpeg"


@pytest.mark.anyio
async def test_a_long_data_url_with_line_breaks_comes_through_whole():
    data = saved(NOISE, "PNG") + random.Random(3).randbytes(2_000_000)
    [url] = await images.load_images([f"data:;base64,{base64.encodebytes(data).decode()}"])
    assert url == f"data:image/png;base64,{base64.b64encode(data).decode()}"
