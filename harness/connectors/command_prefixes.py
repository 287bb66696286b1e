"""`!stop` means `/stop`, since some products keep the slash for themselves."""

import re

from harness import Command

_NAMES = "|".join([*Command, "tell", "answer"])
_NAMED = re.compile(rf"(?<!\S)/(?=(?:{_NAMES})\b(?![/-]))")
_PREFIX = re.compile(
    r"[\s\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]*+[!/\uff01\uff0f](?![^\s@]*+@)"
)
"""After any direction marks. `/stop@name` is left to the harness, which knows whom it is for."""
_ANSWER = re.compile(r"answer(?=[!.:]*+(?:\s|\Z))[!.:]*", re.I)


def as_command(text: str) -> str | None:
    """With a slash, and its name plainly spelled. `None` for other text, such as `!important`."""
    prefix = _PREFIX.match(text)
    if prefix is None:
        return None
    if answer := _ANSWER.match(text, prefix.end()):
        return f"/answer{text[answer.end() :]}"
    typed = Command.parse(f"/{text[prefix.end() :]}")
    if typed is None:
        return None
    return f"/{typed.command} {typed.argument}".rstrip()


is_stop_word = Command.is_stop_word


def respell(text: str, prefix: str) -> str:
    """For the harness's own words, which tell people to use `/resume` and the like."""
    return _NAMED.sub(prefix, text)


def message_within(text: str) -> str:
    """What waits of `/steer TEXT` is the text alone, so that is what an edit changes."""
    typed = Command.parse(as_command(text) or text)
    if typed and typed.carries_message:
        return typed.argument
    return text
