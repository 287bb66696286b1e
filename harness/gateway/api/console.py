"""The operations that a web page needs: its token's rights, and Markdown as a tree of elements.

No HTML is made or passed on. An image becomes a link, so nothing is loaded unless a person asks.
"""

from collections.abc import Sequence
from typing import Annotated
from urllib.parse import unquote

import anyio
from markdown_it import MarkdownIt
from markdown_it.token import Token
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.gateway.responses import Refusal, as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import Operation
from harness.gateway.shapes import Input
from harness.markdown.parser import BoundedParser

_PARSER = BoundedParser(
    MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
)
_LINKS = ("https://", "http://", "mailto:")
_MAX_DEPTH = 40
"""The parser limits the nesting of blocks, and not that of emphasis."""

MAX_MARKDOWN_CHARS = 200_000


class Element(Struct, omit_defaults=True):
    """`tag` is an HTML element's name. A child that is a string is text, whatever it holds."""

    tag: str
    children: list["Element | str"]
    href: str | None = None
    path: str | None = None
    """Where a link leads that is not to the web. It is to be shown, and not followed."""
    start: int | None = None
    """The first number of a list."""
    language: str | None = None
    """A code block's."""
    align: str | None = None


def parse(text: str) -> Element:
    """Turn Markdown into a tree. A text that is too costly to parse becomes one `pre`."""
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
    return Element("span", children, path=unquote(str(address)) or None)


class Texts(Input):
    """Markdown, of at most 200,000 characters together."""

    texts: Annotated[list[str], Meta(max_length=100)]


class Trees(Struct):
    trees: list[Element]


class Access(Struct):
    """The token's limits, and the roles and profiles that it can choose from."""

    token: Rights
    roles: tuple[str, ...]
    default_role: str | None
    profiles: tuple[str, ...]


class ConsoleApi:
    """Tells a page what its token may do, and parses Markdown for it."""

    def __init__(self, agent: Harness) -> None:
        self._agent = agent
        self._parsing = anyio.Lock()

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/access", self.get_access, {200: Access}, needs=Need.READ),
            Operation("POST", "/v1/markdown", self.parse_markdown, {200: Trees}, needs=Need.READ),
        ]

    async def get_access(self, request: Request, caller: Rights) -> Response:
        """Read what this token may do."""
        agent = self._agent
        profiles = agent.profiles
        if caller.roles or caller.read_only:
            profiles = ()
        roles = caller.roles or tuple(agent.roles)
        return as_json(Access(caller, roles, agent.default_role, profiles))

    async def parse_markdown(self, request: Request, body: Texts) -> Response:
        """Turn Markdown into trees of elements. Raw HTML stays text, and an image is a link."""
        if sum(map(len, body.texts)) > MAX_MARKDOWN_CHARS:
            raise Refusal("too_large", f"the texts are over {MAX_MARKDOWN_CHARS:,} characters")
        # One at a time and off the event loop, so that a long text holds up no session.
        async with self._parsing:
            trees = await anyio.to_thread.run_sync(lambda: list(map(parse, body.texts)))
        return as_json(Trees(trees))
