"""The messages of the app-server protocol that Midturn reads, as types, and how they are decoded.

Unknown fields are ignored, and enumerations are plain strings, so that a newer Codex still decodes.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct, field

from protocol.errors import ProtocolViolation, RpcError

UNDECODABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""All that decoding a peer's bytes can raise."""

MAX_INPUT_CHARS = 1_048_576
"""What Codex takes in one `turn/start` or `turn/steer`, summed over its text parts."""


class _Wire(Struct, rename="camel"):
    pass


class TextInput(_Wire, tag="text", tag_field="type"):
    """A text in the input of a turn or a steer."""

    text: str


class ImageInput(_Wire, tag="image", tag_field="type"):
    """An image in the input of a turn or a steer."""

    url: str
    """A data URL. Codex refuses any other."""


class ServerInfo(_Wire):
    user_agent: str = ""
    codex_home: str | None = None

    @property
    def version(self) -> str:
        """Codex's version, which it reports as `client/VERSION (platform)`."""
        return self.user_agent.partition("/")[2].partition(" ")[0] or "unknown"


class ChangeKind(_Wire):
    type: str = "update"
    move_path: str | None = msgspec.field(default=None, name="move_path")


class FileChange(_Wire):
    path: str
    diff: str = ""
    """Of a file that is added or deleted, this is the bare content."""
    kind: ChangeKind | None = None


class Item(_Wire):
    """One entry of a thread. `type` says which of the other fields mean anything."""

    type: str = ""
    id: str = ""
    client_id: str | None = None
    text: str = ""
    phase: str | None = None
    status: str | None = None
    command: str = ""
    process_id: str | None = None
    aggregated_output: str | None = None
    exit_code: int | None = None
    changes: list[FileChange] = []
    tool: str = ""
    arguments: Any = None
    review: str = ""
    receiver_thread_ids: list[str] = []
    agent_thread_id: str | None = None
    kind: Any = None
    prompt: str | None = None
    query: str = ""
    action: Any = None
    path: str = ""
    duration_ms: int | None = None
    revised_prompt: str | None = None
    result: Any = None
    """An MCP tool's result, or a generated image in base64."""
    results: Any = None
    content_items: Any = None
    error: Any = None
    failure: Any = None


def parse_item(raw: dict[str, Any]) -> Item:
    """An item of a kind that we do not know may use our field names for other things."""
    try:
        return msgspec.convert(raw, Item)
    except msgspec.ValidationError:
        return Item(type=str(raw.get("type", "")), id=str(raw.get("id", "")))


class TurnError(_Wire):
    message: str = ""
    codex_error_info: Any = None
    additional_details: str | None = None


class Turn(_Wire):
    id: str
    status: str = "inProgress"
    error: TurnError | None = None
    items: list[dict[str, Any]] = []
    items_view: str = "full"
    """`notLoaded` if `items` was left empty, and `summary` if it holds only a few."""
    root_turn_id: str | None = None
    """Another turn's id if this one is only a part of that, as the prompt of a review is."""


class ThreadStatus(_Wire):
    type: str = "idle"


class Thread(_Wire):
    id: str
    status: ThreadStatus = field(default_factory=ThreadStatus)
    parent_thread_id: str | None = None
    turns: list[Turn] = []
    session_id: str | None = None
    """For a subagent, the thread at the root of its family."""
    agent_nickname: str | None = None
    preview: str = ""
    name: str | None = None
    model: str | None = None
    forked_from_id: str | None = None
    path: str | None = None
    """Of its rollout, on the server's machine."""


class ThreadEvent(_Wire):
    """What every notification about a thread has."""

    thread_id: str


class TurnStarted(ThreadEvent):
    turn: Turn


class TurnCompleted(ThreadEvent):
    turn: Turn


class StatusChanged(ThreadEvent):
    """`thread/status/changed`. A connection hears it even of a thread that it has not resumed."""

    status: ThreadStatus


class _ItemEvent(ThreadEvent):
    turn_id: str
    raw: dict[str, Any] = field(name="item")

    @property
    def item(self) -> Item:
        return parse_item(self.raw)


class ItemStarted(_ItemEvent):
    pass


class ItemCompleted(_ItemEvent):
    pass


class TextDelta(ThreadEvent, gc=False):
    turn_id: str
    item_id: str
    delta: str


class ReasoningDelta(ThreadEvent, gc=False):
    turn_id: str
    item_id: str
    delta: str


class PlanStep(_Wire):
    step: str
    status: str = ""


class PlanUpdated(ThreadEvent):
    turn_id: str
    plan: list[PlanStep]
    explanation: str | None = None


class DiffUpdated(ThreadEvent):
    turn_id: str
    diff: str


class Tokens(_Wire):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0


class TokenUsage(_Wire):
    last: Tokens
    total: Tokens


class UsageUpdated(ThreadEvent):
    turn_id: str
    token_usage: TokenUsage


class ErrorReported(ThreadEvent):
    turn_id: str
    error: TurnError
    will_retry: bool = False


class RequestResolved(ThreadEvent):
    request_id: int | str


class ThreadGoal(_Wire):
    objective: str
    status: str
    token_budget: int | None = None
    tokens_used: int = 0


class GoalUpdated(ThreadEvent):
    goal: ThreadGoal
    turn_id: str | None = None
    """`None` if a client made the change."""


class GoalCleared(ThreadEvent):
    pass


NOTIFICATIONS: dict[str, type[ThreadEvent]] = {
    "thread/status/changed": StatusChanged,
    "turn/started": TurnStarted,
    "turn/completed": TurnCompleted,
    "turn/plan/updated": PlanUpdated,
    "turn/diff/updated": DiffUpdated,
    "item/started": ItemStarted,
    "item/completed": ItemCompleted,
    "item/agentMessage/delta": TextDelta,
    "item/reasoning/summaryTextDelta": ReasoningDelta,
    "item/reasoning/textDelta": ReasoningDelta,
    "thread/tokenUsage/updated": UsageUpdated,
    "thread/goal/updated": GoalUpdated,
    "thread/goal/cleared": GoalCleared,
    "serverRequest/resolved": RequestResolved,
    "error": ErrorReported,
}
_DECODERS = {method: msgspec.json.Decoder(kind).decode for method, kind in NOTIFICATIONS.items()}


class Notification(Struct, gc=False):
    """A notification as it arrived. It is decoded only when someone asks."""

    method: str
    raw: msgspec.Raw

    @property
    def params(self) -> Any:
        """Everything that the server sent, as plain JSON values."""
        return msgspec.json.decode(self.raw)

    def typed(self) -> ThreadEvent | None:
        """The typed form, or `None` for a method that has none. Raises `ProtocolViolation`."""
        decode = _DECODERS.get(self.method)
        if decode is None:
            return None
        try:
            return decode(self.raw)
        except UNDECODABLE as error:
            raise ProtocolViolation(f"Codex sent a malformed {self.method}: {error}") from error


class ServerRequest(Struct):
    """A request from the server, such as an approval. Its ids are its own, counted from 0."""

    id: int | str
    method: str
    params: dict[str, Any]


_REFUSALS: dict[str, dict[str, Any]] = {
    "item/commandExecution/requestApproval": {"decision": "decline"},
    "item/fileChange/requestApproval": {"decision": "decline"},
    "item/permissions/requestApproval": {"permissions": {}},
    "item/tool/requestUserInput": {"answers": {}},
    "mcpServer/elicitation/request": {"action": "decline"},
    "item/tool/call": {
        "success": False,
        "contentItems": [{"type": "inputText", "text": "This tool is not available."}],
    },
    "applyPatchApproval": {"decision": "abort"},
    "execCommandApproval": {"decision": "abort"},
}


async def refuse(request: ServerRequest) -> dict[str, Any]:
    """Decline `request`, in the shape that its method expects. This is the default handler.

    Nothing is approved, and no turn is left hanging. An unknown method gets an error reply.
    """
    if request.method not in _REFUSALS:
        raise RpcError(-32601, f"this client does not handle {request.method}")
    return _REFUSALS[request.method]


_DELTA_START = b'{"method":"item/agentMessage/delta",'
"""This is how Codex begins a delta. One that is spelled otherwise is not joined."""


class _DeltaFrame(msgspec.Struct, gc=False):
    params: TextDelta
    id: None = None
    """With an id it would be a request, and so it fails to decode."""


_decode_delta = msgspec.json.Decoder(_DeltaFrame).decode
_ByThread: TypeAlias = dict[str, tuple[TextDelta, list[str]]]


def join_deltas(lines: Iterable[bytes]) -> Iterator[bytes | TextDelta]:
    """Join the text deltas of one read, so that a host which falls behind has less to do.

    All other lines are yielded as they are. Nothing is held back for a later read, and no delta
    overtakes a frame of another kind.
    """
    threads: _ByThread = {}
    for line in lines:
        delta = None
        if line.startswith(_DELTA_START):
            try:  # noqa: SIM105 (`suppress` would double the cost of a delta)
                delta = _decode_delta(line).params
            except UNDECODABLE:
                pass
        if delta is None:
            if threads:
                yield from _take_all(threads)
            yield line
            continue
        if delta.thread_id in threads:
            first, pieces = threads[delta.thread_id]
            if first.item_id == delta.item_id and first.turn_id == delta.turn_id:
                pieces.append(delta.delta)
                continue
            yield from _take_all(threads)
        threads[delta.thread_id] = delta, [delta.delta]
    yield from _take_all(threads)


def _take_all(threads: _ByThread) -> list[TextDelta]:
    joined = []
    for first, pieces in threads.values():
        first.delta = "".join(pieces)
        joined.append(first)
    threads.clear()
    return joined
