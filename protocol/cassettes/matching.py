"""How closely a client's frame must match the recorded one.

Each level allows more differences than the one before it. A field that is named nowhere here is
compared at every level, as are permissions, decisions on approvals, and the number and order of
messages.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Literal, NamedTuple, TypeAlias, get_args

from protocol.cassettes.compare import ABSENT, Difference, differences
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import (
    ANY_LABEL,
    READ_ONLY,
    Frame,
    dig,
    map_texts,
    split_messages,
    text_at,
    texts_of,
)
from protocol.cassettes.limits import LOADS, comparable
from protocol.cassettes.old_formats import ADDED_SINCE, as_loaded_then, repeated_lines
from protocol.cassettes.scrub import Scrubber

Match: TypeAlias = Literal["exact", "prompt", "messages", "shape"]
LEVELS: tuple[Match, ...] = get_args(Match)

_UNSEEN = re.compile(
    r"(jsonrpc|trace|params\.(_meta|cwd|responsesapiClientMetadata|runtimeWorkspaceRoots"
    r"|serviceName|threadSource))\b"
)
_SETUP = re.compile(
    r"params\.(baseInstructions|config|developerInstructions|dynamicTools|effort|model"
    r"|modelProvider|outputSchema|personality|serviceTier|summary)\b"
)
_TOOL_RESULT = re.compile(r"result\.contentItems\[\d+\]\.text")
_TEST_FOLDER = re.compile(r"(?<=/<tmp>)(/popen-gw\d+)?/test\w*\d\b")
"""The part of pytest's `tmp_path` that is made from the test's name."""


class Pair(NamedTuple):
    """A recorded message, and what was sent in its place. Either may be `ABSENT`."""

    field: str
    recorded: str
    sent: str


class _Words(NamedTuple):
    text: str
    said: Counter[object]
    """Words, and each two in a row."""
    labelled: set[str]
    """The words of its labels, which name its sender and its route."""


def pairs(recorded: Frame, sent: Frame) -> Iterator[Pair]:
    """Pair up the messages in each field that both frames have."""
    sent_texts = dict(texts_of(sent))
    for field, text in texts_of(recorded):
        if field in sent_texts:
            both = split_messages(field, text), split_messages(field, sent_texts[field])
            yield from (Pair(field, *pair) for pair in zip_longest(*both, fillvalue=ABSENT))


class Wording:
    """Tells a message that was reworded from one that is out of place, for the level `shape`.

    A text stands for the recorded message in its place, unless it is more like another message of
    the cassette, or has already stood for another. A text that resembles none passes.
    """

    def __init__(self, cassette: Cassette) -> None:
        self._lines: dict[str, int] = {}
        for line, entry in cassette.entries.items():
            for field, text in texts_of(entry.client or {}):
                for message in split_messages(field, text):
                    self._lines.setdefault(message, line)
        self._words = {message: _words(message) for message in self._lines}

    def misplaced(self, now: Iterable[Pair], earlier: Iterable[Pair]) -> Iterator[Difference]:
        """`earlier` has what the same thread has been sent so far."""
        stood_for = {pair.sent: pair.recorded for pair in earlier}
        for pair in now:
            why = self._fault(pair, stood_for.setdefault(pair.sent, pair.recorded))
            if why:
                yield Difference(*pair, why=why)

    def _fault(self, pair: Pair, stood_for: str) -> str | None:
        if pair.recorded == pair.sent:
            return None
        if ABSENT in pair:
            return "it holds another number of messages"
        if stood_for != pair.recorded:
            return "that message has been sent already"
        sent = _words(pair.sent)
        nearest = max(self._words.values(), key=lambda words: _likeness(words, sent))
        if _likeness(nearest, sent) > _likeness(_words(pair.recorded), sent):
            return f"that is more like the message on line {self._lines[nearest.text]}"
        return None


def _words(text: str) -> _Words:
    said = re.findall(r"\w+", ANY_LABEL.sub("", text).casefold())
    labelled = re.findall(r"\w+", " ".join(ANY_LABEL.findall(text)))
    return _Words(text, Counter([*said, *pairwise(said)]), set(labelled))


def _likeness(one: _Words, other: _Words) -> tuple[bool, float, int]:
    shared = (one.said & other.said).total() / max(1, (one.said | other.said).total())
    return one.text == other.text, shared, len(one.labelled & other.labelled)


class Matching:
    """The rules of one replay, which follow from its level and from its cassette."""

    def __init__(self, match: Match, cassette: Cassette, scrubber: Scrubber) -> None:
        self.match = match
        self.optional: frozenset[str] = frozenset()
        """Requests that need not be sent, although they were recorded."""
        if match != "exact":
            self.optional = READ_ONLY
        self._additions = ADDED_SINCE[cassette.header.cassette]
        self.repeated_lines = repeated_lines(cassette)
        """These need not be sent either."""
        self.extra = self.optional | self._additions.methods
        """Requests that may be sent, although they were not recorded."""
        self._cassette = cassette
        self._scrubber = scrubber

    @cached_property
    def _wording(self) -> Wording:
        return Wording(self._cassette)

    def differences(
        self, match: Match, method: str, recorded: Frame, sent: Frame, earlier: Sequence[Pair]
    ) -> list[Difference]:
        """Return the differences that count at `match`. `earlier` has the thread's messages."""
        if method in LOADS and all(isinstance(f.get("params"), dict) for f in (recorded, sent)):
            recorded, sent = comparable(recorded), comparable(sent)
            sent = as_loaded_then(sent, recorded, self._cassette.header.cassette)
        if match != "exact":
            recorded, sent = _plain(recorded), _plain(sent)
        found = differences(recorded, sent, self._scrubber.text)
        found_here = [one for one in found if not self._additions.excuses(method, one)]
        if match != "exact":
            found_here = [one for one in found_here if not _is_unseen(method, one)]
        if match in ("messages", "shape"):
            found_here = [one for one in found_here if not _is_setup(method, one)]
        if match != "shape" or not found_here:
            return found_here
        now = list(pairs(recorded, sent))
        texts = {pair.field for pair in now}
        rest = [one for one in found_here if one.field not in texts and not _is_tool_text(one)]
        return [*rest, *self._wording.misplaced(now, earlier)]


def _is_unseen(method: str, difference: Difference) -> bool:
    field, values = difference.field, (difference.expected, difference.actual)
    if _UNSEEN.match(field):
        return True
    if not field.startswith("params"):
        return False
    if field == "params.clientUserMessageId":
        return ABSENT in values or None in values  # One that is used again is a doubled message.
    is_unset = all(value in (ABSENT, None, [], {}) for value in values)
    return method == "initialize" or is_unset


def _is_setup(method: str, difference: Difference) -> bool:
    if method == "thread/inject_items":  # This is how Midturn gives new instructions.
        return difference.field.endswith(".text")
    return bool(_SETUP.match(difference.field))


def _is_tool_text(difference: Difference) -> bool:
    return bool(_TOOL_RESULT.fullmatch(difference.field))


def _plain(frame: Frame) -> Frame:
    """Key the tools by name, and drop the test's name from temporary folders."""
    plain: Frame = map_texts(frame, lambda text: _TEST_FOLDER.sub("", text))
    tools = dig(plain, "params", "dynamicTools")
    if isinstance(tools, list) and all(text_at(tool, "name") for tool in tools):
        plain["params"]["dynamicTools"] = {tool["name"]: tool for tool in tools}
    return plain
