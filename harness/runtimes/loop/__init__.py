"""An agent loop in this process, its two HTTP models, and the protocol for a model of your own."""

from harness.runtimes.loop.chat import ChatModel
from harness.runtimes.loop.model import (
    AssistantMessage,
    Message,
    Model,
    ModelError,
    ModelRequest,
    ModelStream,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from harness.runtimes.loop.responses import ResponsesModel
from harness.runtimes.loop.runtime import LoopRuntime
from harness.runtimes.loop.tool_calls import ToolUse
from harness.runtimes.tools import ToolResult

__all__ = [
    "AssistantMessage",
    "ChatModel",
    "LoopRuntime",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "ModelStream",
    "ResponsesModel",
    "ToolCall",
    "ToolMessage",
    "ToolResult",
    "ToolUse",
    "UserMessage",
]
