"""Takes input that the provider refuses out of the thread, where it would fail every later turn.

- Only input that the model has never answered is taken out, and only when the provider refused
  the request for what it held: that input has an image, or the error blames the content.
- Codex can cut a history only where a turn begins. Whatever else is cut off is put back, rebuilt
  from the stored items, so the model still knows what was said and what its tools did.
- What is taken out is reported as missing. The queue then tries each message alone, so only the
  one that is refused fails.
- What may have to be put back can be many large messages, so it waits in a temporary file.
"""

import itertools
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import anyio
import msgspec
from msgspec.structs import replace

from harness.events import Notice
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import stored_turns
from harness.runtimes.codex.records import Records, after_cut
from harness.runtimes.codex.settings import Settings
from harness.runtimes.codex.supervisor import Link
from harness.runtimes.contract import Run
from protocol import CodexError, RpcError
from protocol.messages import TurnError

_MAX_TURNS = 5
"""How far back unanswered input is looked for."""
_REFUSING_STATUSES = (400, 413, 415, 422)
_BLAMES_CONTENT = re.compile(
    r"content[ _](filter|policy|management)|invalid[ _]prompt|payload too large", re.I
)
_INPUT = ("userMessage", "hookPrompt")
_TOOL_RESULTS = ("aggregatedOutput", "exitCode", "contentItems", "result", "error", "status")
_MAX_RESULT_CHARS = 10_000
BATCH_BYTES = 8 * 1024 * 1024
"""What is put back goes in requests of about this size."""

Item = dict[str, Any]

log = logging.getLogger("midturn.codex")


class _Found(NamedTuple):
    """What is remembered of a stored item."""

    turn: str
    type: str
    client_id: str | None
    has_image: bool
    start: int
    size: int
    """With `start`: where the temporary file has the item as the model would be given it again."""


async def take_out(link: Link, records: Records, settings: Settings, ending: Ending) -> Ending:
    """Given how a run's turn ended, return how the run ends."""
    run = records.run
    if ending.status is not End.FAILED or run.kind is not RunKind.TURN or not run.thread:
        return ending
    await records.catch_up()
    try:
        async with anyio.SpooledTemporaryFile(BATCH_BYTES) as file:
            return await _take_out(link, records, settings, ending, file)
    except (CodexError, OSError) as error:
        ids = {"session": run.session, "run": run.id}
        kind = type(error).__name__
        log.warning("could not look for refused input after run %s: %s", run.id, kind, extra=ids)
        return ending


async def _take_out(
    link: Link, records: Records, settings: Settings, ending: Ending, file: anyio.AsyncFile[bytes]
) -> Ending:
    run, thread = records.run, records.run.thread
    assert thread
    last = await link.client.last_turn(thread)
    if last is None or last.error is None or not _is_refusal(last.error):
        return ending
    items = await _since_last_output(link, thread, file)
    unanswered, pending = _unanswered(items), run.pending()
    ours = [item for item in unanswered if item.client_id in pending]
    blamed = [item for item in unanswered if item.has_image]
    if not blamed and _BLAMES_CONTENT.search(ending.reason):
        blamed = ours
    if not blamed:
        return ending

    leaving = [*blamed, *ours]
    first_turn = next(item.turn for item in items if item in leaving)
    cut_off = itertools.dropwhile(lambda item: item.turn != first_turn, items)
    staying = [item for item in cut_off if item not in leaving]
    # The thread is loaded afresh, and a lost reply leaves its history in doubt. So the next run
    # must check both its settings and what it holds.
    settings.forget(thread)
    await records.save_briefing(after_cut(await records.briefing()))
    try:
        await link.client.request("thread/revert", {"threadId": thread, "beforeTurnId": first_turn})
    except RpcError:
        return _with_advice(ending)
    for item in ours:
        assert item.client_id
        run.missing(item.client_id)
    await _put_back(link, run, staying, file)
    if any(item not in ours for item in blamed):
        text = "The provider refuses an earlier message with an image, so it has been taken out."
        run.emit(Notice(code="context_lost", text=text))

    if run.input and run.input.id in [item.client_id for item in blamed]:
        return Ending(End.INVALID, ending.reason)
    reason = f"the provider refused another message: {ending.reason}"
    if run.input and run.input.id in [item.client_id for item in ours]:
        return Ending(End.LOST, reason)  # It is blameless and unread, so it gets another run.
    return Ending(End.FAILED, reason)


def _with_advice(ending: Ending) -> Ending:
    advice = "Codex cannot take the message out of this thread: if more fail, send /new"
    return replace(ending, reason=f"{ending.reason.rstrip('. ')}. {advice}")


def _is_refusal(error: TurnError) -> bool:
    """Codex gives a 400 no status: it passes the body on, as `other`."""
    info = error.codex_error_info
    if isinstance(info, dict):
        statuses = [each.get("httpStatusCode") for each in info.values() if isinstance(each, dict)]
        return any(status in _REFUSING_STATUSES for status in statuses)
    if info == "other":
        return not error.message.startswith(("stream disconnected", "unexpected status 5"))
    return info in ("badRequest", "invalidPrompt")


async def _since_last_output(link: Link, thread: str, file: anyio.AsyncFile[bytes]) -> list[_Found]:
    """The items from the start of the turn that holds the model's last output, oldest first."""
    found: list[_Found] = []
    turns, written = stored_turns.Turns(link.client, thread, _MAX_TURNS), 0
    for _ in range(_MAX_TURNS):
        turn = await anext(turns, None)
        if turn is None:
            break
        async for item in stored_turns.Items(link.client, thread, turn):
            size = await file.write(msgspec.json.encode(_for_the_model(item)))
            client_id = item.get("clientId")
            found.append(_Found(turn.id, item["type"], client_id, _has_image(item), written, size))
            written += size
        if any(item.type not in _INPUT for item in found):
            break
    return found[::-1]


def _unanswered(items: Sequence[_Found]) -> list[_Found]:
    """The messages after the model's last output."""
    found: list[_Found] = []
    for item in items:
        if item.type == "userMessage":
            found.append(item)
        elif item.type not in _INPUT:
            found.clear()
    return found


def _has_image(item: Item) -> bool:
    if item["type"] != "userMessage":
        return False
    return any(part["type"] in ("image", "localImage") for part in item.get("content", ()))


async def _put_back(
    link: Link, run: Run, items: Sequence[_Found], file: anyio.AsyncFile[bytes]
) -> None:
    batch: list[msgspec.Raw] = []
    try:
        for item in items:
            await file.seek(item.start)
            batch += msgspec.json.decode(await file.read(item.size), type=list[msgspec.Raw])
            if batch and (item is items[-1] or sum(map(len, batch)) >= BATCH_BYTES):
                params = {"threadId": run.thread, "items": batch}
                await link.client.request("thread/inject_items", params)
                batch = []
    except (CodexError, OSError):
        text = "A message that the provider refuses was taken out, and the run it joined with it."
        run.emit(Notice(code="context_lost", text=text))


def _for_the_model(item: Item) -> list[Item]:
    match item["type"]:
        case "userMessage":
            parts = [part for part in item.get("content", ()) if "text" in part or "url" in part]
            return [{"type": "message", "role": "user", "content": [*map(_content, parts)]}]
        case "agentMessage" | "plan":
            content = [{"type": "output_text", "text": item["text"]}]
            return [{"type": "message", "role": "assistant", "content": content}]
        case "reasoning" | "contextCompaction" | "hookPrompt":
            return []
    # Anything else is a tool's work. It stays a call and its result, so that it gains no authority.
    result = {name: value for name, value in item.items() if name in _TOOL_RESULTS}
    given = {name: value for name, value in item.items() if name not in _TOOL_RESULTS}
    call = {"name": item["type"], "arguments": msgspec.json.encode(given).decode()}
    output = msgspec.json.encode(result).decode()[:_MAX_RESULT_CHARS]
    return [
        {"type": "function_call", "call_id": item["id"], **call},
        {"type": "function_call_output", "call_id": item["id"], "output": output},
    ]


def _content(part: Item) -> Item:
    if "url" in part:
        return {"type": "input_image", "image_url": part["url"]}
    return {"type": "input_text", "text": part["text"]}
