"""Turns Markdown into a tree of harmless elements, from which a page builds its own nodes.

No HTML is made or passed on. An image becomes a link, so nothing is loaded unless a person asks.
"""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from msgspec import Struct

from harness.markdown.parser import BoundedParser

_PARSER = BoundedParser(
    MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
)
_LINKS = ("https://", "http://", "mailto:")
_MAX_DEPTH = 40
"""The parser limits the nesting of blocks, and not that of emphasis."""


class Element(Struct, omit_defaults=True):
    """`tag` is an HTML element's name. A child that is a string is text, whatever it holds."""

    tag: str
    children: list["Element | str"]
    href: str | None = None
    start: int | None = None
    """The first number of a list."""
    language: str | None = None
    """A code block's."""
    align: str | None = None


def parse(text: str) -> Element:
    tokens = _PARSER.parse(text)
    if tokens is None:
        return Element("div", [Element("pre", [text])])
    root = Element("div", [])
    _fill(root, tokens)
    return root


def _fill(root: Element, tokens: Sequence[Token]) -> None:
    open_elements = [root]
    for token in tokens:
        parent = open_elements[-1]
        if token.nesting < 0:
            open_elements.pop()
        elif token.nesting > 0 and (token.hidden or len(open_elements) > _MAX_DEPTH):
            open_elements.append(parent)
        elif token.nesting > 0:
            open_elements.append(_opened(token))
            parent.children.append(open_elements[-1])
        elif token.type == "inline":
            _fill(parent, token.children or ())
        else:
            parent.children.append(_leaf(token))


def _opened(token: Token) -> Element:
    if token.tag == "a":
        return _link(token.attrs["href"], [])
    element = Element(token.tag, [])
    if "start" in token.attrs:
        element.start = int(token.attrs["start"])
    if "style" in token.attrs:
        element.align = str(token.attrs["style"]).removeprefix("text-align:")
    return element


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            return Element("pre", [token.content], language=token.info.strip() or None)
        case "code_inline":
            return Element("code", [token.content])
        case "softbreak" | "hardbreak" | "hr":
            return Element(token.tag, [])
        case "image":
            return _link(token.attrs["src"], [f"Image: {token.content or token.attrs['src']}"])
    return token.content


def _link(address: object, children: list[Element | str]) -> Element:
    """A path would lead to this server, where the file is not."""
    if str(address).lower().startswith(_LINKS):
        return Element("a", children, href=str(address))
    return Element("span", children)
