"""Queue settings, their spellings, and which layer wins."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from harness.errors import ConfigError
from harness.queue.model import Route

MAX_CAP = 10_000
MAX_DURATION_MS = 30 * 86_400_000


class Mode(StrEnum):
    STEER = "steer"
    QUEUE = "queue"
    STEER_BACKLOG = "steer-backlog"
    FOLLOWUP = "followup"
    COLLECT = "collect"
    INTERRUPT = "interrupt"

    @property
    def steers(self) -> bool:
        return self in _STEERING_MODES


_STEERING_MODES = (Mode.STEER, Mode.QUEUE, Mode.STEER_BACKLOG)


class Drop(StrEnum):
    SUMMARIZE = "summarize"
    OLD = "old"
    NEW = "new"


_ALIASES = {
    "steering": "steer",
    "followups": "followup",
    "coalesce": "collect",
    "abort": "interrupt",
    "steer+backlog": "steer-backlog",
    "oldest": "old",
    "newest": "new",
    "summary": "summarize",
}
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_DURATION = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15}) ?(ms|s|m|h|d)?")

Choice = TypeVar("Choice", bound=StrEnum)
Override: TypeAlias = Mapping[str, Any]
"""Some of the fields of `QueueSettings`."""


def choose(kind: type[Choice], value: object) -> Choice:
    """Read a choice in any letter case, or one of its aliases."""
    word = str(value).strip().lower()
    try:
        return kind(_ALIASES.get(word, word))
    except ValueError:
        name = kind.__name__.lower()
        raise ConfigError(f"unknown {name} {value!r:.60}; choose {', '.join(kind)}") from None


def parse_duration(value: object, name: str) -> float:
    """Milliseconds, from a bare number or from text such as `0.5s`."""
    if isinstance(value, str):
        found = _DURATION.fullmatch(value.strip().lower())
        if found:
            value = float(found[1]) * _UNIT_MS[found[2] or "ms"]
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ConfigError(f"bad {name} {value!r:.60}; give a number with ms, s, m, h or d")
    if not 0 <= value <= MAX_DURATION_MS:
        raise ConfigError(f"bad {name} of {value} ms; it must lie between 0 and 30 days")
    if value == int(value):
        return int(value)
    return value


def _parse_max_wait(value: object) -> float | None:
    if value is None:
        return None
    return parse_duration(value, "max_wait")


def _parse_cap(value: object) -> int:
    if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_CAP:
        raise ConfigError(f"bad cap {value!r:.60}; give a whole number from 1 to {MAX_CAP}")
    return value


_READERS: dict[str, Any] = {
    "mode": lambda value: choose(Mode, value),
    "debounce_ms": lambda value: parse_duration(value, "debounce"),
    "max_wait_ms": _parse_max_wait,
    "cap": _parse_cap,
    "drop": lambda value: choose(Drop, value),
}


def read_override(values: Override) -> dict[str, Any]:
    """Check and normalise some settings. Raises `ConfigError`."""
    for key in values:
        if key not in _READERS:
            raise ConfigError(f"unknown queue setting {key!r:.60}; choose {', '.join(_READERS)}")
    return {key: _READERS[key](value) for key, value in values.items()}


@dataclass(frozen=True)
class QueueSettings:
    """What happens to a message that arrives while its session is busy.

    Args:
        mode: Whether it steers the run, waits for a later one, or interrupts it.
        debounce_ms: The quiet window, counted from the last arrival.
        max_wait_ms: The longest that the window holds a batch back; by default five windows.
        cap: How many messages may wait.
        drop: What gives way when the queue is full: the oldest message, kept as a summary
            (`summarize`) or not at all (`old`), or the newcomer (`new`).

    Raises:
        ConfigError: A value is unknown or out of range.
    """

    mode: Mode | str = Mode.STEER
    debounce_ms: float = 500
    max_wait_ms: float | None = None
    cap: int = 20
    drop: Drop | str = Drop.SUMMARIZE

    def __post_init__(self) -> None:
        for key, read in _READERS.items():
            object.__setattr__(self, key, read(getattr(self, key)))


@lru_cache(maxsize=256)
def with_mode(settings: QueueSettings, mode: Mode) -> QueueSettings:
    """The result is cached, since making a `QueueSettings` checks all its fields again."""
    return replace(settings, mode=mode)


def longest_wait_ms(settings: QueueSettings) -> float:
    if settings.max_wait_ms is None:
        return 5 * settings.debounce_ms
    return settings.max_wait_ms


class HostSettings(Struct, frozen=True):
    """The host's settings. A session's own win over its channel's, and those over the global."""

    base: QueueSettings
    channels: Mapping[str, Override]

    def resolve(self, route: Route | None, session: Override) -> QueueSettings:
        channel = self._channel(route)
        if not (channel or session):
            return self.base
        return replace(self.base, **{**channel, **session})

    def sources(self, route: Route | None, session: Override) -> dict[str, str]:
        """The layer that each resolved setting comes from."""
        defaults, channel = asdict(QueueSettings()), self._channel(route)
        changed = {key for key, value in asdict(self.base).items() if value != defaults[key]}
        layers = {"session": session, "channel": channel, "global": changed, "default": defaults}
        return {key: next(name for name, keys in layers.items() if key in keys) for key in defaults}

    def _channel(self, route: Route | None) -> Override:
        if route is None or not route.channel:
            return {}
        return self.channels.get(route.channel, {})
