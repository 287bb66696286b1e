"""Fits a reply into the messages of a chat product, each of which is rendered alone."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Literal

from msgspec import Struct

from harness.errors import ConfigError

# A fence may follow a list's marker on the same line. Backticks with more backticks after them are
# code within a line, and no fence. Debian 12's Python misreads `{0,1000}+` here, hence `(?>`.
_FENCE_LINE = re.compile(
    r"(?P<lead>[ \t]*+(?>(?:(?:[-*+]|[0-9]{1,9}[.)])[ \t]++){0,1000}))"
    r"(?P<marks>`{3,}+(?!.*`)|~{3,}+)(?P<info>.*)"
)
_BLANK_MARKERS = dict.fromkeys(map(ord, "-*+.)0123456789"), " ")

# Chinese and Japanese put no space after a sentence or a clause.
_SENTENCE_ENDS = tuple(end + quote for end in "。！？" for quote in ("", "」", "』", "”", "）"))  # noqa: RUF001
_CLAUSE_ENDS = tuple("，、；")  # noqa: RUF001
_CLOSING_MARKS = tuple("。！？」』”）*")  # noqa: RUF001
_BREAKS = ("\n\n", "\n", _SENTENCE_ENDS, " ", _CLAUSE_ENDS)
_SIZES: dict[str, Callable[[str], int]] = {
    "utf-16": lambda text: len(text.encode("utf-16-le", "surrogatepass")) // 2,
    "code-points": len,
    "bytes": lambda text: len(text.encode("utf-8", "surrogatepass")),
}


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
    """Find the fenced code blocks of `text`, so that one can be closed and reopened."""
    lines = _fence_lines(text)
    for opening in lines:
        closing = _find_closing(opening, lines)
        if closing:
            yield _block(text, opening, closing.start(), closing.end())
        elif opening.end() < len(text):
            yield _block(text, opening, len(text), len(text))


def _fence_lines(text: str) -> Iterator[re.Match[str]]:
    """A search holds the GIL, and one for the marks is far quicker than a match at every line."""
    for marks in re.finditer("(?:```|~~~).*", text):
        if line := _FENCE_LINE.match(text, text.rfind("\n", 0, marks.start()) + 1):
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


def split_text(
    text: str, limit: int, *, units: Literal["utf-16", "code-points", "bytes"] = "utf-16"
) -> list[str]:
    """Cut `text` into pieces of at most `limit` `units`. Bytes are those of UTF-8.

    A cut falls after a paragraph if it can, else after a line, a Chinese or Japanese sentence, or a
    word. A character of several code points, such as a flag, stays whole if it fits. A fenced
    code block that is cut is closed, and reopened with its language, unless its fences would take
    more than half the limit. Apart from those fences and a reopened block's indentation, the pieces
    join to `text`. Those of white space alone are left out, since no product takes them.
    """
    return list(iter_pieces(text, limit, units))


def iter_pieces(text: str, limit: int, units: str) -> Iterator[str]:
    """As `split_text`, but each piece is cut only when it is asked for."""
    if units not in _SIZES:
        raise ConfigError(f"units must be one of {', '.join(_SIZES)}, not {units!r}")
    size = _SIZES[units]
    least = size("\N{GRINNING FACE}")
    if limit < least:
        raise ConfigError(f"limit must be at least {least}, the size of an emoji, not {limit}")
    return _Splitter(text, limit, size).pieces()


class _Splitter:
    """A piece runs from `start` to `cut`. Choosing the cut reads `limit` characters at most."""

    def __init__(self, text: str, limit: int, size: Callable[[str], int]) -> None:
        self._text = text
        self._limit = limit
        self._size = size
        self._later_blocks = filter(self._leaves_room, find_blocks(text))
        self._blocks: list[Block] = []
        self._block_starts: list[int] = []

    def pieces(self) -> Iterator[str]:
        start = 0
        while start < len(self._text):
            self._find_blocks_until(start + self._limit + 1)
            cut = self._next_cut(start)
            if not self._text[start:cut].isspace():
                yield self._opening(start) + self._content(start, cut) + self._closing(start, cut)
            start = cut

    def _find_blocks_until(self, position: int) -> None:
        while not self._blocks or self._blocks[-1].start <= position:
            block = next(self._later_blocks, None)
            if block is None:
                return
            self._blocks.append(block)
            self._block_starts.append(block.start)

    def _leaves_room(self, block: Block) -> bool:
        """Whether half of a piece is left for code between the block's fences."""
        opening = self._size(self._text[block.start : block.body_start])
        own_closing = self._size(self._text[block.body_end : block.end])
        closing = len("\n") + max(own_closing, len(block.lead + block.marks))
        return opening + closing <= self._limit // 2

    def _next_cut(self, start: int) -> int:
        from wcwidth import iter_graphemes

        # One more than can fit, so that a character torn by the window's end is never chosen.
        window = self._text[start : start + self._limit + 1]
        ends = list(accumulate(map(len, iter_graphemes(window)), initial=start))[1:]
        cuts = self._up_to_last_fitting(start, ends)
        if not cuts:
            return self._up_to_last_fitting(start, range(start + 1, ends[-1] + 1))[-1]
        if cuts[-1] == len(self._text):
            return cuts[-1]
        return self._best_cut(start, cuts)

    def _up_to_last_fitting(self, start: int, cuts: Sequence[int]) -> Sequence[int]:
        count = bisect_right(cuts, self._limit, key=lambda cut: self._size_unclosed(start, cut))
        while count and not self._fits(start, cuts[count - 1]):
            count -= 1
        return cuts[:count]

    def _fits(self, start: int, cut: int) -> bool:
        """Whether the piece is within the limit, its added fences included."""
        if self._tears_fence(cut):
            return False
        return self._size_unclosed(start, cut) + len(self._closing(start, cut)) <= self._limit

    def _size_unclosed(self, start: int, cut: int) -> int:
        return self._size(self._opening(start) + self._text[start:cut])

    def _best_cut(self, start: int, cuts: Sequence[int]) -> int:
        # A break in the first half would make for a needlessly short message.
        middle = (start + cuts[-1]) // 2
        choices = [(mark, middle) for mark in _BREAKS]
        if self._block_around(cuts[-1]):
            # But a torn line of code would be wrong code.
            choices.insert(_BREAKS.index(_SENTENCE_ENDS), ("\n", start))
        for mark, earliest in (*choices, ("", start)):
            for cut in reversed(cuts):
                if cut < earliest:
                    break
                is_break = self._text.endswith(mark, earliest, cut)
                if is_break and self._renders_well(cut) and self._fits(start, cut):
                    return cut
        return cuts[-1]

    def _renders_well(self, cut: int) -> bool:
        """Whether the cut makes no empty code block, stray closing mark or fence within a line."""
        block = self._block_around(cut)
        if block and not block.code_start < cut < block.code_end:
            return False
        if self._text[cut - 1] == "\n":
            return True
        ends_sentence = self._text.endswith(_SENTENCE_ENDS, 0, cut)
        if ends_sentence and self._text.startswith(_CLOSING_MARKS, cut):
            return False
        return not self._text[cut : cut + 6].lstrip(" ").startswith(("```", "~~~"))

    def _tears_fence(self, cut: int) -> bool:
        block = self._block_around(cut)
        return block is not None and not block.body_start <= cut <= block.body_end

    def _block_from(self, position: int) -> Block | None:
        """The block that begins at `position`, or goes on there."""
        begun = bisect_right(self._block_starts, position)
        if begun and position < self._blocks[begun - 1].end:
            return self._blocks[begun - 1]
        return None

    def _block_around(self, cut: int) -> Block | None:
        """The block that has a part on either side of `cut`."""
        block = self._block_from(cut)
        if block and block.start < cut:
            return block
        return None

    def _stranded_block(self, start: int) -> Block | None:
        """The block that heads this piece, away from any list that its indentation belongs to."""
        block = self._block_from(start)
        if block is None or start == 0:
            return None
        if start == block.start and block.lead.strip():
            return None
        return block

    def _opening(self, start: int) -> str:
        block = self._block_around(start)
        if block is None:
            return ""
        return f"{block.marks}{block.info}\n"

    def _content(self, start: int, cut: int) -> str:
        """A stranded block moves to the margin: indented by four, its fences would be no fences."""
        block = self._stranded_block(start)
        if block is None or not block.lead:
            return self._text[start:cut]
        end = min(cut, block.end)
        # The character before the piece tells whether the piece begins a line.
        code = re.sub(rf"\n[ \t]{{1,{len(block.lead)}}}", "\n", self._text[start - 1 : end])
        return code[1:] + self._text[end:cut]

    def _closing(self, start: int, cut: int) -> str:
        block = self._block_around(cut)
        if block is None:
            return ""
        fence = block.marks
        if block is not self._stranded_block(start):
            fence = block.indentation + fence
        if self._text[cut - 1] == "\n":
            return fence
        return "\n" + fence
