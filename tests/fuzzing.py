"""Our parsers of text, and inputs for them that can be repeated to any length."""

import sys
from functools import partial
from typing import NamedTuple

from harness import split_text
from harness.connectors import command_prefixes, untrusted_json
from harness.connectors.composer import Block, compose
from harness.connectors.markdown import render_markdown
from harness.connectors.matrix.bot import MatrixHtml
from harness.connectors.slack.bot import Mrkdwn
from harness.connectors.slack.events import as_typed
from harness.connectors.telegram.bot import TelegramHtml
from harness.gateway import bodies
from harness.gateway.api import console
from harness.queue.commands import parse_command
from harness.queue.prompt import defuse
from harness.runtimes.acp import tools
from protocol.cassettes.scrub import Scrubber
from protocol.redaction import Redactor
from tests.connectors.paper import Paper

FRAGMENTS = [
    *"[]()<>*_`\\&#|-=\"'@.:/{},é😀\t\r",
    *"aaa   \n\n\n\n",
    *("![", "](", "]:", "> ", "- ", "1. ", "    ", "**", "~~", "```", "\n```\n", "~~~", "|-"),
    *("[a]: b\n", "[a]", "<a:b>", "<@U", "http://a", "\u0301", "\u200d", "🇳", "\\ud800"),
    *("/stop", "[midturn", "token", "Bearer ", "eyJ", "sk-", "-----BEGIN "),
]


class Pump(NamedTuple):
    """`opening` and `closing` are repeated equally often, so they can nest."""

    start: str
    opening: str
    middle: str
    closing: str
    end: str

    def text(self, size):
        count = size // len(self.opening + self.closing)
        return self.start + self.opening * count + self.middle + self.closing * count + self.end


def random_pump(chance):
    def some(least, most):
        return "".join(chance.choices(FRAGMENTS, k=chance.randint(least, most)))

    return Pump(some(0, 3), some(1, 4), some(0, 2), some(0, 1), some(0, 2))


def steps(function, *arguments):
    """The lines of Python that a call runs: a measure of its time that no clock affects."""
    count = 0

    def trace(frame, event, value):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return count


def _compose(text):
    paper = Paper()
    paper.form, paper.limit = TelegramHtml(), 200
    return compose(paper, "key", [Block(text, render_markdown)])


def _diff(text):
    return tools._diff({"oldText": text, "newText": "\n".join(text.split("\n")[::-2])}, 2000)


PARSERS = {
    "console": console.parse,
    "matrix": partial(render_markdown, MatrixHtml()),
    "slack": partial(render_markdown, Mrkdwn()),
    "compose": _compose,
    "split": lambda text: split_text(text, 100),
    "slack tags": as_typed,
    "command": lambda text: (parse_command(text), command_prefixes.as_command(text)),
    "defuse": defuse,
    "redact": Redactor().redact,
    "scrub": Scrubber().text,
    "body": lambda text: bodies._Scan().add(text.encode()),
    "repair": lambda text: untrusted_json._repair(text.encode()),
    "diff": _diff,
}
