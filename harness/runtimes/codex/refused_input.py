"""Takes input that the model has never answered out of a thread. There are two reasons to.

- The provider refused the request for what it held: that input has an image, or the error blames
  the content. It would fail every later turn. What is taken out is reported as missing, and the
  queue then tries each message alone, so only the one that is refused fails.
- The harness names it in `Run.unanswered`, since a run of another role could act on it. What the
  model had begun to do for it goes too.

An image that the model has answered, or that a tool made, fails every later turn too once the
provider refuses it, as after a change of model. The session then moves to a copy without images.

How it is done:

- Codex can cut a history only where a turn begins. Whatever else is cut off is put back, rebuilt
  from the stored items, so the model still knows what was said and what its tools did.
- A cut and a putting back are two requests. For `Run.unanswered` both are made in a copy, to which
  the session moves only once it is whole. The thread is cut in place if nothing is to be put back.
- What may have to be put back can be many large messages, so it waits in a temporary file.
"""

import itertools
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import anyio
import msgspec
from msgspec.structs import replace

from harness.events import Notice
from harness.queue.model import End, Ending, RunKind, Unanswered
from harness.runtimes.codex import stored_turns
from harness.runtimes.codex.records import (
    Briefing,
    Records,
    RemovedTurn,
    after_cut,
    put_back_heading,
)
from harness.runtimes.codex.settings import Settings
from harness.runtimes.codex.supervisor import Link, Unavailable
from harness.runtimes.codex.threads import new_copy
from harness.runtimes.contract import Run
from protocol import CodexError, Overloaded, RpcError
from protocol.messages import Turn, TurnError

_MAX_TURNS = 5
"""How far back unanswered input is looked for."""
_MAX_TURNS_SINCE = 50
"""How many turns may have followed one of `Run.unanswered`. No run of ours has begun any."""
_MAX_TURNS_WITH_IMAGES = 1000
_SEARCH_PAGE_TURNS = 3
"""No other reading has pages of this size, so a cassette's player can tell that search apart."""
_REFUSING_STATUSES = (400, 413, 415, 422)
_BLAMES_CONTENT = re.compile(
    r"content[ _](filter|policy|management)|invalid[ _]prompt|payload too large", re.I
)
_BLAMES_IMAGE = re.compile(r"\b(images?|image_url|input_image)\b", re.I)
_TOOLS_WITH_IMAGES = ("imageView", "imageGeneration")
_IMAGE_LEFT_OUT = "[An image was left out here, since the provider refuses it.]"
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
    is_delivery: bool
    has_image: bool
    start: int
    size: int
    """With `start`: where the temporary file has the item as the model would be given it again."""


class _FoundTurn(NamedTuple):
    turn: Turn
    items: list[_Found]
    """Oldest first."""

    @property
    def has_delivery(self) -> bool:
        return any(item.is_delivery for item in self.items)

    @property
    def has_image(self) -> bool:
        return any(item.has_image for item in self.items)

    @property
    def may_hide_input(self) -> bool:
        """After an interrupt or a crash, a turn can hold a message that Codex does not list."""
        is_review = any(item.type == "enteredReviewMode" for item in self.items)
        return self.turn.status != "completed" and not (is_review or _is_reviewers(self.turn))


# What the provider refuses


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
    stored = stored_turns.Turns(link.client, thread, _MAX_TURNS)
    turns = await _read_back(link, thread, stored, file, _MAX_TURNS, _reaches_output)
    items = [item for turn in turns for item in turn.items]
    unanswered, pending = _unanswered(items), run.pending()
    ours = [item for item in unanswered if item.client_id in pending]
    blamed = [item for item in unanswered if item.has_image]
    if not blamed and _BLAMES_CONTENT.search(ending.reason):
        blamed = ours
    if not blamed and _BLAMES_IMAGE.search(ending.reason):
        return await _leave_images_out(link, records, settings, ending, file)
    if not blamed:
        return ending

    unreplied = _unreplied(run, items)
    leaving = [*blamed, *ours, *unreplied]
    first_turn = next(item.turn for item in items if item in leaving)
    cut_off = itertools.dropwhile(lambda item: item.turn != first_turn, items)
    staying = [item for item in cut_off if item not in leaving]
    try:
        await _revert(link, records, settings, first_turn)
    except RpcError:
        return _with_advice(ending)
    for item in {*ours, *unreplied}:
        assert item.client_id
        run.missing(item.client_id)
    try:
        await _put_back(link, thread, staying, file)
    except (CodexError, OSError):
        text = (
            "A message had to be taken out of the conversation, and the run it joined is lost too."
        )
        run.emit(Notice(code="context_lost", text=text))
    if any(item not in ours for item in blamed):
        text = "The provider refuses an earlier message with an image, so it has been taken out."
        run.emit(Notice(code="context_lost", text=text))

    if run.input and run.input.id in [item.client_id for item in blamed]:
        return Ending(End.INVALID, ending.reason)
    reason = f"the provider refused another message: {ending.reason}"
    if run.input and run.input.id in [item.client_id for item in ours]:
        return Ending(End.LOST, reason)  # It is blameless and unread, so it gets another run.
    return Ending(End.FAILED, reason)


async def _leave_images_out(
    link: Link, records: Records, settings: Settings, ending: Ending, file: anyio.AsyncFile[bytes]
) -> Ending:
    run, thread = records.run, records.run.thread
    assert thread
    stored, limit = stored_turns.Turns(link.client, thread), _MAX_TURNS_WITH_IMAGES
    turns = await _read_back(link, thread, stored, file, limit, _is_compacted, with_images=False)
    turns = list(itertools.dropwhile(lambda turn: not turn.has_image, turns))
    if not turns:
        return ending
    items, pending = [item for turn in turns for item in turn.items], run.pending()
    unread = [item for item in _unanswered(items) if item.client_id in pending]
    leaving = {item.client_id for item in (*unread, *_unreplied(run, items)) if item.client_id}
    staying = [item for item in items if item.client_id not in leaving]
    run.move_marks({each.turn.id: RemovedTurn(thread, each.turn.id).mark for each in turns})
    await _go_on_in_copy(link, records, settings, turns[0].turn.id, staying, file)
    for delivery_id in sorted(leaving):
        run.missing(delivery_id)
    text = "The provider refuses an earlier image, so the conversation goes on without its images."
    run.emit(Notice(code="context_lost", text=text))
    if run.input and run.input.id in [item.client_id for item in unread]:
        return Ending(End.LOST, f"the provider refused an earlier image: {ending.reason}")
    return ending


def _is_compacted(turns: Sequence[_FoundTurn]) -> bool:
    return any(item.type == "contextCompaction" for item in turns[0].items)


def _unreplied(run: Run, items: Sequence[_Found]) -> list[_Found]:
    """Where there are roles, the run's messages without a reply must not be put back.

    What is put back can never be found again, and the run fails with these unanswered.
    """
    if not run.setup.role:
        return []
    pending = run.pending()
    return [it for it in items if it.client_id in pending and not run.answered(it.client_id)]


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


def _reaches_output(turns: Sequence[_FoundTurn]) -> bool:
    return any(item.type not in _INPUT for item in turns[0].items)


def _unanswered(items: Sequence[_Found]) -> list[_Found]:
    """The messages after the model's last output."""
    found: list[_Found] = []
    for item in items:
        if item.type == "userMessage":
            found.append(item)
        elif item.type not in _INPUT:
            found.clear()
    return found


# What a run of another role could act on


async def take_out_unanswered(
    link: Link, records: Records, settings: Settings, before_cut: Callable[[], Awaitable[None]]
) -> bool:
    """Take `Run.unanswered` out of a loaded, idle thread. Raises `CodexError`.

    Returns whether anything was cut off. If so, the run's thread must be loaded again.
    """
    run, thread = records.run, records.run.thread
    assert thread
    owed = run.unanswered

    def reaches_all(turns: Sequence[_FoundTurn]) -> bool:
        listed = {item.client_id for turn in turns for item in turn.items}
        marks = {None, *(each.turn.id for each in turns)}
        return turns[0].has_delivery and all(it.id in listed or it.mark in marks for it in owed)

    try:
        async with anyio.SpooledTemporaryFile(BATCH_BYTES) as file:
            stored = stored_turns.Turns(link.client, thread, _SEARCH_PAGE_TURNS)
            turns = await _read_back(link, thread, stored, file, _MAX_TURNS_SINCE, reaches_all)
            cut_off = turns[min(_position_of(each, turns) for each in owed) :]
            if not cut_off:
                return False
            await before_cut()
            ids = [each.turn.id for each in cut_off]
            run.move_marks({id: RemovedTurn(thread, id).mark for id in ids})
            await records.flush()
            staying = _without(owed, cut_off)
            if staying or not await _try_reverting(link, records, settings, ids[0]):
                await _go_on_in_copy(link, records, settings, ids[0], staying, file)
    except OSError as error:
        raise Unavailable(f"an unanswered message could not be taken out: {error}") from error
    return True


def _position_of(delivery: Unanswered, turns: Sequence[_FoundTurn]) -> int:
    """The index of the first turn that may hold the delivery, or else the number of turns."""
    for index, each in enumerate(turns):
        if any(item.client_id == delivery.id for item in each.items):
            return index
    ids = [each.turn.id for each in turns]
    if delivery.mark in ids:
        start = ids.index(delivery.mark)
    elif delivery.mark is None and turns and not turns[-1].has_delivery:
        start = len(turns) - 1  # Its run never learnt the id of its turn.
    elif len(turns) == _MAX_TURNS_SINCE:
        start = len(turns) - 1  # Its run was a goal's, with more turns than were read.
    else:
        return len(turns)  # It was undone, or taken out just before a crash.
    broken = (index for index in range(start, len(turns)) if turns[index].may_hide_input)
    return next(broken, len(turns))


def _without(deliveries: Sequence[Unanswered], turns: Sequence[_FoundTurn]) -> list[_Found]:
    """The items that stay. The model could take up again what it had begun for the deliveries."""
    leaving, staying, is_for_them = {each.id for each in deliveries}, [], False
    for turn, items in turns:
        if turn.status == "completed":
            is_for_them = False
        for item in items:
            if item.type == "userMessage":
                is_for_them = item.client_id in leaving
            if not is_for_them:
                staying.append(item)
    return staying


async def _try_reverting(link: Link, records: Records, settings: Settings, before: str) -> bool:
    """Codex does not revert a thread that an old Codex began."""
    try:
        await _revert(link, records, settings, before)
    except Overloaded:
        raise
    except RpcError:
        return False
    return True


async def _go_on_in_copy(
    link: Link,
    records: Records,
    settings: Settings,
    before: str,
    staying: Sequence[_Found],
    file: anyio.AsyncFile[bytes],
) -> None:
    """Whatever fails before the last step, the session still has its thread, unchanged."""
    run, thread = records.run, records.run.thread
    assert thread
    async with new_copy(link, settings, thread, before, run.setup) as copy:
        assert copy
        for turn, items in itertools.groupby(staying, lambda item: item.turn):
            heading = {"threadId": copy, "items": [put_back_heading(turn)]}
            await link.client.request("thread/inject_items", heading)
            await _put_back(link, copy, list(items), file)
        briefing = after_cut(await records.briefing())
        if staying and await link.client.last_turn(copy) is None:
            briefing = replace(briefing or Briefing(), begins_with_put_back=True)
        await records.save_briefing(briefing)
        await settings.unsubscribe(link, copy)
    await records.bind(copy)


# Reading, cutting and putting back


async def _read_back(
    link: Link,
    thread: str,
    stored: stored_turns.Turns,
    file: anyio.AsyncFile[bytes],
    limit: int,
    is_enough: Callable[[Sequence[_FoundTurn]], bool],
    *,
    with_images: bool = True,
) -> list[_FoundTurn]:
    """The thread's last turns, oldest first. One more is read until they are enough."""
    found: list[_FoundTurn] = []
    written = await file.tell()
    async for turn in stored:
        items = []
        async for item in stored_turns.Items(link.client, thread, turn):
            if _is_reviewers(turn) and not item.get("clientId"):
                continue
            size = await file.write(msgspec.json.encode(_for_the_model(item, with_images)))
            kind, client_id = item["type"], item.get("clientId")
            is_delivery, has_image = stored_turns.is_delivery(item), _has_image(item)
            items.append(_Found(turn.id, kind, client_id, is_delivery, has_image, written, size))
            written += size
        found.insert(0, _FoundTurn(turn, items[::-1]))
        if len(found) == limit or is_enough(found):
            break
    return found


def _is_reviewers(turn: Turn) -> bool:
    """A review's prompt is listed in a turn of its own, which the thread's model never reads."""
    return turn.root_turn_id not in (None, turn.id)


async def _revert(link: Link, records: Records, settings: Settings, before: str) -> None:
    thread = records.run.thread
    assert thread
    # The thread is loaded afresh, and a lost reply leaves its history in doubt. So whoever goes on
    # must check both its settings and what it holds.
    settings.forget(thread)
    await records.save_briefing(after_cut(await records.briefing()))
    await link.client.request("thread/revert", {"threadId": thread, "beforeTurnId": before})


def _has_image(item: Item) -> bool:
    match item:
        case (
            {"type": "userMessage", "content": list(parts)}
            | {"contentItems": list(parts)}
            | {"result": {"content": list(parts)}}
        ):
            kinds = [part.get("type") for part in parts if isinstance(part, dict)]
            return any(kind in ("image", "localImage", "inputImage") for kind in kinds)
    return item["type"] in _TOOLS_WITH_IMAGES


async def _put_back(
    link: Link, thread: str, items: Sequence[_Found], file: anyio.AsyncFile[bytes]
) -> None:
    batch: list[msgspec.Raw] = []
    for item in items:
        await file.seek(item.start)
        batch += msgspec.json.decode(await file.read(item.size), type=list[msgspec.Raw])
        if batch and (item is items[-1] or sum(map(len, batch)) >= BATCH_BYTES):
            await link.client.request("thread/inject_items", {"threadId": thread, "items": batch})
            batch = []


def _for_the_model(item: Item, with_images: bool) -> list[Item]:
    match item["type"]:
        case "userMessage":
            parts = [part for part in item.get("content", ()) if "text" in part or "url" in part]
            if not with_images:
                parts = [{"text": part.get("text", _IMAGE_LEFT_OUT)} for part in parts]
            return [{"type": "message", "role": "user", "content": [*map(_content, parts)]}]
        case "agentMessage" | "plan":
            content = [{"type": "output_text", "text": item["text"]}]
            return [{"type": "message", "role": "assistant", "content": content}]
        case "reasoning" | "contextCompaction" | "hookPrompt" | "enteredReviewMode":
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
