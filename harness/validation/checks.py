"""The checks themselves, and the program that a worker process runs.

A worker reads a `Request` a line, and writes a `Fault` or `null` a line, until its input ends. It
limits its own CPU time and memory, so the limits hold even if its host is frozen or dead.

This file is run by its path and imports nothing of Midturn, since importing the package would take
most of a worker's time to start, and of its memory.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import msgspec

MAX_DEPTH = 100
"""The host decodes and encodes a schema and a valid answer again, and that recurses."""
MAX_MEMORY_MIB = 512
OUT_OF_TIME = -signal.SIGPROF
OUT_OF_MEMORY = 3
"""These two are a worker's exit codes."""

_MAX_DETAIL_CHARS = 300

Cause: TypeAlias = Literal["not_json", "mismatch", "bad_schema", "too_costly", "not_checked"]


class Request(msgspec.Struct):
    schema: str
    value: str | None
    """Both are JSON texts. With no value, the schema itself is checked."""
    cpu_s: float


class Fault(msgspec.Struct):
    cause: Cause
    detail: str
    """For a mismatch, it begins with the place in the value."""


def check(request: Request) -> Fault | None:
    try:
        if request.value is None:
            return check_schema(_decode(request.schema))
        return _check_value(msgspec.json.decode(request.schema), request.value)
    except MemoryError:
        raise
    except Exception as error:  # jsonschema lets many kinds through, such as `re.error`.
        return _fault("bad_schema", str(error))


def check_schema(schema: dict[str, Any]) -> Fault | None:
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        return _fault("bad_schema", error.message)
    except (TypeError, AttributeError, RecursionError):
        return Fault("bad_schema", "it is no JSON Schema")
    return None


def _check_value(schema: dict[str, Any], text: str) -> Fault | None:
    import jsonschema
    import referencing

    try:
        value = _decode(text)
    except msgspec.DecodeError as error:
        return _fault("not_json", str(error))
    # An empty registry keeps a remote `$ref` from being fetched.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    mismatch = jsonschema.exceptions.best_match(validator.iter_errors(value))
    if mismatch is None:
        return None
    return _fault("mismatch", f"{mismatch.json_path}: {mismatch.message}")


def _decode(text: str) -> Any:
    with suppress(RecursionError):
        value = msgspec.json.decode(text)
        if _depth(value) <= MAX_DEPTH:
            return value
    raise msgspec.DecodeError(f"it is nested more than {MAX_DEPTH} levels deep")


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return 1 + max(map(_depth, value), default=0)
    return 0


def _fault(cause: Cause, detail: str) -> Fault:
    if len(detail) > _MAX_DETAIL_CHARS:
        detail = detail[: _MAX_DETAIL_CHARS - 1] + "…"
    return Fault(cause, detail)


def _serve() -> None:
    import jsonschema  # noqa: F401  The time that this takes is no part of the first check.

    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_MIB << 20, MAX_MEMORY_MIB << 20))
    # The timer's signal ends the process. A handler would have to wait for a call into C to end.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        request = msgspec.json.decode(line, type=Request)
        signal.setitimer(signal.ITIMER_PROF, request.cpu_s)
        fault = check(request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(fault) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        _serve()
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
