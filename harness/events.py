"""What happens in a session, the same on every runtime. `msgspec.json.encode` gives the JSON."""

from typing import Any, ClassVar, Literal, TypeAlias, get_args

from msgspec import Struct

from harness.queue.model import Fallback, Route, RunKind, State, Via
from harness.queue.work import BackgroundCommand, Subagent


class _Event(Struct, kw_only=True, tag_field="type"):
    session: str = ""
    seq: int | None = None
    """Rises across all sessions, and over restarts with a state directory. Deltas have none."""
    at: float | None = None
    """Unix time. Deltas have none."""
    run: str | None = None
    type: ClassVar[str]


class ReceiptChanged(_Event, tag="receipt", kw_only=True):
    """A message's receipt, whole, each time that it changes."""

    id: str
    state: State
    via: Via | None = None
    fallback: Fallback | None = None
    code: str | None = None
    reason: str | None = None
    reply: str | None = None
    in_history: bool = False
    redelivered: bool = False
    preview: str = ""
    """The first 1,000 characters of the message."""
    sender: str | None = None
    route: Route | None = None
    role: str | None = None
    output: Any = None
    """The reply as a value, once a message with an output schema is answered."""
    edited_by: str | None = None
    editor_role: str | None = None
    """These two say who last changed its text, if the host has named them."""
    work: Literal["review", "compact"] | None = None
    """What `/review` or `/compact` has queued. Its text is that command's argument."""


class DeliveryMade(_Event, tag="delivery", kw_only=True):
    """These messages are about to go to the runtime as one request."""

    id: str
    via: Via
    messages: tuple[str, ...]


class OutsideMessage(_Event, tag="message.outside", kw_only=True):
    """Someone has written to the agent in another client of its runtime. It has no receipt."""

    id: str
    """The runtime's own."""
    text: str


class RunStarted(_Event, tag="run.started", kw_only=True):
    kind: RunKind


class RunEnded(_Event, tag="run.ended", kw_only=True):
    status: Literal["completed", "interrupted", "failed"]
    reason: str | None = None
    finished_tools: tuple[str, ...] = ()
    changed_files: tuple[str, ...] = ()


class TextDelta(_Event, tag="text.delta", kw_only=True):
    """More of a message that ends as `reply`, `commentary` or `reply.superseded`."""

    text: str


class ReasoningDelta(_Event, tag="reasoning.delta", kw_only=True):
    text: str


class Answered(Struct, frozen=True):
    id: str
    sender: str | None = None
    route: Route | None = None


class Reply(_Event, tag="reply", kw_only=True):
    text: str
    messages: tuple[Answered, ...] = ()
    routes: tuple[Route, ...] = ()
    """The distinct routes of `messages`, oldest first."""


class ReplySuperseded(_Event, tag="reply.superseded", kw_only=True):
    """The text that was streaming was cut off, and will never be a reply."""

    text: str


class Commentary(_Event, tag="commentary", kw_only=True):
    """What the agent said on its way to a tool call. It answers nobody."""

    text: str


class ToolStarted(_Event, tag="tool.started", kw_only=True):
    call: str
    name: str
    detail: str = ""
    """The command, the paths or the arguments."""


ToolStatus: TypeAlias = Literal[
    "completed", "failed", "skipped", "declined", "cancelled", "left_running"
]


class ToolEnded(_Event, tag="tool.ended", kw_only=True):
    call: str
    name: str
    status: ToolStatus
    detail: str = ""
    output: str = ""
    """The first 4,000 characters."""
    changed_files: tuple[str, ...] = ()


class Question(Struct, frozen=True):
    id: str
    text: str
    options: tuple[str, ...] = ()
    secret: bool = False
    options_only: bool = False
    """Whether an answer must be one of the options, as in every form's field that has some."""
    required: bool = False
    """Whether it must be answered when the others are."""
    type: Literal["string", "boolean", "integer", "number", "array"] = "string"
    """What a form's field holds. Only an array takes several answers."""
    minimum: float | None = None
    maximum: float | None = None
    """These two bound a number's value, a string's length, or an array's count of answers."""
    format: str | None = None
    """Of a string. `email`, `uri`, `date` and `date-time` are checked."""


class ApprovalRequested(_Event, tag="approval.requested", kw_only=True):
    kind: Literal["command", "file_change", "permissions", "question", "elicitation"]
    summary: str
    detail: str = ""
    """The command, the diff or the permissions, whole."""
    questions: tuple[Question, ...] = ()
    """When there are any, settle the request with `answer` rather than `approve`."""
    request_id: str = ""
    sender: str | None = None
    """Who started the run."""
    route: Route | None = None
    timeout_s: float = 0
    role: str | None = None
    """The run's."""
    covers: tuple[str, ...] = ()
    """What it would allow, item by item, if it may be approved for the rest of the session."""

    @property
    def offers_session(self) -> bool:
        """Whether it may be approved for the rest of the session."""
        return bool(self.covers) and not self.questions


Outcome: TypeAlias = Literal["approved", "denied", "answered", "expired", "withdrawn", "skipped"]


class ApprovalResolved(_Event, tag="approval.resolved", kw_only=True):
    request_id: str
    outcome: Outcome
    by: str | None = None
    """Who decided, if a person did and the host has named them."""
    answers: dict[str, list[str]] = {}
    """By the id of each question that is not secret."""
    for_session: bool = False
    """The same role is not asked for the same thing again in this session."""
    reason: str | None = None
    """Why it was denied, in the words of whoever denied it."""


class Notice(_Event, tag="notice", kw_only=True):
    """Something that the people in the session should be told."""

    code: str
    text: str
    routes: tuple[Route, ...] = ()
    """Those of the messages that it concerns."""


class Attachment(_Event, tag="attachment", kw_only=True):
    """A file that the agent made for the chat. `Harness.attachment` gives its bytes."""

    id: str
    name: str
    media_type: str
    size: int
    routes: tuple[Route, ...] = ()


class ActivityChanged(_Event, tag="activity", kw_only=True):
    """All that goes on in the session beside its run, each time that it changes."""

    subagents: tuple[Subagent, ...] = ()
    background: tuple[BackgroundCommand, ...] = ()


class PlanStep(Struct, frozen=True):
    text: str
    status: str


class PlanUpdated(_Event, tag="plan", kw_only=True):
    steps: tuple[PlanStep, ...]
    explanation: str | None = None


class DiffUpdated(_Event, tag="diff", kw_only=True):
    diff: str


class Usage(_Event, tag="usage", kw_only=True):
    """The tokens of one model call."""

    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    model: str | None = None
    sender: str | None = None
    """Who started the run. The harness fills it in."""


Event: TypeAlias = (
    ReceiptChanged
    | DeliveryMade
    | OutsideMessage
    | RunStarted
    | RunEnded
    | TextDelta
    | ReasoningDelta
    | Reply
    | ReplySuperseded
    | Commentary
    | ToolStarted
    | ToolEnded
    | ApprovalRequested
    | ApprovalResolved
    | Notice
    | Attachment
    | ActivityChanged
    | PlanUpdated
    | DiffUpdated
    | Usage
)

# A plain attribute, since subscribers read it for every delta.
for _kind in get_args(Event):
    _kind.type = _kind.__struct_config__.tag
