"""The server's requests: what each asks of people or of a host tool, and how it is answered."""

import io
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from harness.events import ApprovalRequested, Question
from harness.runtimes.codex.agents_md import inject_message
from harness.runtimes.contract import Decision
from harness.runtimes.tools import Tool, ToolResult
from protocol import CodexClient, CodexError, ServerRequest, refuse
from protocol.connection import Connection, off_record
from protocol.messages import FileChange, Item

_MAX_KEPT = 256
"""Finished answers, any of which may have been lost on its way."""
_EXPIRED = (
    "[midturn request expired] Your request for approval or input expired, because nobody "
    "responded in time. Whatever the tool's result says, nobody rejected it, and nobody approved "
    "it. Do not work around it. Say what you were waiting for, so that someone can ask again."
)
_JSON_TYPES = ("boolean", "integer", "number")
"""The types of a form's fields whose answers are written as in JSON."""
_BOUNDS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
_WHOLE_FILES = {
    "add": ("+", "the file's whole new content"),
    "delete": ("-", "the file is deleted"),
}


class _Answer:
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.ready = anyio.Event()
        self.value: Any = None
        self.error: Exception | None = None

    async def work_out(self, respond: Callable[[], Awaitable[Any]]) -> None:
        with self.scope:
            try:
                self.value = await respond()
            except Exception as error:
                self.error = error
            self.ready.set()


class Answers:
    """Lets one run's answers outlive the connection on which they were asked for.

    Codex puts every request that is still open to a client that resumes the thread, under its old
    id. To start afresh on it would run a host tool twice, and ask people for one approval twice.
    """

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._answers: dict[tuple[int | str, str], _Answer] = {}
        self._open: dict[int | str, Connection] = {}

    async def get(
        self, request: ServerRequest, connection: Connection, respond: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Cancelling this cancels `respond`, unless it is for the loss of `connection`."""
        key = request.id, request.method
        if key not in self._answers:
            finished = [old for old, answer in self._answers.items() if answer.ready.is_set()]
            for old in finished[:-_MAX_KEPT]:
                del self._answers[old]
            self._answers[key] = _Answer()
            self._tasks.start_soon(self._answers[key].work_out, respond)
        answer = self._answers[key]
        self._open[request.id] = connection
        try:
            await answer.ready.wait()
        finally:
            if self._open.get(request.id) is connection:
                del self._open[request.id]
            if not (answer.ready.is_set() or connection.failure):
                answer.scope.cancel()
                self._answers.pop(key, None)
        if answer.error:
            raise answer.error
        return answer.value

    def withdraw(self) -> None:
        """Leave the open requests unanswered on their connection."""
        for request_id, connection in self._open.items():
            connection.withdraw(request_id)

    def cancel(self) -> None:
        """For a stop. An approval that has not reached the server yet is taken back, too."""
        self.withdraw()
        for answer in self._answers.values():
            answer.scope.cancel()
        self._answers.clear()


def tool_spec(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description}
    return {"type": "function", **fields, "inputSchema": dict(tool.parameters)}


def tool_reply(result: ToolResult) -> dict[str, Any]:
    content = [{"type": "inputText", "text": result.text}]
    return {"success": not result.failed, "contentItems": content}


async def tell_of_expiry(client: CodexClient, request: ServerRequest) -> None:
    """Codex words every refusal as the user's, so this goes into the history before ours is sent.

    The model reads it with the refusal, in the same call. Cassettes are left without it.
    """
    with off_record(), suppress(CodexError):
        await inject_message(client, request.params["threadId"], "developer", _EXPIRED)


async def reply(request: ServerRequest, approval: ApprovalRequested, decision: Decision) -> Any:
    if decision.outcome == "withdrawn":
        # Declining would let the model go on. The interrupt withdraws the request instead.
        await anyio.sleep_forever()
    if decision.outcome not in ("approved", "answered"):
        return await refuse(request)
    return _grant(approval, request.params, decision)


def describe(request: ServerRequest, open_tools: Mapping[str, Item]) -> ApprovalRequested | None:
    params = request.params

    def summary(what: str) -> str:
        if params.get("reason"):
            return f"{what}: {params['reason']}"
        return what

    match request.method:
        case "item/commandExecution/requestApproval":
            extras = {
                key: params.get(key) for key in ("additionalPermissions", "networkApprovalContext")
            }
            lines = (f"{key}: {json.dumps(value)}" for key, value in extras.items() if value)
            detail = "\n".join(filter(None, (params.get("command"), *lines)))
            return ApprovalRequested(
                kind="command",
                summary=summary("Run a command"),
                detail=detail,
                covers=_command(params),
            )
        case "item/fileChange/requestApproval":
            item = open_tools.get(params.get("itemId", ""))
            diffs = ["[The changes cannot be shown: Codex began them while it was disconnected.]"]
            covers: tuple[str, ...] = ()
            if item:
                diffs = [_as_diff(change) for change in item.changes]
                covers = tuple(each for change in item.changes for each in _edits(change))
            if params.get("grantRoot"):
                covers = ()
                diffs.append(f"Also allows writing under {params['grantRoot']}")
            detail = "\n".join(diffs)
            return ApprovalRequested(
                kind="file_change",
                summary=summary("Edit files"),
                detail=detail,
                covers=covers,
            )
        case "item/permissions/requestApproval":
            detail = json.dumps(params.get("permissions"), indent=2)
            return ApprovalRequested(
                kind="permissions",
                summary=summary("Grant permissions for this run"),
                detail=detail,
                covers=(detail,),
            )
        case "item/tool/requestUserInput":
            questions = tuple(map(_question, params.get("questions", ())))
            text = " ".join(question.text for question in questions)
            return ApprovalRequested(kind="question", summary=text, questions=questions)
        case "mcpServer/elicitation/request":
            required = (params.get("requestedSchema") or {}).get("required") or ()
            fields = _form(params).items()
            questions = tuple(_field(name, spec, name in required) for name, spec in fields)
            text = f"{params.get('serverName')}: {params.get('message') or params.get('title')}"
            return ApprovalRequested(
                kind="elicitation", summary=text, detail=_subject(params), questions=questions
            )
    return None


def _command(params: dict[str, Any]) -> tuple[str, ...]:
    """The same command in the same place, with the same rights. What is typed into one that is
    running could mean anything the next time."""
    if params.get("kind", "command") != "command" or not params.get("command"):
        return ()
    keys = ("command", "cwd", "environmentId", "additionalPermissions", "networkApprovalContext")
    return (json.dumps({key: params[key] for key in keys if params.get(key)}),)


def _edits(change: FileChange) -> list[str]:
    if change.kind and change.kind.move_path:
        return [f"delete {change.path}", f"write {change.kind.move_path}"]
    if change.kind and change.kind.type == "delete":
        return [f"delete {change.path}"]
    return [f"write {change.path}"]


def _as_diff(change: FileChange) -> str:
    """Codex gives the same text for a file that it adds as for one that it deletes."""
    if change.kind is None or change.kind.type not in _WHOLE_FILES:
        return f"--- {change.path}\n{change.diff}"
    sign, remark = _WHOLE_FILES[change.kind.type]
    lines = "".join(sign + line for line in io.StringIO(change.diff))
    return f"--- {change.path}\n@@ {remark} @@\n{lines}"


def _subject(params: dict[str, Any]) -> str:
    """Codex asks for approval of an MCP tool call as an elicitation, with the arguments beside."""
    meta = params.get("_meta")
    if isinstance(meta, dict) and meta.get("tool_params") is not None:
        return json.dumps(meta["tool_params"], ensure_ascii=False)
    return str(params.get("url") or "")


def _question(raw: dict[str, Any]) -> Question:
    options = tuple(option["label"] for option in raw.get("options") or ())
    return Question(raw["id"], raw["question"], options, bool(raw.get("isSecret")))


def _form(params: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict((params.get("requestedSchema") or {}).get("properties") or {})


def _field(name: str, spec: dict[str, Any], required: bool) -> Question:
    choices = spec.get("items", spec)
    titled = choices.get("oneOf") or choices.get("anyOf") or ()
    options = choices.get("enum") or [option.get("const") for option in titled]
    if spec.get("type") == "boolean":
        options = ["true", "false"]
    text = spec.get("description") or spec.get("title") or name
    lowest, highest = _BOUNDS.get(str(spec.get("type")), ("minimum", "maximum"))
    return Question(
        name,
        text,
        tuple(map(str, options)),
        required=required,
        type=spec["type"] if spec.get("type") in (*_JSON_TYPES, "array") else "string",
        minimum=spec.get(lowest),
        maximum=spec.get(highest),
        format=spec.get("format"),
    )


def _grant(approval: ApprovalRequested, params: dict[str, Any], decision: Decision) -> Any:
    answers = decision.answers
    match approval.kind:
        case "permissions":
            return {"permissions": params["permissions"], "scope": "turn"}
        case "question":
            return {"answers": {key: {"answers": values} for key, values in answers.items()}}
        case "elicitation":
            form = _form(params)
            content = {key: _typed(form[key], values) for key, values in answers.items() if values}
            return {"action": "accept", "content": content}
    return {"decision": "accept"}


def _typed(spec: dict[str, Any], values: list[str]) -> Any:
    """Answers are text, and a form wants each in its field's type. The session has checked them."""
    if spec.get("type") == "array":
        return values
    if spec.get("type") in _JSON_TYPES:
        return json.loads(values[0])
    return values[0]
