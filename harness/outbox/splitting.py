"""Fits a reply into the messages of a chat product."""

from harness.errors import ConfigError

_BREAKS = ("\n\n", "\n", " ")


def split_text(text: str, limit: int) -> list[str]:
    """Cut `text` into pieces of at most `limit` UTF-16 code units, as chat products count.

    A cut falls after a paragraph if it can, else after a line, else after a word. The pieces join
    to `text`, except that those of white space alone are left out, since no product takes them.
    """
    if limit < 2:
        raise ConfigError(f"limit must be at least 2, the size of an emoji, not {limit}")
    pieces, start = [], 0
    while start < len(text):
        piece = _fitting(text[start : start + limit], limit)
        if start + len(piece) < len(text):
            piece = _up_to_break(piece)
        pieces.append(piece)
        start += len(piece)
    return [piece for piece in pieces if not piece.isspace()]


def _fitting(text: str, limit: int) -> str:
    for index, char in enumerate(text):
        limit -= 2 if char > "\uffff" else 1
        if limit < 0:
            return text[:index]
    return text


def _up_to_break(piece: str) -> str:
    """A break in the first half would make for a needlessly short message."""
    for mark in _BREAKS:
        if (found := piece.rfind(mark, len(piece) // 2)) >= 0:
            return piece[: found + len(mark)]
    return piece
