"""What plain text means to a session's open requests: an answer, a correction, or neither.

Only the words of someone who may answer a question touch it. Plain text never approves, and is
never taken for a secret.
"""

from typing import NamedTuple

from harness import wording
from harness.events import ApprovalRequested, Question
from harness.queue.commands import bare_word, is_yes
from harness.queue.message import Message
from harness.sessions.approvals import Approvals

_MAX_ANSWER_CHARS = 4000
_RECOMMENDED = " (recommended)"
"""Codex has the model put this behind the choice that it would take."""


class Answer(NamedTuple):
    request: ApprovalRequested
    answers: dict[str, str]


def questions_for(message: Message, approvals: Approvals) -> list[ApprovalRequested]:
    """The open requests with questions that the message's sender may answer, oldest first."""

    def may_answer(request: ApprovalRequested) -> bool:
        if message.role is None:
            return message.sender == request.sender
        return approvals.may_settle(message.role, request, "answer")

    return [each for each in approvals.requests if each.questions and may_answer(each)]


def find_answer(text: str, requests: list[ApprovalRequested]) -> Answer | None:
    """The first request for each of whose questions the text has a choice, one on each line."""
    if len(text) > _MAX_ANSWER_CHARS:
        return None
    lines = [line for line in text.splitlines() if line.strip()]
    for request in requests:
        if len(lines) != len(request.questions):
            continue
        chosen = {q.id: _choice(q, line) for q, line in zip(request.questions, lines, strict=True)}
        answers = {id: choice for id, choice in chosen.items() if choice is not None}
        if len(answers) == len(chosen):
            return Answer(request, answers)
    return None


def _choice(question: Question, line: str) -> str | None:
    if question.secret:
        return None
    if line.strip() in question.options:
        return line.strip()
    word = bare_word(line)
    found = []
    for number, option in enumerate(question.options, 1):
        label = bare_word(option) or ""
        if word and word in (label, label.removesuffix(_RECOMMENDED), f"#{number}"):
            found.append(option)
    if len(found) == 1:
        return found[0]
    return None


def secret_warning(requests: list[ApprovalRequested]) -> str | None:
    """What to tell someone whose text may be the secret that one of these requests asks for."""
    for request in requests:
        if any(question.secret for question in request.questions):
            return (
                "Nothing changed: the agent asks for a secret, and none is taken from a chat. Your "
                "message was neither read nor kept. If it has the secret, delete it. To say "
                f"something else, use /steer TEXT. To decline, use /deny {request.request_id}"
            )
    return None


def approval_hint(text: str, approvals: Approvals) -> str | None:
    """What to tell someone who writes a plain yes while an approval is open."""
    waiting = [request for request in approvals.requests if not request.questions]
    if not (waiting and is_yes(text)):
        return None
    return f"Nothing changed: a plain yes does not approve. {wording.how_to_decide(waiting[0])}"


def still_open(request: ApprovalRequested) -> str:
    """What to tell someone whose text may be an objection to this approval."""
    id = request.request_id
    return (
        f"Request {id} is still open. If it is approved, it goes ahead before the agent reads your "
        f"message. To refuse it, reply /deny {id}, and your message follows as the reason."
    )
