"""Keeps a remote thread's bookmark in the session's transcript, for whichever host comes next.

- It is written with no await between it and the replies that it counts, so both are in one commit.
- It is there only while Codex may answer unheard. An older one would have the next recovery publish
  all that other clients have done in the thread since.
"""

from collections.abc import Sequence

import msgspec

from harness.runtimes.codex.tracking.bookmark import Bookmark
from harness.runtimes.contract import Run

_HEAD = b"codex-bookmark "


class _Item(msgspec.Struct):
    thread: str
    """A fork copies the transcript, and must not take the bookmark for its own."""
    bookmark: Bookmark


class StoredBookmark:
    def __init__(self, run: Run, transcript: Sequence[bytes]) -> None:
        """Nothing else may write the transcript from now on, unless the run leaves its thread."""
        self._run = run
        self._thread = run.thread
        self._notes = without_bookmark(transcript)
        self.bookmark: Bookmark | None = None
        for raw in only_bookmark(transcript):
            item = msgspec.json.decode(raw.removeprefix(_HEAD), type=_Item)
            if item.thread == run.thread:
                self.bookmark = item.bookmark

    def save(self, bookmark: Bookmark | None) -> None:
        if bookmark is self.bookmark or self._thread is None or self._thread != self._run.thread:
            return
        self.bookmark = bookmark
        items = []
        if bookmark:
            items.append(_HEAD + msgspec.json.encode(_Item(self._thread, bookmark)))
        self._run.transcript.replace([*items, *self._notes])


def only_bookmark(transcript: Sequence[bytes]) -> list[bytes]:
    return [item for item in transcript if item.startswith(_HEAD)]


def without_bookmark(transcript: Sequence[bytes]) -> list[bytes]:
    return [item for item in transcript if not item.startswith(_HEAD)]
