import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.connectors.composer import Block, compose
from harness.connectors.markdown import PLAIN, render_code, render_markdown
from harness.connectors.matrix.bot import MatrixHtml
from tests.connectors.paper import Paper

HTML = MatrixHtml()


@pytest.mark.parametrize(
    ("markdown", "rendered"),
    [
        ("**a** *b* ~~c~~", "<p><strong>a</strong> <em>b</em> <del>c</del></p>"),
        ("<b>raw</b> `<i>`", "<p>&lt;b&gt;raw&lt;/b&gt; <code>&lt;i&gt;</code></p>"),
        ("# T\n> q", "<h1>T</h1><blockquote><p>q</p></blockquote>"),
        ("3. a\n   - b", '<ol start="3"><li>a<ul><li>b</li></ul></li></ol>'),
        ('```py"><x\n@room\n```', '<pre><code class="language-py">@room</code></pre>'),
        ("@room @Here @roomba", "<p>@\u2060room @\u2060Here @roomba</p>"),
        ("![a](https://e.org/?a&b)", '<p><a href="https://e.org/?a&amp;b">a</a></p>'),
        ("[a](!channel) [b](src/b.py)", "<p>a (!channel) b (src/b.py)</p>"),
        ("a|bb\n-|-\nccc|*d*", "<pre><code>a   | bb\nccc | d</code></pre>"),
        ("[only]: /a-definition", "<p>[only]: /a-definition</p>"),
    ],
)
def test_markdown_takes_the_platforms_form(markdown, rendered):
    assert render_markdown(HTML, markdown) == rendered


def test_plain_text_keeps_the_structure():
    text = "1. a\n   - b\n\n> [c](https://e.org)"
    assert render_markdown(PLAIN, text) == "1. a\n    • b\n\n> c (https://e.org)"


def test_markup_that_is_nested_past_reason_is_kept_as_text():
    text = "*a " * 2000 + "word" + " a*" * 2000
    assert "word" in render_markdown(HTML, text)


@settings(max_examples=40)
@given(st.text("<&é😀 \nx\x1b", max_size=600))
def test_each_message_fits_once_rendered_and_nothing_is_lost(text):
    paper = Paper()
    paper.form, paper.limit, paper.units = HTML, 120, "bytes"
    messages = compose(paper, "key", [Block(text, render_code)])
    assert all(len(each.text.encode()) <= 120 for each in messages)
    shown = html.unescape(re.sub("<.*?>", "", "".join(each.text for each in messages)))
    assert "".join(shown.split()) == "".join(text.replace("\x1b", "\ufffd").split())
