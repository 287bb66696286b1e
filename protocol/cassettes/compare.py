"""Finds where a frame differs from the recorded one, and writes the error that says so."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.frames import Frame, messages_in
from protocol.cassettes.scrub import SECRET
from protocol.cassettes.steps import Step

ABSENT: Any = object()
_VALUE_CHARS = 160
# Upgrading the client must not spoil its cassettes.
_NEVER_COMPARED = {"params.clientInfo.version", "params.capabilities.optOutNotificationMethods"}


@dataclass(frozen=True)
class Difference:
    field: str
    expected: Any
    actual: Any
    why: str | None = None
    """Why it is more than a matter of wording."""

    def shown(self) -> tuple[str, str]:
        """Both values. Long texts begin shortly before they part."""
        expected, actual = self.expected, self.actual
        if isinstance(expected, str) and isinstance(actual, str):
            pairs = enumerate(zip_longest(expected, actual))
            skip = next((at for at, (old, new) in pairs if old != new), 0) - _VALUE_CHARS // 4
            if skip > 0 and max(len(expected), len(actual)) > _VALUE_CHARS - 2:
                expected, actual = f"...{expected[skip:]}", f"...{actual[skip:]}"
        return show(expected), show(actual)


def differences(
    expected: Any, actual: Any, scrub: Callable[[str], str], field: str = ""
) -> Iterator[Difference]:
    """`actual` has been through `scrub`, which may hide more here than it did when recording."""
    if field in _NEVER_COMPARED:
        return
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            pair = expected.get(key, ABSENT), actual.get(key, ABSENT)
            yield from differences(*pair, scrub, _member(field, key))
    elif isinstance(expected, list) and isinstance(actual, list):
        for index, (old, new) in enumerate(zip_longest(expected, actual, fillvalue=ABSENT)):
            yield from differences(old, new, scrub, f"{field}[{index}]")
    elif isinstance(expected, str) and isinstance(actual, str):
        if not _fits(expected, actual) and not _fits(scrub(expected), actual):
            yield Difference(field, expected, actual)
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield Difference(field, expected, actual)


def _member(field: str, key: str) -> str:
    if not field:
        return key
    return f"{field}.{key}"


def _fits(expected: str, actual: str) -> bool:
    """Equality, where `<secret>` stands for any text."""
    if SECRET not in expected:
        return expected == actual
    first, *middle, last = expected.split(SECRET)
    at = len(first)
    for part in middle:
        found = actual.find(part, at)
        if found < 0:
            return False
        at = found + len(part)
    return actual.startswith(first) and actual.endswith(last, at)


def show(value: Any, limit_chars: int = _VALUE_CHARS) -> str:
    """JSON on one line, cut short, with nothing in it that a terminal would act on."""
    if value is ABSENT:
        return "nothing"
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > limit_chars:
        text = f"{text[:limit_chars]}..."
    return "".join(map(_printable, text))


def _printable(char: str) -> str:
    if char.isprintable():
        return char
    return ascii(char)[1:-1]


_OTHERS_NAMED = 4


@dataclass(frozen=True)
class MismatchErrors:
    """Makes each kind of `ReplayMismatch`: what differed, both values, and what to do."""

    cassette: str
    record_with: str

    def differs(self, step: Step, found: list[Difference], advice: str | None) -> ReplayMismatch:
        first, *others = found
        more = {}
        if others:
            more["also in"] = ", ".join(_unquoted(one.field) for one in others[:_OTHERS_NAMED])
        if advice:
            more["note"] = advice
        what = f"{_unquoted(first.field)} differs in {_name(step.frame, step.method)}"
        return self._miss(what, *first.shown(), step.line, more)

    def other_method(self, step: Step, sent: Frame, method: str) -> ReplayMismatch:
        both = _summary(step.frame, step.method), _summary(sent, method)
        return self._miss("method differs", *both, step.line, {})

    def other_count(self, step: Step, sent: Frame) -> ReplayMismatch:
        what = f"the number of messages differs in {_name(step.frame, step.method)}"
        return self._miss(what, _counted(step.frame), _counted(sent), step.line, {})

    def unsent(self, step: Step, instead: str) -> ReplayMismatch:
        what = f"{_name(step.frame, step.method)} was not sent"
        if not step.from_client:
            what = f"{_name(step.frame, step.method)} was not waited for"
        return self._miss(what, _summary(step.frame, step.method), instead, step.line, {})

    def unrecorded(self, sent: Frame, method: str) -> ReplayMismatch:
        what = f"{_name(sent, method)} was not recorded"
        return self._miss(what, "nothing more", _summary(sent, method), None, {})

    def connects_again(self, recorded: int) -> ReplayMismatch:
        what = "the number of connections differs"
        return self._miss(what, str(recorded), str(recorded + 1), None, {})

    def _miss(
        self, what: str, recorded: str, actual: str, line: int | None, more: dict[str, str]
    ) -> ReplayMismatch:
        place = self.cassette
        if line:
            place += f", line {line}"
        rows = {"recorded": recorded, "actual": actual, **more, "cassette": place}
        lines = [f"  {name + ':':<10}{text}" for name, text in rows.items()]
        return ReplayMismatch("\n".join([what, *lines, f"To record again: {self.record_with}"]))


def _unquoted(name: str) -> str:
    return show(name)[1:].removesuffix('"')


def _name(frame: Frame, method: str) -> str:
    if "method" in frame:
        return _unquoted(method)
    return f"the reply to {_unquoted(method)}"


def _counted(frame: Frame) -> str:
    messages = messages_in(frame)
    return f"{len(messages)}: {show(messages)}"


def _summary(frame: Frame, method: str) -> str:
    """The frame's method with its messages, or with its body if it has no message."""
    body = messages_in(frame) or frame.get("params", frame.get("result", frame.get("error")))
    return f"{_name(frame, method)} {show(body)}"
