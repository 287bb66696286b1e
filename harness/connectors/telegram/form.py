"""The HTML that the Bot API parses. It has no lists, headings or tables."""

import html
import re

from harness.connectors.markdown import Form

_USERNAME = re.compile(r"(?<![\w/])@(?=\w)")
_QUOTE_TAG = re.compile("</?blockquote>")


class TelegramHtml(Form):
    def escape(self, text: str) -> str:
        """Telegram makes a mention of any `@name` outside code, unless a word joiner breaks it."""
        return html.escape(_USERNAME.sub("@\N{WORD JOINER}", text), quote=False)

    def strong(self, inner: str) -> str:
        return f"<b>{inner}</b>"

    def emphasis(self, inner: str) -> str:
        return f"<i>{inner}</i>"

    def strike(self, inner: str) -> str:
        return f"<s>{inner}</s>"

    def code(self, code: str) -> str:
        return f"<code>{html.escape(code, quote=False)}</code>"

    def link(self, inner: str, url: str) -> str:
        if url.lower().startswith("mailto:"):
            return super().link(inner, url)  # Telegram would drop the address.
        return f'<a href="{html.escape(url)}">{inner}</a>'

    def code_block(self, code: str, language: str) -> str:
        escaped = html.escape(code, quote=False)
        if not code.strip():
            return ""
        if language:
            return f'<pre><code class="language-{language}">{escaped}</code></pre>'
        return f"<pre>{escaped}</pre>"

    def quote(self, inner: str) -> str:
        """Quotes cannot be nested."""
        if not inner.strip():
            return ""
        return f"<blockquote>{_QUOTE_TAG.sub('', inner)}</blockquote>"
