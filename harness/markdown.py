"""Parses Markdown in memory that follows the text's length.

A short text can unfold: a table's missing cells are filled in, and a link is repeated at each use.
"""

from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_MAX_TOKENS = 50_000
_TOKENS_PER_CHAR = 4
_ADDRESS_CHARS_PER_CHAR = 20


class _Unfolds(Exception):
    pass


class BoundedParser:
    def __init__(self, parser: MarkdownIt) -> None:
        self._parser = parser
        # A table asks the rules that can end a quote at each of its rows.
        parser.block.ruler.before("table", "bound", _check_blocks, {"alt": ["blockquote"]})
        parser.inline.ruler.before("text", "bound", _check_inline)

    def parse(self, text: str) -> list[Token] | None:
        """`None` for a text that takes too much. Show that one as it is."""
        room = min(_TOKENS_PER_CHAR * (len(text) + 1), _MAX_TOKENS)
        try:
            tokens = self._parser.parse(text, {"room": room})
        except _Unfolds:
            return None
        if sum(map(len, _addresses(tokens))) > _ADDRESS_CHARS_PER_CHAR * len(text):
            return None
        return tokens


def _check_blocks(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if len(state.tokens) > state.env["room"]:
        raise _Unfolds
    return False


def _check_inline(state: StateInline, silent: bool) -> bool:
    """Each paragraph has a list of its own, so this counts the steps that fill them."""
    if not silent:
        state.env["room"] -= 1
    if state.env["room"] < 0:
        raise _Unfolds
    return False


def _addresses(tokens: Sequence[Token]) -> Iterator[str]:
    for token in tokens:
        yield str(token.attrs.get("href") or token.attrs.get("src") or "")
        yield from _addresses(token.children or ())
