"""The driver for Midturn itself, with its default settings and only its public API."""

import json
import sys
from importlib.metadata import version
from typing import Any

import anyio

from harness import CodexRuntime, Event, Harness, State, events


def tell(type: str, **members: object) -> None:
    print(json.dumps({"type": type, **members}), flush=True)


def status_of(receipt: events.ReceiptChanged) -> str:
    if receipt.state is State.ANSWERED:
        return "answered"
    if receipt.state in (State.CANCELLED, State.DROPPED, State.REJECTED):
        return "undelivered"
    return "failed"


def report(event: Event, asking: dict[str, str]) -> None:
    match event:
        case events.Reply():
            tell("reply", session=event.session, text=event.text)
        case events.ReceiptChanged() if event.state.final:
            tell("outcome", id=event.id, status=status_of(event), detail=event.reason)
        case events.ApprovalRequested():
            asking[event.request_id] = event.session
            tell("approval", session=event.session, request=event.request_id)


async def obey(agent: Harness, order: dict[str, Any], asking: dict[str, str]) -> None:
    match order["type"]:
        case "send":
            await agent.submit(order["session"], order["text"], message_id=order["id"])
        case "stop":
            await agent.stop(order["session"])
            tell("stopped", session=order["session"])
        case "decide" if order["approve"]:
            await agent.approve(asking[order["request"]], order["request"])
        case "decide":
            await agent.deny(asking[order["request"]], order["request"])


async def main() -> None:
    stdin = anyio.wrap_file(sys.stdin)
    start = json.loads(await stdin.readline())
    runtime = CodexRuntime(binary=start["codex"], cwd=start["cwd"])
    asking: dict[str, str] = {}  # The session of each request for approval.
    async with Harness(runtime, drain_s=0) as agent, agent.events() as stream:

        async def follow() -> None:
            async for event in stream:
                report(event, asking)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow)
            tell("ready", version=1, name=f"Midturn {version('midturn')}")
            async for line in stdin:
                tasks.start_soon(obey, agent, json.loads(line), asking)
            tasks.cancel_scope.cancel()


if __name__ == "__main__":
    anyio.run(main)
