"""How the frames of many processes stand in one connection of a cassette.

Each session is a thread, as on Codex. So a replay takes sessions in any order, and holds each
one's messages to theirs, from one of its processes to the next. What passes outside the agent's
protocol gets frames too: a process's start and end, a call of a host tool, and a look for a file.
"""

from typing import Any

from harness.runtimes.child.calls import HostTools
from harness.runtimes.child.link import Launch
from harness.runtimes.tools import ToolResult
from protocol.cassettes.frames import Frame

THREAD_START = "thread/start"
TOOL_CALL = "item/tool/call"
HAS_FILE = "file/exists"
LEFT_OUT = "clear_queue"
"""Pi gets this before each `abort`, and how many of those a stop takes is chance."""


def in_thread(frame: Frame, thread: str) -> Frame:
    """Without its MCP servers, which name this machine. The process's start lists the tools."""
    if "method" not in frame:
        return frame
    params = frame.get("params")
    if not isinstance(params, dict):
        params = {}
    kept = {name: value for name, value in params.items() if name != "mcpServers"}
    return frame | {"params": kept | {"threadId": thread}}


def setup_of(launch: Launch, tools: HostTools) -> dict[str, Any]:
    """Under the names that Codex has for the same, so that the same levels of matching apply."""
    setup = launch.setup
    return {
        "cwd": launch.cwd,
        "model": setup.model,
        "effort": setup.effort,
        "developerInstructions": setup.instructions,
        "dynamicTools": [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in tools.by_name.values()
        ],
    }


def tool_reply(request_id: int | str, result: ToolResult) -> Frame:
    content = [{"type": "inputText", "text": result.text}]
    return {"id": request_id, "result": {"success": not result.failed, "contentItems": content}}
