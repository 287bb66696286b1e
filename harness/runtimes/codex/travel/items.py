"""How a rollout stands in a transcript, beside the note that `briefing` keeps there.

An item is a line that names the format, and then a piece of the rollout. The pieces in their order
make up a whole rollout. Any other item is a note, of which the last one counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from harness.runtimes.codex.rollouts import BadRollout

FORMAT = 1
_KIND = b"codex-rollout "
_HEAD = b"%s%d\n" % (_KIND, FORMAT)
_PIECE_BYTES = 1 << 20


class Contents(NamedTuple):
    notes: list[bytes]
    rollout: bytes


def has_rollout(transcript: Sequence[bytes]) -> bool:
    return any(item.startswith(_KIND) for item in transcript)


def pack(lines: bytes) -> list[bytes]:
    """Store them with one call, so that a crash cannot keep half a line."""
    starts = range(0, len(lines), _PIECE_BYTES)
    return [_HEAD + lines[start : start + _PIECE_BYTES] for start in starts]


def unpack(transcript: Sequence[bytes]) -> Contents:
    """Raises `BadRollout`."""
    notes, pieces = [], []
    for item in transcript:
        if item.startswith(_HEAD):
            pieces.append(memoryview(item)[len(_HEAD) :])
        elif item.startswith(_KIND):
            raise BadRollout("a newer Midturn has stored it, in another format; upgrade this host")
        else:
            notes = [item]
    return Contents(notes, b"".join(pieces))
