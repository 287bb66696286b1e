"""Says which session each thread belongs to.

- A subagent's thread belongs to its root thread's session, at any depth, until that is released.
- Codex does not always name a subagent: a parent that is interrupted in the middle of spawning one
  leaves no item. And a shared server also sends other clients' subagents. So an unknown thread that
  begins a turn is looked up, and its frames wait in order until the answer has come.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from anyio.abc import TaskGroup

from harness.runtimes.codex.own_work.session_work import Child, SessionWork
from harness.runtimes.codex.tracking.goal import GoalTracker
from harness.runtimes.codex.tracking.recent import remember
from harness.runtimes.codex.tracking.subagent import SubagentTracker
from harness.runtimes.contract import Run
from protocol import CodexClient, CodexError, messages
from protocol.tasks import background

_MAX_STRANGERS = 4096
_MAX_HELD_FRAMES = 10_000


class _Lookup:
    def __init__(self) -> None:
        self.frames: list[messages.ThreadEvent] = []
        self.done = anyio.Event()


class Owners:
    def __init__(self) -> None:
        self.by_thread: dict[str, SessionWork] = {}
        self.by_session: dict[str, SessionWork] = {}
        self._lookups: dict[str, _Lookup] = {}
        self._strangers: OrderedDict[str, None] = OrderedDict()
        self._start_lookup: Callable[[str], object] | None = None

    @contextmanager
    def during(self, run: Run) -> Iterator[SessionWork]:
        work = self.by_session.get(run.session)
        if work is None:
            work = self.by_session[run.session] = SessionWork(run.session, run.own_work)
        work.line, work.in_run = run.own_work, True
        work.publish()
        try:
            yield work
        finally:
            work.in_run = False
            work.publish()
            self._forget_if_empty(work)

    def use_thread(self, work: SessionWork, thread: str) -> None:
        if self.by_thread.get(thread, work) is not work:
            self.forget(thread)  # Another session had it, before `/new`.
        if thread != work.thread:
            work.thread, work.setup, work.goal = thread, None, GoalTracker()
            work.unclaimed.clear()
        work.left_running.setdefault(thread, {})
        self.by_thread[thread] = work

    def adopt(self, thread: str, parent: str, task: str, model: str | None) -> None:
        work = self.by_thread.get(parent)
        if work is None or thread in self.by_thread:
            return
        root, line = parent, work.line
        if parent in work.children:
            root, line = work.children[parent].tracker.root, work.children[parent].line
        work.children[thread] = Child(SubagentTracker(thread, root, task), line, model)
        self.by_thread[thread] = work
        self._strangers.pop(thread, None)

    def forget_subagent(self, thread: str) -> None:
        """It is no longer loaded. If it is woken, it belongs to the run that wakes it."""
        work = self.by_thread.pop(thread, None)
        if work:
            del work.children[thread]
            work.publish()

    def forget(self, root: str) -> None:
        """The thread and its subagents are no longer loaded."""
        work = self.by_thread.pop(root, None)
        if work is None:
            return
        for tracker in work.subagents(root):
            del work.children[tracker.thread], self.by_thread[tracker.thread]
        work.left_running.pop(root, None)
        if work.thread == root:
            work.thread = None
            work.unclaimed.clear()
        work.publish()
        self._forget_if_empty(work)

    def _forget_if_empty(self, work: SessionWork) -> None:
        if not (work.in_run or work.left_running):
            self.by_session.pop(work.session, None)

    # Looking unknown threads up

    @asynccontextmanager
    async def looking_up(
        self, client: CodexClient, deliver: Callable[[messages.ThreadEvent], None]
    ) -> AsyncIterator[TaskGroup]:
        """For the length of one connection. `deliver` gets the frames that were held."""
        async with background() as tasks:
            self._start_lookup = lambda thread: tasks.start_soon(
                self._look_up, client, thread, deliver
            )
            try:
                yield tasks
            finally:
                self._start_lookup = None

    def holds_back(self, event: messages.ThreadEvent) -> bool:
        """Whether the frame has to wait until it is known whose thread it is from."""
        thread = event.thread_id
        if isinstance(event, messages.TurnStarted):
            self._begin_lookup(thread)
        lookup = self._lookups.get(thread)
        if lookup is None:
            return False
        is_delta = isinstance(event, messages.TextDelta | messages.ReasoningDelta)
        if not is_delta and len(lookup.frames) < _MAX_HELD_FRAMES:
            lookup.frames.append(event)
        return True

    async def owner_of(self, thread: str) -> SessionWork | None:
        self._begin_lookup(thread)
        if thread in self._lookups:
            await self._lookups[thread].done.wait()
        return self.by_thread.get(thread)

    async def settled(self) -> None:
        """Wait for the lookups that are under way. Each has the deadline of a request."""
        for lookup in list(self._lookups.values()):
            await lookup.done.wait()

    def _begin_lookup(self, thread: str) -> None:
        known = thread in self.by_thread or thread in self._strangers or thread in self._lookups
        if self._start_lookup and not known:
            self._lookups[thread] = _Lookup()
            self._start_lookup(thread)

    async def _look_up(
        self, client: CodexClient, thread: str, deliver: Callable[[messages.ThreadEvent], None]
    ) -> None:
        try:
            # Without an answer it is no stranger yet: its next turn or request asks again.
            with suppress(CodexError):
                found = await client.read_thread(thread)
                task = found.preview or found.agent_nickname or ""
                for ancestor in (found.parent_thread_id, found.session_id):
                    self.adopt(thread, ancestor or "", task, found.model)
                if thread not in self.by_thread:
                    remember(self._strangers, thread, None, _MAX_STRANGERS)
        finally:
            lookup = self._lookups.pop(thread)
            lookup.done.set()
        if thread in self.by_thread:
            for event in lookup.frames:
                deliver(event)
