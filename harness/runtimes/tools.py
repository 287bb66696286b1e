"""A tool of the host's, which works on every runtime."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import anyio
import msgspec

from harness.errors import ConfigError
from harness.queue.text import encodable
from harness.runtimes.host_calls import HostCalls
from harness.validation.checks import check_schema
from harness.validation.validator import Validator


class ToolResult(NamedTuple):
    """The `text` that the model gets from a tool, and whether the call `failed`."""

    text: str
    failed: bool = False


@dataclass(frozen=True)
class Tool:
    """A function of the host's that the model can call.

    The model knows it by `name` and `description`. `parameters` is a JSON Schema for the arguments
    that `run` gets. `run` is async, or else runs in a worker thread. The model gets what it
    returns, as JSON unless that is a `str`, and what it raises as a failure. A call is cancelled
    after `timeout_s`.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], object]
    _: KW_ONLY
    timeout_s: float = 600

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigError(f"tool name {self.name!r}: use 1 to 64 letters, digits, _ or -")
        # The schema is the host's own, so unlike a model's arguments it needs no worker.
        fault = check_schema(dict(self.parameters))
        if fault:
            raise ConfigError(f"tool {self.name}: bad parameters: {fault.detail}")


async def check_arguments(tool: Tool, arguments: object, validator: Validator) -> str | None:
    """What is wrong with the arguments, in words for the model, or `None`."""
    if not isinstance(arguments, dict):
        return f"Invalid arguments for {tool.name}: expected a JSON object."
    try:
        value = msgspec.json.encode(arguments).decode()
    except RecursionError:
        return f"Invalid arguments for {tool.name}: they are nested too deeply."
    fault = await validator.check_value(msgspec.json.encode(dict(tool.parameters)).decode(), value)
    if fault is None:
        return None
    match fault.cause:
        case "mismatch":
            return f"Invalid arguments for {tool.name} at {fault.detail}"
        case "not_json":
            return f"Invalid arguments for {tool.name}: {fault.detail}"
        case "bad_schema":
            return f"The schema of {tool.name} is broken: {fault.detail}"
    return f"{tool.name} was not run, as its arguments could not be checked: {fault.detail}"


async def execute(tool: Tool, arguments: dict[str, Any], host_calls: HostCalls) -> ToolResult:
    """Run a tool. Its exceptions and its time limit become error results."""
    with anyio.move_on_after(tool.timeout_s):
        try:
            name = f"the tool {tool.name}"
            result = await host_calls.call_off_loop(name, tool.run, arguments)
            return ToolResult(encodable(_as_text(result)))
        except Exception as error:
            return ToolResult(encodable(f"{type(error).__name__}: {error}"), failed=True)
    return ToolResult(f"{tool.name} timed out after {tool.timeout_s:g} s.", failed=True)


def _as_text(result: object) -> str:
    """By now the tool has acted, and a failure would make the model call it again."""
    if isinstance(result, str):
        return result
    try:
        # Unlike msgspec's encoder, this one takes a lone surrogate, such as a file's name may hold.
        return json.dumps(msgspec.to_builtins(result, enc_hook=_as_builtin), ensure_ascii=False)
    except (TypeError, RecursionError):  # JSON has no form for a tuple as a key, or for a cycle.
        return str(result)


def _as_builtin(value: Any) -> object:
    """Convert a value whose type msgspec does not know."""
    if hasattr(value, "keys"):  # A mapping, or a row of sqlite3's.
        return dict(value)
    if hasattr(value, "model_dump"):  # A Pydantic model.
        return value.model_dump()
    if isinstance(value, Collection) and not isinstance(value, str):
        return list(value)
    return str(value)
