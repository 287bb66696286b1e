"""How a session is told of commands that its runs have left behind."""

import shlex
from collections.abc import Callable, Iterable, Sequence

from harness.events import Notice
from harness.queue.text import clip
from harness.queue.work import BackgroundCommand
from protocol.processes import Process

MAX_COMMAND_CHARS = 1000
_LISTED = 10


def describe(
    id: str, members: Iterable[Process], redact: Callable[[str], str]
) -> BackgroundCommand:
    """Describe a command by its oldest process, whose expanded arguments may hold secrets."""
    oldest = min(members, key=lambda each: (each.started_ticks, each.pid))
    line = ""
    for word in oldest.arguments:
        line += f" {shlex.quote(redact(word.decode(errors='replace')))}"
        if len(line) > MAX_COMMAND_CHARS + 1:
            break
    return BackgroundCommand(id, clip(line[1:], MAX_COMMAND_CHARS))


def ended_notice(why: str, commands: Sequence[BackgroundCommand], subagents: int = 0) -> Notice:
    lines = [f"What was left running has ended, {why}:"]
    lines += [f"- {clip(' '.join(each.command.split()), 200)}" for each in commands[:_LISTED]]
    if len(commands) > _LISTED:
        lines.append(f"- and {len(commands) - _LISTED} more")
    if subagents:
        lines.append(f"- subagents at work: {subagents}")
    return Notice(code="background_ended", text="\n".join(lines))
