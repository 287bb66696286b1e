"""Carries out one run on a session's process.

Invariants:

- A delivery that the turn gave no proof about is looked up in the agent's stored history. Where
  that cannot be read, the run is `ABANDONED`, so that nothing is claimed and nothing is repeated.
- The process's mark is stored before it gets a prompt, so that the next host can end its commands.
- An agent that ignores a stop is killed.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from anyio.to_thread import run_sync
from msgspec.structs import replace

from harness.events import Notice
from harness.queue.facts import Replied
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.child.agent_requests import RunCalls
from harness.runtimes.child.background import AgentProcess
from harness.runtimes.child.deliveries import HistoryEntry, facts_from_history
from harness.runtimes.child.link import AgentLink, ConversationGone, Turn
from harness.runtimes.commands import end_marked, now_ticks
from harness.runtimes.contract import Run
from harness.runtimes.facts import Fact, tell
from harness.runtimes.supervision import Supervisor
from protocol.errors import AgentError, ConnectionClosed
from protocol.tasks import background

STOP_WAIT_S = 10
_CANCEL_AGAIN_S = 0.5

log = logging.getLogger("midturn.agent")


class ProcessRecord(msgspec.Struct):
    """The one item of the session's transcript."""

    mark: str = ""
    """The mark of the process that last had a prompt."""
    has_history: bool = False
    """Agents store nothing of a conversation until a turn is well under way."""
    pid: int | None = None
    ready_ticks: int = 0
    """With `mark`, these two make up that process's `AgentProcess`."""

    @property
    def agent(self) -> AgentProcess:
        return AgentProcess(self.mark, self.pid, self.ready_ticks)


async def read_process_record(run: Run) -> ProcessRecord:
    items = await run.transcript.load()
    with suppress(msgspec.MsgspecError):
        if items:
            return msgspec.json.decode(items[0], type=ProcessRecord)
    return ProcessRecord()


class Runner:
    """One run, on the process that `supervisor` keeps alive."""

    def __init__(
        self, run: Run, record: ProcessRecord, supervisor: Supervisor[AgentLink], calls: RunCalls
    ) -> None:
        self._run = run
        self._record = record
        self._supervisor = supervisor
        self._calls = calls

    async def execute(self) -> Ending:
        """Raises an `AgentError` if the conversation cannot be opened. Nothing was sent then."""
        run = self._run
        if run.kind is RunKind.RECOVER:
            return await self._check_history(
                Ending(End.LOST, "the host stopped during the run"), ()
            )
        link = await self._supervisor.link()
        if not await self._reopen(link):
            if run.input is None:
                self._tell(facts_from_history([], run.pending()))
                return Ending(End.LOST, "the conversation is gone")
            link.thread = await link.start_conversation()
            await run.bind(link.thread)
        elif run.unanswered:
            await self._take_out_unanswered(link)
        agent = link.background.agent
        self._store(
            ProcessRecord(agent.mark, self._record.has_history, agent.pid, agent.ready_ticks)
        )
        await run.transcript.flush()
        ending = await self.follow_unprompted(link)
        if ending.status is End.LOST:
            return ending
        if run.stopping:
            return Ending(End.INTERRUPTED)
        turn = link.turn(run, prompted=True)
        turn.on_output = lambda: self._store(replace(self._record, has_history=True))
        ending = await self._play(link, turn, now_ticks())
        lost_unseen = ending.status is End.LOST and not turn.all_seen
        if lost_unseen or turn.unproven or turn.unplaced:
            return await self._check_history(ending, turn.unplaced)
        return ending

    async def follow_unprompted(self, link: AgentLink) -> Ending:
        """Report the turns that the agent has begun by itself, until none is left."""
        ending = Ending(End.COMPLETED)
        while link.inbox.has_unprompted_turn:
            turn = link.turn(self._run, prompted=False)
            ending = await self._play(link, turn, link.inbox.unprompted_since_ticks)
            if ending.status is End.LOST or self._run.stopping:
                break
        return ending

    async def _take_out_unanswered(self, link: AgentLink) -> None:
        link.thread = await link.cut_before([each.id for each in self._run.unanswered])
        if link.thread is None:
            raise AgentError("the agent cannot take an unanswered message out: send /new")
        await self._run.bind(link.thread)
        self._run.taken_out()

    async def _reopen(self, link: AgentLink) -> bool:
        thread = self._run.thread
        if thread is None:
            return False
        return link.thread == thread or await self._load(link, thread) is not None

    async def _load(self, link: AgentLink, thread: str) -> list[HistoryEntry] | None:
        """Open the conversation and return its history, or `None` if it is gone."""
        try:
            history = await link.load(thread)
        except ConversationGone as gone:
            link.thread = None
            log.warning("session %r lost its conversation: %s", self._run.session, gone)
            if self._record.has_history:
                text = f"The session goes on without its earlier context, since {gone}."
                self._run.emit(Notice(code="context_lost", text=text))
            self._store(replace(self._record, has_history=False))
            await self._run.bind(None)
            return None
        link.thread = thread
        return history

    async def _play(self, link: AgentLink, turn: Turn[Any], began_ticks: int) -> Ending:
        ending = Ending(End.LOST)
        try:
            async with background() as tasks:
                tasks.start_soon(self._stop_when_asked, link, turn)
                with link.inbox.passing_to(turn):
                    ending = await turn.play()
            link.proven = True
        except AgentError as error:
            # A turn that cannot be followed must not go on.
            link.connection.close(error)
            await run_sync(end_marked, link.mark)
            ending = Ending(End.LOST, str(error))
        finally:
            turn.close(completed=ending.status is End.COMPLETED)
        if turn.prompted:  # Otherwise the run's own prompt may still follow.
            await self._calls.end()
        if self._run.stopping:
            await run_sync(end_marked, link.mark, began_ticks, link.connection.pid)
        await link.background.look(self._run.own_work)
        return ending

    async def _stop_when_asked(self, link: AgentLink, turn: Turn[Any]) -> None:
        await self._run.wait_stopping()
        with anyio.move_on_after(STOP_WAIT_S), suppress(AgentError):
            while True:
                await turn.cancel()
                await self._calls.end()
                await anyio.sleep(_CANCEL_AGAIN_S)
        link.connection.close(ConnectionClosed("the agent ignored a stop, and was killed"))

    async def _check_history(self, ending: Ending, replies: Sequence[str]) -> Ending:
        """Report what the stored history says about each delivery that has no outcome."""
        thread, had_history = self._run.thread, self._record.has_history
        history: list[HistoryEntry] | None = []
        try:
            if thread is not None:
                link = await self._supervisor.link()
                if not link.shows_history and (link.thread == thread or link.keeps_conversations):
                    return _unverified(ending, "the agent cannot show its history")
                history = await self._load(link, thread)
                # What an agent never stored, its model never answered.
                if history is None and link.shows_history and not had_history:
                    history = []
            why = "the agent no longer has the conversation"
        except AgentError as error:
            history, why = None, str(error)
        if history is None:
            self._tell([Replied(text) for text in replies])
            return Ending(End.ABANDONED, _both(ending.reason, why))
        self._tell(facts_from_history(history, self._run.pending(), replies))
        return ending

    def _tell(self, facts: Sequence[Fact]) -> None:
        for fact in facts:
            tell(self._run, fact, _no_steering)

    def _store(self, record: ProcessRecord) -> None:
        if record != self._record:
            self._record = record
            self._run.transcript.replace([msgspec.json.encode(record)])


def _unverified(ending: Ending, why: str) -> Ending:
    """A failed run's opening message fails with it, wherever it stands."""
    if ending.status is End.FAILED:
        return ending
    return Ending(End.ABANDONED, _both(ending.reason, why))


def _both(first: str, second: str) -> str:
    return "; ".join(filter(None, (first, second)))


async def _no_steering(delivery: object) -> None:
    raise AssertionError("a history check offers no steering")
