"""Finds a request's operation, and reads its input.

Paths are matched before they are percent-decoded, which Starlette's router cannot do. That is what
lets a session key or a message id hold any character.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote, unquote, unquote_to_bytes

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp, Scope

from harness.gateway.bodies import read_body
from harness.gateway.responses import Refusal
from harness.gateway.rights import Need, Rights
from harness.gateway.shapes import Input

SESSION = "/v1/sessions/{session}"
MESSAGE = SESSION + "/messages/{message_id}"

Handler: TypeAlias = Callable[..., Awaitable[ASGIApp]]
_Shape = TypeVar("_Shape")


@dataclass
class Operation:
    """One route. Its handler's parameters `body` and `query` say what it reads.

    A parameter `caller` gets the token's `Rights`.
    """

    method: str
    path: str
    handler: Handler
    answers: Mapping[int, Any] = field(default_factory=dict)
    """For each status of success: a type, a media type, or `None` for no content."""
    errors: Sequence[int] = ()
    needs: Need = Need.FULL

    @property
    def body(self) -> type[Input] | None:
        return self.handler.__annotations__.get("body")

    @property
    def query(self) -> type[Input] | None:
        return self.handler.__annotations__.get("query")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        path = self.path.replace(".", r"\.").replace("{session}", "(?P<session>.+)")
        return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", path))

    async def arguments(
        self, request: Request, keys: Mapping[str, str], caller: Rights
    ) -> dict[str, Any]:
        """Raises `NotAllowed` before any of the body is read."""
        caller.require(self.needs)
        try:
            found: dict[str, Any] = {k: unquote_to_bytes(v).decode() for k, v in keys.items()}
        except UnicodeError:
            raise Refusal("bad_request", "the path is not percent-encoded UTF-8") from None
        if "session" in found:
            caller.require_session(found["session"])
        if "caller" in self.handler.__annotations__:
            found["caller"] = caller
        if self.query:
            found["query"] = parse(dict(request.query_params), self.query, "the query")
        if self.body:
            found["body"] = await read_body(request, self.body)
        return found


def raw_path(scope: Scope) -> str:
    """The path as it was sent, without the prefix under which the app is mounted."""
    path = quote(scope.get("raw_path") or quote(scope["path"]), safe="/%")
    prefix = scope.get("root_path", "").rstrip("/")
    segments, depth = path.split("/"), prefix.count("/") + 1
    if unquote("/".join(segments[:depth])) != prefix:
        return path
    return "/".join(["", *segments[depth:]])


def find(
    operations: Sequence[Operation], method: str, path: str
) -> tuple[Operation, dict[str, str]]:
    """Where bare slashes allow two readings of a path, the shorter session key wins."""
    found = []
    for op in operations:
        match = op.pattern.fullmatch(path)
        if match:
            found.append((op, match.groupdict()))
    if not found:
        raise Refusal("not_found", f"there is no {path:.100}; /openapi.json lists the routes")
    shortest = min(len(keys.get("session", "")) for _, keys in found)
    allowed = {op.method: (op, k) for op, k in found if len(k.get("session", "")) == shortest}
    if "GET" in allowed:
        allowed["HEAD"] = allowed["GET"]
    if method not in allowed:
        methods = ", ".join(allowed)
        raise Refusal("method_not_allowed", f"use {methods} here", headers={"allow": methods})
    return allowed[method]


def parse(value: object, shape: type[_Shape], what: str) -> _Shape:
    """Read values that arrive as text."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal("invalid", f"{what} is wrong: {error}") from None
