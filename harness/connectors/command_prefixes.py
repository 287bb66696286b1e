"""`!stop` means `/stop`, since some products keep the slash for themselves."""

import re

from harness import Command

_NAMES = "|".join([*Command, "tell", "answer"])
_TYPED = re.compile(rf"\s*+[!/](?P<name>{_NAMES})(?=[!.]*(?:\s|\Z))", re.I)
_NAMED = re.compile(rf"(?<!\S)/(?=(?:{_NAMES})\b(?![/-]))")
_CARRIER = re.compile(r"\s*+[!/](?:steer|tell|new)\s+", re.I)


def as_command(text: str) -> str | None:
    """With a slash, and its name in lower case. `None` for other text, such as `!important`."""
    typed = _TYPED.match(text)
    if typed is None:
        return None
    return f"/{typed['name'].lower()}{text[typed.end() :]}"


def respell(text: str, prefix: str) -> str:
    """For the harness's own words, which tell people to use `/resume` and the like."""
    return _NAMED.sub(prefix, text)


def message_within(text: str) -> str:
    """What waits of `/steer TEXT` is the text alone, so that is what an edit changes."""
    carrier = _CARRIER.match(text)
    if carrier is None:
        return text
    return text[carrier.end() :]
