"""Slack's mrkdwn, both ways. It has no lists, headings or tables."""

import html
import re

from harness.connectors.markdown import Form

_TAG = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")


class Mrkdwn(Form):
    def escape(self, text: str) -> str:
        """Every ping, such as `<!channel>`, needs an angle bracket."""
        return html.escape(text, quote=False)

    def strong(self, inner: str) -> str:
        return _wrap("*", inner)

    def emphasis(self, inner: str) -> str:
        return _wrap("_", inner)

    def strike(self, inner: str) -> str:
        return _wrap("~", inner)

    def code(self, code: str) -> str:
        return _wrap("`", self.escape(code))

    def link(self, inner: str, url: str) -> str:
        if "<" in inner or "\n" in inner:
            return super().link(inner, url)
        return f"<{self.escape(url)}|{inner}>"

    def code_block(self, code: str, language: str) -> str:
        """Nothing escapes a fence within code, so a word joiner breaks it."""
        unfenced = re.sub("`(?=``)", "`\N{WORD JOINER}", self.escape(code))
        return f"```\n{unfenced}\n```"

    def quote(self, inner: str) -> str:
        return "\n".join(f"> {line.removeprefix('> ')}" for line in inner.split("\n"))


def _wrap(mark: str, inner: str) -> str:
    """A mark can neither span lines nor hold itself."""
    if mark in inner:
        return inner
    return re.sub(r"\S(?:.*\S)?", lambda line: f"{mark}{line[0]}{mark}", inner)


def as_typed(text: str) -> str:
    """Undoes what Slack makes of mentions, links and the three characters that it escapes."""
    return _TAG.sub(_untag, text).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def _untag(tag: re.Match[str]) -> str:
    target, label = tag[1], tag[2]
    if target.startswith(("@", "#")):
        return target[0] + (label or target[1:])
    if target.startswith("!"):
        return label or f"@{target[1:]}"
    if not label:
        return target
    if target in (label, f"http://{label}", f"https://{label}", f"mailto:{label}"):
        return label
    return f"{label} ({target})"
