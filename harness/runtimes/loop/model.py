"""What the loop needs of a model: one method, and the messages that go in and out of it."""

from collections.abc import Collection
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from harness.errors import MidturnError
from harness.queue.model import Part
from harness.runtimes.tools import Tool


class ToolCall(Struct, frozen=True):
    """The model's request to run the tool `name`."""

    id: str
    """The loop replaces one that is empty, or that the conversation has used before."""
    name: str
    arguments: str
    """JSON text, as the model wrote it."""


class UserMessage(Struct, frozen=True, omit_defaults=True, tag="user"):
    """What one delivery, or the loop itself, says to the model."""

    parts: tuple[Part, ...]
    """One for each chat message, with its `text` and its `images` as data URLs."""
    delivery: str | None = None
    """`None` when the loop wrote the message itself."""


class AssistantMessage(Struct, frozen=True, omit_defaults=True, tag="assistant"):
    """The model's answer. With `calls`, its `text` is commentary, and else it is the reply."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_short: str | None = None
    """Why the model stopped early, if it did. The calls of such a message are not run."""
    state: dict[str, Any] = {}
    """JSON that the model wants back in later requests, such as encrypted reasoning."""


class ToolMessage(Struct, frozen=True, omit_defaults=True, tag="tool"):
    """The result of one tool call. `failed` says that `text` describes an error."""

    call: str
    """The id of the call that this answers."""
    text: str
    failed: bool = False


Message: TypeAlias = UserMessage | AssistantMessage | ToolMessage


class ModelRequest(Struct, frozen=True, kw_only=True):
    """All that one model call is given."""

    messages: tuple[Message, ...]
    """Each call is followed by its one result, in the order of the calls."""
    tools: tuple[Tool, ...] = ()
    instructions: str = ""
    conversation: str = ""
    """A random name that stays the same until `/new`: a key for prompt caches."""
    model: str | None = None
    """In place of the model's own name. Set only if it has `"model"` in an attribute `takes`."""
    effort: str | None = None
    """How hard to reason. Set only if it has `"effort"` in `takes`."""
    output_schema: dict[str, Any] | None = None
    """The JSON Schema that the answer must fit. The harness validates it."""


class ModelStream(Protocol):
    """Where a model reports while it works. Using it is optional."""

    def text(self, delta: str) -> None:
        """Show `delta`, the next piece of the answer."""

    def reasoning(self, delta: str) -> None:
        """Show `delta`, the next piece of the model's reasoning."""

    def commentary(self, text: str) -> None:
        """Mark `text`, which has been streamed, as an aside that is no part of the answer."""

    def usage(self, *, input_tokens: int, output_tokens: int, cached_input_tokens: int = 0) -> None:
        """Report the call's tokens. `cached_input_tokens` are a part of `input_tokens`."""


class Model(Protocol):
    """What the loop calls. It may also have the attributes that `ModelAbilities` lists.

    A model that is an async context manager is entered for as long as the harness is open.
    """

    async def respond(self, request: ModelRequest, stream: ModelStream) -> AssistantMessage:
        """Answer `request`, and report progress to `stream`. Raises `ModelError`.

        All sessions call this at once, and a call is cancelled when its run is stopped.
        """


class ModelAbilities(Struct, frozen=True):
    """The optional attributes of a model."""

    name: str | None = None
    """The model that answers unless a request names another."""
    takes: Collection[str] = ()
    """Which of `ModelRequest.model` and `ModelRequest.effort` it obeys."""
    provider_name: str = "unknown"
    """The API that it calls, as OpenTelemetry's `gen_ai.provider.name` spells it."""


FailureKind: TypeAlias = Literal["failed", "blocked", "rejected", "overflow"]


class ModelError(MidturnError):
    """A model call failed. The message is shown to the people in the session.

    `kind` is `blocked` for a usage limit or a bad key, `rejected` when the provider will not take
    something in the messages, and `overflow` when they do not fit its context.
    """

    def __init__(self, message: str, kind: FailureKind = "failed") -> None:
        super().__init__(message)
        self.kind = kind
