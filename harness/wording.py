"""What people read about receipts, runs and requests, in a chat, a terminal or the console.

Each table has an entry for every value of its key's type, which `tests/test_wording.py` checks.
The console gets the same tables as a JavaScript module, from `gateway/pages.py`.
"""

from collections.abc import Iterable

from harness.events import ApprovalRequested, ApprovalResolved, Attachment, ReceiptChanged
from harness.queue.model import Fallback, RunKind, State, Via
from harness.queue.settings import Mode
from harness.queue.text import clip

_MAX_DETAIL_CHARS = 3000
_LISTED = 20

MODES = {
    Mode.STEER: "Messages join the active run",
    Mode.QUEUE: "Messages join the run one by one",
    Mode.STEER_BACKLOG: "Messages join the run, then run again",
    Mode.FOLLOWUP: "Each message waits for its own run",
    Mode.COLLECT: "Messages wait, and share the next run",
    Mode.INTERRUPT: "A message aborts the active run",
}

# Receipts

WHY_WAITING = {
    "quiet_window": "in the quiet window",
    "run_active": "until this run ends",
    "runtime": "until the runtime can take it",
    "lane": "for a free slot",
    "earlier": "behind an earlier message",
    "permissions": "for a run of its own role",
    "paused": "while the queue is paused",
}
"""Each completes "It waits ..."."""

FALLBACKS = {
    Fallback.REVIEW: "a review cannot be steered",
    Fallback.COMPACT: "a compaction cannot be steered",
    Fallback.TURN_ENDED: "the run ended first",
    Fallback.REFUSED: "the runtime refused the steer",
    Fallback.BEHIND_EARLIER: "an earlier message was waiting",
    Fallback.RUNTIME_LOST: "the runtime was lost",
    Fallback.PERMISSIONS: "the run has another role",
}
"""Each completes "It did not steer, because ..."."""

VIA_LABELS = {
    Via.START: "Started a run",
    Via.STEER: "Steered",
    Via.FOLLOWUP: "Followup",
    Via.COLLECT: "Collected",
}

VIA_PHRASES = {
    Via.START: "",
    Via.STEER: "as a steer",
    Via.FOLLOWUP: "as a followup",
    Via.COLLECT: "in a collected run",
}
"""Each completes "It was answered ...". To start a run is the usual way, and goes unsaid."""

UNANSWERED = {
    State.REJECTED: "Not accepted",
    State.DROPPED: "Dropped",
    State.SUMMARIZED: "Passed on only as a summary",
    State.CANCELLED: "Cancelled",
    State.INTERRUPTED: "Interrupted",
    State.FAILED: "Failed",
}
"""The outcomes that leave a message without a reply."""

# Runs

RUN_ACTIVITIES = {
    RunKind.TURN: "working",
    RunKind.REVIEW: "reviewing",
    RunKind.COMPACT: "compacting",
    RunKind.RECOVER: "recovering",
    RunKind.AGENT: "working by itself",
    RunKind.STOP: "stopping",
}

DURING_RUN = {
    RunKind.TURN: "while the model worked",
    RunKind.REVIEW: "during a review",
    RunKind.COMPACT: "during a compaction",
    RunKind.RECOVER: "during recovery",
    RunKind.AGENT: "while the agent worked by itself",
    RunKind.STOP: "during a stop",
}
"""Each completes "The message arrived ..."."""

RUN_ENDINGS = {"completed": "Finished", "interrupted": "Stopped", "failed": "Failed"}

TOOL_STATUSES = {
    "completed": "completed",
    "failed": "failed",
    "skipped": "skipped",
    "declined": "declined",
    "cancelled": "cancelled",
    "left_running": "left running",
}

# Requests

REQUEST_TITLES = {
    "command": "Run this command?",
    "file_change": "Make this change?",
    "permissions": "Grant these permissions?",
    "question": "The agent asks",
    "elicitation": "A tool asks",
}

REQUEST_OUTCOMES = {
    "approved": "Approved",
    "denied": "Denied",
    "answered": "Answered",
    "expired": "Expired: nobody decided in time",
    "withdrawn": "Withdrawn: the agent no longer waits for it",
    "skipped": "Closed: the agent reads the newer message instead",
}


def counted(number: int, noun: str) -> str:
    """Put a number before a noun whose plural ends in s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def section(title: str, items: Iterable[str]) -> list[str]:
    """Give the lines of a list with its title and its count, or none if it is empty."""
    lines = [f"- {item}" for item in items]
    if not lines:
        return []
    shown = [f"{title} ({len(lines)}):", *lines[:_LISTED]]
    if len(lines) > _LISTED:
        shown.append(f"- and {len(lines) - _LISTED} more")
    return shown


def of_unanswered(receipt: ReceiptChanged) -> str:
    """Say why a message gets no reply. Its state must be one of `UNANSWERED`."""
    reason = receipt.reason or "no reason was given"
    return f"{UNANSWERED[receipt.state]}: {reason.rstrip().removesuffix('.')}."


def of_refused_command(command: str) -> str:
    """Say that the sender may not use `command`, which is named with its slash."""
    return f"Nothing changed: you are not allowed to use {command} here."


def of_attachment(attachment: Attachment) -> str:
    """Name a file for the chat, which is the agent's or a command's."""
    return f"File: {attachment.name} ({attachment.size:,} bytes)."


def repeats_question(request: ApprovalRequested) -> bool:
    """Whether a request's summary only says what its questions say."""
    texts = [question.text for question in request.questions]
    return bool(texts) and request.summary == " ".join(texts)


def of_request(request: ApprovalRequested) -> str:
    """Put a request as Markdown, with the commands that settle it."""
    paragraphs = [] if repeats_question(request) else [request.summary]
    if request.detail.strip() and request.detail != request.summary:
        paragraphs.append(_fenced(request.detail[:_MAX_DETAIL_CHARS]))
    if len(request.detail) > _MAX_DETAIL_CHARS:
        paragraphs.append(f"{len(request.detail) - _MAX_DETAIL_CHARS:,} more characters not shown.")
    for question in request.questions:
        options = (f"- {clip(option, 200)}" for option in question.options)
        paragraphs.append("\n".join([question.text, *options]))
    if request.questions:
        paragraphs.append(f"/deny {request.request_id} declines to answer.")
    else:
        paragraphs.append(how_to_decide(request))
    return "\n\n".join(paragraphs)


def how_to_decide(request: ApprovalRequested, prefix: str = "/") -> str:
    """Say which commands settle an approval. `prefix` is what a command begins with."""
    id = request.request_id
    text = f"Reply {prefix}approve {id} or {prefix}deny {id}, with a reason if you like"
    if request.offers_session:
        text += f". {prefix}approve {id} session also allows the same from now on"
    return text


def how_to_answer(request: ApprovalRequested, prefix: str) -> str:
    """Say how to answer a request's questions, in a chat whose connector takes `/answer`."""
    what = "your answer"
    if len(request.questions) > 1:
        what = "one line for each question"
    id = request.request_id
    if len(request.questions) == 1 and request.questions[0].options:
        other = "" if request.questions[0].options_only else ", or in your own words"
        return f"Reply with a choice, such as #1{other}. {prefix}deny declines."
    return f"Reply {prefix}answer {id} and {what}, or {prefix}deny {id}"


def of_resolution(resolved: ApprovalResolved) -> str:
    """Say how a request ended, and who decided it."""
    outcome = REQUEST_OUTCOMES[resolved.outcome]
    if resolved.for_session:
        outcome += " for this session"
    if resolved.by:
        return f"{outcome} by {resolved.by}."
    return f"{outcome}."


def _fenced(code: str) -> str:
    """Use a fence that the code cannot close, so that it cannot pass for our own words."""
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}\n{code}\n{fence}"
