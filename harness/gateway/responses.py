"""Turns values and exceptions into HTTP responses."""

import logging
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from harness.errors import (
    ConfigError,
    EventsMissed,
    HarnessClosed,
    NotAllowed,
    StoreError,
    UnknownRequest,
)
from harness.events import ReceiptChanged
from harness.gateway.shapes import Error, Problem
from harness.queue.text import clip, encodable

log = logging.getLogger("midturn")

_STATUS = {
    "bad_request": 400,
    "unauthorized": 401,
    "not_allowed": 403,
    "revoked": 403,
    "not_found": 404,
    "unknown_request": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "not_waiting": 409,
    "id_conflict": 409,
    "lease_lost": 409,
    "unknown_profile": 409,
    "events_missed": 410,
    "too_large": 413,
    "queue_full": 429,
    "over_budget": 429,
    "too_many_streams": 429,
    "internal": 500,
    "overloaded": 503,
    "shutdown": 503,
    "store_failed": 503,
}
_STATUS_OF_BAD_INPUT = 422
_CODES = {
    ConfigError: "invalid",
    NotAllowed: "not_allowed",
    UnknownRequest: "unknown_request",
    HarnessClosed: "shutdown",
    StoreError: "store_failed",
}
PRIVACY_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Refusal(Exception):
    """Ends a request with an error. The code decides the status."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        receipt: ReceiptChanged | None = None,
        resume_after: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.problem = Problem(code, encodable(clip(message, 500)), receipt, resume_after)
        self.headers = dict(headers or {})


def unauthorized() -> Refusal:
    """Refuse a request that has no valid token."""
    text = "the token is missing, wrong or revoked; send the header `Authorization: Bearer TOKEN`"
    return Refusal("unauthorized", text, headers={"www-authenticate": "Bearer"})


def as_json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Respond with `value` as JSON, which no cache may keep."""
    body = msgspec.json.encode(value) + b"\n"
    return Response(body, status, {**PRIVACY_HEADERS, **(headers or {})}, "application/json")


def as_error(error: Exception) -> Response:
    """Respond with the status and the code for `error`. An unexpected one is logged."""
    refusal = _refusal(error)
    status = _STATUS.get(refusal.problem.code, _STATUS_OF_BAD_INPUT)
    headers = {}
    # These two are that message's recorded outcome: the same request would only get it again.
    if status in (429, 503) and refusal.problem.code not in ("queue_full", "over_budget"):
        headers["retry-after"] = "1"
    return as_json(Error(refusal.problem), status, headers | refusal.headers)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EventsMissed):
        return Refusal("events_missed", str(error), resume_after=error.resume_after)
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return Refusal(code, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal("internal", "the request failed; the server's log says why")
