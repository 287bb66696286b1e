"""How a rollout stands in a transcript, beside the note that `briefing` keeps there.

An item is a line that names the format, and then a piece of the rollout. The pieces in their order
make up a whole rollout. They are cut anywhere, so a crash can leave half a line at the end, which
readers leave out. Any other item is a note, of which the last one counts.
"""

from harness.runtimes.codex.rollouts import BadRollout
from harness.runtimes.streaming import Snapshot

FORMAT = 1
_KIND = b"codex-rollout "
_HEAD = b"%s%d\n" % (_KIND, FORMAT)


async def has_rollout(transcript: Snapshot) -> bool:
    async for item in transcript:
        if item.startswith(_KIND):
            return True
    return False


def pack(piece: bytes) -> bytes:
    return _HEAD + piece


def unpack(item: bytes) -> bytes | None:
    """Its piece, or `None` for a note. Raises `BadRollout`."""
    if item.startswith(_HEAD):
        return item[len(_HEAD) :]
    if item.startswith(_KIND):
        raise BadRollout("a newer Midturn has stored it, in another format; upgrade this host")
    return None
