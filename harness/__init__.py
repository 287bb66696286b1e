"""Plug Codex into a chat gateway, and give every message one true outcome."""

from harness.agent import Harness
from harness.config import Config, load_config
from harness.errors import (
    ConfigError,
    EventsMissed,
    HarnessClosed,
    MidturnError,
    StartupError,
    StoreError,
    UnknownRequest,
)
from harness.events import Event
from harness.outbox.splitting import split_text
from harness.queue.model import Fallback, Priority, Route, State, Via
from harness.queue.settings import Drop, Mode, QueueSettings
from harness.receipts import Receipt
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.loop import ChatModel, LoopRuntime, ResponsesModel
from harness.runtimes.tools import Tool
from harness.sessions.lanes import Lane
from harness.sessions.run import current_session
from harness.sessions.status import Status
from harness.sessions.stopping import StopReport

__all__ = [
    "ChatModel",
    "CodexRuntime",
    "Config",
    "ConfigError",
    "Drop",
    "Event",
    "EventsMissed",
    "Fallback",
    "Harness",
    "HarnessClosed",
    "Lane",
    "LoopRuntime",
    "MidturnError",
    "Mode",
    "Priority",
    "QueueSettings",
    "Receipt",
    "ResponsesModel",
    "Route",
    "StartupError",
    "State",
    "Status",
    "StopReport",
    "StoreError",
    "Tool",
    "UnknownRequest",
    "Via",
    "current_session",
    "load_config",
    "split_text",
]
