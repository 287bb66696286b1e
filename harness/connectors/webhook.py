"""Sends an outbox's posts to one URL, signed as Standard Webhooks specifies."""

import base64
import hmac
import logging
import ssl
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import anyio
import httpx
import msgspec

from harness import ConfigError, Harness, MidturnError, Post, Route
from harness.connectors.lifecycle import supervise
from protocol.backoff import Backoff, retry_after_s
from protocol.redaction import keep_from_agents
from protocol.tasks import background

_TIMEOUT_S = 30
"""Less than a lease, so that no post comes again while it is being sent."""
_LAST_POSTS_S = 3
_BACKOFF = Backoff(first_s=1, longest_s=300, jitter=0.2)
_MAY_PASS = (408, 425, 429)
_DURING_A_DEPLOY = (302, 303, 307, 401, 403, 404, 405, 421)
"""A maintenance page, a secret that is not loaded yet, or a proxy that has no such route yet."""
_DEPLOY_S = 600
_DEPLOY_BACKOFF = Backoff(first_s=1, longest_s=30, jitter=0.2)
_MIN_KEY_BYTES = 24
_FIELDS = ("key", "session", "route", "kind", "text", "event", "messages", "at")

log = logging.getLogger("midturn")


class _Streak(NamedTuple):
    first_at: float
    last_at: float


class _Refusals:
    """For how long each route has been getting answers like those during a deploy."""

    def __init__(self) -> None:
        self._streaks: OrderedDict[Hashable, _Streak] = OrderedDict()
        """By route, in the order of `last_at`."""

    def note(self, post: Post) -> float:
        """Returns the length of the route's streak in seconds."""
        now, route = anyio.current_time(), _route_of(post)
        while self._streaks and next(iter(self._streaks.values())).last_at < now - _DEPLOY_S:
            self._streaks.popitem(last=False)
        first_at = self._streaks.pop(route, _Streak(now, now)).first_at
        self._streaks[route] = _Streak(first_at, now)
        return now - first_at

    def end(self, post: Post) -> None:
        self._streaks.pop(_route_of(post), None)


def _route_of(post: Post) -> Hashable:
    """Equal for posts that the outbox keeps in order: see docs/reference/outbox.md."""
    route = msgspec.structs.replace(post.route or Route(), reply_to=None)
    if route.to is None:
        return route, post.session
    return route


class Webhook:
    """A `Connector` that sends the posts of the outbox `webhook:NAME` to `url`.

    `secret` is `whsec_` and then base64. To rotate it, give several with spaces between them: each
    request then has a signature for each. With `channel`, it gets only the posts whose route has
    that channel.
    """

    def __init__(self, name: str, url: str, secret: str, *, channel: str | None = None) -> None:
        self.name = f"webhook:{name}"
        self._url = _checked_url(self.name, url)
        self._keys = [_key_of(self.name, each) for each in secret.split() or [""]]
        keep_from_agents(*secret.split())
        self._channel = channel
        self._refusals = _Refusals()

    @asynccontextmanager
    async def open(self, agent: Harness) -> AsyncIterator[None]:
        """Send the posts of the open harness `agent`, for the length of the block.

        It does not try the URL first: posts wait for a receiver that is down.
        """
        async with agent.outbox(self.name, channel=self._channel):
            pass
        tls = httpx.create_ssl_context()
        async with background() as tasks:
            tasks.start_soon(supervise, self.name, partial(self._run, agent, tls))
            yield
            with anyio.move_on_after(_LAST_POSTS_S), suppress(MidturnError):
                while await self._has_backlog(agent):
                    await anyio.sleep(0.05)

    async def _has_backlog(self, agent: Harness) -> bool:
        backlogs = await agent.outboxes.backlogs()
        return any(each.waiting for each in backlogs if each.name == self.name)

    async def _run(self, agent: Harness, tls: ssl.SSLContext) -> None:
        async with (
            agent.duty(f"midturn.connector.{self.name}"),
            agent.outbox(self.name, channel=self._channel) as posts,
        ):
            await posts.carry(partial(self._deliver, tls), on_set_aside=None)

    async def _deliver(self, tls: ssl.SSLContext, post: Post) -> None:
        try:
            response = await _send(self._request(post), tls)
        except (httpx.TransportError, OSError) as error:
            await self._try_later(post, type(error).__name__, _BACKOFF.pause_s(post.tries))
            return
        status = response.status_code
        if response.is_success:
            self._refusals.end(post)
            await post.ack()
        elif status >= 500 or status in _MAY_PASS:
            pause_s = max(_BACKOFF.pause_s(post.tries), retry_after_s(response.headers) or 0)
            await self._try_later(post, f"HTTP {status}", pause_s)
        elif status in _DURING_A_DEPLOY and self._may_be_a_deploy(post):
            await self._try_later(post, f"HTTP {status}", _DEPLOY_BACKOFF.pause_s(post.tries))
        elif response.is_redirect:
            await post.give_up(f"the receiver answered {status}, and no redirect is followed")
        else:
            await post.give_up(f"the receiver answered {status}")

    def _may_be_a_deploy(self, post: Post) -> bool:
        """Whether the post or its route's refusals are younger than `_DEPLOY_S`.

        A post that has waited through an outage still outlasts the deploy that ends it. Posts that
        have waited behind a refused one get a single try, so their waits do not add up.
        """
        refused_for_s = self._refusals.note(post)
        return min(refused_for_s, time.time() - post.at) < _DEPLOY_S

    async def _try_later(self, post: Post, why: str, pause_s: float) -> None:
        log.warning("%s: %s; the post %s comes again in %.0f s", self.name, why, post.key, pause_s)
        await post.retry(pause_s)

    def _request(self, post: Post) -> httpx.Request:
        data = {field: getattr(post, field) for field in _FIELDS}
        made_at = datetime.fromtimestamp(post.at, UTC)
        body = msgspec.json.encode({"type": post.kind, "timestamp": made_at, "data": data})
        now = int(time.time())
        signed = f"{post.key}.{now}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
        headers = {
            "content-type": "application/json",
            "user-agent": "midturn",
            "webhook-id": post.key,
            "webhook-timestamp": str(now),
            "webhook-signature": " ".join(f"v1,{digest.decode()}" for digest in digests),
        }
        return httpx.Request("POST", self._url, headers=headers, content=body)


async def _send(request: httpx.Request, tls: ssl.SSLContext) -> httpx.Response:
    """A bare transport follows no redirect, keeps no cookie, and logs no URL.

    Each request has its own, because a shared pool goes through all its connections for each one.
    """
    with anyio.fail_after(_TIMEOUT_S):
        async with httpx.AsyncHTTPTransport(verify=tls) as transport:
            response = await transport.handle_async_request(request)
            # The body is not read: it could be endless, and the status says all.
            await response.aclose()
            return response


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
        f"{name}: each secret must be whsec_ and then at least {_MIN_KEY_BYTES} random bytes in "
        "base64, as from `openssl rand -base64 32`; put spaces, not commas, between several"
    )
