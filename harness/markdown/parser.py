"""Parses Markdown in memory and time that follow the text's length.

A short text can unfold: a table's missing cells are filled in, and a link is repeated at each use.
And the parser looks ahead from each open bracket and each quote, so it can read a text many times.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.helpers import parseLinkLabel
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_MAX_TOKENS = 50_000
_TOKENS_PER_CHAR = 4
_LOOKAHEADS_PER_CHAR = 2
_LOOKAHEADS_PER_LINE = 2
"""Asking whether a line ends a block costs about as much as skipping so many tokens."""
_SPARE_LOOKAHEADS = 1000
_ADDRESS_CHARS_PER_CHAR = 20
_ENDED_BY_OTHER_BLOCKS = ["paragraph", "reference", "blockquote", "list"]


class _TooCostly(Exception):
    pass


@dataclass
class _Budget:
    """What is left for one text."""

    tokens: int
    lookaheads: int

    def look_ahead(self, count: int = 1) -> None:
        self.lookaheads -= count
        if self.lookaheads < 0:
            raise _TooCostly


class BoundedParser:
    """Wraps `parser`, and adds rules to it that count its work against a budget for each text."""

    def __init__(self, parser: MarkdownIt) -> None:
        self._parser = parser
        # A block asks these rules at each of its lines, and a table asks those of a quote.
        parser.block.ruler.before("table", "bound", _check_blocks, {"alt": _ENDED_BY_OTHER_BLOCKS})
        parser.inline.ruler.before("text", "bound", _check_inline)
        skip_token = parser.inline.skipToken

        def counted_skip(state: StateInline) -> None:
            state.env["budget"].look_ahead()
            start = state.pos
            is_new_bracket = state.src[start] == "[" and start not in state.cache
            skip_token(state)
            # A bracket that is never closed leaves all those before it open too, so their
            # searches can end here. Otherwise a list of intervals, "[0, 1)", would be quadratic.
            if is_new_bracket and state.pos == start + 1 and parseLinkLabel(state, start) < 0:
                state.pos = state.cache[start] = state.posMax

        # No rule is asked about a token that has been skipped before, so no rule could count this.
        parser.inline.skipToken = counted_skip  # type: ignore[method-assign]

    def parse(self, text: str) -> list[Token] | None:
        """`None` for a text that takes too much. Show that one as it is."""
        size = len(text) + 1
        lookaheads = _SPARE_LOOKAHEADS + _LOOKAHEADS_PER_CHAR * size
        budget = _Budget(min(_TOKENS_PER_CHAR * size, _MAX_TOKENS), lookaheads)
        try:
            tokens = self._parser.parse(text, {"budget": budget})
        except (_TooCostly, RecursionError):
            return None
        if sum(map(len, _addresses(tokens))) > _ADDRESS_CHARS_PER_CHAR * len(text):
            return None
        return tokens


def _check_blocks(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    budget: _Budget = state.env["budget"]
    if silent:
        budget.look_ahead(_LOOKAHEADS_PER_LINE)
    # A list opens two levels, and the parser would drop all that lies past its deepest one.
    if len(state.tokens) > budget.tokens or state.level + 2 >= state.md.options.maxNesting:
        raise _TooCostly
    return False


def _check_inline(state: StateInline, silent: bool) -> bool:
    """Each paragraph has a list of its own, so this counts the steps that fill them."""
    budget: _Budget = state.env["budget"]
    if not silent:
        budget.tokens -= 1
    if budget.tokens < 0:
        raise _TooCostly
    return False


def _addresses(tokens: Sequence[Token]) -> Iterator[str]:
    for token in tokens:
        yield str(token.attrs.get("href") or token.attrs.get("src") or "")
        yield from _addresses(token.children or ())
