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
    GOAL = "goal"
    PROFILE = "profile"
    MODEL = "model"
    DIFF = "diff"
    UNDO = "undo"
    SYNC = "sync"
    PUBLISH = "publish"


class Invocation(NamedTuple):
    command: Command
    argument: str

    @property
    def carries_message(self) -> bool:
        return self.command in WITH_A_MESSAGE and bool(self.argument)


WITH_A_MESSAGE = (Command.STEER, Command.NEW)
"""What follows one of these is a message for the model, and the receipt is that message's."""

_NAMES = {command.value: command for command in Command} | {"tell": Command.STEER}
_HEAD = re.compile(
    r"""\s*+
    (?: (?P<mention> <@[^\s<>]{1,100}> | @\w[\w.:-]{0,254} ) [:,]? \s++ )?
    [/\uff0f] (?P<name> [A-Za-z]{1,20}+ )  # East Asian keyboards give a slash of full width.
    (?P<suffix> @\w++ )?
    [!.\uff01\u3002]{0,10}
    (?: \s+ | \Z )""",
    re.VERBOSE,
)
_OPTIONS = {
    "mode": "mode",
    "debounce": "debounce_ms",
    "max_wait": "max_wait_ms",
    "cap": "cap",
    "drop": "drop",
}
_MAX_OPTIONS_CHARS = 500
MAX_CHOSEN_CAP = 1000
"""A stop settles all waiting messages in one step, so only the host may let more of them wait."""


def parse_command(text: str) -> Invocation | None:
    """`None` for ordinary text, which includes an unknown `/word` and a path."""
    head = _HEAD.match(text)
    if head is None or head["name"].lower() not in _NAMES:
        return None
    return Invocation(_NAMES[head["name"].lower()], text[head.end() :].strip())


def command_named(name: str) -> Command:
    """Raises `ConfigError`."""
    command = _NAMES.get(name.removeprefix("/").lower())
    if command is None:
        raise ConfigError(f"unknown command {name!r:.60}; choose {', '.join(Command)}")
    return command


def is_for_another_bot(text: str, bot_name: str | None) -> bool:
    """Only like is compared with like: an id such as `<@U123>` says nothing about a name."""
    head = _HEAD.match(text)
    if head is None or not bot_name:
        return False
    addressee = head["suffix"] or head["mention"]
    if addressee is None or addressee.startswith("<") != bot_name.startswith("<"):
        return False
    return _bare(addressee) != _bare(bot_name)


def _bare(name: str) -> str:
    """Without the signs around it, Slack's `|label` and Matrix's `:server`."""
    return re.split("[|:]", name.strip("<@!>"))[0].casefold()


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
        if given.get("cap", 0) > MAX_CHOSEN_CAP:
            raise ConfigError(f"bad cap {value}; a chat can choose up to {MAX_CHOSEN_CAP}")
        if key in values:
            raise ConfigError(f"{word!r:.60} sets {key.removesuffix('_ms')} a second time")
        values |= given
    return values
