"""Says which of several remote servers a session works on.

A thread stays on the server that has it. The servers are asked, so nothing is stored, and it does
not matter how a host orders the list or spells its URLs. Only a new conversation is placed.
"""

import hashlib
from collections.abc import Sequence
from typing import Protocol, TypeVar

import anyio

from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.server import Supervisor, Unavailable
from harness.runtimes.codex.threads import find_thread
from protocol import CodexError

_OTHERS_WAIT_S = 1
"""Servers may share a home. Then all have the thread, and the one that has it loaded counts."""


class Server(Protocol):
    @property
    def url(self) -> str | None: ...

    @property
    def supervisor(self) -> Supervisor: ...

    @property
    def owners(self) -> Owners: ...


S = TypeVar("S", bound=Server)


async def server_for(servers: Sequence[S], session: str, thread: str | None) -> S:
    """Raises `Unavailable` if the thread may be on a server that cannot be reached."""
    if len(servers) == 1:
        return servers[0]
    if thread:
        found = await _holder(servers, thread)
        if found:
            return found
    for server in servers:
        if session in server.owners.by_session and _is_up(server):
            return server  # What it left running before `/new` is there.
    for server in servers:
        server.supervisor.try_again()
    return max(servers, key=lambda server: (_is_up(server), _weight(server, session)))


async def _holder(servers: Sequence[S], thread: str) -> S | None:
    for server in servers:
        if thread in server.owners.by_thread:
            return server
    holders: list[S] = []
    failures: list[CodexError] = []

    async def ask(server: S, waiting: anyio.CancelScope) -> None:
        try:
            found = await find_thread(await server.supervisor.link(), thread)
        except CodexError as error:
            failures.append(error)
            return
        if found and found.status.type != "notLoaded":
            holders.insert(0, server)
            waiting.cancel()
        elif found:
            holders.append(server)
            waiting.deadline = min(waiting.deadline, anyio.current_time() + _OTHERS_WAIT_S)

    async with anyio.create_task_group() as tasks:
        for server in servers:
            tasks.start_soon(ask, server, tasks.cancel_scope)
    if holders:
        return holders[0]
    if failures:
        raise Unavailable(f"the thread may be on a server that does not answer: {failures[0]}")
    return None


def _is_up(server: Server) -> bool:
    link = server.supervisor.current
    return link is not None and link.usable


def _weight(server: Server, session: str) -> bytes:
    return hashlib.sha256(ascii((server.url, session)).encode()).digest()
