"""When a usage limit ends.

The error has no field for it. Codex passes the provider's headers on in
`account/rateLimits/updated`, just before the error, and words the time of the response's body into
the error's text, to the minute and on its own clock.
"""

import re
from datetime import datetime, timedelta

from msgspec import Struct

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TIME = re.compile(
    r"[Tt]ry again at (?:(?P<month>\w{3}) (?P<day>\d\d?)\w\w, (?P<year>\d{4}) )?"
    r"(?P<hour>\d\d?):(?P<minute>\d\d) (?P<half>[AP]M)"
)


class _Window(Struct, rename="camel"):
    used_percent: float = 0
    resets_at: float | None = None


class _Windows(Struct):
    primary: _Window | None = None
    secondary: _Window | None = None


class RateLimits(Struct, rename="camel"):
    rate_limits: _Windows


def reset_of_windows(limits: RateLimits, now: float) -> float | None:
    """The time by which every window that is used up has begun afresh."""
    windows = filter(None, (limits.rate_limits.primary, limits.rate_limits.secondary))
    resets = [window.resets_at for window in windows if window.used_percent >= 100]
    return max((reset for reset in resets if reset and reset > now), default=None)


def reset_in_text(message: str, now: float) -> float | None:
    """For a Codex in our time zone: the end of the minute that it names, unless that is past."""
    found = _TIME.search(message)
    if found is None:
        return None
    hour = int(found["hour"]) % 12
    if found["half"] == "PM":
        hour += 12
    try:
        day = datetime.fromtimestamp(now)
        if found["month"]:
            # Not `strptime`, whose names of months follow the host's locale.
            day = datetime(int(found["year"]), _MONTHS.index(found["month"]) + 1, int(found["day"]))
        named = day.replace(hour=hour, minute=int(found["minute"]), second=0, microsecond=0)
        reset = (named + timedelta(minutes=1)).timestamp()
    except (ValueError, OverflowError):
        return None
    if reset <= now:
        return None
    return reset
