"""Puts what earlier runs left behind out of the reach of a run with another setup.

- A command keeps the sandbox that it was started in, and the model can type into it.
- A finished subagent keeps its sandbox for as long as it is loaded, and the model can wake it. One
  that has to be loaded again gets the settings of the thread that wakes it.
- Codex remembers no approval: each is given for one request, or for one turn.
"""

from contextlib import suppress

from harness.runtimes.codex import stopping
from harness.runtimes.codex.options import NO_SETUP
from harness.runtimes.codex.own_work import ending, finding
from harness.runtimes.codex.own_work.owners import Owners
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.server import Unavailable
from harness.runtimes.codex.tracking.subagent import Life
from harness.runtimes.setup import Setup
from protocol import CodexClient, RpcError
from protocol.messages import Thread


class Handover:
    """From the setup that a session's thread was last made ready for, to that of a new run."""

    def __init__(
        self, client: CodexClient, owners: Owners, work: SessionWork, setup: Setup, timeout_s: float
    ) -> None:
        self._client = client
        self._owners = owners
        self._work = work
        self._timeout_s = timeout_s
        before = work.setup or NO_SETUP
        self.is_due = before != setup
        self._role_changes = before.role != setup.role

    async def end_known_work(self, thread: str) -> None:
        """Loading the thread afresh would end some of it too, but without a word."""
        work = self._work
        commands, stopped = work.commands(thread), 0
        why = "since the session's settings have changed"
        if self._role_changes:
            why = "since a run of another role begins"
            stopped = len(work.live_subagents())
        if stopped:
            try:
                await ending.end_subagents(self._client, self._owners, work, self._timeout_s)
            except stopping.StopIgnored:
                raise Unavailable("it would not stop a subagent of another role") from None
        finished = [each.thread for each in work.subagents(thread) if each.life is Life.IDLE]
        with_commands = list(filter(work.has_commands, [thread, *finished]))
        await ending.end_commands(self._client, work, with_commands)
        finding.tell_ended(work, why, commands, stopped)

    async def finish(self, thread: str) -> bool:
        """For a thread that is loaded and idle. False if a subagent is still within its reach."""
        await self.end_known_work(thread)  # Loading it may have brought more to light.
        if self._role_changes:
            await stopping.end_commands(self._client, thread)
        reachable = await self._reachable_subagents(thread)
        if not reachable:
            return True
        # Only archiving unloads a thread at once, and only one that is not archived already.
        for subagent in reachable:
            with suppress(RpcError):  # It has gone with its parent, or is found again below.
                await self._client.request("thread/archive", {"threadId": subagent})
            self._owners.forget_subagent(subagent)
        for archived in await self._subagents(thread, archived=True):
            with suppress(RpcError):
                await self._client.request("thread/unarchive", {"threadId": archived.id})
        return not await self._reachable_subagents(thread)

    async def _reachable_subagents(self, thread: str) -> list[str]:
        spared = ["notLoaded"]
        if not self._role_changes:
            spared.append("active")
        listed = await self._subagents(thread, archived=False)
        listed += await self._subagents(thread, archived=True)
        return [each.id for each in listed if each.status.type not in spared]

    async def _subagents(self, thread: str, *, archived: bool) -> list[Thread]:
        return await self._client.list_all(
            "thread/list",
            Thread,
            ancestorThreadId=thread,
            archived=archived,
            modelProviders=[],  # Of any provider, and not only the server's own.
            useStateDbOnly=True,
        )
