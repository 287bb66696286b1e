"""Checks one image with Pillow, in a process of its own.

A few dozen bytes can declare 64 megapixels, and a file of a million empty segments keeps a parser
busy. So the host never decodes an image itself. It runs this file, which limits its own memory and
CPU time, reads the image from standard input, and prints the format or the reason for a refusal.

The file is run by its path and imports nothing of Midturn, so that it starts quickly.
"""

import io
import os
import resource
import signal
import subprocess
import sys
import warnings
from contextlib import suppress

MAX_MEMORY_MIB = 640
"""At 64 megapixels, a WebP or a progressive CMYK JPEG reserves 488 MiB."""
MAX_CPU_S = 5.0
MAX_DECODED_WEBP_PIXELS = 4_000_000
"""WebP can only be decoded whole, at 16 bytes a pixel. A larger one has its structure checked."""

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_DEADLINE_S = 60
# The child's exit codes. With the first, its output is the reason.
_REFUSED = 3
_OUT_OF_MEMORY = 4


class BadImage(Exception):
    """Its text completes the sentence "The image ..."."""


def check_image(data: bytes, max_pixels: int) -> str:
    """Return the image's format as a media type spells it. This blocks, so call it on a thread.

    Raises `BadImage`, and `OSError` if the check could not be run.
    """
    limits = map(str, (max_pixels, MAX_MEMORY_MIB, MAX_CPU_S))
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-S", __file__, *limits],
            input=data,
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            timeout=_DEADLINE_S,
            start_new_session=True,  # Ctrl-C must not end it while the host drains.
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not end within {_DEADLINE_S} s") from None
    output = done.stdout.decode(errors="replace").strip()
    if done.returncode == 0:
        return output
    if done.returncode == _REFUSED:
        raise BadImage(output)
    if done.returncode == _OUT_OF_MEMORY:
        raise BadImage(f"takes more than {MAX_MEMORY_MIB} MiB of memory to decode")
    if done.returncode == -signal.SIGPROF:
        raise BadImage(f"takes more than {MAX_CPU_S:g} s of CPU time to decode")
    if done.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
        raise BadImage("is unreadable: it crashed the decoder")
    raise ChildProcessError(f"it ended with the code {done.returncode}: {done.stderr[-300:]!r}")


def decode(data: bytes, max_pixels: int) -> str:
    """What the child process does. It changes Pillow's global settings. Raises `BadImage`."""
    from PIL import Image, PngImagePlugin, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = max_pixels
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    # Editors write more metadata than Pillow's default allows, and the process has its own limit.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_MEMORY_MIB << 20
    try:
        # Only `verify` reads a PNG's checksums, and the image must be opened again after it.
        Image.open(io.BytesIO(data), formats=_FORMATS).verify()
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.format == "PNG":
            # Pillow accepts a PNG whose pixels end early, and leaves the rest of its canvas as is.
            if _last_rows(data, background=0) != _last_rows(data, background=1):
                raise ValueError("it has fewer pixels than it declares")
        elif image.format != "WEBP" or image.width * image.height <= MAX_DECODED_WEBP_PIXELS:
            image.draft(None, (1, 1))  # A JPEG is read whole, but decoded at an eighth of its size.
            image.load()
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, GIF or WebP image, or its header is damaged") from None
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise BadImage(f"has more than {max_pixels:,} pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise errors of many kinds for damaged data.
        raise BadImage(f"is unreadable: {error!s:.200}") from None
    # Phones append a depth map or a preview to a JPEG, and Pillow calls that format MPO.
    return str(image.format).replace("MPO", "JPEG").lower()


def _last_rows(png: bytes, background: int) -> bytes:
    """Decode onto a canvas of one colour. Interlacing ends in one of the two rows returned."""
    from PIL import Image

    image = Image.open(io.BytesIO(png), formats=["PNG"])
    image.im = Image.new(image.mode, image.size, background).im
    return image.crop((0, max(0, image.height - 2), image.width, image.height)).tobytes()


def _main(max_pixels: str, memory_mib: str, cpu_s: str) -> None:
    max_bytes = int(memory_mib) << 20
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    # The timer's signal ends the process, even in the middle of a call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, float(cpu_s))
    try:
        print(decode(sys.stdin.buffer.read(), int(max_pixels)))
    except BadImage as error:
        print(error)
        sys.exit(_REFUSED)
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)


if __name__ == "__main__":
    _main(*sys.argv[1:])
