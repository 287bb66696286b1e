"""Ends the commands that Codex has lost track of.

An interrupt that lands while the sandbox is starting kills the launcher and orphans the command,
which Codex then neither lists nor ends. A command can also detach itself. Either way it still
carries the variables in which Codex names the thread and the tool call that started it.
"""

from collections.abc import Callable, Iterable

from harness.queue.work import BackgroundCommand
from harness.runtimes.commands import Process, end_commands, marked, now_ticks
from harness.runtimes.left_commands import describe

__all__ = ["end_orphans", "find_orphans", "now_ticks"]

_CALL_ID = b"CODEX_TOOL_CALL_ID="


def end_orphans(thread: str, since_ticks: int) -> None:
    """Kill what the thread's tool calls have started since then, and spare earlier calls' work."""
    end_commands(_marks([thread]), since_ticks, _tool_call_of)


def find_orphans(threads: Iterable[str], redact: Callable[[str], str]) -> list[BackgroundCommand]:
    """One for each tool call that has a process, under the id by which Codex would list it."""
    calls: dict[str, list[Process]] = {}
    for process in marked(_marks(threads)):
        calls.setdefault(_tool_call_of(process), []).append(process)
    return [describe(id, members, redact) for id, members in calls.items()]


def _marks(threads: Iterable[str]) -> list[str]:
    names = ("CODEX_THREAD_ID", "CODEX_SESSION_ID")
    return [f"{name}={thread}" for thread in threads for name in names]


def _tool_call_of(process: Process) -> str:
    for variable in process.variables:
        if variable.startswith(_CALL_ID):
            return variable.removeprefix(_CALL_ID).decode(errors="replace")
    return str(process.pid)
