"""Follows one subagent's thread: whether it works, and which of its tools are open.

Nothing that it says is passed on, so its text never stands as its parent's answer.
"""

from enum import Enum, auto

from harness.queue.text import clip
from harness.runtimes.codex.tracking.items import is_command, is_tool
from protocol import messages
from protocol.messages import Item

_MAX_TASK_CHARS = 200
_MAX_OPEN_TOOLS = 256


class Life(Enum):
    IDLE = auto()
    RUNNING = auto()
    BETWEEN_TURNS = auto()
    """It has a goal of its own, for which Codex is about to start its next turn."""


class SubagentTracker:
    def __init__(self, thread: str, root: str, task: str) -> None:
        self.thread = thread
        self.root = root
        self.task = clip(task, _MAX_TASK_CHARS)
        self.life = Life.IDLE
        self.turn_id = ""
        """Empty if it was found running, which Codex takes to mean whichever turn runs."""
        self.has_goal = False
        self.open_tools: dict[str, Item] = {}
        self.has_worked = False
        """It has had a turn since its commands were last ended."""

    @property
    def commands(self) -> list[Item]:
        return list(filter(is_command, self.open_tools.values()))

    def running(self, turn_id: str) -> None:
        self.life, self.turn_id, self.has_worked = Life.RUNNING, turn_id, True

    def approved(self, item_id: str, command: str | None) -> None:
        """If its start fell into a gap, Codex listed no process then, and announces none now."""
        if self.life is Life.RUNNING and item_id and len(self.open_tools) < _MAX_OPEN_TOOLS:
            item = Item(type="commandExecution", id=item_id, command=command or "")
            self.open_tools.setdefault(item_id, item)

    def hear(self, event: messages.ThreadEvent) -> None:
        match event:
            case messages.TurnStarted():
                self.running(event.turn.id)
            case messages.TurnCompleted():
                self.life = Life.IDLE
                left = self.commands
                if event.turn.status == "interrupted":
                    # One that still waited for its approval never ran, and never ends.
                    left = [item for item in left if item.process_id]
                self.open_tools = {item.id: item for item in left}
                if self.has_goal and event.turn.status == "completed":
                    self.life = Life.BETWEEN_TURNS
            case messages.ItemStarted():
                item = event.item
                if is_tool(item) and len(self.open_tools) < _MAX_OPEN_TOOLS:
                    self.open_tools[item.id] = item
            case messages.ItemCompleted():
                self.open_tools.pop(event.item.id, None)
            case messages.GoalUpdated():
                self.has_goal = event.goal.status == "active"
            case messages.GoalCleared():
                self.has_goal = False


def spawned(event: messages.ThreadEvent) -> list[tuple[str, str, str | None]]:
    """The threads that this frame names as newly started subagents, each with task and model."""
    if not isinstance(event, messages.ItemCompleted):
        return []
    raw = event.raw
    model = raw.get("model")
    if raw.get("type") == "collabAgentToolCall" and raw.get("tool") == "spawnAgent":
        task = str(raw.get("prompt") or "")
        return [(thread, task, model) for thread in event.item.receiver_thread_ids]
    if raw.get("type") == "subAgentActivity" and raw.get("kind") == "started":
        return [(str(raw.get("agentThreadId")), str(raw.get("agentPath") or ""), model)]
    return []
