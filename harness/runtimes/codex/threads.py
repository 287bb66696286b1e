"""Calls on stored threads outside any run: copy one, or take one over."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from harness.errors import ConfigError
from harness.runtimes.codex import records, stored_turns
from harness.runtimes.codex.settings import Settings, blames_provider
from harness.runtimes.codex.supervisor import Link, Supervisor
from harness.runtimes.setup import Conversation, Setup
from protocol import CodexClient, CodexError, RpcError, ThreadBusy, ThreadGone
from protocol.messages import Thread
from protocol.redaction import Redactor
from protocol.tasks import background

NO_SUCH_THREAD = ("thread not loaded", "invalid thread id", "no rollout found")
HAS_COPIES = "still references it"

_STORED_WAIT_S = 2
_POLL_S = 0.05
_CLEAN_UP_WAIT_S = 5


class StoredThreads:
    def __init__(self, supervisor: Supervisor, settings: Settings, redactor: Redactor) -> None:
        self._supervisor = supervisor
        self._settings = settings
        self._redactor = redactor

    async def fork(self, source: Conversation, before: str | None, setup: Setup) -> Conversation:
        if source.thread is None:
            return Conversation()
        self._redactor.learn(setup.config or {})
        briefing = records.last_briefing(source.transcript) or records.Briefing()
        async with self.link("copy the conversation") as link:
            thread, turn = source.thread, before
            if removed := records.removed_turn(before):
                thread, turn = removed.thread, await _first_turn_from(link, removed)
            async with new_copy(link, self._settings, thread, turn, setup) as copy:
                if copy is None:
                    return Conversation()
                if not (briefing.begins_with_put_back or await link.client.last_turn(copy)):
                    await link.client.request("thread/delete", {"threadId": copy})
                    return Conversation()
                await self._settings.unsubscribe(link, copy)
        return Conversation(copy, records.for_fork(source.transcript, is_cut=before is not None))

    async def check(self, thread: str) -> None:
        async with self.link(f"go on in thread {thread!r:.100}") as link:
            found = await find_thread(link, thread)
            if found is None:
                raise ConfigError(f"Codex has no thread {thread!r:.100}")
            if found.parent_thread_id:
                parent = found.parent_thread_id
                raise ConfigError(f"thread {thread} is a subagent's: attach its parent, {parent}")
            if found.status.type == "active":
                raise ConfigError(f"thread {thread} is running a turn: stop it, or let it end")
            await link.client.last_turn(thread)  # Refused for one that never had a turn.
            async with _goal_paused(link.client, thread):
                if found.status.type == "notLoaded":
                    await self._try_loading(link, thread)

    async def _try_loading(self, link: Link, thread: str) -> None:
        """Nothing else shows that a thread is archived, or that another process holds it."""
        try:
            await _resume_with_any_sandbox(link.client, thread)
        except ThreadBusy:
            raise ConfigError(f"thread {thread} is open in another Codex: close it there") from None
        except RpcError as error:
            if not blames_provider(error):  # For that, its first run moves it to a copy.
                raise
        await self._settings.unsubscribe(link, thread)

    @asynccontextmanager
    async def link(self, purpose: str) -> AsyncIterator[Link]:
        try:
            link = await self._supervisor.link()
            with link.in_use():
                yield link
        except (CodexError, OSError) as error:
            reason = self._redactor.redact(str(error))
            raise ConfigError(f"Codex could not {purpose}: {reason}") from None


@asynccontextmanager
async def new_copy(
    link: Link, settings: Settings, thread: str, before: str | None, setup: Setup
) -> AsyncIterator[str | None]:
    """It is deleted if the block fails or is cancelled, since no session would name it."""
    copy: str | None = None
    asking, answered = anyio.CancelScope(shield=True), anyio.Event()

    async def ask() -> None:
        nonlocal copy
        with asking:
            copy = await _copy(link, settings, thread, before, setup)
        answered.set()

    try:
        # Only the reply names the copy. Its own task keeps asyncio's cancellation from it too.
        async with background() as tasks:
            tasks.start_soon(ask)
            try:
                await answered.wait()
            finally:
                asking.deadline = anyio.current_time() + _CLEAN_UP_WAIT_S
        yield copy
    except BaseException:
        if copy:
            with anyio.move_on_after(_CLEAN_UP_WAIT_S, shield=True), suppress(CodexError):
                await link.client.request("thread/delete", {"threadId": copy})
        raise


async def _copy(
    link: Link, settings: Settings, thread: str, before: str | None, setup: Setup
) -> str | None:
    deadline = anyio.current_time() + _STORED_WAIT_S
    while True:
        try:
            return await settings.copy(link, thread, before, setup)
        except RpcError as error:
            if isinstance(error, ThreadGone) and before is None:
                return None  # Nothing is stored of a thread before its first turn.
            # A turn is stored a moment after Codex has named it.
            may_come = isinstance(error, ThreadGone) or "turn not found" in error.message
            if not (may_come and before) or anyio.current_time() > deadline:
                raise
        await anyio.sleep(_POLL_S)


async def _first_turn_from(link: Link, removed: records.RemovedTurn) -> str | None:
    first = None
    async for turn in stored_turns.Turns(link.client, removed.thread):
        if turn.id < removed.turn:
            break
        first = turn.id
    return first


async def _resume_with_any_sandbox(client: CodexClient, thread: str) -> None:
    try:
        await client.resume_thread(thread)
    except RpcError as error:
        if "saved permission profile" not in error.message:
            raise
        # Codex stores the name of a thread's profile, but not a profile that came with the thread.
        params = {"threadId": thread, "excludeTurns": True, "sandbox": "read-only"}
        await client.request("thread/resume", params)


async def find_thread(link: Link, thread: str | None) -> Thread | None:
    if thread is None:
        return None
    try:
        return await link.client.read_thread(thread)
    except RpcError as error:
        if any(sign in error.message for sign in NO_SUCH_THREAD):
            return None
        raise


@asynccontextmanager
async def _goal_paused(client: CodexClient, thread: str) -> AsyncIterator[None]:
    """For taking a thread over. If the block raises, it stays another's, whose goal goes on."""
    target = {"threadId": thread}
    goal = None
    with suppress(RpcError):
        goal = (await client.request("thread/goal/get", target)).get("goal")
    if not goal or goal["status"] != "active":
        yield
        return
    await client.request("thread/goal/set", target | {"status": "paused"})
    try:
        yield
    except Exception:
        with suppress(CodexError):
            await client.request("thread/goal/set", target | {"status": "active"})
        raise
