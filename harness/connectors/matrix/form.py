"""The HTML of a `formatted_body`."""

import html
from collections.abc import Sequence

from harness.connectors.markdown import Form


class MatrixHtml(Form):
    line_break = "<br>"
    rule = "<hr>"

    def escape(self, text: str) -> str:
        return html.escape(text, quote=False)

    def strong(self, inner: str) -> str:
        return f"<strong>{inner}</strong>"

    def emphasis(self, inner: str) -> str:
        return f"<em>{inner}</em>"

    def strike(self, inner: str) -> str:
        return f"<del>{inner}</del>"

    def code(self, code: str) -> str:
        return f"<code>{self.escape(code)}</code>"

    def link(self, inner: str, url: str) -> str:
        return f'<a href="{html.escape(url)}">{inner}</a>'

    def code_block(self, code: str, language: str) -> str:
        if language:
            return f'<pre><code class="language-{language}">{self.escape(code)}</code></pre>'
        return f"<pre>{self.code(code)}</pre>"

    def paragraph(self, inner: str) -> str:
        return f"<p>{inner}</p>"

    def heading(self, inner: str, level: int) -> str:
        return f"<h{level}>{inner}</h{level}>"

    def quote(self, inner: str) -> str:
        return f"<blockquote>{inner}</blockquote>"

    def listing(self, items: Sequence[str], start: int | None) -> str:
        if start is None:
            return f"<ul>{self.join(items)}</ul>"
        return f'<ol start="{start}">{self.join(items)}</ol>'

    def item(self, blocks: Sequence[str]) -> str:
        return f"<li>{self.join(blocks)}</li>"

    def join(self, blocks: Sequence[str]) -> str:
        return "".join(blocks)
