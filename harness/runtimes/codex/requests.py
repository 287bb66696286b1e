"""Answers the server's requests: approvals, questions and calls of host tools."""

import io
import json
from collections.abc import Mapping
from typing import Any

import anyio

from harness.events import ApprovalRequested, Question
from harness.runtimes.codex.driver import TurnDriver
from harness.runtimes.codex.own_work.session_work import Child
from harness.runtimes.contract import SKIPPED, Decision
from harness.runtimes.tools import Tool, ToolResult
from protocol import ServerRequest, refuse
from protocol.messages import FileChange, Item

_WHOLE_FILES = {
    "add": ("+", "the file's whole new content"),
    "delete": ("-", "the file is deleted"),
}


def tool_spec(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description}
    return {"type": "function", **fields, "inputSchema": dict(tool.parameters)}


async def answer(
    request: ServerRequest, turn: TurnDriver, tools: Mapping[str, Tool], guard: bool
) -> Any:
    params = request.params
    if request.method == "item/tool/call" and params.get("tool") in tools:
        result = await _call(tools[params["tool"]], params, turn, guard)
        content = [{"type": "inputText", "text": result.text}]
        return {"success": not result.failed, "contentItems": content}
    approval = _describe(request, turn.tracker.items.open_tools)
    if approval is None:
        return await refuse(request)
    turn.calling_tool()
    if approval.kind in ("question", "permissions"):
        turn.asked(params.get("itemId", ""))
    decision = await turn.run.ask(approval, yield_to_steer=guard)
    if decision.outcome == "skipped":
        turn.skipped_tool(params.get("itemId", ""))
    return await _reply(request, approval, decision)


async def answer_subagent(request: ServerRequest, child: Child) -> Any:
    """Codex gives a subagent no host tools."""
    approval = _describe(request, child.tracker.open_tools)
    if approval is None:
        return await refuse(request)
    decision = await child.line.ask(approval)
    if approval.kind == "command" and decision.outcome == "approved":
        child.tracker.approved(request.params.get("itemId", ""), request.params.get("command"))
    return await _reply(request, approval, decision)


async def _reply(request: ServerRequest, approval: ApprovalRequested, decision: Decision) -> Any:
    if decision.outcome == "withdrawn":
        # Declining would let the model go on. The interrupt withdraws the request instead.
        await anyio.sleep_forever()
    if decision.outcome not in ("approved", "answered"):
        return await refuse(request)
    return _grant(approval, request.params, decision)


async def _call(tool: Tool, params: dict[str, Any], turn: TurnDriver, guard: bool) -> ToolResult:
    run = turn.run
    complaint = await run.check_arguments(tool, params.get("arguments"))
    if complaint:
        return ToolResult(complaint, failed=True)
    if guard and await run.checkpoint():
        turn.skipped_tool(params.get("callId", ""))
        return ToolResult(SKIPPED, failed=True)
    if run.stopping:
        await anyio.sleep_forever()
    return await run.invoke(tool, params["arguments"])


def _describe(request: ServerRequest, open_tools: Mapping[str, Item]) -> ApprovalRequested | None:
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
                kind="command", summary=summary("Run a command"), detail=detail
            )
        case "item/fileChange/requestApproval":
            item = open_tools.get(params.get("itemId", ""))
            diffs = ["[The changes cannot be shown: Codex began them while it was disconnected.]"]
            if item:
                diffs = [_as_diff(change) for change in item.changes]
            if params.get("grantRoot"):
                diffs.append(f"Also allows writing under {params['grantRoot']}")
            detail = "\n".join(diffs)
            return ApprovalRequested(
                kind="file_change", summary=summary("Edit files"), detail=detail
            )
        case "item/permissions/requestApproval":
            detail = json.dumps(params.get("permissions"), indent=2)
            return ApprovalRequested(
                kind="permissions", summary=summary("Grant permissions for this run"), detail=detail
            )
        case "item/tool/requestUserInput":
            questions = tuple(map(_question, params.get("questions", ())))
            text = " ".join(question.text for question in questions)
            return ApprovalRequested(kind="question", summary=text, questions=questions)
        case "mcpServer/elicitation/request":
            questions = tuple(_field(name, spec) for name, spec in _form(params).items())
            text = f"{params.get('serverName')}: {params.get('message') or params.get('title')}"
            return ApprovalRequested(
                kind="elicitation", summary=text, detail=_subject(params), questions=questions
            )
    return None


def _as_diff(change: FileChange) -> str:
    """Codex gives the same text for a file that it adds as for one that it deletes."""
    if change.kind is None or change.kind.type not in _WHOLE_FILES:
        return f"--- {change.path}\n{change.diff}"
    sign, remark = _WHOLE_FILES[change.kind.type]
    lines = "".join(sign + line for line in io.StringIO(change.diff))
    return f"--- {change.path}\n@@ {remark} @@\n{lines}"


def _subject(params: dict[str, Any]) -> str:
    """Codex asks leave for an MCP tool as an elicitation, with the call's arguments on the side."""
    meta = params.get("_meta")
    if isinstance(meta, dict) and meta.get("tool_params") is not None:
        return json.dumps(meta["tool_params"], ensure_ascii=False)
    return str(params.get("url") or "")


def _question(raw: dict[str, Any]) -> Question:
    options = tuple(option["label"] for option in raw.get("options") or ())
    return Question(raw["id"], raw["question"], options, bool(raw.get("isSecret")))


def _form(params: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict((params.get("requestedSchema") or {}).get("properties") or {})


def _field(name: str, spec: dict[str, Any]) -> Question:
    choices = spec.get("items", spec)
    titled = choices.get("oneOf") or choices.get("anyOf") or ()
    options = choices.get("enum") or [option.get("const") for option in titled]
    if spec.get("type") == "boolean":
        options = ["true", "false"]
    text = spec.get("description") or spec.get("title") or name
    return Question(name, text, tuple(map(str, options)))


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
    """Answers are text, and a form wants each in its field's type. It is the judge of a bad one."""
    if spec.get("type") == "array":
        return values
    if spec.get("type") in ("boolean", "integer", "number"):
        try:
            return json.loads(values[0].lower())
        except ValueError:
            pass
    return values[0]
