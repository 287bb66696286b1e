"""What each kind of item says about the model and its tools."""

from harness.events import ToolEnded, ToolStarted, ToolStatus
from harness.runtimes.codex.tracking.decisions import ITEMS, ToolItem, Use
from harness.runtimes.codex.tracking.results import detail_of, output_of
from harness.runtimes.contract import SKIPPED
from protocol.messages import Item

_TOOL_NAMES = {kind: use.name for kind, use in ITEMS.items() if isinstance(use, ToolItem)}
_OUTPUTS = {*_TOOL_NAMES, *(kind for kind, use in ITEMS.items() if use is Use.OUTPUT)}


def is_tool(item: Item) -> bool:
    return item.type in _TOOL_NAMES


def is_command(item: Item) -> bool:
    """One that had to be approved was announced before it had a process, and not again."""
    return item.type == "commandExecution" or item.process_id is not None


def is_delegation(item: Item) -> bool:
    """The only trace of the model's call to a subagent of the second generation."""
    return item.type == "subAgentActivity" and item.kind in ("started", "interacted", "interrupted")


def is_scripted(item: Item) -> bool:
    """A tool that the model's script called, which can be long after the model wrote it."""
    return is_tool(item) and is_scripted_call(item.id)


def is_scripted_call(call_id: str) -> bool:
    return call_id.startswith("exec-")


def is_output(item: Item) -> bool:
    """Whether only the model can have produced it. A kind that we do not know proves nothing."""
    return item.type in _OUTPUTS


def with_plan(message: str | None, plan: str) -> str:
    """Codex cuts a plan out of the message that held it. A chat gets the two as one reply."""
    return "\n\n".join(filter(None, (message, plan)))


def tool_started(item: Item) -> ToolStarted:
    return ToolStarted(call=item.id, name=_name(item), detail=detail_of(item))


def tool_ended(item: Item, *, skipped: bool = False, stopped: bool = False) -> ToolEnded:
    status: ToolStatus = "completed"
    output = output_of(item)
    if skipped:
        status, output = "skipped", SKIPPED
    elif item.status == "declined":
        status = "declined"
    elif item.status == "failed" and stopped:
        status = "cancelled"
    elif item.status == "failed":
        status = "failed"
    return ToolEnded(
        call=item.id,
        name=_name(item),
        detail=detail_of(item),
        status=status,
        output=output,
        changed_files=tuple(change.path for change in item.changes if status == "completed"),
    )


def _name(item: Item) -> str:
    return item.tool or _TOOL_NAMES[item.type]
