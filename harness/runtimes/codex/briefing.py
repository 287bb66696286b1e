"""Keeps a thread's instructions up to date, and says which host tools it lacks.

Codex puts instructions into a thread's history when it begins and after a compaction, and takes
host tools only when it begins. It tells of neither afterwards. So what a thread was given is noted
in the session's transcript, beside any bookmark, and goes when the thread does.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from harness.events import Notice
from harness.runtimes.codex.bookmarks import only_bookmark, without_bookmark
from harness.runtimes.codex.config_files import READ_CONFIG
from harness.runtimes.codex.options import ThreadOptions
from harness.runtimes.contract import Run
from harness.runtimes.setup import Setup
from protocol import CodexClient

_KEY = "developer_instructions"
_UNKNOWN = "unknown"
_REPLACED = "These instructions replace those that were given earlier for this chat:\n\n"
_WITHDRAWN = "The instructions that were given earlier for this chat no longer apply."


class _Given(msgspec.Struct, frozen=True, tag="codex"):
    instructions: str = ""
    """A digest of those that the model was told last. Empty for the runtime's own."""
    tools: tuple[str, ...] | None = None
    """`None` if it was offered all that there were."""


async def note_new_thread(run: Run) -> None:
    given = _Given(_digest(run.setup), run.setup.session_tools)
    if given != _Given():
        await _note(run, given)


async def note_lost_thread(run: Run) -> None:
    if await run.transcript.load():
        run.transcript.replace([])


async def bring_up_to_date(client: CodexClient, run: Run, options: ThreadOptions) -> None:
    """For a thread that is loaded and idle."""
    given = _read(await run.transcript.load())
    digest = _digest(run.setup)
    if given.instructions != digest:
        text = _instructions(run.setup) or await _runtimes_own(client, run.setup, options)
        await _note(run, replace(given, instructions=_UNKNOWN))
        await _tell_model(client, run, text)
        await _note(run, replace(given, instructions=digest))
    if given.tools is None:
        return
    names = [tool["name"] for tool in options.tools_for(run.setup)]
    if run.setup.tools is not None:
        names = [name for name in names if name in run.setup.tools]
    lacking = ", ".join(name for name in names if name not in given.tools)
    if lacking:
        text = f"Codex cannot add tools to a conversation. To use {lacking}, send /new."
        run.emit(Notice(code="tools_missing", text=text))


async def note_cut(run: Run) -> None:
    """The end of the thread's history is about to be cut off."""
    notes = after_cut(await run.transcript.load())
    if notes:
        run.transcript.replace(notes)
        await run.transcript.flush()


def after_cut(transcript: Sequence[bytes]) -> list[bytes]:
    """The latest instructions may have stood in the part of the history that is gone."""
    if not without_bookmark(transcript):
        return []
    return [msgspec.json.encode(replace(_read(transcript), instructions=_UNKNOWN))]


async def _tell_model(client: CodexClient, run: Run, instructions: str) -> None:
    text = _WITHDRAWN
    if instructions:
        text = _REPLACED + instructions
    content = [{"type": "input_text", "text": text}]
    message = {"type": "message", "role": "developer", "content": content}
    await client.request("thread/inject_items", {"threadId": run.thread, "items": [message]})


async def _runtimes_own(client: CodexClient, setup: Setup, options: ThreadOptions) -> str:
    if _KEY in options.config:
        return str(options.config[_KEY])
    reply = await client.request(READ_CONFIG, {"cwd": options.given(setup).get("cwd")})
    return str(reply["config"].get(_KEY) or "")


def _instructions(setup: Setup) -> str:
    return setup.instructions or str((setup.config or {}).get(_KEY, ""))


def _digest(setup: Setup) -> str:
    text = _instructions(setup)
    if not text:
        return ""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _read(transcript: Sequence[bytes]) -> _Given:
    notes = without_bookmark(transcript)
    if notes:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(notes[-1], type=_Given)
    return _Given()


async def _note(run: Run, given: _Given) -> None:
    kept = only_bookmark(await run.transcript.load())
    run.transcript.replace([*kept, msgspec.json.encode(given)])
    await run.transcript.flush()
