"""What each kind of item says about the model and its tools."""

import msgspec

from harness.events import ToolEnded, ToolStarted, ToolStatus
from harness.runtimes.contract import SKIPPED
from protocol.messages import Item

_TOOL_NAMES = {
    "commandExecution": "shell",
    "fileChange": "edit",
    "mcpToolCall": "mcp",
    "dynamicToolCall": "tool",
    "collabAgentToolCall": "subagent",
    "webSearch": "web_search",
    "imageView": "view_image",
    "imageGeneration": "generate_image",
    "sleep": "sleep",
}


def is_tool(item: Item) -> bool:
    return item.type in _TOOL_NAMES


def is_scripted(item: Item) -> bool:
    """A tool that the model's script called, which can be long after the model wrote it."""
    return is_tool(item) and item.id.startswith("exec-")


def is_output(item: Item) -> bool:
    """Whether only the model can have produced it. A kind that we do not know proves nothing."""
    return is_tool(item) or item.type in ("agentMessage", "reasoning", "plan")


def tool_started(item: Item) -> ToolStarted:
    return ToolStarted(call=item.id, name=_name(item), detail=_detail(item))


def tool_ended(item: Item, *, skipped: bool = False, stopped: bool = False) -> ToolEnded:
    status: ToolStatus = "completed"
    output = item.aggregated_output or ""
    if skipped:
        status, output = "skipped", SKIPPED
    elif item.status == "declined":
        status = "declined"
    elif item.status == "failed" and stopped:
        status = "cancelled"
    elif item.status == "failed":
        status = "failed"
    return ToolEnded(
        call=item.id,
        name=_name(item),
        detail=_detail(item),
        status=status,
        output=output,
        changed_files=tuple(change.path for change in item.changes if status == "completed"),
    )


def _name(item: Item) -> str:
    return item.tool or _TOOL_NAMES[item.type]


def _detail(item: Item) -> str:
    if item.arguments is not None:
        return msgspec.json.encode(item.arguments).decode()
    return item.command or ", ".join(change.path for change in item.changes)
