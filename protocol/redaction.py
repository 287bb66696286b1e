"""Keeps secrets out of logs and errors that quote Codex, and out of the agent's environment."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping

MAX_CHARS = 32_768
_MARK = "[redacted]"
_MIN_SECRET_CHARS = 8
"""Anything shorter is a stand-in, such as "x", and would be found inside ordinary words."""

_NAMES = r"(?:api[ _-]?key|(?:access|private|secret)[_-]?key|token|secret|password|authorization)"
# Codex's `env_key` holds the name of a variable, which an error must be able to give.
_SECRET_NAME = re.compile(rf"(?:{_NAMES}|(?<!env)[_-]key)$", re.IGNORECASE)
_VALUE = rf"""[^\s"'`,;&\\]{{{_MIN_SECRET_CHARS},}}"""

# Each keeps its first group, and loses the rest.
_SHAPES = [
    re.compile(r"(://)[^\s/?#]+(?=@)"),
    re.compile(rf"(\bbearer +)(?!authenticat|authoriz){_VALUE}", re.IGNORECASE),
    re.compile(rf"""({_NAMES}(?: provided)?[\\"']* ?[:=][ \\"']*(?:basic )?){_VALUE}""", re.I),
    re.compile(rf"([?&]key=){_VALUE}"),
    re.compile(r"(?<![\w-])()sk-[\w*-]{8,}"),
    re.compile(r"(?<![\w-])()eyJ[\w-]{8,}\.[\w.-]+"),
]


class Redactor:
    """Knows a secret by its shape, or by being the value of a setting that is named like one."""

    def __init__(self, *settings: Mapping[str, object]) -> None:
        self._secrets: list[str] = []
        for mapping in settings:
            self.learn(mapping)

    def learn(self, settings: Mapping[str, object]) -> None:
        found = {*self._secrets, *_secrets_in(settings)}
        # Longest first, since one may hold another.
        self._secrets = sorted(found, key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Also cuts a long text short, since an error can quote a whole message."""
        for secret in self._secrets:
            text = text.replace(secret, _MARK)
        if len(text) > MAX_CHARS:
            # The cut may go through a secret, whose start could not be recognised.
            text = text[: text.rfind(" ", 0, MAX_CHARS) + 1] + "…"
        for shape in _SHAPES:
            text = shape.sub(rf"\g<1>{_MARK}", text)
        return text


def _secrets_in(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            secret = value.strip().removeprefix("Bearer ")
            if len(secret) >= _MIN_SECRET_CHARS:
                yield secret


_own_secrets: set[str] = set()


def keep_from_agents(*secrets: str | None) -> None:
    """Give no agent a variable that holds one of these, whatever the program has called it."""
    _own_secrets.update(secret.strip() for secret in secrets if secret and secret.strip())


def secret_variables() -> tuple[str, ...]:
    """The names of our variables that hold such a secret, alone or as a part, as of a URL."""
    if not _own_secrets:
        return ()
    edge = r"[^\s:@=&,;\"']"
    any_of = "|".join(map(re.escape, _own_secrets))
    holds_one = re.compile(f"(?<!{edge})(?:{any_of})(?!{edge})").search
    return tuple(name for name, value in os.environ.items() if holds_one(value))


def take_secret(variable: str) -> str | None:
    """Read the variable, and leave no trace of it for the agent's commands to find.

    Call it before the harness opens, since that starts Codex. `None` if it is not set.
    """
    if variable not in os.environ:
        return None
    # Unsetting leaves the bytes where `ps e` and /proc/PID/environ show them, so overwrite them.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    address = getenv(os.fsencode(variable))
    if address:
        ctypes.memset(address, 0, len(ctypes.string_at(address)))
    return os.environ.pop(variable).strip()
