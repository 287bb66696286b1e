"""What a `CodexRuntime` was given, once that has been checked."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from harness.runtimes.codex.launch import Launcher
from protocol import Notification


class Arguments(Struct, frozen=True, kw_only=True):
    launchers: list[Launcher]
    """One for each server."""
    thread_options: dict[str, Any]
    """Spelled as Codex spells them."""
    config: dict[str, Any]
    guard: bool
    on_notification: Callable[[Notification], object] | None
    request_timeout_s: float
    interrupt_timeout_s: float
    restart_wait_s: float
    reconnect_s: float
    probe_s: float
    idle_s: float | None
    """`None` releases no thread."""
    background_s: float

    def __repr__(self) -> str:
        return "Arguments(...)"  # `config` may hold secrets.
