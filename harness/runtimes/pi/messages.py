"""The parts of Pi's records that are read, and their passage through a JSON-RPC connection."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct, field

from protocol.messages import UNDECODABLE
from protocol.transports.base import TransportWrapper

DIALOGS = ("confirm", "select", "input", "editor")


class Record(Struct, rename="camel"):
    pass


class Block(Record):
    type: str = ""
    text: str = ""
    thinking: str = ""


class Tokens(Record):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


class Message(Record):
    role: str = ""
    content: str | list[Block] = ""
    stop_reason: str = ""
    error_message: str | None = None
    model: str | None = None
    usage: Tokens | None = None

    @property
    def blocks(self) -> list[Block]:
        if isinstance(self.content, str):
            return [Block("text", self.content)]
        return self.content

    @property
    def text(self) -> str:
        return "\n\n".join(block.text for block in self.blocks if block.text)

    @property
    def calls_tools(self) -> bool:
        return any(block.type == "toolCall" for block in self.blocks)

    @property
    def is_output(self) -> bool:
        """A call that failed or was aborted leaves an assistant's message too, an empty one."""
        said = any(block.text or block.thinking for block in self.blocks)
        return self.role == "assistant" and (said or self.calls_tools)


class Delta(Record):
    type: str = ""
    delta: str = ""


class Event(Record):
    type: str
    message: Message | str | None = None
    """Text in an extension's notice."""
    delta: Delta = field(default_factory=Delta, name="assistantMessageEvent")
    tool_call_id: str = ""
    tool_name: str = ""
    args: Any = None
    result: Any = None
    is_error: bool = False
    error_message: str | None = None
    aborted: bool = False


class Model(Record):
    provider: str
    id: str
    input: list[str] = []


class State(Record):
    model: Model | None = None
    thinking_level: str = "off"
    session_file: str | None = None


class Entry(Record):
    message: Message | None = None


class Entries(Record):
    entries: list[Entry]


class Accepted(Record):
    disposition: str


class ForkMessage(Record):
    entry_id: str
    text: str = ""


class ForkMessages(Record):
    messages: list[ForkMessage] = []


class Switched(Record):
    cancelled: bool = False


class _Envelope(Struct):
    type: str
    id: Any = None
    method: str = ""
    success: bool = False
    data: msgspec.Raw = msgspec.Raw(b"null")
    error: Any = None
    abridged: int = 0
    """The transport's mark on a line that was too large. The connection must see it."""


class AsJsonRpc(TransportWrapper):
    """Commands become requests, events notifications, and dialogs requests from the server."""

    async def send(self, frame: bytes) -> None:
        given = msgspec.json.decode(frame)
        if "method" in given:
            record = {"type": given["method"], **given["params"]}
        else:
            record = {"type": "extension_ui_response", **given.get("result", {"cancelled": True})}
        await self._inner.send(msgspec.json.encode({"id": str(given["id"]), **record}))

    async def receive(self) -> Sequence[bytes]:
        return [_as_frame(line) for line in await self._inner.receive()]


def _as_frame(line: bytes) -> bytes:
    try:
        record = msgspec.json.decode(line, type=_Envelope)
    except UNDECODABLE:
        return line  # The connection skips it, and says so.
    frame: dict[str, Any] = {"method": record.type, "params": msgspec.Raw(line)}
    if record.type == "extension_ui_request" and record.method in DIALOGS:
        frame |= {"id": record.id, "method": record.method}
    elif record.type == "response" and str(record.id).isdecimal():
        frame = {"id": int(record.id), "result": record.data}
        if not record.success:
            frame["error"] = {"message": str(record.error)}
    if record.abridged:
        frame["abridged"] = record.abridged
    return msgspec.json.encode(frame)
