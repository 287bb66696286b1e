"""Plug Codex into a chat gateway, and give every message one true outcome."""

import importlib
from typing import TYPE_CHECKING

from harness.agent import Harness
from harness.conversations import UndoReport
from harness.errors import (
    ConfigError,
    EventsMissed,
    HarnessClosed,
    MidturnError,
    NotAllowed,
    StartupError,
    StoreError,
    UnknownRequest,
)
from harness.events import Event
from harness.outbox.consumer import Post
from harness.queue.commands import Command
from harness.queue.message import Quote
from harness.queue.model import Fallback, Priority, Route, State, Via
from harness.queue.settings import Drop, Mode, QueueSettings
from harness.receipts import Receipt
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.tools import Tool
from harness.sessions.lanes import Lane
from harness.sessions.publishing import PublishReport, SyncReport
from harness.sessions.run import current_caller, current_session
from harness.sessions.status import Status
from harness.sessions.stopping import StopReport
from harness.sessions.workspace import WorktreeStatus
from harness.team import Profile, Role
from harness.workspaces.files import File

# A program that needs only `Harness` and `CodexRuntime` loads none of these.
_LOADED_ON_USE = {
    "AcpRuntime": "harness.runtimes.acp",
    "BlockingHarness": "harness.blocking",
    "ChatModel": "harness.runtimes.loop",
    "Config": "harness.config",
    "LoopRuntime": "harness.runtimes.loop",
    "PiRuntime": "harness.runtimes.pi",
    "ResponsesModel": "harness.runtimes.loop",
    "load_config": "harness.config",
    "split_text": "harness.markdown.splitting",
}

if TYPE_CHECKING:
    from harness.blocking import BlockingHarness
    from harness.config import Config, load_config
    from harness.markdown.splitting import split_text
    from harness.runtimes.acp import AcpRuntime
    from harness.runtimes.loop import ChatModel, LoopRuntime, ResponsesModel
    from harness.runtimes.pi import PiRuntime
else:

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        return getattr(importlib.import_module(_LOADED_ON_USE[name]), name)


__all__ = [
    "AcpRuntime",
    "BlockingHarness",
    "ChatModel",
    "CodexRuntime",
    "Command",
    "Config",
    "ConfigError",
    "Drop",
    "Event",
    "EventsMissed",
    "Fallback",
    "File",
    "Harness",
    "HarnessClosed",
    "Lane",
    "LoopRuntime",
    "MidturnError",
    "Mode",
    "NotAllowed",
    "PiRuntime",
    "Post",
    "Priority",
    "Profile",
    "PublishReport",
    "QueueSettings",
    "Quote",
    "Receipt",
    "ResponsesModel",
    "Role",
    "Route",
    "StartupError",
    "State",
    "Status",
    "StopReport",
    "StoreError",
    "SyncReport",
    "Tool",
    "UndoReport",
    "UnknownRequest",
    "Via",
    "WorktreeStatus",
    "current_caller",
    "current_session",
    "load_config",
    "split_text",
]
