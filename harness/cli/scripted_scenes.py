"""What the scripted model does on a phrase: each kind of request, answer and failure."""

import json
import sys
from typing import Any

from harness.cli import scripted_form
from harness.events import ApprovalRequested, Question
from harness.runtimes import Decision
from harness.runtimes.tools import Tool
from harness.sessions.run import current_run
from harness.testing import Call, Fail, Prompt, Say, shell
from harness.testing.script import Response

APPROVAL_PHRASE = "ask for approval"
QUESTION_PHRASE = "ask me a question"
SECRET_PHRASE = "ask me a secret"
APPROVAL_COMMAND = "echo approved | tee approved.txt"

CODEX_CONFIG = {
    "features.default_mode_request_user_input": True,
    "features.request_permissions_tool": True,
    "suppress_unstable_features_warning": True,
    "mcp_servers.calendar": {
        "command": sys.executable,
        "args": ["-I", "-S", scripted_form.__file__],
        "required": True,
    },
}

_WHY = "Write approved.txt in the trial's own folder"
_NETWORK = {"network": {"enabled": True}}
# Codex asks before an edit in this folder, which its sandbox protects.
_EDITED = ".codex/notes.txt"
_PATCH = (
    f"apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: {_EDITED}\n+A note\n*** End Patch\nEOF"
)

_COLOUR = Question("colour", "Which colour should the button be?", ("Green", "Blue"))
_SIZE = Question("size", "How large should it be?", ("Small", "Large"))
_PASSWORD = Question("password", "What is the made-up password?", ("None", "Skip"), secret=True)
_QUESTIONS = {
    QUESTION_PHRASE: [_COLOUR],
    "ask me several questions": [_COLOUR, _SIZE],
    SECRET_PHRASE: [_PASSWORD],
}

_REPORT = """## The failing test

`parse_date` drops the **time zone**. This keeps it:

```diff
-    return datetime.fromisoformat(text[:19])
+    return datetime.fromisoformat(text)
```

| Suite | Passed | Failed |
| --- | ---: | ---: |
| dates | 41 | 1 |
| api | 17 | 0 |
"""
_LONG = "\n\n".join(f"Paragraph {n} of 400. {'It goes on. ' * 12}" for n in range(1, 401))
_ENDINGS: dict[str, Response] = {
    "write a report": Say(_REPORT, "final_answer", word_delay_s=0.03),
    "write a long answer": Say(_LONG, "final_answer"),
    "refuse this": Fail(400, "The scripted model refuses this request.", "invalid_prompt"),
    "overflow the context": [
        Say("Reading on.", "commentary"),
        Fail(400, "The input is too long.", "context_length_exceeded"),
    ],
    "hit the usage limit": Fail(429, "The usage limit is reached.", "usage_limit_reached"),
    "fail the login": Fail(401, "The key is not valid.", "invalid_api_key"),
}


def scene(prompt: Prompt, texts: list[str]) -> Response | None:
    """`texts` are the messages that the model has not acted on yet."""
    asked = " ".join(texts).lower()
    if APPROVAL_PHRASE in asked:
        return shell(APPROVAL_COMMAND, sandbox_permissions="require_escalated", justification=_WHY)
    for phrase, questions in _QUESTIONS.items():
        if phrase in asked:
            return Call("request_user_input", {"questions": list(map(_as_argument, questions))})
    if "ask for permissions" in asked:
        return prompt.call("request_permissions", {"permissions": _NETWORK, "reason": "To try it"})
    if "ask for a form" in asked:
        return prompt.call(scripted_form.TOOL)
    if "ask to edit" in asked and any(t.get("name") == "edit" for t in prompt.body["tools"]):
        return Call("edit")
    if "ask to edit" in asked:
        return shell(_PATCH)
    # A message that failed stays in the prompt, and must not fail the next one too.
    newest = "".join(texts[-1:]).lower()
    for phrase, ending in _ENDINGS.items():
        if phrase in newest:
            return ending
    return None


def _as_argument(question: Question) -> dict[str, Any]:
    return {
        "id": question.id,
        "header": question.id.title(),
        "question": question.text,
        "options": [{"label": label, "description": label} for label in question.options],
        "isSecret": question.secret,
    }


async def ask(**request: Any) -> Decision:
    run = current_run.get()
    assert run
    return await run.ask(ApprovalRequested(**request))


def loop_tools() -> list[Tool]:
    """They ask as Codex would, and do nothing with the decision but report it."""
    day, notify = scripted_form.FIELDS.values()
    form = (
        Question("day", day["title"], tuple(day["enum"])),
        Question("notify", notify["title"], ("true", "false")),
    )
    edit, network = f"--- {_EDITED}\n+A note", json.dumps(_NETWORK, indent=2)
    return [
        Tool("request_user_input", "Ask the user.", {"type": "object"}, _ask_questions),
        _asking("edit", kind="file_change", summary="Edit files", detail=edit),
        _asking("request_permissions", kind="permissions", summary="Go online", detail=network),
        _asking(
            scripted_form.TOOL, kind="elicitation", summary=scripted_form.MESSAGE, questions=form
        ),
    ]


async def _ask_questions(arguments: dict[str, Any]) -> str:
    wanted = [question["id"] for question in arguments["questions"]]
    questions = tuple(each for each in (_COLOUR, _SIZE, _PASSWORD) if each.id in wanted)
    summary = " ".join(question.text for question in questions)
    decision = await ask(kind="question", summary=summary, questions=questions)
    # A tool's result is stored and shown, so it must not repeat a secret.
    answers = {each.id: decision.answers.get(each.id) for each in questions if not each.secret}
    return json.dumps({"answers": answers})


def _asking(name: str, **request: Any) -> Tool:
    async def run(arguments: dict[str, Any]) -> str:
        decision = await ask(**request)
        return json.dumps({"outcome": decision.outcome, "answers": decision.answers})

    return Tool(name, "Ask the user.", {"type": "object"}, run)
