"""Reads chat commands. Carrying them out is the harness's work."""

import re
from enum import StrEnum
from typing import Any, NamedTuple

from harness.errors import ConfigError
from harness.queue.settings import read_override


class Command(StrEnum):
    QUEUE = "queue"
    STEER = "steer"
    STOP = "stop"
    REVIEW = "review"
    COMPACT = "compact"
    NEW = "new"
    STATUS = "status"
    RESUME = "resume"
    CANCEL = "cancel"
    APPROVE = "approve"
    DENY = "deny"


class Invocation(NamedTuple):
    command: Command
    argument: str


_NAMES = {command.value: command for command in Command} | {"tell": Command.STEER}
_HEAD = re.compile(r"\s*/([A-Za-z]+)(?:@\w+)?(?:\s+|\Z)")
_OPTIONS = {
    "mode": "mode",
    "debounce": "debounce_ms",
    "max_wait": "max_wait_ms",
    "cap": "cap",
    "drop": "drop",
}
_MAX_OPTIONS_CHARS = 500


def parse_command(text: str) -> Invocation | None:
    """`None` for ordinary text, which includes an unknown `/word` and a path."""
    head = _HEAD.match(text)
    if head is None or head[1].lower() not in _NAMES:
        return None
    return Invocation(_NAMES[head[1].lower()], text[head.end() :].strip())


def parse_queue_options(argument: str) -> dict[str, Any]:
    """The settings that `/queue ARGUMENT` names. Raises `ConfigError` for the first bad one."""
    if len(argument) > _MAX_OPTIONS_CHARS:
        raise ConfigError(f"the options are longer than {_MAX_OPTIONS_CHARS} characters")
    values: dict[str, str] = {}
    for word in re.sub(r"\s*[:=]\s*", ":", argument).split():
        name, colon, value = word.partition(":")
        if not colon:
            name, value = "mode", word
        key = _OPTIONS.get(name.lower())
        if key is None:
            raise ConfigError(f"unknown option {name!r:.60}; choose {', '.join(_OPTIONS)}")
        given = read_override({key: value})
        if key in values:
            raise ConfigError(f"{word!r:.60} sets {key.removesuffix('_ms')} a second time")
        values |= given
    return values
