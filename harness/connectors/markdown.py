"""Renders Markdown in a chat product's own form. Raw HTML stays text, and no image is fetched."""

import re
from collections.abc import Mapping, Sequence
from unicodedata import east_asian_width
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.tree import SyntaxTreeNode

from harness.markdown.parser import BoundedParser

_PING = re.compile(r"@(?=(?:room|channel|here|everyone|all)\b)", re.I)
_LINKABLE = re.compile(r"(?:https?://|mailto:)[^\s<>|\"]+", re.I)
_HOST_WITHOUT_DOMAIN = re.compile(r"https?://[^./?#]*+(?![.])", re.I)
_FILE = re.compile(r"(?:file://[^/]*+|(?!//))(?P<path>/.*)", re.I | re.S)
_LINE_ANCHOR = re.compile(r"#L(\d+)\Z")
_WIDEST_PADDING = 100
"""One long cell would otherwise lengthen every row of its table."""


class Form:
    """Plain text. A platform overrides what it has markup for, and `escape`.

    An argument called `inner`, `items` or `blocks` is rendered already. All others are raw.
    """

    line_break = "\n"
    rule = "———"

    def escape(self, text: str) -> str:
        """Make `text` show as it is, and ping nobody."""
        return text

    def strong(self, inner: str) -> str:
        """Make `inner` bold."""
        return inner

    def emphasis(self, inner: str) -> str:
        """Make `inner` italic."""
        return inner

    def strike(self, inner: str) -> str:
        """Strike `inner` through."""
        return f"~{inner}~"

    def code(self, code: str) -> str:
        """Show `code` within a line."""
        return f"`{self.escape(code)}`"

    def link(self, inner: str, url: str) -> str:
        """Link `inner` to `url`.

        `url` is http, https or mailto, and has no space, quote, bar or angle bracket.
        """
        return _spell_out(self, inner, url)

    def mention(self, user: str, name: str) -> str:
        """Mention the user with the id `user`, who is called `name`."""
        return self.escape(name)

    def inline(self, items: Sequence[str]) -> str:
        """Put `items` side by side, as the parts of one paragraph."""
        return "".join(items)

    def code_block(self, code: str, language: str) -> str:
        """Show `code` as a block. `language` is empty, or a word that needs no escaping."""
        return self.escape(code)

    def paragraph(self, inner: str) -> str:
        """Make a paragraph of `inner`."""
        return inner

    def heading(self, inner: str, level: int) -> str:
        """Make `inner` a heading. `level` is from 1 to 6."""
        return self.strong(inner)

    def quote(self, inner: str) -> str:
        """Make a block quote of `inner`."""
        return "\n".join(f"{self.escape('>')} {line}" for line in inner.split("\n"))

    def listing(self, items: Sequence[str], start: int | None) -> str:
        """Make a list of `items`. `start` is the first number, or `None` for bullets."""
        lines = []
        for index, item in enumerate(items):
            bullet = "•"
            if start is not None:
                bullet = f"{start + index}."
            lines.append(f"{bullet} {item}")
        return "\n".join(lines)

    def item(self, blocks: Sequence[str]) -> str:
        """Make one list item of `blocks`. A list within it is indented, and code is not."""
        lines: list[str] = []
        for block in blocks:
            if lines and re.match(r"•|\d+\. ", block):
                block = re.sub(r"(?m)^(?= *(?:•|\d+\.) )", "    ", block)
            lines.append(block)
        return "\n".join(lines)

    def table(self, rows: Sequence[Sequence[str]]) -> str:
        """Lay out `rows` of plain cells. The first row is the header."""
        columns = zip(*rows, strict=True)
        widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in columns]
        lines = [" | ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return self.code_block("\n".join(lines), "")

    def join(self, blocks: Sequence[str]) -> str:
        """Put `blocks` one below the other."""
        return "\n\n".join(blocks)


PLAIN = Form()


def is_wide(character: str) -> bool:
    """Whether it is Chinese, Japanese or Korean text or punctuation, or an emoji."""
    return east_asian_width(character) in ("W", "F")


def _emphasis(state: StateInline, silent: bool) -> bool:
    """CommonMark wants a space after `**注意：**`, but Chinese and Japanese have no spaces."""  # noqa: RUF002
    start, known = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    if state.src[start] == "*" and (is_wide(before) or is_wide(after)):
        for delimiter in state.delimiters[known:]:
            delimiter.open = not after.isspace()
            delimiter.close = not before.isspace()
    return True


class _Markdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default")
        self.inline.ruler.at("emphasis", _emphasis)

    def validateLink(self, url: str) -> bool:
        """A link to a file is accepted too, since it is shown as a path and never followed."""
        return url.lower().startswith("file:") or super().validateLink(url)


_PARSER = BoundedParser(_Markdown())


def render_markdown(form: Form, text: str, folders: Sequence[str] = ()) -> str:
    """Render `text` in `form`. A text that is too costly to parse is shown as it is.

    A link to a file in one of `folders` is shown as its path from there.
    """
    try:
        tree = SyntaxTreeNode(_PARSER.parse(text) or ())
        rendered = form.join([_render(form, block, folders) for block in tree.children])
    except RecursionError:
        rendered = ""
    if not rendered.strip():
        return render_literal(form, text)
    return rendered


def render_literal(form: Form, text: str) -> str:
    """Show `text` as it is, whatever markup it holds."""
    return form.paragraph(_lines(form, text))


def render_mentions(form: Form, before: str, names: Mapping[str, str], after: str) -> str:
    """Mention users between two literal texts. `names` has each one's name under their id."""
    mentions = ", ".join(form.mention(user, name) for user, name in names.items())
    return form.paragraph(_lines(form, before) + mentions + _lines(form, after))


def render_code(form: Form, text: str) -> str:
    """Show `text` as one block of code."""
    return form.code_block(text, "")


def _lines(form: Form, text: str) -> str:
    return form.line_break.join(_prose(form, line) for line in text.split("\n"))


def _prose(form: Form, text: str) -> str:
    """A word joiner breaks `@room` and its like. Code is spared, since people copy it."""
    return form.escape(_PING.sub("@\N{WORD JOINER}", text))


def _spell_out(form: Form, inner: str, url: str) -> str:
    shown = _prose(form, url)
    if inner in ("", shown):
        return shown
    return f"{inner} ({shown})"


def _link(form: Form, node: SyntaxTreeNode, inner: str, folders: Sequence[str]) -> str:
    url = str(node.attrs.get("href") or node.attrs.get("src") or "")
    if file := _FILE.match(url):
        path = _LINE_ANCHOR.sub(r":\1", unquote(file["path"]))
        label = "".join(each.content for each in node.walk() if not each.children)
        shown = form.code(_relative(path, folders))
        if label in path:
            return shown
        return f"{inner} ({shown})"
    # Telegram drops a link to a host such as localhost, and with it the address.
    if _LINKABLE.fullmatch(url) and not _HOST_WITHOUT_DOMAIN.match(url):
        return form.link(inner or _prose(form, url), url)
    return _spell_out(form, inner, url)


def _relative(path: str, folders: Sequence[str]) -> str:
    """An address can hide control characters behind percent signs, so those are left out."""
    path = "".join(filter(str.isprintable, path))
    for folder in folders:
        if f"{path}/".startswith(f"{folder}/"):
            return path[len(folder) + 1 :] or "."
    return path


def _render(form: Form, node: SyntaxTreeNode, folders: Sequence[str]) -> str:
    if node.type == "table":
        rows = [row for section in node.children for row in section.children]
        return form.table(
            [[_render(PLAIN, cell, folders) for cell in row.children] for row in rows]
        )
    children = [_render(form, child, folders) for child in node.children]
    inner = form.inline(children)
    match node.type:
        case "text":
            return _prose(form, node.content)
        case "softbreak" | "hardbreak":
            return form.line_break
        case "strong":
            return form.strong(inner)
        case "em":
            return form.emphasis(inner)
        case "s":
            return form.strike(inner)
        case "code_inline":
            return form.code(node.content)
        case "link" | "image":
            return _link(form, node, inner, folders)
        case "fence" | "code_block":
            language = re.split(r"[^\w+#.-]", node.info.strip(), flags=re.A)[0][:30]
            return form.code_block(node.content.removesuffix("\n"), language)
        case "paragraph" if not node.hidden:
            return form.paragraph(inner)
        case "heading":
            return form.heading(inner, int(node.tag[1]))
        case "blockquote":
            return form.quote(form.join(children))
        case "bullet_list":
            return form.listing(children, None)
        case "ordered_list":
            return form.listing(children, int(node.attrs.get("start", 1)))
        case "list_item":
            return form.item(children)
        case "hr":
            return form.rule
    return inner
