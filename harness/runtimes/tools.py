"""A tool of the host's, which works on every runtime."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import anyio

from harness.errors import ConfigError
from harness.queue.output import validator_for
from harness.queue.text import encodable
from harness.runtimes.host_calls import HostCalls


class ToolResult(NamedTuple):
    text: str
    failed: bool = False


@dataclass(frozen=True)
class Tool:
    """`parameters` is a JSON Schema for the arguments that `run` gets."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], Awaitable[str]]
    _: KW_ONLY
    timeout_s: float = 600
    _validator: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigError(f"tool name {self.name!r}: use 1 to 64 letters, digits, _ or -")
        try:
            object.__setattr__(self, "_validator", validator_for(dict(self.parameters)))
        except ConfigError as error:
            raise ConfigError(f"tool {self.name}: bad parameters: {error}") from error


def check_arguments(tool: Tool, arguments: object) -> str | None:
    """What is wrong with the arguments, in words for the model, or `None`."""
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    if not isinstance(arguments, dict):
        return f"Invalid arguments for {tool.name}: expected a JSON object."
    try:
        error = best_match(tool._validator.iter_errors(arguments))
    except Unresolvable as broken:
        return f"The schema of {tool.name} is broken: {broken}"
    if error is None:
        return None
    return f"Invalid arguments for {tool.name} at {error.json_path}: {error.message}"


async def execute(tool: Tool, arguments: dict[str, Any], host_calls: HostCalls) -> ToolResult:
    """Run a tool. Its exceptions and its time limit become error results."""
    with anyio.move_on_after(tool.timeout_s):
        try:
            name = f"the tool {tool.name}"
            result = await host_calls.call(name, lambda: tool.run(arguments))
            return ToolResult(encodable(str(result)))
        except Exception as error:
            return ToolResult(encodable(f"{type(error).__name__}: {error}"), failed=True)
    return ToolResult(f"{tool.name} timed out after {tool.timeout_s:g} s.", failed=True)
