"""The contract between the harness and a runtime.

A runtime carries out runs and reports facts. It holds no message queue and knows no mode. It gets
steering in one of two ways:

- **Pushed to**: it calls `run.accept_steers(send)`, and the harness calls `send` whenever a quiet
  window closes.
- **Asking**: it calls `run.take()` at each of its boundaries. No timer is involved.

For each delivery it reports `entered` once that is in the history, and `seen` when the model next
produces output. The harness derives every outcome from those two facts and the run's `Ending`: a
delivery that never entered is delivered again; one that entered but was not seen gets a
continuation, which is a turn whose `input` is `None`.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from harness.errors import ConfigError
from harness.events import ApprovalRequested, Event, Notice, Outcome, Usage
from harness.queue.model import Delivery, Ending, Fallback, Route, RunKind, Unanswered
from harness.queue.work import Activity, Goal
from harness.runtimes.setup import Setup
from harness.runtimes.tools import Tool, ToolResult
from protocol.abilities import find_typo, read_abilities

MAX_ATTACHMENT_BYTES = 20 * 1024 * 1024
SKIPPED = "Skipped due to queued user message."
REVIEW = (
    "Review the work done so far, and change nothing. Report each fault that you find, the most "
    "serious first, with where it is and why it matters. If you find none, say so."
)
"""Opens a review on a runtime that has no reviews of its own."""


class SteerRefused(Exception):
    """Raised by a `send` callback: this run takes no steering, and the delivery was not taken.

    `fallback` is the reason that the messages' receipts give.
    """

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(fallback)
        self.fallback = fallback


class InvalidDelivery(Exception):
    """Raised by a `send` callback: the delivery was refused for what it holds."""


class Decision(Struct, frozen=True):
    """How a request to the session was settled."""

    outcome: Outcome
    answers: dict[str, list[str]] = {}
    """By question id, when the outcome is `answered`."""
    reason: str | None = None
    """Why it was denied. The harness sends that to the model, as a steer."""


class Transcript(Protocol):
    """A session's history, for a runtime that has no storage of its own. `/new` empties it.

    Writes are stored in order with the facts that the runtime reports, so a crash keeps a prefix.
    """

    async def load(self) -> list[bytes]:
        """Return all items, oldest first."""

    def append(self, *items: bytes) -> None:
        """Add `items` at the end."""

    def replace(self, items: Sequence[bytes]) -> None:
        """Put `items` in the place of all that is stored."""

    async def flush(self) -> None:
        """Return once everything written so far would survive a crash."""


class OwnWork(Protocol):
    """For a runtime that starts work by itself. Unlike its run, this stays valid for good.

    A runtime declares what it has with the attributes `has_goals` and `has_background`, which are
    false if left out. One that declares neither and never uses this gets no run of the kinds
    `agent` and `stop`. Any run that is `stopping` must also end the session's subagents.
    """

    def report(self, activity: Activity) -> None:
        """Report all `activity` outside a run whenever it changes. A `turn` gets an `agent` run."""

    def lost_sight(self) -> None:
        """Report that the activity may go on unobserved. A `recover` run then starts at once."""

    def goal_changed(self, goal: Goal) -> None:
        """Report the new `goal`, after a change that the harness did not ask for."""

    def emit(self, event: Notice | Usage) -> None:
        """Publish an `event` that belongs to no run."""

    async def ask(self, request: ApprovalRequested) -> Decision:
        """Put a subagent's request to the session, as a request of this run's sender."""


class Run(Protocol):
    """One run, as the harness offers it to the runtime. Valid until `Runtime.run` returns."""

    @property
    def id(self) -> str:
        """The id that this run's events carry."""

    @property
    def session(self) -> str:
        """The host's name for the session."""

    @property
    def kind(self) -> RunKind:
        """What the run is for. Look at this first."""

    @property
    def input(self) -> Delivery | None:
        """What opens the run; `None` unless that is a message.

        A review's one part holds its instructions, which may be empty, as a compaction's always is.
        Report `entered` and `seen` for both, as for any delivery.
        """

    @property
    def thread(self) -> str | None:
        """The runtime's own name for the conversation, or `None` for a fresh one."""

    @property
    def transcript(self) -> Transcript:
        """Storage for this session's conversation."""

    @property
    def travels(self) -> bool:
        """The last run may have been on another host, and the next may be.

        A runtime that keeps conversations on this machine must then keep them in `transcript` too.
        """

    @property
    def setup(self) -> Setup:
        """Beside `role` and the tools, it holds only what the runtime has declared in `takes`."""

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON Schema to ask the model's answer in. The harness validates that answer."""

    @property
    def stopping(self) -> bool:
        """The run must end: stop the model and the tools, then return."""

    async def wait_stopping(self) -> None:
        """Return once `stopping` is true."""

    @property
    def ends_background(self) -> bool:
        """The stop is also for the commands that earlier runs left running."""

    @property
    def own_work(self) -> OwnWork:
        """Where to report work that goes on after this run."""

    @property
    def goal(self) -> Goal | None:
        """The session's goal. An `agent` run with no turn to follow starts one for it."""

    async def wait_goal_held(self, objective: str) -> None:
        """Return once the goal with this `objective` must start no further turn by itself."""

    def routes(self) -> tuple[Route, ...]:
        """The routes of the message that led to the run, and of those given to it."""

    async def left_threads(self) -> list[str]:
        """The conversations that the session had before this one, and no other session has now."""

    async def bind(self, thread: str | None) -> None:
        """Store `thread` as the conversation's name for later runs. `None` forgets the name."""

    def mark(self, place: str) -> None:
        """Name the place in the conversation at which this run begins, for `fork_thread`."""

    def watch_files(self, folder: Path) -> None:
        """Name the local folder that the run works in, so that `/stop` can say what changed."""

    def accept_steers(self, send: Callable[[Delivery], Awaitable[None]]) -> None:
        """From now on, push steers through `send`, one at a time.

        `send` returns once the delivery is taken, or raises `SteerRefused` or `InvalidDelivery`.
        If it cannot tell, it waits: it is cancelled when the run ends.
        """

    async def take(self) -> Delivery | None:
        """The steering that should enter at this boundary, if any."""

    async def checkpoint(self) -> bool:
        """Whether a tool that is about to start must be skipped, because a steer is waiting.

        For a runtime that is pushed to, this closes the quiet window and sends the steer first.
        """

    def pending(self) -> list[str]:
        """The ids of the deliveries whose messages have no outcome yet, oldest first.

        A `recover` run reports `entered`, `seen` or `missing` for each, and ends as `End.LOST`.
        """

    @property
    def unanswered(self) -> Sequence[Unanswered]:
        """Earlier runs' deliveries that the model must not read again, where there are roles.

        A runtime that declares `can_take_out` removes them, with what the model had begun to do for
        them, before it starts a turn. It then calls `taken_out`. One may not be in the history.
        """

    def move_marks(self, places: Mapping[str, str]) -> None:
        """Call this before taking out `unanswered`, if that will remove places given to `mark`.

        A fork or an undo at one of the keys then asks for its value instead.
        """

    def taken_out(self) -> None:
        """All of `unanswered` has left the stored history."""

    def entered(self, delivery_id: str) -> None:
        """The delivery is in the history."""

    def missing(self, delivery_id: str) -> None:
        """The delivery is not in the stored history, whatever was reported before."""

    def doubtful(self, delivery_id: str) -> None:
        """The delivery may be in the history, and nothing can tell. Ignored if it has entered.

        Its messages are then never `cancelled`, and are marked if they are delivered again.
        """

    def seen(self, only: Collection[str] | None = None) -> None:
        """The model produced output with everything that has entered in view. Cheap to repeat.

        When going through stored history, name in `only` the deliveries before that output.
        """

    def answered(self, delivery_id: str) -> bool:
        """Whether a reply to the delivery has been reported, in this process or an earlier one."""

    def text(self, delta: str) -> None:
        """Stream `delta`, the next piece of an answer. It is not stored."""

    def reasoning(self, delta: str) -> None:
        """Stream `delta`, the next piece of the model's reasoning. It is not stored."""

    def reply(self, text: str) -> None:
        """Report `text` as a whole answer to what has been seen, before the next `seen`."""

    def emit(self, event: Event) -> None:
        """Publish a tool, commentary, plan, diff, usage, notice or `reply.superseded` event.

        The harness fills in `session`, `run`, `seq` and `at`, and ends any tool that the run
        leaves open as `cancelled`, or as `left_running` if `own_work.report` lists a command whose
        id is the call's. A `reply` event is for an answer to no message, in a run that has
        messages: unless it names `routes`, it goes to that of the one that led to the run. A
        `message.outside` event is for what someone wrote in another client of the agent, and goes
        into the history.
        """

    def retrying(self, reason: str | None) -> None:
        """Report the `reason` why a model call is being retried, or `None` once it answers."""

    def attach(self, name: str, media_type: str, data: bytes) -> None:
        """Give the chat a file that the agent made: its `name`, `media_type` and `data`."""

    async def ask(self, request: ApprovalRequested, *, yield_to_steer: bool = False) -> Decision:
        """Put a request to the session. Cancelling the call withdraws it.

        With `yield_to_steer`, a waiting steer settles it as `skipped`. If the agent waits only for
        a time, set `request.timeout_s`: the request then expires no later than that.
        """

    async def check_arguments(self, tool: Tool, arguments: object) -> str | None:
        """Say what is wrong with `arguments` for `tool`, in words for the model, or `None`."""

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        """Run the host's `tool` with checked `arguments`, as work nested in this run."""


@runtime_checkable
class Runtime(Protocol):
    """Carries out the runs of many sessions at once, one at a time for each.

    A runtime may also have the attributes that `Abilities` lists, and the methods `fork_thread`,
    `delete_threads`, `check_thread`, `check_limits` and `let_go`, which `runtimes/setup.py` has.
    """

    @property
    def max_input_chars(self) -> int:
        """The most text that one delivery may hold."""

    def open(self, tools: Sequence[Tool]) -> AbstractAsyncContextManager[object]:
        """Own every task and process for the length of the block. Raises `StartupError`.

        `tools` are all of the host's tools. `Run.setup` says which of them a run may call.
        """

    async def run(self, run: Run) -> Ending:
        """Carry out `run`, and return only when nothing of it can still act or report."""


class Abilities(Struct, frozen=True):
    """The optional attributes of a runtime, each with the value that it has if left out."""

    has_goals: bool = False
    """It pursues a goal over several turns, so sessions have `/goal`."""
    has_background: bool = False
    """Its commands or subagents can outlive a run, so sessions have `/stop all`."""
    starts_turns: bool = False
    """Its agent begins turns that no person asked for. After a stop, they begin as stopped."""
    can_take_out: bool = False
    """It removes `Run.unanswered`. Otherwise the session gets a new conversation instead."""
    has_local_files: bool = False
    """The agent works on this machine, so a path means the same to it and to the host."""
    takes: Collection[str] = ()
    """The fields of `Setup` that it enforces, and `output_schema` if it asks the model for that."""
    own_setup: Setup = Setup()
    """What it uses where a run's setup says nothing, as far as it knows."""
    private_paths: Collection[str] = ()
    """Where it keeps its login and conversations, which the runs on other runtimes cannot read."""
    provider_name: str = "unknown"
    """The model API that it calls, as OpenTelemetry's `gen_ai.provider.name` spells it."""

    @property
    def outlives_host(self) -> bool:
        """It can work by itself, and does so on another machine."""
        return (self.has_goals or self.has_background) and not self.has_local_files


_OPTIONAL_METHODS = ("fork_thread", "delete_threads", "check_thread", "check_limits", "let_go")


def abilities_of(runtime: Runtime) -> Abilities:
    return read_abilities(runtime, Abilities)


def check_abilities(runtime: Runtime) -> None:
    """Raise `ConfigError` if an optional attribute of `runtime` is misspelt."""
    if typo := find_typo(runtime, Abilities):
        raise ConfigError(typo)
    # A method such as `delete_thread` may well be the runtime's own helper.
    if typo := find_typo(runtime, Abilities, _OPTIONAL_METHODS):
        logging.getLogger("midturn").warning("%s", typo)
    check_takes(runtime, abilities_of(runtime).takes)


def check_takes(owner: object, takes: Collection[str]) -> None:
    """Raise `ConfigError` unless `takes`, of a runtime or a model, lists only known settings."""
    attribute = f"{type(owner).__name__}.takes"
    if isinstance(takes, str) or not isinstance(takes, Collection):
        raise ConfigError(f"{attribute} must be a set of names, not {type(takes).__name__}")
    known = (*Setup.__struct_fields__, "output_schema")
    for name in takes:
        if name not in known:
            raise ConfigError(
                f"{attribute} has the unknown name {name!r}; choose {', '.join(known)}"
            )
