"""Joins the text deltas that arrive in one read, so that a host which falls behind has less to do.

Nothing is held back for a later read, and no delta passes a frame of another kind.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import msgspec

from protocol.messages import UNDECODABLE, TextDelta

_START = b'{"method":"item/agentMessage/delta",'
"""As Codex writes it. A delta that is spelled otherwise goes the way of any other frame."""


class _Frame(msgspec.Struct, gc=False):
    params: TextDelta
    id: None = None
    """With an id it would be a request, and so it fails to decode."""


_decode = msgspec.json.Decoder(_Frame).decode
_ByThread: TypeAlias = dict[str, tuple[TextDelta, list[str]]]


def join_deltas(lines: Iterable[bytes]) -> Iterator[bytes | TextDelta]:
    """Gives all other lines as they are."""
    threads: _ByThread = {}
    for line in lines:
        delta = None
        if line.startswith(_START):
            try:  # noqa: SIM105 (`suppress` would double the cost of a delta)
                delta = _decode(line).params
            except UNDECODABLE:
                pass
        if delta is None:
            if threads:
                yield from _take_all(threads)
            yield line
            continue
        if delta.thread_id in threads:
            first, pieces = threads[delta.thread_id]
            if first.item_id == delta.item_id and first.turn_id == delta.turn_id:
                pieces.append(delta.delta)
                continue
            yield from _take_all(threads)
        threads[delta.thread_id] = delta, [delta.delta]
    yield from _take_all(threads)


def _take_all(threads: _ByThread) -> list[TextDelta]:
    joined = []
    for first, pieces in threads.values():
        first.delta = "".join(pieces)
        joined.append(first)
    threads.clear()
    return joined
