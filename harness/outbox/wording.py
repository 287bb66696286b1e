"""The text of a post, for the events that have none that a person could read."""

from harness.events import ApprovalRequested, Attachment, ReceiptChanged
from harness.queue.model import State
from harness.queue.text import clip

_MAX_DETAIL_CHARS = 3000

_FATES = {
    State.REJECTED: "Not accepted",
    State.DROPPED: "Dropped",
    State.SUMMARIZED: "Passed on only as a summary",
    State.CANCELLED: "Cancelled",
    State.INTERRUPTED: "Interrupted",
    State.FAILED: "Failed",
}


def of_unanswered(receipt: ReceiptChanged) -> str:
    reason = receipt.reason or "no reason was given"
    return f"{_FATES[receipt.state]}: {reason.rstrip().removesuffix('.')}."


def of_attachment(attachment: Attachment) -> str:
    return f"The agent made a file: {attachment.name} ({attachment.size:,} bytes)."


def of_request(request: ApprovalRequested) -> str:
    paragraphs = [request.summary]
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
        paragraphs.append(f"Reply /approve {request.request_id} or /deny {request.request_id}")
    return "\n\n".join(paragraphs)


def _fenced(code: str) -> str:
    """With a fence that the code cannot close, so that it cannot pass for our own words."""
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}\n{code}\n{fence}"
