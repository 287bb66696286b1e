"""Finds the fenced code blocks of a Markdown text, so that one can be closed and reopened."""

import re
from collections.abc import Iterator

from msgspec import Struct

# A fence may follow a list's marker on the same line. Backticks with more backticks after them are
# code within a line, and no fence.
_FENCE_LINE = (
    r"(?P<lead>[ \t]*+(?:(?:[-*+]|[0-9]{1,9}[.)])[ \t]++){0,1000}+)"
    r"(?P<marks>`{3,}+(?!.*`)|~{3,}+)(?P<info>.*)"
)
_BLANK_MARKERS = dict.fromkeys(map(ord, "-*+.)0123456789"), " ")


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
    indentation: str
    """The lead with spaces in the place of a marker."""


def find_blocks(text: str) -> Iterator[Block]:
    lines = _fence_lines(text)
    for opening in lines:
        closing = _find_closing(opening, lines)
        if closing:
            yield _block(text, opening, closing.start(), closing.end())
        elif opening.end() < len(text):
            yield _block(text, opening, len(text), len(text))


def _fence_lines(text: str) -> Iterator[re.Match[str]]:
    """A search holds the GIL, and one for the marks is far quicker than a match at every line."""
    fence_line = re.compile(_FENCE_LINE)
    for marks in re.finditer("(?:```|~~~).*", text):
        if line := fence_line.match(text, text.rfind("\n", 0, marks.start()) + 1):
            yield line


def _find_closing(opening: re.Match[str], lines: Iterator[re.Match[str]]) -> re.Match[str] | None:
    marks, depth = opening["marks"], len(opening["lead"].expandtabs(4))
    for line in lines:
        if line["lead"].strip() or line["info"].strip():
            continue
        if len(line["lead"].expandtabs(4)) < depth + 4 and line["marks"].startswith(marks):
            return line
    return None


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
        indentation=opening["lead"].translate(_BLANK_MARKERS),
    )
