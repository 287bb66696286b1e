"""How an approval or a question reads in a chat, and how a question is answered there.

Approving and denying are the harness's own commands: a button only types one.
"""

import re

from harness import ConfigError, Harness, NotAllowed, UnknownRequest
from harness.connectors.composing import Block
from harness.connectors.markdown import render_code
from harness.connectors.platform import Button, Platform
from harness.events import ApprovalRequested

_MAX_OPTION_BUTTONS = 8
_PRESSED = re.compile(r"/(?:approve|deny) \w+|/answer \w+ #\d", re.A)


def describe(request: ApprovalRequested, platform: Platform) -> tuple[list[Block], list[Button]]:
    blocks = [Block(request.summary), Block(request.detail, render_code)]
    for question in request.questions:
        lines = [question.text]
        lines += [f"#{number} {option}" for number, option in enumerate(question.options, 1)]
        if question.secret:
            lines.append("This asks for a secret. All who can read this chat will see the answer.")
        blocks.append(Block("\n".join(lines)))

    prefix, request_id = platform.command_prefix, request.request_id
    buttons = []
    if not request.questions:
        how = f"{prefix}approve {request_id}"
        buttons.append(Button("Approve", f"/approve {request_id}"))
    elif len(request.questions) == 1:
        how = f"{prefix}answer {request_id} and your answer,"
        for number, option in enumerate(request.questions[0].options[:_MAX_OPTION_BUTTONS], 1):
            buttons.append(Button(option[:60].strip() or "…", f"/answer {request_id} #{number}"))
    else:
        how = f"{prefix}answer {request_id} and one line for each question,"
    buttons.append(Button("Deny", f"/deny {request_id}"))
    blocks.append(Block(f"Write {how} or {prefix}deny {request_id}"))
    if not platform.has_buttons:
        return blocks, []
    return blocks, buttons


def is_a_buttons_value(value: str) -> bool:
    return _PRESSED.fullmatch(value) is not None


async def answer(agent: Harness, session: str, argument: str, by: str, role: str | None) -> str:
    """Carry out `/answer ID TEXT`, and return what to say."""
    words = argument.split(maxsplit=1)
    try:
        if len(words) < 2:
            raise ConfigError("give the request's id, and then the answer")
        request = await _find(agent, session, words[0].lower())
        if role is None and by != request.sender:
            raise NotAllowed("only the person who started the run may answer")
        await agent.answer(session, request.request_id, _read(request, words[1]), by=by, role=role)
    except (ConfigError, NotAllowed, UnknownRequest) as error:
        return f"Nothing changed: {error}."
    return f"Answered {request.request_id}."


async def _find(agent: Harness, session: str, request_id: str) -> ApprovalRequested:
    for request in (await agent.status(session)).approvals:
        if request.request_id == request_id:
            return request
    raise UnknownRequest(f"no request {request_id!r:.60} is open in this session")


def _read(request: ApprovalRequested, text: str) -> dict[str, str]:
    questions, lines = request.questions, [text.strip()]
    if not questions:
        return {}  # The harness says what to do instead.
    if len(questions) > 1:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) != len(questions):
        raise ConfigError(f"there are {len(questions)} questions: give one line for each")
    answers = {}
    for question, line in zip(questions, lines, strict=True):
        options = {f"#{number}": option for number, option in enumerate(question.options, 1)}
        answers[question.id] = options.get(line, line)
    return answers
