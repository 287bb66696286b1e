"""`/diff` and `/undo`."""

import re

import anyio

from harness.conversations import UndoUnfinished, undo
from harness.errors import ConfigError
from harness.intake.command_call import Call, section

MAX_DIFF_CHARS = 3000

_DIFF_S = 10


async def diff_command(call: Call) -> str:
    # A `/stop` that comes next waits behind this.
    with anyio.move_on_after(_DIFF_S):
        return _show(await call.session.workspace.diff())
    raise ConfigError(f"git gave no diff in {_DIFF_S} s")


def _show(patch: str) -> str:
    if not patch:
        return "No changes."
    shown, note = patch, ""
    if len(patch) > MAX_DIFF_CHARS:
        shown = patch[:MAX_DIFF_CHARS].rpartition("\n")[0] + "\n"
        note = f"\nClipped: the whole diff has {len(patch):,} characters."
    # Longer than any in the files, so that none of their text can end the block.
    fence = "`" + max(["``", *re.findall("`+", shown)], key=len)
    return f"{fence}diff\n{shown}{fence}{note}"


async def undo_command(call: Call) -> str:
    if call.refusal:
        raise ConfigError(call.refusal.text)
    try:
        report = await undo(call.session, call.message.role)
    except UndoUnfinished as error:
        return f"Half done: {error}."
    lines = ["The last run is taken back."]
    lines += section("Files put back", report.changed_files)
    lines.append(f"The files as they were are kept as {report.kept_ref}.")
    if report.kept_thread:
        lines.append(f"The conversation as it was is thread {report.kept_thread}.")
    return "\n".join(lines)
