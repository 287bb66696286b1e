"""One request to a homeserver, and what its errors mean.

matrix-nio builds and sends the requests. The answers are read as JSON, since nio's own picture of
the rooms is empty after a restart, and it logs the events that it cannot parse.
"""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import ClientError, ClientResponse, ClientSession, TCPConnector
from nio import AsyncClient

from harness.connectors.lifecycle import proxy_for
from harness.connectors.platform import (
    PlatformError,
    RateLimited,
    Refused,
    RoomGone,
    Scope,
    Unavailable,
)
from harness.connectors.untrusted_json import Shape, decode, decode_batch

NO_TOKEN = ""
"""For nio's `Api`, which would put the token in the URL. It goes in a header."""
_TIMEOUT_S = 120
ENCRYPTED = (
    "This room is encrypted, so I cannot read it and will post nothing more here. "
    "Please invite me to a room without encryption."
)


class BadToken(Unavailable):
    """The product refuses the bot's token."""


class Client:
    """Makes requests to `homeserver` with `token`, and raises only `PlatformError`."""

    def __init__(self, homeserver: str, token: str) -> None:
        self._nio = AsyncClient(homeserver)
        self._token = token

    async def close(self) -> None:
        await self._nio.close()

    async def call(self, request: Sequence[Any], media_type: str = "application/json") -> Any:
        """`request` is a method, a path and perhaps a body, as `nio.Api` gives them."""
        async with self.open(request, media_type) as response:
            return await _read(response, dict[str, Any])

    async def fetch(self, request: Sequence[Any], shape: type[Shape]) -> Shape:
        """For an answer that holds what other people wrote. `shape` names what is used of it."""
        async with self.open(request) as response:
            return await _read(response, shape)

    @asynccontextmanager
    async def open(
        self, request: Sequence[Any], media_type: str = "application/json"
    ) -> AsyncIterator[ClientResponse]:
        """Send `request`, and give its successful response before the body is read."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": media_type}
        method, path, *body = request
        path = re.sub(r"(?<=[?&])access_token=\w*&?", "", path)
        if self._nio.client_session is None:
            # The outbox bounds the calls. A full pool would let hung rooms hold up all others.
            self._nio.client_session = ClientSession(
                connector=TCPConnector(limit=0), proxy=proxy_for(self._nio.homeserver)
            )
        sending = self._nio.send(method, path, *body, headers=headers, timeout=_TIMEOUT_S)
        try:
            async with await sending as sent:
                if sent.status != 200:
                    raise _error(sent, decode(await sent.read(), dict[str, Any]) or {})
                yield sent
        except (ClientError, TimeoutError) as error:
            raise Unavailable(f"the homeserver is out of reach: {type(error).__name__}") from error


async def _read(response: ClientResponse, shape: type[Shape]) -> Shape:
    answer = await decode_batch(await response.read(), shape)
    if answer is None:
        raise Unavailable("the answer is not a homeserver's")
    return answer


def _error(response: ClientResponse, body: dict[str, Any]) -> PlatformError:
    status, code = response.status, str(body.get("errcode", ""))[:60]
    text = f"{status} {code}".strip()
    if status == 429:
        # Events share one allowance. Media have their own.
        scope = Scope.ACCOUNT
        if "/media/" in response.url.path:
            scope = Scope.METHOD
        return RateLimited(_retry_after_s(response, body), scope)
    if status == 401:
        return BadToken(f"the homeserver refuses the token ({text})")
    if code == "M_FORBIDDEN" and "/rooms/" in response.url.path:
        return RoomGone(text)
    # With no code of Matrix's, it is a proxy that speaks, for a homeserver that may be back soon.
    if status == 413 or (400 <= status < 500 and code not in ("", "M_UNRECOGNIZED")):
        return Refused(text)
    return Unavailable(f"the homeserver answered {text}")


def _retry_after_s(response: ClientResponse, body: dict[str, Any]) -> float:
    if isinstance(body.get("retry_after_ms"), int):
        return float(body["retry_after_ms"] / 1000)
    header = response.headers.get("Retry-After", "")
    if header.isdecimal():
        return int(header)
    return 5
