"""The errors of a connection to an agent: `codex app-server`, Pi or an ACP agent.

All agents share one tree, because `Connection` and the transports serve them all. The subclasses
of `RpcError` are read from Codex's error replies, and no other agent raises them.
"""

import re
from typing import Any


class AgentError(Exception):
    """An agent could not be started, reached or understood, or it refused a request."""

    needs_traceback = True
    """False if the message says everything, so that Midturn's own frames would only bury it."""


CodexError = AgentError
"""The name for `AgentError` in code that talks only to Codex."""


class BinaryNotFound(AgentError):
    """The agent's executable is missing, or cannot be run."""


class ConnectionClosed(AgentError):
    """The server is gone. A request that was in flight may or may not have taken effect."""


class FrameTooLarge(ConnectionClosed):
    """The reply to this request was over the frame limit, and is lost as if the server had gone.

    Other requests are not affected: the connection stays open.
    """

    def __init__(self, message: str, abridged: bytes = b"null") -> None:
        super().__init__(message)
        self.abridged = abridged
        """The result as JSON, without its middle."""


class ProtocolViolation(AgentError):
    """The server sent something that the protocol does not allow."""


class InvalidRequest(AgentError):
    """We were asked to send something that cannot go on the wire. Nothing was sent."""


class RequestTimeout(AgentError):
    """No reply came in time. The request may still take effect, so do not simply repeat it."""


class RpcError(AgentError):
    """The server answered a request with an error, which has `code`, `message` and `data`."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data


class Overloaded(RpcError):
    """The server turned the request away unread, on every try until the deadline."""


class InputRefused(RpcError):
    """The input was not taken, and will never reach the model."""


SteerRefused = InputRefused
"""A second documented name. `harness.runtimes.SteerRefused` is a different class."""


class NotSteerable(InputRefused):
    """The running turn is a review or a compaction."""

    @property
    def kind(self) -> str:
        """`review` or `compact`. `turn/start` names it in the text only."""
        found = re.search("review|compact", f"{self.data} {self.message}".lower())
        if found is None:
            return "not_steerable"
        return found[0]


class NoActiveTurn(InputRefused):
    """The thread has no running turn to steer or interrupt."""


class WrongTurn(InputRefused):
    """Another turn is running than the one that the request named."""

    @property
    def active_turn_id(self) -> str | None:
        """The turn that is running, if Codex's message names it."""
        found = re.search(r"but found `?([\w-]+)", self.message)
        if found is None:
            return None
        return found[1]


class InputTooLarge(InputRefused):
    """The request holds more characters than Codex takes at once."""


class ThreadNotLoaded(RpcError):
    """This server has not loaded the thread: resume it first."""


class ThreadGone(RpcError):
    """Nothing is stored for the thread, so it can never be resumed."""


class ThreadBusy(RpcError):
    """Another live server holds the thread."""


OVERLOADED = -32001

# Codex gives nearly every refusal the same code, so the text is all that tells them apart.
_BY_TEXT: tuple[tuple[str, type[RpcError]], ...] = (
    ("activeturnnotsteerable", NotSteerable),
    ("input_too_large", InputTooLarge),
    ("no active turn", NoActiveTurn),
    ("expected active turn id", WrongTurn),
    ("no rollout found", ThreadGone),
    ("already has an active writer", ThreadBusy),
    ("thread not found", ThreadNotLoaded),
)


def rpc_error(code: int, message: str, data: Any = None) -> RpcError:
    """Build the most specific error for an error reply."""
    if code == OVERLOADED:
        return Overloaded(code, message, data)
    text = f"{message} {data}".lower()
    kind = next((kind for sign, kind in _BY_TEXT if sign in text), RpcError)
    return kind(code, message, data)
