"""How long to pause before trying something again."""

import random
from dataclasses import dataclass

_MAX_DOUBLINGS = 64
"""Far past any longest pause, and far short of the 1,024 at which a float overflows."""


@dataclass(frozen=True)
class Backoff:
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
