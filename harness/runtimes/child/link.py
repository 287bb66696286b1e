"""What a runtime with a child process for each session must supply: a link, and its turns.

An agent can also begin a turn with no prompt of ours, as when a background task of its own ends.
Its events then wait in the link's `Inbox`, and the session is told. The next run, which the harness
starts at once if none is going, follows that turn to its end before it sends any prompt.
"""

import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import anyio
import msgspec

from harness.queue.facts import Entered, Seen, Steerable
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.runtimes import supervision
from harness.runtimes.child.agent_requests import HostTools, RunCalls, ToolCommand
from harness.runtimes.child.background import Background
from harness.runtimes.child.deliveries import HistoryEntry
from harness.runtimes.commands import now_ticks
from harness.runtimes.contract import REVIEW, Run, SteerRefused
from harness.runtimes.facts import Fact, tell
from harness.runtimes.setup import Setup
from protocol.errors import AgentError, ProtocolViolation
from protocol.messages import UNDECODABLE
from protocol.tasks import Signal
from protocol.transports.base import Opener

T = TypeVar("T")
E = TypeVar("E")
"""The type of an event in the agent's protocol."""

REQUEST_TIMEOUT_S = 60
_MAX_WAITING_EVENTS = 10_000
CONTINUE = "[midturn continue] Answer what is still unanswered above."
"""Neither Pi nor ACP has a request that calls the model on the history as it stands."""
_ANSWER_IN_SCHEMA = (
    "[midturn output schema] Your final answer to the next message, and to no later one, must be "
    "only JSON, with no code fence or other text, that fits this JSON Schema:"
)

# Agents pass a provider's error on as text alone.
_BLOCKED = re.compile(
    r"^401\b|\(401\)|unauthori[sz]ed|(no|invalid|incorrect) api.?key|usage.?limit"
    r"|insufficient.quota|authentication required",
    re.IGNORECASE,
)


class ConversationGone(Exception):
    """The agent does not have the conversation, and never will again."""


@dataclass(frozen=True)
class Launch:
    """All that one process is started with."""

    program: str
    cwd: str
    env: dict[str, str]
    setup: Setup
    """With the runtime's own model, where it names none."""
    tools: ToolCommand | None
    calls: Callable[[], RunCalls | None]
    """Gives those of the session's run, if one is going."""
    scratch: Path
    """A private folder, which goes with the process."""
    has_file: Callable[[str], Awaitable[bool]]
    """Whether a file of the agent's is there. In a replay, whether it was."""


class Turn(ABC, Generic[E]):
    """One turn of the agent, reported to `run`. Raises an `AgentError` if the agent is lost."""

    def __init__(self, run: Run, *, prompted: bool) -> None:
        self.run = run
        self.prompted = prompted
        """False for a turn that the agent began by itself. It takes no message and no steer."""
        self.unproven: list[str] = []
        """The deliveries about which only the stored history can tell."""
        self.unplaced: list[str] = []
        """The replies of which only the stored history can tell what they answer."""
        self.on_output: Callable[[], None] = lambda: None
        self._entered: set[str] = set()
        self._seen: set[str] = set()
        self._steering = anyio.Lock()
        self._takes_steers = prompted and run.kind is RunKind.TURN

    @abstractmethod
    async def play(self) -> Ending:
        """Send the prompt, if there is one, and return when the turn is over."""

    @abstractmethod
    def owns(self, event: E) -> bool:
        """False if `event` begins the agent's next turn."""

    @abstractmethod
    def handle(self, event: E) -> None: ...

    @abstractmethod
    async def cancel(self) -> None:
        """Ask the agent to stop. This is repeated, since it can miss a request that comes early."""

    @abstractmethod
    def close(self, *, completed: bool) -> None:
        """Report what is still held back."""

    @abstractmethod
    async def _send_steer(self, delivery: Delivery) -> None: ...

    @property
    def preface(self) -> list[str]:
        """What the model is told before the run's input, since no request has a field for it."""
        if self.run.kind is RunKind.REVIEW:
            return [REVIEW]
        if self.run.output_schema is not None:
            return [f"{_ANSWER_IN_SCHEMA} {msgspec.json.encode(self.run.output_schema).decode()}"]
        return []

    @property
    def all_seen(self) -> bool:
        return self._seen.issuperset(self.run.pending())

    async def steer(self, delivery: Delivery) -> None:
        try:
            async with self._steering:
                if not self._takes_steers:
                    raise SteerRefused(Fallback.TURN_ENDED)
                await self._send_steer(delivery)
        except AgentError:
            await anyio.sleep_forever()  # It may have been taken. The run's end settles that.

    async def end_steering(self) -> None:
        """Return once no steer is on its way."""
        self._takes_steers = False
        async with self._steering:
            pass

    def tell(self, facts: list[Fact]) -> None:
        for fact in facts:
            if isinstance(fact, Steerable) and not self.prompted:
                continue
            if isinstance(fact, Entered):
                self._entered.add(fact.delivery)
            elif isinstance(fact, Seen):
                self._seen |= self._entered
                self.on_output()
            tell(self.run, fact, self.steer)


class Inbox(Generic[E]):
    """Passes an agent's events to the open turn, and keeps those of a turn that no run follows."""

    def __init__(self, begins_turn: Callable[[E], bool]) -> None:
        self.on_unprompted: Callable[[bool], None] = lambda has_turn: None
        """Is called when an unprompted turn begins to wait here, and when it no longer does."""
        self.unprompted_since_ticks = 0
        self._begins_turn = begins_turn
        self._turn: Turn[E] | None = None
        self._waiting: deque[E] = deque(maxlen=_MAX_WAITING_EVENTS)
        self._taken = Signal()

    @property
    def has_unprompted_turn(self) -> bool:
        return bool(self._waiting)

    @property
    def has_open_turn(self) -> bool:
        return self._turn is not None

    def put(self, event: E) -> None:
        if self._waiting:
            self._waiting.append(event)
        elif self._turn and self._turn.owns(event):
            self._turn.handle(event)
        elif self._begins_turn(event):
            self._waiting.append(event)
            self.unprompted_since_ticks = now_ticks()
            self.on_unprompted(True)

    def take_waiting(self) -> list[E]:
        events = list(self._waiting)
        self._waiting.clear()
        self.on_unprompted(False)
        self._taken.notify()
        return events

    @contextmanager
    def passing_to(self, turn: Turn[E]) -> Iterator[None]:
        """Give `turn` the events that wait, and those that arrive during the block."""
        self._turn = turn
        try:
            for event in self.take_waiting():
                self.put(event)
            yield
        finally:
            self._turn = None

    async def open_turn(self) -> Turn[E] | None:
        """The turn that a request from the agent belongs to, once a run follows that turn."""
        await self._taken.until(lambda: not self._waiting)
        return self._turn


class AgentLink(supervision.Link, ABC):
    """One process, which has one conversation open at a time."""

    description: str
    """The agent's name and version, and what it can do."""
    keeps_conversations = True
    """A later process can go on with a conversation."""
    shows_history = True
    """`load` returns the conversation's history."""
    inbox: Inbox[Any]
    thread: str | None = None
    """The conversation that is open."""
    background: Background

    @property
    def mark(self) -> str:
        """What the process, and all that it starts, has in `commands.MARK`."""
        return self.background.agent.mark

    @abstractmethod
    async def start_conversation(self) -> str: ...

    @abstractmethod
    async def load(self, thread: str) -> list[HistoryEntry]:
        """Open it, unless it is open, and return its history. Raises `ConversationGone`."""

    async def cut_before(self, deliveries: Sequence[str]) -> str | None:
        """Go on in a copy of the open conversation that ends before the first of these.

        Returns its name, or `None` if the agent has made none.
        """
        return None

    @abstractmethod
    def turn(self, run: Run, *, prompted: bool) -> Turn[Any]: ...


def failure(reason: str) -> Ending:
    if _BLOCKED.search(reason[:10_000]):
        return Ending(End.BLOCKED, reason)
    return Ending(End.FAILED, reason)


def decode(raw: msgspec.Raw, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(raw, type=kind)
    except UNDECODABLE as error:
        raise ProtocolViolation(f"the agent's {what} cannot be read: {error}") from error


def image_block(data_url: str) -> dict[str, str]:
    """Turn a data URL into an image block, which has the same shape in Pi and in ACP."""
    head, _, data = data_url.partition(",")
    media_type = head.removeprefix("data:").partition(";")[0]
    return {"type": "image", "mimeType": media_type, "data": data}


class ProcessSource:
    """Starts the agent's real program. `cassettes` has subclasses that record and replay it."""

    has_nothing_to_take_out = False
    """No model reads its conversations, and they go on as they are after an unanswered message."""

    def offer(
        self, tools: HostTools, scratch: Path
    ) -> AbstractAsyncContextManager[ToolCommand | None]:
        if not tools.by_name:
            return nullcontext()
        from harness.runtimes.child.tool_server import serve_tools

        return serve_tools(tools, scratch)

    def process(self, spawn: Opener, launch: Launch, tools: HostTools) -> Opener:
        return spawn

    async def has_file(self, path: str) -> bool:
        return os.path.isabs(path) and os.path.isfile(path)


ProcessSources: TypeAlias = Callable[[str | None], ProcessSource]
"""By session. `None` is for the process that only shows that the agent starts."""
