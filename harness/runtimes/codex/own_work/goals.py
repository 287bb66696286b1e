"""Keeps Codex's goal in line with the session's.

Codex starts a goal's next turn the moment one ends, before any client can answer. So:

- A goal is active in Codex only while a run holds its thread, or is about to. It is paused before a
  thread is loaded, and in the middle of a turn as soon as the harness wants the next one to wait.
- No run returns while it is open whether Codex has begun another turn. So a stop that comes
  between two turns always has a run to wait for.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

import protocol
from harness.queue.model import End, Ending
from harness.queue.work import Goal, GoalState
from harness.runtimes.codex.bookmarks import only_bookmark
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.tracking.goal import read_goal
from harness.runtimes.contract import Run
from protocol import CodexClient, messages

TURN_WAIT_S = 5
"""For a turn that Codex has decided on, which takes it some milliseconds to announce."""

_NO_SUCH_TURN = "none"


class NoGoals(Exception):
    """This Codex cannot work toward the goal."""


class _Reply(msgspec.Struct):
    goal: messages.ThreadGoal | None = None


async def hold_before_loading(client: CodexClient, work: SessionWork, run: Run) -> None:
    """Loading a thread with an active goal would start a turn at once."""
    stored = await _stored_goal(client, work.thread)
    if stored is None:
        work.goal.clearing()
        return
    found = work.goal.goal = read_goal(stored)
    if found.state is GoalState.ACTIVE:
        await _pause(client, work)
        if run.goal is None:
            work.line.goal_changed(replace(found, state=GoalState.PAUSED))
    elif found.state is GoalState.PAUSED and run.goal is None:
        work.line.goal_changed(found)  # It came with a thread that was attached.
    elif found.state is GoalState.COMPLETE and await _has_begun(run):
        work.line.goal_changed(found)  # It was reached while nobody listened.


async def _has_begun(run: Run) -> bool:
    """Otherwise the session's goal is a new one, though perhaps in the words of the last."""
    if run.goal is None:
        return False
    return bool(run.goal.tokens_used or only_bookmark(await run.transcript.load()))


@asynccontextmanager
async def paused_unless_refused(client: CodexClient, thread: str) -> AsyncIterator[None]:
    """For taking a thread over. If the block raises, it stays another's, whose goal goes on."""
    stored = await _stored_goal(client, thread)
    if stored is None or stored.status != "active":
        yield
        return
    await client.request("thread/goal/set", {"threadId": thread, "status": "paused"})
    try:
        yield
    except Exception:
        with suppress(protocol.CodexError):
            await client.request("thread/goal/set", {"threadId": thread, "status": "active"})
        raise


async def _stored_goal(client: CodexClient, thread: str | None) -> messages.ThreadGoal | None:
    try:
        reply = await client.request("thread/goal/get", {"threadId": thread})
        return msgspec.convert(reply, _Reply).goal
    except (protocol.RpcError, msgspec.ValidationError):
        return None  # This Codex has no goals, or no longer has the thread.


async def clear_if_replaced(client: CodexClient, work: SessionWork, run: Run) -> None:
    """The model would otherwise find the old goal, and could make no new one."""
    wanted, known = run.goal, work.goal.goal
    if wanted is None:
        return
    if known and _is_replaced(known, wanted):
        work.goal.clearing()
        with suppress(protocol.RpcError):
            await client.request("thread/goal/clear", {"threadId": work.thread})
    if wanted.state is GoalState.CLEARED:
        work.line.goal_changed(wanted)


def _is_replaced(known: Goal, wanted: Goal) -> bool:
    if wanted.state is GoalState.CLEARED or known.objective != wanted.objective:
        return True
    return (known.state is GoalState.COMPLETE) != (wanted.state is GoalState.COMPLETE)


async def activate(client: CodexClient, work: SessionWork, wanted: Goal) -> None:
    """Codex then starts a turn. Raises `NoGoals`."""
    params: dict[str, Any] = {"threadId": work.thread, "objective": wanted.objective}
    params |= {"status": "active", "tokenBudget": None}
    if wanted.token_budget is not None:
        # Codex has counted nothing while the goal was held, so it is told what is left.
        counted = (work.goal.goal or Goal("")).tokens_used
        params["tokenBudget"] = counted + max(wanted.token_budget - wanted.tokens_used, 1)
    work.goal.activating(wanted)
    accepted = True  # Without a reply it may be active, and must be paused again.
    try:
        await client.request("thread/goal/set", params)
    except protocol.RpcError as error:
        accepted = False
        if "unknown variant" in error.message:
            raise NoGoals(f"Codex {client.server.version} has no goals; upgrade it") from error
        raise NoGoals(f"Codex refused the goal: {error}") from error
    finally:
        work.goal.activation_answered(accepted=accepted)


async def _pause(client: CodexClient, work: SessionWork) -> None:
    work.goal.pausing()
    with suppress(protocol.RpcError):  # Someone has cleared it.
        await client.request("thread/goal/set", {"threadId": work.thread, "status": "paused"})
    work.goal.pause_unanswered = False


class GoalKeeper:
    """Holds the goal back when the harness asks for that, during one turn on one connection."""

    def __init__(self, client: CodexClient, work: SessionWork, run: Run, tasks: TaskGroup) -> None:
        self._client = client
        self._work = work
        self._run = run
        self._tasks = tasks
        self._watching: anyio.CancelScope | None = None
        self._watched: str | None = None
        self._has_paused = False

    def __enter__(self) -> Self:
        self._work.on_goal_active = self._watch
        self._watch()
        if self._work.goal.pause_unanswered:
            self._has_paused = True
            self._tasks.start_soon(self._pause_again)
        return self

    def __exit__(self, *_: object) -> None:
        self._work.on_goal_active = None

    def _watch(self) -> None:
        goal = self._work.goal.active
        if goal is None or goal.objective == self._watched:
            return
        if self._watching:
            self._watching.cancel()
        self._watching, self._watched = anyio.CancelScope(), goal.objective
        self._tasks.start_soon(self._hold_when_asked, goal.objective, self._watching)

    async def settle(self, ending: Ending, own_turn: str | None) -> None:
        """Return once Codex's next turn has been heard of, or it is certain that there is none."""
        work = self._work
        if work.goal.active and ending.status is End.COMPLETED:
            await work.wait_until(lambda: work.unclaimed or not work.goal.active, TURN_WAIT_S)
            if work.unclaimed and work.goal.active:
                return
        if not (work.goal.active or self._has_paused):
            return
        if work.goal.goal and work.goal.goal.state in (GoalState.ACTIVE, GoalState.PAUSED):
            await _pause(self._client, work)
        if await self._another_turn_exists(own_turn):
            await work.wait_until(lambda: work.unclaimed, TURN_WAIT_S)

    async def _hold_when_asked(self, objective: str, scope: anyio.CancelScope) -> None:
        with scope, suppress(protocol.CodexError):
            await self._run.wait_goal_held(objective)
            # A new goal may have come since this wait ended, and has a watcher of its own.
            await anyio.lowlevel.checkpoint_if_cancelled()
            self._watched = None
            if self._work.goal.active:
                self._has_paused = True
                await _pause(self._client, self._work)

    async def _pause_again(self) -> None:
        with suppress(protocol.CodexError):
            await _pause(self._client, self._work)

    async def _another_turn_exists(self, own_turn: str | None) -> bool:
        """Only the refusal of a steer tells of a turn that Codex has not announced yet."""
        assert self._work.thread
        try:
            await self._client.steer_turn(self._work.thread, _NO_SUCH_TURN, "?")
        except protocol.WrongTurn as error:
            return error.active_turn_id != own_turn
        except protocol.RpcError:
            pass
        return False
