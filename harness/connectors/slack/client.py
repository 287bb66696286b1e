"""Slack's Web API, and what its errors mean."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from aiohttp import ClientError, ClientResponse, ClientSession
from msgspec import Raw, Struct
from slack_sdk.errors import SlackApiError, SlackClientError
from slack_sdk.web.async_client import AsyncWebClient
from slack_sdk.web.async_slack_response import AsyncSlackResponse

from harness.connectors.platform import (
    PlatformError,
    RateLimited,
    Refused,
    RoomGone,
    Scope,
    Unavailable,
)
from harness.connectors.slack.events import Event
from harness.connectors.untrusted_json import decode, decode_batch

SILENT = logging.Logger("slack", logging.CRITICAL)
"""For the SDK, which would log the socket's secret address."""

_BAD_TOKEN = {
    "account_inactive",
    "invalid_auth",
    "missing_scope",
    "not_allowed_token_type",
    "not_authed",
    "token_expired",
    "token_revoked",
}
_PASSING = {
    "accesslimited",
    "fatal_error",
    "internal_error",
    "org_login_required",
    "request_timeout",
    "service_unavailable",
    "team_added_to_org",
}
_ROOM_GONE = {"channel_not_found", "is_archived", "not_in_channel"}
_RATE_LIMITED = {"ratelimited", "rate_limited"}
_READ_S = 30

log = logging.getLogger("midturn")


class BadToken(Unavailable):
    """The product refuses the bot's token."""


class _History(Struct):
    ok: bool
    messages: list[Raw]
    response_metadata: dict[str, Any] = {}


class Response(ClientResponse):
    """Decodes a page of history one message at a time."""

    async def json(self, *arguments: Any, **options: Any) -> Any:
        """The SDK would build a whole page of history at once, with all that strangers wrote."""
        page = None
        if self.url.name in ("conversations.history", "conversations.replies") and self.ok:
            page = await decode_batch(await self.read(), _History)
        if page is None:
            return await super().json(*arguments, **options)
        messages = []
        for raw in page.messages:
            await anyio.lowlevel.checkpoint()
            if message := decode(raw, Event):
                messages.append(message)
            else:
                log.warning("slack: skipped a message in a history, which has an unknown shape")
        return {"ok": page.ok, "messages": messages, "response_metadata": page.response_metadata}


def web_client(token: str, api: str, session: ClientSession) -> AsyncWebClient:
    """Make the SDK's client, with its own retries and logging turned off."""
    return AsyncWebClient(token, api, session=session, logger=SILENT, retry_handlers=[])


@contextmanager
def translate_errors(limited: Scope = Scope.METHOD) -> Iterator[None]:
    """Slack limits each method by itself, and `chat.postMessage` in each channel."""
    try:
        yield
    except SlackApiError as error:
        raise _error(error.response, limited) from None
    except (SlackClientError, ClientError, TimeoutError) as error:
        raise Unavailable(f"Slack is out of reach: {type(error).__name__}") from None


async def call_past_rate_limits(
    method: Callable[..., Awaitable[AsyncSlackResponse]], **arguments: Any
) -> Any:
    """Call `method`, and wait out any rate limit. It is for calls that nobody else retries."""
    while True:
        try:
            with translate_errors(), anyio.fail_after(_READ_S):
                return await method(**arguments)
        except RateLimited as limit:
            await anyio.sleep(limit.after_s)


def _error(response: object, limited: Scope) -> PlatformError:
    if not isinstance(response, AsyncSlackResponse):
        return Unavailable("the answer is not Slack's")
    code = ""
    if isinstance(response.data, dict):
        code = str(response.data.get("error", ""))[:60]
    if response.status_code == 429 or code in _RATE_LIMITED:
        after_s = response.headers.get("Retry-After", "")
        if not after_s.isdecimal():
            after_s = 30
        return RateLimited(int(after_s), limited)
    if code in _BAD_TOKEN:
        return BadToken(f"Slack refuses the token ({code})")
    if code in _ROOM_GONE:
        return RoomGone(code)
    if code in _PASSING or not code or response.status_code >= 500:
        return Unavailable(f"Slack answered {code or response.status_code}")
    return Refused(code)
