"""All that Codex does for one session beside the turn of its run.

Whoever changes something here calls `publish`, which tells the harness and wakes every waiter.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import anyio

from harness.queue.text import clip
from harness.queue.work import Activity, BackgroundCommand, Subagent
from harness.runtimes.codex import orphans
from harness.runtimes.codex.tracking.goal import GoalTracker
from harness.runtimes.codex.tracking.subagent import Life, SubagentTracker
from harness.runtimes.codex.tracking.unclaimed import UnclaimedTurns, begins_turn
from harness.runtimes.contract import OwnWork
from harness.runtimes.left_commands import MAX_COMMAND_CHARS
from harness.runtimes.setup import Setup
from protocol import messages

_NOTHING = Activity()


class Child(NamedTuple):
    tracker: SubagentTracker
    line: OwnWork
    """Of the run that started it, whose sender decides on its requests."""
    model: str | None


class SessionWork:
    def __init__(self, session: str, line: OwnWork) -> None:
        self.session = session
        self.line = line
        """Of the latest run."""
        self.thread: str | None = None
        self.setup: Setup | None = None
        """What that thread was last made ready for. `None` if that is not known."""
        self.left_running: dict[str, dict[str, str]] = {}
        """Commands by item id, for each loaded thread: the session's own, and any before `/new`."""
        self.detached: Sequence[BackgroundCommand] = ()
        """Commands that Codex does not know of, while the stop that has found them ends them."""
        self.children: dict[str, Child] = {}
        self.unclaimed = UnclaimedTurns()
        self.unclaimed_ticks = 0
        """When the newest of those began. Its commands can be older than the run that it gets."""
        self.goal = GoalTracker()
        self.in_run = False
        self.out_of_sight = False
        """A remote server has gone on unheard, so what is listed here may be out of date."""
        self.lost_turn = False
        """The frames of a turn that no run had followed went with the connection."""
        self.on_goal_active: Callable[[], None] | None = None
        self._published = _NOTHING
        self._moved: anyio.Event | None = None

    def subagents(self, root: str | None = None) -> list[SubagentTracker]:
        trackers = (child.tracker for child in self.children.values())
        return [tracker for tracker in trackers if root in (None, tracker.root)]

    def live_subagents(self, root: str | None = None) -> list[SubagentTracker]:
        return [tracker for tracker in self.subagents(root) if tracker.life is not Life.IDLE]

    def commands(self, root: str | None = None) -> list[BackgroundCommand]:
        found = []
        for thread, commands in self.left_running.items():
            if root in (None, thread):
                found += [_command(id, text) for id, text in commands.items()]
        for tracker in self.subagents(root):
            if tracker.life is Life.IDLE:
                found += [_command(it.id, it.command, tracker.thread) for it in tracker.commands]
        return found

    @property
    def may_answer(self) -> bool:
        """Whether a turn may come, or has, that no run has followed."""
        return bool(self.unclaimed or self.lost_turn or self.goal.active)

    def has_commands(self, thread: str) -> bool:
        if thread in self.children:
            return bool(self.children[thread].tracker.commands)
        return bool(self.left_running.get(thread))

    def forget_commands(self, thread: str) -> None:
        if thread in self.children:
            self.children[thread].tracker.open_tools.clear()
        elif thread in self.left_running:
            self.left_running[thread].clear()

    def leave_running(self, thread: str, items: Iterable[messages.Item]) -> None:
        commands = self.left_running.setdefault(thread, {})
        commands |= {item.id: item.command for item in items}

    def hear(self, event: messages.ThreadEvent, *, followed: bool) -> None:
        """`followed` says that a run follows the turn that is going on the event's thread."""
        thread = event.thread_id
        if thread in self.children:
            self.children[thread].tracker.hear(event)
            self.publish()
            return
        commands = self.left_running.get(thread)
        if commands and isinstance(event, messages.ItemCompleted):
            commands.pop(event.item.id, None)
            self.publish()
        if thread != self.thread:
            return
        if isinstance(event, messages.GoalUpdated | messages.GoalCleared):
            news = self.goal.hear(event)
            if news:
                self.line.goal_changed(news)
            if self.goal.active and self.on_goal_active:
                self.on_goal_active()
            self._wake()
        elif not followed:
            if begins_turn(event):
                self.unclaimed_ticks = orphans.now_ticks()
            self.unclaimed.hear(event)
            self.publish()

    def publish(self) -> None:
        # During a run, an unclaimed turn may yet prove to be that run's own.
        turn = not self.in_run and bool(self.unclaimed)
        activity = _NOTHING
        if turn or self.children or self.detached or any(self.left_running.values()):
            subagents = tuple(Subagent(each.thread, each.task) for each in self.live_subagents())
            activity = Activity(turn, subagents, (*self.commands(), *self.detached))
        if activity != self._published:
            self._published = activity
            self.line.report(activity)
        self._wake()

    async def wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        with anyio.move_on_after(timeout_s):
            while not condition():
                self._moved = self._moved or anyio.Event()
                await self._moved.wait()
        return bool(condition())

    def _wake(self) -> None:
        if self._moved:
            self._moved.set()
            self._moved = None


def _command(item_id: str, text: str, subagent: str | None = None) -> BackgroundCommand:
    return BackgroundCommand(item_id, clip(text, MAX_COMMAND_CHARS), subagent)
