"""Ends the commands that Codex has lost track of.

An interrupt that lands while the sandbox is starting kills the launcher and orphans the command,
which Codex then neither lists nor ends. A command can also detach itself. Either way it still
carries the variables in which Codex names the thread and the tool call that started it.
"""

from harness.runtimes.commands import Process, end_commands, now_ticks

__all__ = ["end_orphans", "now_ticks"]


def end_orphans(thread: str, since_ticks: int) -> None:
    """Kill what the thread's tool calls have started since then, and spare earlier calls' work."""
    marks = [f"{name}={thread}" for name in ("CODEX_THREAD_ID", "CODEX_SESSION_ID")]
    end_commands(marks, since_ticks, _tool_call_of)


def _tool_call_of(process: Process) -> bytes | int:
    for variable in process.variables:
        if variable.startswith(b"CODEX_TOOL_CALL_ID="):
            return variable
    return process.pid
