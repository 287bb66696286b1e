"""Tells a message that was reworded from one that is out of its place.

A text stands for the recorded message in its place, unless it is more like another message of the
cassette, or has already stood for another. A text that resembles none passes.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

from protocol.cassettes.compare import ABSENT, Difference
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame
from protocol.cassettes.methods import DELIVERY_LABEL, texts_of

_LABEL = re.compile(r"\[midturn [^\[\]\n]*\]")
# Midturn joins subagents' results into one text, and so the previews of a full queue.
_BEFORE_JOINED = re.compile(r"(?<!\n)\n++(?=\[midturn (?:result|removed) )")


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
    """Of the fields that both frames have."""
    sent_texts = dict(texts_of(sent))
    for field, text in texts_of(recorded):
        if field in sent_texts:
            both = _messages(field, text), _messages(field, sent_texts[field])
            yield from (Pair(field, *pair) for pair in zip_longest(*both, fillvalue=ABSENT))


def messages_in(frame: Frame) -> list[str]:
    """Each message of a client's frame, without its labels."""
    found = (message for field, text in texts_of(frame) for message in _messages(field, text))
    return [_LABEL.sub("", message).strip() for message in found if message]


class Wording:
    def __init__(self, cassette: Cassette) -> None:
        self._lines: dict[str, int] = {}
        for line, entry in cassette.entries.items():
            for field, text in texts_of(entry.client or {}):
                for message in _messages(field, text):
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


def _messages(field: str, text: str) -> list[str]:
    parts = [DELIVERY_LABEL.sub("", text).removeprefix("\n")]
    if field == "params.message":  # Pi takes one text, in which a blank line parts two messages.
        parts = parts[0].split("\n\n")
    return [message for part in parts for message in _BEFORE_JOINED.split(part)]


def _words(text: str) -> _Words:
    said = re.findall(r"\w+", _LABEL.sub("", text).casefold())
    labelled = re.findall(r"\w+", " ".join(_LABEL.findall(text)))
    return _Words(text, Counter([*said, *pairwise(said)]), set(labelled))


def _likeness(one: _Words, other: _Words) -> tuple[bool, float, int]:
    shared = (one.said & other.said).total() / max(1, (one.said | other.said).total())
    return one.text == other.text, shared, len(one.labelled & other.labelled)
