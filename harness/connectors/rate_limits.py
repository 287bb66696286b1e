"""Every call to a platform passes here, for its deadline and its rate limits."""

from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias, TypeVar

import anyio

from harness.connectors.platform import PlatformError, RateLimited, Scope, Unavailable

Method: TypeAlias = Literal["send", "edit", "upload", "download", "react", "typing"]
Result = TypeVar("Result")

_DEADLINES_S = {"send": 30, "upload": 120, "download": 60}
_DEADLINE_S = 10
_LONGEST_LIMIT_S = 86_400
SPARE_S = 30
"""How long after a limit ends its allowance is left to posts alone."""


class RateLimiter:
    """Remembers the limits that a platform has reported, and makes no call against them."""

    def __init__(self) -> None:
        self._limited_until: dict[tuple[Method | None, str | None], float] = {}

    def wait_s(self, method: Method, room: str, *, spare_s: float = 0) -> float:
        """How long until no limit holds this call up, and `spare_s` more have passed."""
        keys: list[tuple[Method | None, str | None]] = [(method, room), (method, None)]
        if method != "download":
            keys += [(None, room), (None, None)]
        now, wait_s = anyio.current_time(), 0.0
        for key in keys:
            if key in self._limited_until:
                wait_s = max(wait_s, self._limited_until[key] + spare_s - now)
        return wait_s

    async def call(
        self, method: Method, room: str, request: Callable[[], Awaitable[Result]]
    ) -> Result:
        """Make `request`, which is a `method` in `room`, within that method's deadline.

        Raises only `PlatformError`. Under a known limit it raises at once, with no call.
        """
        wait_s = self.wait_s(method, room)
        if wait_s:
            raise RateLimited(wait_s, Scope.METHOD_IN_ROOM)
        try:
            with anyio.fail_after(_DEADLINES_S.get(method, _DEADLINE_S)):
                return await request()
        except RateLimited as limit:
            self._record(limit, method, room)
            raise
        except PlatformError:
            raise
        except Exception as error:
            # An SDK's error message may hold a URL with the token in it.
            raise Unavailable(f"{method} raised {type(error).__name__}") from error

    def _record(self, limit: RateLimited, method: Method, room: str) -> None:
        keys: dict[Scope, tuple[Method | None, str | None]] = {
            Scope.METHOD_IN_ROOM: (method, room),
            Scope.METHOD: (method, None),
            Scope.ROOM: (None, room),
            Scope.ACCOUNT: (None, None),
        }
        now, key = anyio.current_time(), keys[limit.scope]
        live = {each: end for each, end in self._limited_until.items() if end + SPARE_S > now}
        until = now + min(max(0.1, limit.after_s), _LONGEST_LIMIT_S)
        self._limited_until = live | {key: max(until, live.get(key, until))}
