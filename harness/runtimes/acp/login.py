"""Authenticates to an ACP agent when it asks for that, with credentials that it has already.

A method is never guessed from among several: one may open a browser, or replace the user's stored
login with an API key.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from harness.runtimes.acp.messages import AUTH_REQUIRED, Initialized
from protocol.connection import Connection
from protocol.errors import AgentError, RequestTimeout, RpcError


class LoginFailed(RpcError):
    """The agent has refused a request for want of a login, and did nothing with it."""

    def __init__(self, refusal: RpcError, advice: str) -> None:
        # These first words make the run end as blocked, which pauses the queue.
        reason = refusal.message
        if "authentication required" not in reason.lower():
            reason = f"Authentication required: {reason}"
        super().__init__(AUTH_REQUIRED, f"{reason.rstrip('.')}. {advice}")


class Login:
    """Sends the requests that may need a login. `method` is the user's choice, if there is one."""

    def __init__(self, connection: Connection, agent: Initialized, method: str | None) -> None:
        self._connection = connection
        # A method of the type `terminal` is a program for a person to run.
        self._offered = [each.id for each in agent.auth_methods or () if each.type != "terminal"]
        if method is not None and method not in self._offered:
            offered = ", ".join(self._offered) or "none"
            raise AgentError(f"the agent has no auth_method {method!r}; it offers {offered}")
        default = agent.extra("defaultAuthMethodId")
        if method is None and default in self._offered:
            method = default
        if method is None and len(self._offered) == 1:
            method = self._offered[0]
        self._method = method

    async def request(
        self,
        method: str,
        params: Any,
        *,
        timeout_s: float | None = None,
        may_repeat: Callable[[], bool] = lambda: True,
        on_result: Callable[[], object] | None = None,
    ) -> msgspec.Raw:
        """Send a request. If it needs a login, authenticate and send it once more.

        `may_repeat` says whether that is still safe. Raises `LoginFailed` if no login helps.
        """
        has_authenticated = False
        while True:
            try:
                return await self._connection.request(
                    method, params, timeout_s=timeout_s, on_result=on_result
                )
            except RpcError as error:
                if error.code != AUTH_REQUIRED or not self._offered or not may_repeat():
                    raise
                if has_authenticated:
                    raise LoginFailed(error, "Log in with the agent's own program") from error
                await self._authenticate(error)
                has_authenticated = True
                if not may_repeat():
                    raise

    async def _authenticate(self, refusal: RpcError) -> None:
        if self._method is None:
            choices = ", ".join(self._offered)
            advice = f"Log in with the agent's own program, or set auth_method to one of {choices}"
            raise LoginFailed(refusal, advice)
        try:
            await self._connection.request("authenticate", {"methodId": self._method})
        except (RpcError, RequestTimeout) as error:
            raise LoginFailed(refusal, f"The method {self._method} failed: {error}") from error
