"""`Gateway`: a harness as an ASGI app."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import anyio
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harness.agent import Harness
from harness.errors import ConfigError, HarnessClosed, StoreError
from harness.gateway import api
from harness.gateway.metrics import Metrics
from harness.gateway.openapi import describe
from harness.gateway.pages import console_page
from harness.gateway.responses import Refusal, as_error, as_json, unauthorized
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import Operation, find, raw_path
from harness.gateway.shapes import Health
from harness.gateway.streams import Slots
from harness.gateway.tokens import (
    IDLE_CHECK_S,
    NamedTokens,
    SharedTokens,
    TokenHash,
    TokenSource,
    name_in,
)
from protocol.redaction import keep_from_agents
from protocol.tasks import background

MAX_STREAMS = 512

log = logging.getLogger("midturn")


class Gateway(anyio.AsyncContextManagerMixin):
    """Serves `agent` to whoever has `token`.

    Run on its own, it opens the harness and itself with the server's lifespan. A mounted app gets
    no lifespan, so its host does that: `async with agent, gateway`. `max_streams` limits event
    streams and waits for an outcome together. `token_dir` is the folder of the further tokens
    that `midturn token` manages. It is made if need be, and hidden from sandboxed runs. With
    several hosts and no `token_dir`, they are read from the store.
    """

    def __init__(
        self,
        agent: Harness,
        *,
        token: str | TokenHash,
        max_streams: int = MAX_STREAMS,
        token_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if max_streams < 1:
            raise ConfigError(f"max_streams must be above 0, not {max_streams}")
        if not isinstance(token, TokenHash):
            keep_from_agents(token)
            token = TokenHash.of(token or "")
        slots = Slots(max_streams)
        self._agent = agent
        self._token = token
        self._token_is_shared = False
        self._named_tokens: TokenSource | None = None
        if token_dir is not None:
            folder = Path(token_dir).expanduser().resolve()
            with suppress(OSError):  # The agent cannot make what its host cannot.
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            agent.hide(folder)
            self._named_tokens = NamedTokens(folder)
        self._metrics = Metrics(agent, slots)
        self._open = False
        self._router = Router(lifespan=self._lifespan)
        get = partial(Operation, "GET")
        self._operations = [
            *api.operations(agent, slots),
            get("/healthz", self._health, {200: Health}, [503], Need.NO_TOKEN),
            get("/readyz", self._readiness, {200: Health}, [503], Need.NO_TOKEN),
            get("/metrics", self._get_metrics, {200: "text/plain"}, needs=Need.READ_ALL),
            get("/openapi.json", self._get_openapi, {200: "application/json"}, needs=Need.READ),
        ]
        self._public = {op.path for op in self._operations if op.needs is Need.NO_TOKEN}

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with background() as tasks:
            await tasks.start(self._metrics.follow)
            if self._agent.load().host and not isinstance(self._named_tokens, NamedTokens):
                self._named_tokens = SharedTokens(self._agent.notes)
                tasks.start_soon(self._named_tokens.keep_current)
                self._token_is_shared = await self._named_tokens.stored_own() == self._token
                if self._token_is_shared:
                    tasks.start_soon(self._follow_own_token, self._named_tokens)
            self._open = True
            try:
                yield self
            finally:
                self._open = False

    async def _follow_own_token(self, tokens: SharedTokens) -> None:
        """Another host may replace it, with `--new-token`."""
        while True:
            await anyio.sleep(IDLE_CHECK_S)
            with suppress(StoreError):
                self._token = await tokens.stored_own() or self._token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        authorization = Request(scope).headers.get("authorization", "")
        if isinstance(self._named_tokens, SharedTokens) and name_in(authorization):
            try:
                await self._named_tokens.refresh()
            except StoreError as error:
                log.warning("tokens cannot be checked: %s", error)
                refusal = Refusal("store_failed", "tokens cannot be checked just now; try again")
                await as_error(refusal)(scope, receive, send)
                return
        caller = self._rights_of(authorization)
        if caller and (caller.name or self._token_is_shared):
            revocable = Revocable(
                lambda: self._rights_of(authorization) == caller, scope, receive, send
            )
            receive, send = revocable.receive, revocable.send
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            answer = await self._answer(Request(scope, receive), caller)
            await answer(scope, receive, sending)
        except Exception as error:
            if started:
                raise
            await as_error(error)(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, app: object) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if not self._open:
                await stack.enter_async_context(self._agent)
                await stack.enter_async_context(self)
            yield

    def _rights_of(self, authorization: str) -> Rights | None:
        if self._token.admits(authorization):
            return Rights()
        if self._named_tokens is None:
            return None
        try:
            return self._named_tokens.rights_of(authorization)
        except StoreError as error:
            log.error("a token is refused: %s", error)
            return None

    async def _answer(self, request: Request, caller: Rights | None) -> ASGIApp:
        path = raw_path(request.scope)
        if request.method in ("GET", "HEAD"):
            page = console_page(path)
            if page:
                return page
        if caller is None and path not in self._public:
            raise unauthorized()
        if not self._open:
            raise HarnessClosed("the gateway is not open: use `async with agent, gateway`")
        operation, keys = find(self._operations, request.method, path)
        arguments = await operation.arguments(request, keys, caller or Rights(read_only=True))
        return await operation.handler(request, **arguments)

    async def _health(self, request: Request) -> Response:
        """Whether the server works. It fails only when a restart is the remedy."""
        if self._metrics.failure:
            raise Refusal("store_failed", "the store has failed; the server's log says why")
        return as_json(Health("ok"))

    async def _readiness(self, request: Request) -> Response:
        """Whether new messages are accepted."""
        healthy = await self._health(request)
        load = self._agent.load()
        if load.accepting:
            return healthy
        if load.host:
            why = "this host is draining or has lost the database; its log says which"
            raise Refusal("shutdown", why)
        raise Refusal("shutdown", "the server is draining, and takes no new work")

    async def _get_metrics(self, request: Request) -> Response:
        """Prometheus metrics."""
        await self._metrics.read_backlogs()
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"content-type": media_type})

    async def _get_openapi(self, request: Request) -> Response:
        """This document."""
        servers = [{"url": request.scope.get("root_path") or "/"}]
        return as_json(self._document | {"servers": servers})

    @cached_property
    def _document(self) -> dict[str, Any]:
        return describe(self._operations)


class _Answer(Enum):
    NOT_BEGUN = auto()
    BEGUN = auto()
    OVER = auto()


class Revocable:
    """Wraps a request's `receive` and `send`, and ends the request once its token is revoked.

    `is_valid` is asked before anything passes in either direction. To the handler, a revocation
    looks as if the client had left.
    """

    def __init__(
        self, is_valid: Callable[[], bool], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._is_valid = is_valid
        self._scope = scope
        self._receive = receive
        self._send = send
        self._answer = _Answer.NOT_BEGUN

    async def receive(self) -> Message:
        async def watch() -> None:
            while self._is_valid():
                await anyio.sleep(IDLE_CHECK_S)
            tasks.cancel_scope.cancel()

        async with background() as tasks:
            tasks.start_soon(watch)
            message = await self._receive()
            if self._is_valid():
                return message
        await self._end()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if not self._is_valid():
            await self._end()
        if self._answer is _Answer.OVER:
            return
        self._answer = _Answer.BEGUN
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._answer = _Answer.OVER
        await self._send(message)

    async def _end(self) -> None:
        answer, self._answer = self._answer, _Answer.OVER
        if answer is _Answer.NOT_BEGUN:
            await as_error(unauthorized())(self._scope, self._receive, self._send)
        elif answer is _Answer.BEGUN:
            await self._send({"type": "http.response.body"})
