"""Finds the fenced code blocks of a Markdown text, so that one can be closed and reopened."""

import re
from collections.abc import Iterator

from msgspec import Struct

# A fence may follow a list's marker on the same line. Backticks with more backticks after them are
# code within a line, and no fence.
_FENCE_LINE = (
    r"(?m)^(?P<lead>[ \t]*+(?:(?:[-*+]|\d{1,9}[.)])[ \t]++)*+)"
    r"(?P<marks>`{3,}+(?!.*`)|~{3,}+)(?P<info>.*)"
)


class Block(Struct, frozen=True):
    """A code block. The numbers are positions in the text, in their order."""

    start: int
    body_start: int
    code_start: int
    """The code is the body without the white space around it."""
    code_end: int
    body_end: int
    end: int
    """Before the newline of the closing fence. The end of the text, if there is no such fence."""
    lead: str
    """What stands before the opening fence: indentation, and perhaps a list's marker."""
    marks: str
    info: str
    """The language, and whatever else follows the opening fence."""

    @property
    def indentation(self) -> str:
        return re.sub(r"\S", " ", self.lead)


def find_blocks(text: str) -> Iterator[Block]:
    opening = None
    for line in re.finditer(_FENCE_LINE, text):
        if opening is None:
            opening = line
        elif _closes(line, opening):
            yield _block(text, opening, line.start(), line.end())
            opening = None
    if opening is not None and opening.end() < len(text):
        yield _block(text, opening, len(text), len(text))


def _closes(line: re.Match[str], opening: re.Match[str]) -> bool:
    if line["lead"].strip() or line["info"].strip():
        return False
    deeper_by = len(line["lead"].expandtabs(4)) - len(opening["lead"].expandtabs(4))
    return deeper_by < 4 and line["marks"].startswith(opening["marks"])


def _block(text: str, opening: re.Match[str], body_end: int, end: int) -> Block:
    body_start = opening.end() + 1
    body = text[body_start:body_end]
    code_start = body_end - len(body.lstrip())
    return Block(
        start=opening.start(),
        body_start=body_start,
        code_start=code_start,
        code_end=code_start + len(body.strip()),
        body_end=body_end,
        end=end,
        lead=opening["lead"],
        marks=opening["marks"],
        info=opening["info"],
    )
