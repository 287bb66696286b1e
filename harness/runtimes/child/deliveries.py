"""Finds deliveries in an agent's stored history. It does no I/O.

Neither Pi nor ACP keeps an id of ours with a message, and texts repeat. So each delivery begins
with a label of its own. The label also keeps an agent from taking a leading `/` for a command.
"""

import hashlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from harness.events import ReplySuperseded
from harness.queue.facts import Entered, Missing, Replied, Seen
from harness.runtimes.facts import Fact


class Author(Enum):
    USER = auto()
    MODEL = auto()


class HistoryEntry(NamedTuple):
    author: Author
    text: str = ""
    """Empty for a tool call or for reasoning."""


def label_of(delivery_id: str) -> str:
    return f"[midturn delivery {hashlib.sha256(delivery_id.encode()).hexdigest()[:12]}]"


def deliveries_in(text: str, deliveries: Sequence[str]) -> list[str]:
    return [each for each in deliveries if label_of(each) in text]


def facts_from_history(
    history: Sequence[HistoryEntry], deliveries: Sequence[str], replies: Sequence[str] = ()
) -> list[Fact]:
    """Report how far each delivery got, with `replies` placed among them in history order.

    A reply that the history lacks was cut off by a steer, unless it is the last.
    """
    places = _places_of(replies, history)
    facts: list[Fact] = []
    unreported = dict(enumerate(replies))
    entered: list[str] = []
    awaiting_output = False
    for index, entry in enumerate(history):
        if entry.author is Author.USER:
            for delivery_id in deliveries_in(entry.text, deliveries):
                entered.append(delivery_id)
                facts.append(Entered(delivery_id))
                awaiting_output = True
            continue
        if awaiting_output:
            facts.append(Seen(frozenset(entered)))
            awaiting_output = False
        if entered and index in places:
            facts.append(Replied(unreported.pop(places[index])))
    last = unreported.pop(len(replies) - 1, None)
    facts[:0] = [ReplySuperseded(text=text) for text in unreported.values()]
    if last is not None:
        facts.append(Replied(last))
    return facts + [Missing(each) for each in deliveries if each not in entered]


def _places_of(replies: Sequence[str], history: Sequence[HistoryEntry]) -> dict[int, int]:
    """Map history indexes to reply numbers. It searches backwards, since texts can repeat."""
    places = {}
    end = len(history)
    for number, text in reversed(list(enumerate(replies))):
        for index in reversed(range(end)):
            entry = history[index]
            if entry.author is Author.MODEL and entry.text.strip() == text.strip():
                places[index], end = number, index
                break
    return places
