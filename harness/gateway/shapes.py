"""The JSON that goes in and out.

No request type is recursive, so decoding stops at the first level of nesting that does not belong.
The one arbitrary value, a schema, is left as it came.
"""

import sys
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field

from harness.events import ReceiptChanged
from harness.intake.limits import MAX_FILES, MAX_IMAGES, MAX_NAME_CHARS
from harness.queue.model import Priority, Route
from harness.queue.settings import Drop, Mode
from harness.sessions.publishing import MAX_TITLE_CHARS
from harness.sessions.status import Status
from harness.store.records import MAX_HISTORY_PAGE, HistoryItem, TokenCount

MAX_WAIT_S = 3600
MAX_SENT_QUOTES = 1000
"""Of one request. The harness keeps the newest that fit."""

Key = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
DataUrl = Annotated[str, Meta(description="A base64 data URL. Never a path or an address.")]
Seq = Annotated[int, Meta(ge=0)]
JsonSchema = Annotated[Raw, Meta(extra_json_schema={"type": ["object", "null"]})]


class Input(Struct, forbid_unknown_fields=True):
    """Nothing is expected."""


class NewFile(Input):
    """`data` is the file's bytes in base64. `name` is only shown, and never opened."""

    name: Name
    data: bytes


class NewQuote(Input):
    """Text that a message points at, who wrote it, and how it relates to the message."""

    text: str
    sender: str | None = None
    sender_name: str | None = None
    source: str | None = None


class NewMessage(Input):
    """Needs text, an image, a file or context. A repeated `message_id` gives the first receipt."""

    text: str = ""
    sender: Name | None = None
    route: Route | None = None
    message_id: Key | None = None
    images: Annotated[tuple[DataUrl, ...], Meta(max_length=MAX_IMAGES)] | None = None
    mode: Mode | None = None
    commands: bool = True
    lane: Key | None = None
    priority: Priority | None = None
    role: Key | None = None
    files: Annotated[tuple[NewFile, ...], Meta(max_length=MAX_FILES)] | None = None
    output_schema: JsonSchema = field(default_factory=lambda: Raw(b"null"))
    context: Annotated[tuple[NewQuote, ...], Meta(max_length=MAX_SENT_QUOTES)] | None = None
    sender_name: str | None = None


class NewReview(Input):
    """Without instructions, the uncommitted changes are reviewed."""

    instructions: str = ""
    sender: Name | None = None
    route: Route | None = None
    message_id: Key | None = None
    role: Key | None = None


class NewCompaction(Input):
    """A compaction of the session's history."""

    message_id: Key | None = None
    role: Key | None = None
    sender: Name | None = None


class NewResult(Input):
    """A finished subagent's result. The times are Unix times, and order the results."""

    text: str
    run_id: Annotated[str, Meta(min_length=1, max_length=500)] | None = None
    ended_at: float | None = None
    created_at: float | None = None
    metadata: Annotated[dict[str, str | int | float | bool | None], Meta(max_length=100)] = {}
    route: Route | None = None
    role: Key | None = None
    sender: Name | None = None


class Actor(Input):
    """Who acts on a message. With `role`, only what that role may do is done."""

    by: Key | None = None
    role: Key | None = None


class Edit(Input):
    """The message's new text, and who has written it."""

    text: str
    by: Key | None = None
    role: Key | None = None


class Decision(Input):
    """`answers` goes with `answer`, and maps the ids of the request's questions to answers.

    `for_session` goes with `approve`, and `reason` with `deny`.
    """

    decision: Literal["approve", "deny", "answer"]
    answers: dict[str, str | list[str]] | None = None
    by: Key | None = None
    role: Key | None = None
    for_session: bool = False
    reason: str = ""


class Choices(Input):
    """What is left out stays, and null takes a choice back."""

    profile: Key | UnsetType | None = UNSET
    model: Key | UnsetType | None = UNSET
    effort: Key | UnsetType | None = UNSET


class Fork(Input):
    """The copy has all finished runs, or only those before the run of the message `before`."""

    new_session: Key
    before: Key | None = None


class Thread(Input):
    """The runtime's id of a conversation."""

    thread: Key


class Drain(Input):
    """Without `timeout_s`, the wait is the server's `drain_s`."""

    timeout_s: Annotated[float, Meta(ge=0, le=MAX_WAIT_S)] | None = None


class Wait(Input):
    wait_s: Annotated[
        float, Meta(ge=0, le=MAX_WAIT_S, description="Wait up to this long for the outcome.")
    ] = 0
    stream: Annotated[
        bool, Meta(description="Answer with the message's events instead, up to its outcome.")
    ] = False


class Stop(Struct):
    background: Annotated[
        bool, Meta(description="Also end the commands that earlier runs left running.")
    ] = False
    role: Annotated[Key | None, Meta(description="Spare what this role may not end.")] = None


class StopBody(Struct):
    """`role` is also taken here, as on the other routes: to overlook it would stop as the host."""

    role: Key | None = None


class Undo(Input):
    """With `role`, only a run that this role may steer is taken back."""

    role: Key | None = None


class Sync(Input):
    """With `role`, it is refused unless that role may write."""

    role: Key | None = None


class Publish(Input):
    """`by` is credited if nobody is known to have asked for the changes."""

    title: Annotated[str, Meta(min_length=1, max_length=MAX_TITLE_CHARS)]
    by: Key | None = None
    role: Key | None = None


class Resume(Input):
    after: Annotated[
        Seq | None,
        Meta(description="The `seq` to resume from, or 0 for all that is kept. The header wins."),
    ] = None
    store_id: Annotated[
        Name | None,
        Meta(description="The `Midturn-Store-Id` header of the stream that the `seq` is from."),
    ] = None


class Page(Input):
    after: Annotated[Name, Meta(description="The `next` of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class HistoryPage(Input):
    after: Annotated[
        int, Meta(ge=0, le=sys.maxsize, description="The last `seq` of the page before.")
    ] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_HISTORY_PAGE)] = 100


class AsRole(Input):
    role: Key | None = None


class Part(Input):
    start: Annotated[int, Meta(ge=0, le=sys.maxsize, description="Bytes to skip.")] = 0
    size: Annotated[int, Meta(ge=1, le=sys.maxsize, description="Bytes at most.")] | None = None


class History(Struct):
    """One page. An empty one is the end."""

    items: list[HistoryItem]


class TokenCounts(Struct):
    usage: list[TokenCount]


class Diff(Struct):
    """`patch` is in git's format, and empty if nothing has changed."""

    patch: str


class Cleared(Struct):
    """How many messages were rejected."""

    cleared: int


class SessionSummary(Struct):
    """`state` is as in the status. `waiting` counts messages, and `approvals` open requests."""

    session: str
    state: str
    waiting: int
    approvals: int


class Sessions(Struct):
    """One page of sessions, sorted by key. `next` is null on the last."""

    sessions: list[SessionSummary]
    next: str | None


class Settings(Struct):
    """The session's queue settings."""

    mode: Mode
    debounce_ms: float
    max_wait_ms: float | None
    cap: int
    drop: Drop


class SessionStatus(Status, frozen=True):
    """What a session is doing, and what waits in it."""

    # `QueueSettings` also takes loose spellings, which no schema should promise.
    settings: Settings  # type: ignore[assignment]


class Health(Struct):
    status: Literal["ok"]


class Problem(Struct, omit_defaults=True):
    """`code` is for programs, and `message` for people."""

    code: str
    message: str
    receipt: ReceiptChanged | None = None
    resume_after: int | None = None


class Error(Struct):
    """The body of every answer with a status of 400 or more."""

    error: Problem
