"""Makes a `Message` of the arguments of a call. Raises `ConfigError` for a wrong one."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from harness.errors import ConfigError, check_type
from harness.intake.limits import check_key
from harness.queue import prompt
from harness.queue.message import Kind, Message, Result
from harness.queue.model import Priority, Route
from harness.queue.settings import choose
from harness.queue.text import encodable
from harness.sessions.lanes import MAIN, default_priority, lane_within
from harness.sessions.run import current_run
from harness.validation.validator import MAX_SCHEMA_CHARS

_MAX_TIME = 1e300


def make_message(
    kind: Kind,
    session: str,
    text: str,
    *,
    sender: str | None = None,
    route: Route | None = None,
    message_id: str | None = None,
    lane: str | None = None,
    priority: Priority | str | None = None,
    result: Result | None = None,
    role: str | None = None,
    output_schema: Mapping[str, Any] | None = None,
) -> Message:
    check_key("session", session)
    if message_id is not None:
        check_key("message_id", message_id)
    check_type("text", text, str, "a str")
    if route is not None:
        check_type("route", route, Route, "a Route")
    if lane is not None:
        check_key("lane", lane)
    check_type("role", role, str | None, "a role's name")
    parent = current_run.get()
    if parent and role is None and not parent.over.is_set():
        role = parent.origin.role  # What a run's tool asks for is that run's doing.
    if parent and not parent.over.is_set() and parent.session != session:
        lane = lane_within(parent.origin.lane, lane)
    lane = lane or MAIN
    if priority is None:
        rank = default_priority(lane)
    else:
        rank = choose(Priority, priority)
    message = Message(
        message_id or "", text, session, sender, route, (), lane, rank, kind, result, role
    )
    if output_schema is None:
        return message
    return msgspec.structs.replace(message, output_schema=_as_json(output_schema))


def _as_json(schema: Mapping[str, Any]) -> str:
    """Whether it is a valid schema is checked later, since that can take long."""
    check_type("output_schema", schema, Mapping, "a JSON Schema, as a mapping")
    try:
        encoded = msgspec.json.encode(dict(schema)).decode()
        if len(encoded) > MAX_SCHEMA_CHARS:
            raise ConfigError(f"it is longer than {MAX_SCHEMA_CHARS:,} characters")
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"bad output_schema: {error}") from error
    return encoded


def make_result(
    session: str,
    text: str,
    run_id: str,
    ended_at: float | None,
    created_at: float | None,
    metadata: Mapping[str, object] | None,
    route: Route | None,
    role: str | None,
) -> Message:
    check_type("text", text, str, "a str")
    check_type("metadata", metadata, Mapping | None, "a mapping")
    check_key("run_id", run_id)
    ended_at = _unix_time("ended_at", ended_at, time.time())
    created_at = _unix_time("created_at", created_at, ended_at)
    fields = {encodable(str(key)): encodable(str(value)) for key, value in (metadata or {}).items()}
    result = Result(ended_at, created_at, run_id, prompt.metadata_line(fields))
    text = encodable(prompt.clip_result(text))
    return make_message(
        Kind.RESULT,
        session,
        text,
        route=route,
        message_id=f"result:{run_id}",
        result=result,
        role=role,
    )


def _unix_time(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    check_type(name, value, int | float, "a Unix time")
    if not abs(value) < _MAX_TIME:
        raise ConfigError("ended_at and created_at must be finite numbers")
    return float(value)
