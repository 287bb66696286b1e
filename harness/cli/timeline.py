"""A cassette as rows of text: a lane for each thread, with a bar for the length of each turn."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from harness.cli.output import plain
from protocol.cassettes.compare import show
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame, dig, text_at, thread_of
from protocol.cassettes.steps import Step, steps_of

_MAX_LANES = 8
_TEXT_CHARS = 100
_NEWS = ("turn/started", "turn/completed", "error", "serverRequest/resolved")
_TURN_MARKS = {"turn/started": "┌", "turn/completed": "└"}
_INPUTS = ("turn/start", "turn/steer")
_DELTA = "item/agentMessage/delta"
_NOT_OUTPUT = ("userMessage", "hookPrompt", "contextCompaction")


def title(name: str, cassette: Cassette) -> Text:
    """Return the heading for the cassette in the file `name`."""
    seconds = max((entry.at_ms for entry in cassette.entries.values()), default=0) / 1000
    count = len(cassette.entries)
    facts = f"Codex {cassette.header.codex}, {count} frame{'s' * (count != 1)} in {seconds:.1f} s"
    return Text.assemble(
        (_line(name), "bold"),
        f": {_line(facts)}\n",
        (" line  seconds  → to Codex, ← from it", "dim"),
    )


def rows(cassette: Cassette, *, everything: bool) -> Iterator[tuple[int, Text]]:
    """Each row with its time. Without `everything`, a streamed answer is one row."""
    steps = steps_of(cassette)
    threads = list(dict.fromkeys(filter(None, map(_thread, steps))))
    labels = {thread: f"#{number}" for number, thread in enumerate(threads, 1)}
    answers, remarks = _answers(steps), _remarks(steps)
    running: set[str | None] = set()
    connection = 1
    for step in steps:
        if not (everything or step in answers or _matters(step)):
            continue
        if step.entry.connection != connection:
            connection = step.entry.connection
            yield step.entry.at_ms, Text(f"{'':16}connection {connection}", "bold")
        thread = _thread(step)
        lanes = (_lane_mark(step, one, one in running) for one in threads[:_MAX_LANES])
        row = Text.assemble(
            (f"{step.line:5} {step.entry.at_ms / 1000:8.3f}  ", "dim"), " ".join(lanes), " "
        )
        if len(threads) > 1:
            row.append(labels.get(thread or "", "").ljust(len(str(len(threads))) + 2))
        if step in answers and not everything:
            row.append(f"← answer {_quote(answers[step])}", "green")
        else:
            row.append(_line(_describe(step)), _style(step))
        if step in remarks:
            row.append(f"  ({remarks[step]})", "bold yellow")
        yield step.entry.at_ms, row
        if step.method == "turn/started":
            running.add(thread)
        elif step.method == "turn/completed":
            running.discard(thread)
        elif step.entry.closed is not None:
            running.clear()


def _lane_mark(step: Step, lane_thread: str, in_turn: bool) -> str:
    if lane_thread == _thread(step):
        if step.method in _TURN_MARKS:
            return _TURN_MARKS[step.method]
        if in_turn:
            return "├"
        return "·"
    if in_turn:
        return "│"
    return " "


def _thread(step: Step) -> str | None:
    return thread_of((step.request or step).frame) or text_at(step.frame, "result", "thread", "id")


def _item(step: Step, key: str) -> str | None:
    return text_at(step.frame, "params", "item", key)


def _matters(step: Step) -> bool:
    if step.method == "item/started":
        return _item(step, "type") not in ("userMessage", "agentMessage", "reasoning")
    if step.method == "item/completed":
        return _item(step, "type") != "agentMessage"
    if step.request and not step.from_client:
        return "error" in step.frame or step.method in ("turn/steer", "thread/start")
    return "id" in step.frame or step.method in _NEWS or step.entry.closed is not None


def _answers(steps: list[Step]) -> dict[Step, str]:
    """The text of each agent message, by the step that begins it."""
    first: dict[object, Step] = {}
    pieces: dict[Step, list[str]] = defaultdict(list)
    for step in steps:
        if step.method == _DELTA:
            key = thread_of(step.frame), text_at(step.frame, "params", "itemId")
            pieces[first.setdefault(key, step)].append(text_at(step.frame, "params", "delta") or "")
        elif step.method == "item/completed" and _item(step, "type") == "agentMessage":
            begun = first.pop((thread_of(step.frame), _item(step, "id")), step)
            pieces[begun] = [_item(step, "text") or ""]
    return {step: "".join(parts) for step, parts in pieces.items()}


def _remarks(steps: list[Step]) -> dict[Step, str]:
    """What only the absence of a frame shows, for turns whose end was recorded."""
    remarks: dict[Step, str] = {}
    # A steer's reply can come after the end of its turn.
    replies = {step.request: step.frame for step in steps if step.request}
    doubts: dict[str | None, dict[object, tuple[Step, str]]] = defaultdict(dict)
    for step in steps:
        doubted, kind = doubts[_thread(step)], _item(step, "type")
        if step.method == "turn/steer" and not step.request:
            message = _steer_key(step)
            if message and step not in replies:
                doubted["steer", message] = step, "no reply, and no echo"
            elif message and "error" not in replies[step]:
                doubted["steer", message] = step, "accepted, then discarded"
        elif step.method == _DELTA:
            doubted.setdefault(("item", text_at(step.frame, "params", "itemId")), (step, "cut off"))
        elif step.method == "item/completed":
            doubted.pop(("item", _item(step, "id")), None)
            echoed = _item(step, "clientId") or _texts(dig(step.frame, "params", "item", "content"))
            if doubted.pop(("steer", echoed), None):
                doubted[step] = step, "unseen: no output follows in this turn"
        elif step.method == "item/started" and kind not in _NOT_OUTPUT:
            for echo in [key for key in doubted if isinstance(key, Step)]:
                del doubted[echo]
        elif step.method == "turn/completed":
            remarks |= doubts.pop(_thread(step)).values()
    return remarks


def _steer_key(step: Step) -> str:
    """What a steer's echo is known by: the client's id for it, or its text if it has none."""
    params = step.frame.get("params")
    return text_at(params, "clientUserMessageId") or _texts(dig(params, "input"))


def _texts(parts: Any) -> str:
    if not isinstance(parts, list):
        return ""
    return "".join(text_at(part, "text") or "" for part in parts)


def _describe(step: Step) -> str:
    if step.entry.closed is not None:
        return f"✕ {step.entry.closed}"
    frame, arrow = step.frame, "←"
    if step.from_client:
        arrow = "→"
    if "method" in frame:
        return f"{arrow} {step.method} {_detail(step.method, frame)}".rstrip()
    if "error" in frame:
        return f"{arrow} {step.method} refused: {_quote(dig(frame, 'error', 'message'))}"
    if step.from_client:
        return f"{arrow} {step.method} {_quote(frame.get('result'))}"
    return f"{arrow} {step.method} ok"


def _detail(method: str, frame: Frame) -> str:
    params = frame.get("params")
    if method in _INPUTS:
        return _parts(dig(params, "input"))
    item = dig(params, "item")
    if item:
        kind = text_at(item, "type") or ""
        if kind == "userMessage":
            return f"{kind} {_parts(dig(item, 'content'))}"
        what = dig(item, "command") or dig(item, "tool") or dig(item, "text")
        status = None
        if method == "item/completed":
            status = text_at(item, "status")
        return " ".join(filter(None, (kind, status, what and _quote(what))))
    if method == "turn/completed":
        error = dig(params, "turn", "error", "message")
        ending = text_at(params, "turn", "status") or ""
        if error:
            ending += f" {_quote(error)}"
        return ending
    places = (["error", "message"], ["command"], ["tool"], ["delta"], ["clientInfo", "name"])
    for keys in places:
        found = dig(params, *keys)
        if found:
            return _quote(found)
    return ""


def _parts(parts: Any) -> str:
    if not isinstance(parts, list):
        parts = []
    shown = (_quote(text_at(part, "text") or f"<{dig(part, 'type')}>") for part in parts)
    return " + ".join(shown) or "(no input)"


def _style(step: Step) -> str:
    if "error" in step.frame or step.method == "error" or step.entry.closed is not None:
        return "red"
    if step.from_client:
        return "cyan"
    return ""


def _quote(value: Any) -> str:
    return show(value, _TEXT_CHARS)


def _line(text: str) -> str:
    return plain(text).replace("\n", "\\n")
