"""An anyio client for `codex app-server`. It knows nothing of queues, and is usable on its own."""

from protocol.client import CodexClient, connect
from protocol.errors import (
    BinaryNotFound,
    CodexError,
    ConnectionClosed,
    FrameTooLarge,
    InputRefused,
    InputTooLarge,
    InvalidRequest,
    NoActiveTurn,
    NotSteerable,
    Overloaded,
    ProtocolViolation,
    RequestTimeout,
    RpcError,
    SteerRefused,
    ThreadBusy,
    ThreadGone,
    ThreadNotLoaded,
    WrongTurn,
)
from protocol.messages import ImageInput, Notification, ServerRequest, TextInput, refuse
from protocol.strict import validated
from protocol.transports.base import Transport
from protocol.transports.memory import memory_pair
from protocol.transports.stdio import find_codex, stdio

__all__ = [
    "BinaryNotFound",
    "CodexClient",
    "CodexError",
    "ConnectionClosed",
    "FrameTooLarge",
    "ImageInput",
    "InputRefused",
    "InputTooLarge",
    "InvalidRequest",
    "NoActiveTurn",
    "NotSteerable",
    "Notification",
    "Overloaded",
    "ProtocolViolation",
    "RequestTimeout",
    "RpcError",
    "ServerRequest",
    "SteerRefused",
    "TextInput",
    "ThreadBusy",
    "ThreadGone",
    "ThreadNotLoaded",
    "Transport",
    "WrongTurn",
    "connect",
    "find_codex",
    "memory_pair",
    "refuse",
    "stdio",
    "validated",
]
