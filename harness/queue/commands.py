"""Reads chat commands. Carrying them out is the harness's work."""

import re
import unicodedata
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
    USAGE = "usage"
    PLAN = "plan"
    HELP = "help"

    @staticmethod
    def parse(text: str) -> "Invocation | None":
        """Return the `command` and the `argument` that `text` spells, or `None` for other text."""
        return parse_command(text)

    @staticmethod
    def is_stop_word(text: str) -> bool:
        """Whether `text` is only a word such as `stop`, which stops a session that has work."""
        return bare_word(text) in _STOP_WORDS


class Invocation(NamedTuple):
    command: Command
    argument: str

    @property
    def carries_message(self) -> bool:
        return self.command in WITH_A_MESSAGE and bool(self.argument)


WITH_A_MESSAGE = (Command.STEER, Command.NEW, Command.PLAN)
"""What follows one of these is a message for the model, and the receipt is that message's."""

_NAMES = {command.value: command for command in Command} | {
    "tell": Command.STEER,
    "start": Command.HELP,  # Telegram sends it when someone opens a chat with a bot.
}
_MARKS = (
    "\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
)
"""Invisible, and mostly put in by clients to keep Latin letters in order in right-to-left text."""
_WITHOUT_MARKS = dict.fromkeys(map(ord, _MARKS))
_HEAD = re.compile(
    rf"""[\s{_MARKS}]*+
    (?: (?P<mention> <@[^\s<>]{{1,100}}> | @\w[\w.:-]{{0,254}} )
        (?P<gap> [{_MARKS}]*+ [:,\uff1a\uff0c]? [\s{_MARKS}]*+ ) )?
    [/\uff0f]  # East Asian keyboards give signs of full width.
    (?P<name> [\w{_MARKS}]{{1,40}}+ )
    (?P<suffix> @\w++ )?
    (?: \uff1a | (?: : | [!.\uff01\uff0e\u3002\uff61{_MARKS}]{{0,10}} ) (?: \s+ | \Z ) )""",
    re.VERBOSE,
)
_REQUEST_ID = re.compile("[0-9a-f]{8}")
_MAX_WORD_CHARS = 200
_STOP_WORDS = {
    *("stop", "stop it", "stop now", "stop please", "please stop", "abort", "halt", "cancel"),
    *("停", "停止", "停下", "停下来", "停下來", "中止", "取消"),
    *("やめて", "止めて", "止まれ", "止まって", "ストップ"),
    *("стоп", "стой", "хватит", "остановись", "останови", "прекрати", "отмена"),
    *("para", "parar", "alto", "basta", "detente", "detener", "cancelar"),
    *("stopp", "stoppen", "anhalten", "aufhören", "hör auf", "abbrechen"),
    *("arrête", "arrete", "arrêtez", "arrêter", "stoppe", "annuler"),
}
_YES_WORDS = {
    *("yes", "y", "yep", "yeah", "yes please", "ok", "okay", "sure", "go ahead", "do it"),
    *("approve", "approved", "allow", "lgtm", "👍"),
    *("是", "是的", "好", "好的", "可以", "同意", "はい", "да", "sí", "si", "ja", "oui"),
}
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


def fold(text: str) -> str:
    """Spell a short text in plain lower case, whatever keyboard or direction it was typed in."""
    return unicodedata.normalize("NFKC", text).translate(_WITHOUT_MARKS).casefold()


def bare_word(text: str) -> str | None:
    """The folded text without the signs around it, or `None` if it is too long for a word."""
    if len(text) > _MAX_WORD_CHARS:
        return None
    return " ".join(fold(text).replace(",", " ").split()).strip(" .!\u00a1\u3002\u3001")


def is_yes(text: str) -> bool:
    return bare_word(text) in _YES_WORDS


def parse_command(text: str, bot_name: str | None = None) -> Invocation | None:
    """`None` for ordinary text, which includes an unknown `/word` and a path."""
    head = _HEAD.match(text)
    if head is None or fold(head["name"]) not in _NAMES:
        return None
    mention = head["mention"]
    # `@types/diff` names a package. Only the bot's own name can be told from such a scope.
    may_be_scope = mention and not head["gap"] and mention.isascii() and mention[-1] not in ">:"
    if may_be_scope and not (bot_name and _bare(mention) == _bare(bot_name)):
        return None
    argument = text[head.end() :].strip().strip(_MARKS).strip()
    return Invocation(_NAMES[fold(head["name"])], argument)


def split_request_id(argument: str) -> tuple[str, str]:
    """The request's id, if the argument begins with one, and the rest."""
    first, rest = [*argument.split(maxsplit=1), "", ""][:2]
    named = fold(first[:_MAX_WORD_CHARS]).rstrip(":,")
    if _REQUEST_ID.fullmatch(named):
        return named, rest
    return "", argument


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
    plain = unicodedata.normalize("NFKC", argument).translate(_WITHOUT_MARKS)
    for word in re.sub(r"\s*[:=]\s*", ":", plain).split():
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
