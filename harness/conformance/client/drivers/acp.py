"""The driver for an agent that speaks ACP version 1, as a plain client: `acp COMMAND...`."""

import json
import sys
from collections import defaultdict
from typing import Any

import anyio

from harness.runtimes.acp.link import WithJsonRpcVersion
from protocol import CodexError, Notification, ServerRequest
from protocol.connection import Connection, open_connection
from protocol.transports.stdio import child_process

# Without this, a steer that comes too late starts a turn that no prompt waits for.
IDLE = {"steering": {"idleBehavior": "promptRequired"}}
sessions: dict[str, str] = {}  # The agent's id for each of the kit's sessions.
locks: dict[str, anyio.Lock] = defaultdict(anyio.Lock)  # A session has one prompt open at most.
prompts: dict[str, anyio.Future[dict[str, str]]] = {}  # The outcome of each open prompt.
texts: dict[str, str] = defaultdict(str)
decisions: dict[str, anyio.Future[bool]] = defaultdict(anyio.Future)


def tell(type: str, **members: object) -> None:
    print(json.dumps({"type": type, **members}), flush=True)


def hear(notification: Notification) -> None:
    update = notification.params.get("update", {})
    if update.get("sessionUpdate") == "agent_message_chunk":
        texts[notification.params["sessionId"]] += update["content"].get("text", "")


async def ask(request: ServerRequest) -> Any:
    session = next(name for name, id in sessions.items() if id == request.params["sessionId"])
    tell("approval", session=session, request=str(request.id))
    kind = "allow_once" if await decisions[str(request.id)] else "reject_once"
    option = next(each["optionId"] for each in request.params["options"] if each["kind"] == kind)
    return {"outcome": {"outcome": "selected", "optionId": option}}


async def call(agent: Connection, method: str, **params: object) -> Any:
    try:
        return json.loads(bytes(await agent.request(method, params, timeout_s=600)))
    except CodexError as error:
        return {"error": str(error)}


async def send(agent: Connection, order: dict[str, Any], cwd: str, can_steer: bool) -> Any:
    """Steer the open prompt, whose outcome the message then shares, or else wait for its end."""
    session, prompt = order["session"], [{"type": "text", "text": order["text"]}]
    if can_steer and (running := prompts.get(session)):
        steer = {"sessionId": sessions[session], "prompt": prompt, "_meta": IDLE}
        if (await call(agent, "_session/steering", **steer)).get("outcome") == "injected":
            return await running
    async with locks[session]:
        if session not in sessions:
            opened = await call(agent, "session/new", cwd=cwd, mcpServers=[])
            sessions[session] = opened.get("sessionId") or sys.exit(f"no session: {opened}")
        prompts[session] = running = anyio.Future()
        end = await call(agent, "session/prompt", sessionId=sessions[session], prompt=prompt)
        tell("reply", session=session, text=texts.pop(sessions[session], ""))
        status = "answered" if end.get("stopReason") == "end_turn" else "failed"
        prompts.pop(session).return_value = {"status": status, "detail": end.get("error")}
    return await running


async def obey(agent: Connection, order: dict[str, Any], cwd: str, can_steer: bool) -> None:
    if order["type"] == "send":
        tell("outcome", id=order["id"], **await send(agent, order, cwd, can_steer))
    elif order["type"] == "decide":
        decisions[order["request"]].return_value = order["approve"]
    else:
        await agent.notify("session/cancel", {"sessionId": sessions.get(order["session"], "")})
        if running := prompts.get(order["session"]):
            await running
        tell("stopped", session=order["session"])


async def main() -> None:
    start = json.loads(input())
    # codex-acp would otherwise run a Codex of its own, and have a model decide approvals.
    env = {"CODEX_PATH": start["codex"], "INITIAL_AGENT_MODE": "workspace-write"}
    async with (
        child_process("the agent", sys.argv[1:], "give its whole path", env=env) as child,
        open_connection(WithJsonRpcVersion(child), on_notification=hear, on_request=ask) as agent,
        anyio.create_task_group() as tasks,
    ):
        hello = json.loads(bytes(await agent.request("initialize", {"protocolVersion": 1})))
        info = hello.get("agentInfo") or {"name": sys.argv[1], "version": ""}
        can_steer = hello.get("_meta", {}).get("steering", {}).get("supported", False)
        tell("ready", version=1, name=f"{info['name']} {info['version']}")
        async for line in anyio.wrap_file(sys.stdin):
            tasks.start_soon(obey, agent, json.loads(line), start["cwd"], can_steer)
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    anyio.run(main)
