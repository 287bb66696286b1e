"""Takes input that the provider refuses out of the thread, where it would fail every later turn.

Invariants:

- Only input that the model has never answered is taken out, and only when the provider refused
  the request for what it held: that input has an image, or the error blames the content.
- Codex can cut a history only where a turn begins. Whatever else is cut off is put back, rebuilt
  from the stored items, so the model still knows what was said and what its tools did.
- What is taken out is reported as missing. The queue then tries each message alone, so only the
  one that is refused fails.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.events import Notice
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.codex import briefing
from harness.runtimes.codex.server import Link
from harness.runtimes.contract import Run
from protocol import CodexError, RpcError
from protocol.messages import Turn, TurnError

_MAX_TURNS = 5
"""How far back unanswered input is looked for."""
_REFUSING_STATUSES = (400, 413, 415, 422)
_BLAMES_CONTENT = re.compile(
    r"content[ _](filter|policy|management)|invalid[ _]prompt|payload too large", re.I
)
_TOOL_RESULTS = ("aggregatedOutput", "exitCode", "contentItems", "result", "error", "status")
_MAX_RESULT_CHARS = 10_000

Item = dict[str, Any]

log = logging.getLogger("midturn.codex")


async def take_out(link: Link, run: Run, ending: Ending) -> Ending:
    """Given how a run's turn ended, return how the run ends."""
    if ending.status is not End.FAILED or run.kind is not RunKind.TURN or not run.thread:
        return ending
    try:
        return await _take_out(link, run, run.thread, ending)
    except CodexError as error:
        ids = {"session": run.session, "run": run.id}
        kind = type(error).__name__
        log.warning("could not look for refused input after run %s: %s", run.id, kind, extra=ids)
        return ending


async def _take_out(link: Link, run: Run, thread: str, ending: Ending) -> Ending:
    last = await link.client.last_turn(thread)
    if last is None or (last.error and not _is_refusal(last.error)):
        return ending
    turns = (await link.client.list_turns(thread, limit=_MAX_TURNS))[0][::-1]
    unanswered, pending = _unanswered(turns), run.pending()
    ours = [item for item in unanswered if item.get("clientId") in pending]
    blamed = [item for item in unanswered if _images(item)]
    if not blamed and _BLAMES_CONTENT.search(ending.reason):
        blamed = ours
    if not blamed:
        return ending
    if last.error is None:
        if not ours:
            return ending  # The run failed before it had a turn.
        return _with_advice(ending)  # Codex 0.144 neither stores an error nor reverts.

    leaving = [*blamed, *ours]
    first = next(n for n, turn in enumerate(turns) if any(item in leaving for item in turn.items))
    staying = [item for turn in turns[first:] for item in turn.items if item not in leaving]
    # The thread is loaded afresh, and a lost reply leaves its history in doubt. So the next run
    # must check both its settings and what it holds.
    link.loaded_under.pop(thread, None)
    await briefing.note_cut(run)
    try:
        await link.client.request(
            "thread/revert", {"threadId": thread, "beforeTurnId": turns[first].id}
        )
    except RpcError:
        return _with_advice(ending)
    for item in ours:
        run.missing(item["clientId"])
    await _put_back(link, run, staying)
    if any(item not in ours for item in blamed):
        text = "The provider refuses an earlier message with an image, so it has been taken out."
        run.emit(Notice(code="context_lost", text=text))

    if run.input and run.input.id in [item.get("clientId") for item in blamed]:
        return Ending(End.INVALID, ending.reason)
    reason = f"the provider refused another message: {ending.reason}"
    if run.input and run.input.id in [item["clientId"] for item in ours]:
        return Ending(End.LOST, reason)  # It is blameless and unread, so it gets another run.
    return Ending(End.FAILED, reason)


def _with_advice(ending: Ending) -> Ending:
    advice = "This Codex cannot take the message out of the thread: if more fail, send /new"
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


def _unanswered(turns: Sequence[Turn]) -> list[Item]:
    """The messages after the model's last output."""
    found: list[Item] = []
    for turn in turns:
        for item in turn.items:
            if item["type"] == "userMessage":
                found.append(item)
            elif item["type"] != "hookPrompt":
                found.clear()
    return found


def _images(message: Item) -> list[Item]:
    return [part for part in message.get("content", ()) if part["type"] in ("image", "localImage")]


async def _put_back(link: Link, run: Run, items: Sequence[Item]) -> None:
    rebuilt = [each for item in items for each in _for_the_model(item)]
    if not rebuilt:
        return
    try:
        await link.client.request("thread/inject_items", {"threadId": run.thread, "items": rebuilt})
    except CodexError:
        text = "A message that the provider refuses was taken out, and the run it joined with it."
        run.emit(Notice(code="context_lost", text=text))


def _for_the_model(item: Item) -> list[Item]:
    match item["type"]:
        case "userMessage":
            parts = [part for part in item["content"] if "text" in part or "url" in part]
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
