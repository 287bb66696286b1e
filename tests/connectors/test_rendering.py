# ruff: noqa: RUF001
import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.connectors.composer import Block, compose
from harness.connectors.markdown import PLAIN, render_code, render_markdown
from harness.connectors.matrix.bot import MatrixHtml
from harness.connectors.slack import Slack
from harness.connectors.telegram import Telegram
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
        ("**注意：**不要部署", "<p><strong>注意：</strong>不要部署</p>"),
        ("これは**「重要」**です", "<p>これは<strong>「重要」</strong>です</p>"),
        ("甲 * 乙，丙* 丁", "<p>甲 * 乙，丙* 丁</p>"),
        ("[the app](http://localhost:3000)", "<p>the app (http://localhost:3000)</p>"),
        ("[a](//e.org/b)", "<p>a (//e.org/b)</p>"),
        ("[only]: /a-definition", "<p>[only]: /a-definition</p>"),
    ],
)
def test_markdown_takes_the_platforms_form(markdown, rendered):
    assert render_markdown(HTML, markdown) == rendered


@pytest.mark.parametrize(
    ("markdown", "shown"),
    [
        ("[app.py](/srv/work/src/app.py:12)", "`src/app.py:12`"),
        ("[`src/app.py`](file:///srv/work/src/app.py#L12)", "`src/app.py:12`"),
        ("[/srv/work/a.py](/srv/work/a.py)", "`a.py`"),
        ("[the plan](</srv/work/my 计划.md>)", "the plan (`my 计划.md`)"),
        ("![](/srv/work/plot.png)", "`plot.png`"),
        ("[hosts](/srv/worker/hosts%1B)", "`/srv/worker/hosts`"),
    ],
)
def test_a_link_to_a_file_is_its_path_from_the_working_folder(markdown, shown):
    assert render_markdown(PLAIN, markdown, ["/srv/work"]) == shown


def test_a_link_whose_label_is_code_keeps_its_address():
    link = "[`run()`](https://e.org/run)"
    assert render_markdown(Telegram.form, link) == "<code>run()</code> (https://e.org/run)"
    assert render_markdown(Slack.form, link) == "`run()` (https://e.org/run)"


def test_slack_gets_the_spaces_that_its_marks_need():
    assert render_markdown(Slack.form, "请**注意：**运行`make`。") == "请 *注意：* 运行 `make` 。"


@pytest.mark.parametrize("sentence", ["今天不要部署 app 服务，明天再说。", "他说：“先别部署！”"])
def test_a_long_chinese_answer_is_cut_after_a_sentence(sentence):
    paper = Paper()
    for paper.limit in range(60, 80):
        texts = [each.text for each in compose(paper, "key", [Block(sentence * 20)])]
        assert "".join(texts) == sentence * 20 and len(texts) > 1
        assert all(text.endswith(sentence) for text in texts)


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
