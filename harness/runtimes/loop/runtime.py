"""The loop as a `Runtime`: its settings, and how a run begins and ends."""

import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import anyio

from harness.errors import ConfigError, HarnessClosed, StoreError
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.contract import Run, check_takes
from harness.runtimes.host_calls import HostCalls, open_host_calls
from harness.runtimes.loop.conversation_log import (
    History,
    Stopped,
    Withdrawn,
    first_items,
    length_before,
)
from harness.runtimes.loop.http_model import HttpModel
from harness.runtimes.loop.model import (
    AssistantMessage,
    Model,
    ModelAbilities,
    ModelError,
    ModelRequest,
    ModelStream,
)
from harness.runtimes.loop.tool_calls import AfterTool, BeforeTool, ToolPolicy
from harness.runtimes.loop.turn import FollowUp, LoopSettings, Turn, compact, explain
from harness.runtimes.setup import Conversation, Setup
from harness.runtimes.streaming import Fork, Snapshot, StreamsForks
from harness.runtimes.tools import Tool
from protocol.abilities import find_typo, read_abilities
from protocol.tasks import background, foreign_code

log = logging.getLogger("midturn")


class _OpenState(NamedTuple):
    settings: LoopSettings
    tools: tuple[Tool, ...]


class LoopRuntime(StreamsForks):
    """An agent loop in this process, which calls `model` and the harness's tools.

    `execution` says whether the tool calls of one model message run in turn or all at once.
    `on_steer` says whether calls that have not started are skipped when a steer is waiting.
    `instructions` are the system prompt, unless a profile has its own.
    `before_tool` may block a call by returning a reason, and `after_tool` may replace its result.
    `follow_up` is given the session when the loop is about to stop, and text that it returns
    continues the same run. `max_steps` bounds the model calls of a run.
    """

    has_local_files = True
    can_take_out = True

    def __init__(
        self,
        model: Model,
        *,
        execution: Literal["sequential", "parallel"] = "sequential",
        on_steer: Literal["skip", "finish"] = "skip",
        instructions: str = "",
        max_steps: int = 100,
        before_tool: BeforeTool | None = None,
        after_tool: AfterTool | None = None,
        follow_up: FollowUp | None = None,
    ) -> None:
        if not callable(getattr(model, "respond", None)):
            raise ConfigError("model must be a ResponsesModel, a ChatModel, or have `respond`")
        if execution not in ("sequential", "parallel"):
            raise ConfigError(f"execution must be sequential or parallel, not {execution!r}")
        if on_steer not in ("skip", "finish"):
            raise ConfigError(f"on_steer must be skip or finish, not {on_steer!r}")
        if not isinstance(max_steps, int) or max_steps < 1:
            raise ConfigError(f"max_steps must be a whole number from 1, not {max_steps!r}")
        policy = ToolPolicy(execution, on_steer, before_tool, after_tool)
        abilities = _model_abilities(model)
        name = abilities.name if isinstance(abilities.name, str) else None
        self._settings = LoopSettings(model, policy, follow_up, max_steps, name)
        of_model = {"model", "effort"}.intersection(abilities.takes)
        self.takes = frozenset({"instructions", "output_schema", *of_model})
        self.own_setup = Setup(model=name)
        self.provider_name = abilities.provider_name
        self._instructions = instructions
        # Several harnesses may have it open, each with tools of its own. A run has the context in
        # which its harness opened the runtime.
        self._state: ContextVar[_OpenState | None] = ContextVar("state", default=None)
        self._states: list[_OpenState] = []

    @property
    def max_input_chars(self) -> int:
        """The same as Codex's, so that a batch is split alike on both runtimes."""
        return 1 << 20

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        """Open the model, and offer it `tools` for the length of the block."""
        async with open_host_calls() as host_calls, AsyncExitStack() as stack:
            if isinstance(self._settings.model, AbstractAsyncContextManager):
                await stack.enter_async_context(self._settings.model)
            state = _OpenState(_with_host_calls(host_calls, self._settings), tuple(tools))
            stack.callback(self._state.reset, self._state.set(state))
            self._states.append(state)
            stack.callback(self._states.remove, state)
            yield

    async def run(self, run: Run) -> Ending:
        """Carry out `run` on the conversation that its transcript holds."""
        if run.kind is RunKind.AGENT:
            return Ending(End.COMPLETED)  # It is for a turn of the session's previous runtime.
        calls_model = run.kind is not RunKind.RECOVER
        try:
            history = await History.load(run.transcript, with_content=calls_model)
        except StoreError as error:
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, str(error))
            return Ending(End.FAILED, str(error))
        if run.kind is RunKind.RECOVER:
            return _recover(run, history)

        if run.unanswered:
            history.add(Withdrawn(tuple(each.id for each in run.unanswered), with_work=True))
            run.taken_out()
            history = await History.load(run.transcript)  # The run's mark must lie past that.
        run.mark(history.place)
        length = len(history.messages)
        ending = None
        async with background() as tasks:
            tasks.start_soon(_cancel_on_stop, run, tasks.cancel_scope)
            if not run.stopping:
                ending = await self._play(run, history)
        if ending is None and len(history.messages) > length:
            history.add(Stopped())
        return ending or Ending(End.INTERRUPTED)

    async def stream_fork(
        self, thread: str | None, source: Snapshot, before: str | None, setup: Setup
    ) -> Fork:
        """Copy the log `source` up to the mark `before`. `thread` and `setup` play no part."""
        length = await length_before(source, before)
        if not length:
            return Fork.of(Conversation())
        return Fork(secrets.token_hex(16), first_items(source, length))

    def _open_state(self) -> _OpenState:
        # A runtime that wraps this one may have opened it in another task, and so another context.
        if len(self._states) == 1:
            return self._states[0]
        state = self._state.get()
        if state is None:
            raise HarnessClosed("the runtime is not open for this run's harness")
        return state

    async def _play(self, run: Run, history: History) -> Ending:
        state = self._open_state()
        conversation = run.thread
        if conversation is None:
            conversation = secrets.token_hex(16)
            await run.bind(conversation)
        setup, tools = run.setup, state.tools
        if setup.tools is not None:
            tools = tuple(tool for tool in tools if tool.name in setup.tools)
        request = ModelRequest(
            messages=(),
            tools=tools,
            instructions=setup.instructions or self._instructions,
            conversation=conversation,
            model=setup.model,
            effort=setup.effort,
            output_schema=run.output_schema,
        )
        try:
            with foreign_code():
                if run.kind is RunKind.COMPACT:
                    await compact(state.settings, run, history, request)
                    return Ending(End.COMPLETED)
                return await Turn(state.settings, run, history, request).play()
        except ModelError as error:
            if error.kind == "blocked":
                return Ending(End.BLOCKED, explain(error))
            return Ending(End.FAILED, explain(error))
        except StoreError:
            raise
        except Exception as error:  # From a user's model or hook: it fails this run, and no other.
            ids = {"session": run.session, "run": run.id}
            log.exception("the host's code raised (session=%r run=%r)", *ids.values(), extra=ids)
            return Ending(End.FAILED, f"{type(error).__name__}: {error}")


def _model_abilities(model: Model) -> ModelAbilities:
    typo = find_typo(model, ModelAbilities)
    if typo:
        raise ConfigError(typo)
    abilities = read_abilities(model, ModelAbilities)
    check_takes(model, abilities.takes)
    return abilities


async def _cancel_on_stop(run: Run, scope: anyio.CancelScope) -> None:
    await run.wait_stopping()
    scope.cancel()


def _recover(run: Run, history: History) -> Ending:
    """Loading has paired the calls. What is left is to say where each delivery stands."""
    answered = history.deliveries()
    for delivery_id in run.pending():
        if delivery_id in answered:
            run.entered(delivery_id)
        else:
            run.missing(delivery_id)
    run.seen(only={delivery_id for delivery_id, spoke in answered.items() if spoke})
    return Ending(End.LOST, "the host stopped during the run")


_Hook = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class _GuardedModel:
    model: Model
    host_calls: HostCalls

    async def respond(self, request: ModelRequest, stream: ModelStream) -> AssistantMessage:
        respond = partial(self.model.respond, request, stream)
        message: AssistantMessage = await self.host_calls.call("the model", respond)
        return message


def _with_host_calls(host_calls: HostCalls, settings: LoopSettings) -> LoopSettings:
    """Wrap the host's hooks and model, so that none of them can hold up a stop."""

    def wrap(name: str, hook: _Hook | None) -> _Hook | None:
        if hook is None:
            return None
        return lambda *arguments: host_calls.call(name, partial(hook, *arguments))

    model = settings.model
    if not isinstance(model, HttpModel):
        model = _GuardedModel(model, host_calls)
    before, after = (
        wrap("before_tool", settings.policy.before),
        wrap("after_tool", settings.policy.after),
    )
    policy = replace(settings.policy, before=before, after=after)
    return replace(
        settings, model=model, policy=policy, follow_up=wrap("follow_up", settings.follow_up)
    )
