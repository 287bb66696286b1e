"""Sends an outbox's posts to one URL, signed as Standard Webhooks specifies."""

import base64
import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

import anyio
import httpx
import msgspec

from harness import ConfigError, Harness, MidturnError, Post
from harness.connectors.calls import log
from harness.connectors.supervising import supervise
from protocol.backoff import Backoff, retry_after_s
from protocol.tasks import background

_TIMEOUT_S = 30
"""Less than a lease, so that no post comes again while it is being sent."""
_LAST_POSTS_S = 3
_BACKOFF = Backoff(first_s=1, longest_s=300, jitter=0.2)
_MAY_PASS = (408, 425, 429)
_MIN_KEY_BYTES = 24
_FIELDS = ("key", "session", "route", "kind", "text", "event", "messages", "at")


class Webhook:
    """A `Connector` on the outbox `webhook:NAME`. `secret` is `whsec_` and then base64."""

    def __init__(self, name: str, url: str, secret: str, *, channel: str | None = None) -> None:
        self.name = f"webhook:{name}"
        self._url = _checked_url(self.name, url)
        self._key = _key_of(self.name, secret)
        self._channel = channel

    @asynccontextmanager
    async def open(self, agent: Harness) -> AsyncIterator[None]:
        """It does not try the URL: posts wait for a receiver that is down."""
        async with agent.outbox(self.name, channel=self._channel):
            pass
        # A bare transport follows no redirect, keeps no cookie, and logs no URL.
        transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None))
        async with transport, background() as tasks:
            tasks.start_soon(supervise, self.name, partial(self._run, agent, transport))
            yield
            with anyio.move_on_after(_LAST_POSTS_S), suppress(MidturnError):
                while await self._has_backlog(agent):
                    await anyio.sleep(0.05)

    async def _has_backlog(self, agent: Harness) -> bool:
        backlogs = await agent.outboxes.backlogs()
        return any(each.waiting for each in backlogs if each.name == self.name)

    async def _run(self, agent: Harness, transport: httpx.AsyncHTTPTransport) -> None:
        async with (
            agent.duty(f"midturn.connector.{self.name}"),
            agent.outbox(self.name, channel=self._channel) as posts,
            background() as tasks,
        ):
            async for post in posts:
                tasks.start_soon(self._deliver, transport, post)

    async def _deliver(self, transport: httpx.AsyncHTTPTransport, post: Post) -> None:
        try:
            with anyio.fail_after(_TIMEOUT_S):
                response = await transport.handle_async_request(self._request(post))
        except (httpx.TransportError, OSError) as error:
            await self._try_later(post, type(error).__name__, 0)
            return
        # The body is not read: it could be endless, and the status says all.
        await response.aclose()
        status = response.status_code
        if response.is_success:
            await post.ack()
        elif status >= 500 or status in _MAY_PASS:
            await self._try_later(post, f"HTTP {status}", retry_after_s(response.headers) or 0)
        elif response.is_redirect:
            await post.give_up(f"the receiver answered {status}, and no redirect is followed")
        else:
            await post.give_up(f"the receiver answered {status}")

    async def _try_later(self, post: Post, why: str, at_least_s: float) -> None:
        pause_s = max(_BACKOFF.pause_s(post.tries), at_least_s)
        log.warning("%s: %s; the post %s comes again in %.0f s", self.name, why, post.key, pause_s)
        await post.retry(pause_s)

    def _request(self, post: Post) -> httpx.Request:
        data = {field: getattr(post, field) for field in _FIELDS}
        made_at = datetime.fromtimestamp(post.at, UTC)
        body = msgspec.json.encode({"type": post.kind, "timestamp": made_at, "data": data})
        now = int(time.time())
        signature = hmac.digest(self._key, f"{post.key}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "user-agent": "midturn",
            "webhook-id": post.key,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        return httpx.Request("POST", self._url, headers=headers, content=body)


def _checked_url(name: str, text: str) -> httpx.URL:
    """No error quotes it, since a URL can be a secret."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        has_address = url.host and (url.port is None or 0 < url.port < 65536)
        if url.scheme in ("http", "https") and has_address and not url.userinfo:
            return url
    raise ConfigError(f"{name}: url must be an http or https URL, with no user name or password")


def _key_of(name: str, secret: str) -> bytes:
    with suppress(ValueError):
        encoded = secret.removeprefix("whsec_")
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(key) >= _MIN_KEY_BYTES:
            return key
    raise ConfigError(
        f"{name}: the secret must be whsec_ and then at least {_MIN_KEY_BYTES} random bytes in "
        "base64, as from `openssl rand -base64 32`"
    )
