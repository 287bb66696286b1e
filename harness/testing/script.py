"""What a scripted model is told to do, and what it was asked."""

import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import anyio

WAIT_S = 60.0
"""How long a test waits for the model to reach a gate or get a prompt."""

# Codex adds user messages of its own. They are not what a person wrote.
_INJECTED = (
    "<environment_context>",
    "<turn_aborted>",
    "# AGENTS.md",
    "<user_instructions>",
    "<codex_internal_context",
    "<subagent_notification>",
)


class Gate:
    """Holds a response where it stands in the script, until any thread releases it."""

    def __init__(self) -> None:
        self._reached: Future[None] = Future()
        self._released: Future[None] = Future()

    async def reached(self) -> None:
        """Wait until a response is held here. Raises `TimeoutError` after a minute."""
        with anyio.fail_after(WAIT_S):
            await _wait_for(self._reached)

    def wait(self) -> None:
        """As `reached`, for a test that is not async."""
        self._reached.result(WAIT_S)

    def release(self) -> None:
        """Let the held response go on, and any that reaches the gate later."""
        with suppress(InvalidStateError):
            self._released.set_result(None)

    async def _hold(self) -> None:
        with suppress(InvalidStateError):
            self._reached.set_result(None)
        await _wait_for(self._released)


async def _wait_for(future: Future[None]) -> None:
    done, loop, thread = anyio.Event(), anyio.lowlevel.current_token(), threading.get_ident()

    def wake(_: object) -> None:
        if threading.get_ident() == thread:
            done.set()
        else:
            with suppress(anyio.RunFinishedError):
                loop.try_run_sync_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()


@dataclass(frozen=True)
class Say:
    """Stream `text` as an assistant message, with a pause of `word_delay_s` after each word.

    A plain string in a script means the same.
    """

    text: str
    phase: str | None = None
    """`commentary`, `final_answer`, or none, as most providers send."""
    gate: Gate | None = None
    """Holds the message after its first word."""
    word_delay_s: float = 0


@dataclass(frozen=True)
class Call:
    """Call the tool `name`. A string as `arguments` is sent as it is, valid JSON or not."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    freeform: bool = False
    """For a tool that takes plain text, as `apply_patch` and `exec` do with OpenAI's models."""
    namespace: str | None = None
    """The group that the tool is offered in, such as `goals`. `Prompt.call` looks it up."""


def shell(command: str, **arguments: Any) -> Call:
    """Have Codex's shell tool run `command`. `arguments` are further arguments of that tool."""
    return Call("exec_command", {"cmd": command, "login": False, **arguments})


@dataclass(frozen=True)
class Fail:
    """Answer with the HTTP error `status` or, once output has begun, with `response.failed`.

    The error has this `message` and `code`. `Fail(429, code="usage_limit_reached")` is a usage
    limit, and `Fail(401)` a failed login.
    """

    status: int = 500
    message: str = "scripted failure"
    code: str = "server_error"
    resets_at: int | None = None
    """The Unix time at which a usage limit ends."""


@dataclass(frozen=True)
class Pause:
    """Stay silent for `seconds`. Tests want a `Gate`; this is for demonstrations and load."""

    seconds: float = math.inf


Step: TypeAlias = str | Say | Call | Fail | Gate | Pause
Response: TypeAlias = Step | Sequence[Step]


@dataclass(frozen=True)
class Prompt:
    """One request to the model, with its JSON as `body`: the ground truth for what it saw."""

    body: dict[str, Any]

    @property
    def input(self) -> list[dict[str, Any]]:
        """The conversation, as items of the Responses API."""
        return list(self.body.get("input", []))

    @property
    def thread(self) -> str | None:
        """The conversation that asked, as its prompt cache key names it."""
        return self.body.get("prompt_cache_key")

    @property
    def subagent(self) -> str | None:
        """The thread id of the subagent that asked, or `None` if no subagent did."""
        metadata: dict[str, str] = self.body.get("client_metadata", {})
        if metadata.get("x-openai-subagent") == "collab_spawn":
            return metadata.get("thread_id")
        return None

    @property
    def user_messages(self) -> list[list[str]]:
        """The text parts of each user message, without the ones that Codex adds itself."""
        texts = ([p["text"] for p in parts if "text" in p] for parts in self._user_parts())
        return [parts for parts in texts if parts and not parts[0].startswith(_INJECTED)]

    @property
    def user_texts(self) -> list[str]:
        """`user_messages`, flattened."""
        return [text for parts in self.user_messages for text in parts]

    @property
    def images(self) -> list[str]:
        """The URLs of the images in the user messages."""
        return [p["image_url"] for parts in self._user_parts() for p in parts if "image_url" in p]

    @property
    def tool_results(self) -> list[str]:
        """The output of each tool call so far, as text."""
        return [_as_text(item["output"]) for item in self.input if "output" in item]

    def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Call:
        """Call the tool `name` with `arguments`, in the namespace in which this prompt offers it.

        Codex moves tools between namespaces from one version to the next. Other agents put the
        name of an MCP server before the names of its tools, and this finds those too.
        """
        # OpenAI's own models are offered their tools in an item of the input.
        for holder in (self.body, *self.input):
            for offered in holder.get("tools", []):
                if any(tool.get("name") == name for tool in offered.get("tools", [])):
                    return Call(name, arguments or {}, namespace=offered["name"])
        names = [tool.get("name", "") for tool in self.body.get("tools", [])]
        if name not in names:
            name = next((each for each in names if each.endswith(f"_{name}")), name)
        return Call(name, arguments or {})

    def count(self, text: str) -> int:
        """How often `text` stands in the user messages."""
        return sum(part.count(text) for part in self.user_texts)

    def _user_parts(self) -> list[list[dict[str, Any]]]:
        return [_as_parts(item["content"]) for item in self.input if item.get("role") == "user"]


def _as_text(output: object) -> str:
    if isinstance(output, str):
        return output
    return json.dumps(output)


def _as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"text": content}]
    return content


Responder: TypeAlias = Callable[[Prompt], Response]
