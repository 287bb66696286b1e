"""The parts of ACP's messages that are read. Whatever else they hold is passed over."""

from typing import Any

from msgspec import Struct, field

from protocol.errors import RpcError

VERSION = 1
AUTH_REQUIRED = -32000
NOT_FOUND = -32002


class Message(Struct, rename="camel"):
    meta: dict[str, Any] | None = field(default=None, name="_meta")

    def extra(self, *path: str) -> Any:
        """What an extension has put under `_meta`, or `None`."""
        return dig(self.meta, *path)


class AuthMethod(Message):
    id: str = ""
    type: str | None = None


class Initialized(Message, kw_only=True):
    protocol_version: int
    agent_capabilities: dict[str, Any] | None = None
    agent_info: dict[str, Any] | None = None
    auth_methods: list[AuthMethod] | None = None

    @property
    def can_load(self) -> bool:
        return dig(self.agent_capabilities, "loadSession") is True

    def has_session_method(self, name: str) -> bool:
        """Whether the agent has an optional method, such as `resume` for `session/resume`."""
        return dig(self.agent_capabilities, "sessionCapabilities", name) not in (None, False)


class Session(Message, kw_only=True):
    session_id: str


class Listed(Message, kw_only=True):
    sessions: list[Session]
    next_cursor: str | None = None


class Tokens(Message):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_read_tokens: int | None = None
    cached_write_tokens: int | None = None


class Stopped(Message, kw_only=True):
    stop_reason: str
    usage: Tokens | None = None


class Steered(Message, kw_only=True):
    outcome: str


class Location(Message):
    path: str = ""


class PlanEntry(Message):
    content: str = ""
    status: str = "pending"


class Command(Message):
    name: str = ""


class Update(Message):
    """Every kind of session update. A permission request describes its tool call the same way."""

    session_update: str = ""
    message_id: str | None = None
    content: dict[str, Any] | list[dict[str, Any]] | None = None
    """One block for a chunk, and a list for a tool call."""
    tool_call_id: str = ""
    name: str | None = None
    title: str | None = None
    description: str | None = None
    kind: str | None = None
    status: str | None = None
    raw_input: Any = None
    raw_output: Any = None
    locations: list[Location] | None = None
    entries: list[PlanEntry] | None = None
    available_commands: list[Command] | None = None

    @property
    def text(self) -> str:
        return text_at(self.content, "text")

    @property
    def blocks(self) -> list[dict[str, Any]]:
        if isinstance(self.content, list):
            return self.content
        return []

    @property
    def is_output(self) -> bool:
        """Whether the model made it. `codex-acp` shows an MCP server's failure as a tool call."""
        if self.session_update == "tool_call":
            return not self.tool_call_id.startswith("mcp_startup.")
        return self.session_update in ("agent_message_chunk", "agent_thought_chunk", "plan")


class Updated(Message, kw_only=True):
    session_id: str
    update: Update


class Option(Message, kw_only=True):
    option_id: str
    kind: str


class PermissionRequest(Message, kw_only=True):
    tool_call: Update
    options: list[Option]


def dig(value: object, *path: str) -> Any:
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def text_at(value: object, *path: str) -> str:
    found = dig(value, *path)
    if isinstance(found, str):
        return found
    return ""


def read_error(code: int, message: str, data: Any) -> RpcError:
    """The message is often no more than "Internal error"."""
    detail = text_at(data, "message") or text_at(data, "details") or text_at(data)
    if detail and detail not in message:
        message = f"{message}: {detail}"
    return RpcError(code, message, data)
