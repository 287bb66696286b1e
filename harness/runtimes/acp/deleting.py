"""Has an ACP agent delete conversations, in a process that does nothing else."""

import logging
from collections.abc import Sequence
from typing import Any

from harness.runtimes.acp import messages
from harness.runtimes.acp.link import Versioned
from harness.runtimes.acp.messages import dig, text_at
from harness.runtimes.child.link import REQUEST_TIMEOUT_S, decode
from protocol.connection import Connection, Peer, open_connection
from protocol.errors import RpcError
from protocol.messages import ServerRequest
from protocol.transports.base import Transport

_HELLO = {
    "protocolVersion": messages.VERSION,
    "clientInfo": {"name": "midturn", "version": "1"},
    # For a client without this extension, codex-acp only archives what it is told to delete.
    "clientCapabilities": {
        "_meta": {"jetbrains": {"air": {"version": 1, "capabilities": ["sessionIndex"]}}}
    },
}
_MAX_UNCHECKED = 10
"""OpenCode's command takes seconds, so of more conversations it gets only those that it has."""

log = logging.getLogger("midturn.agent")


async def delete_sessions(
    name: str, child: Transport, threads: Sequence[str], cwd: str
) -> list[str]:
    """Returns those that are left to OpenCode's command line. Raises an `AgentError`."""
    async with open_connection(
        Versioned(child),
        on_notification=lambda notification: None,
        on_request=_refuse,
        timeout_s=REQUEST_TIMEOUT_S,
        peer=Peer(name, messages.read_error),
    ) as connection:
        reply = await connection.request("initialize", _HELLO)
        agent = decode(reply, messages.Initialized, "greeting")
        if dig(agent.agent_capabilities, "sessionCapabilities", "delete") is not None:
            for thread in threads:
                await _delete(connection, thread)
        elif text_at(agent.agent_info, "name") == "OpenCode":
            # Its command fails on any other id, such as that of a runtime which it has replaced.
            threads = [thread for thread in threads if thread.startswith("ses")]
            if len(threads) <= _MAX_UNCHECKED:
                return threads
            return [thread for thread in threads if await _can_resume(connection, thread, cwd)]
        elif dig(agent.agent_capabilities, "loadSession"):
            log.warning("%s cannot delete a conversation, so it keeps %s", name, ", ".join(threads))
    return []


async def _delete(connection: Connection, thread: str) -> None:
    try:
        await connection.request("session/delete", {"sessionId": thread})
    except RpcError as error:
        if error.code != messages.NOT_FOUND:
            raise


async def _can_resume(connection: Connection, thread: str, cwd: str) -> bool:
    try:
        params = {"sessionId": thread, "cwd": cwd, "mcpServers": []}
        await connection.request("session/resume", params)
    except RpcError:
        return False
    return True


async def _refuse(request: ServerRequest) -> Any:
    raise RpcError(-32601, f"this client does not handle {request.method}")
