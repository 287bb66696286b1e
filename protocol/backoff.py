"""How long to pause before trying something again."""

import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

_MAX_DOUBLINGS = 64
"""Far past any longest pause, and far short of the 1,024 at which a float overflows."""


class Backoff(Struct, frozen=True):
    """Pauses that double from `first_s` up to `longest_s`."""

    first_s: float
    longest_s: float
    jitter: float = 0
    """The largest share of a pause that chance takes off, so that clients fall out of step."""

    def pause_s(self, doublings: int) -> float:
        pause_s = min(self.first_s * 2.0 ** min(doublings, _MAX_DOUBLINGS), self.longest_s)
        if self.jitter:
            pause_s *= random.uniform(1 - self.jitter, 1)
        return pause_s


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """How long a response's `headers` ask us to wait, or `None` if they do not say."""
    from email.utils import parsedate_to_datetime  # Slow to import, and Codex has no use for it.

    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            wait_s = float(headers[name]) / per_second
            if 0 <= wait_s < math.inf:
                return wait_s
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
