"""Wraps the hooks and the model that the host gave, so that none can hold up a stop."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from harness.runtimes.host_calls import HostCalls
from harness.runtimes.loop.endpoint import HttpModel
from harness.runtimes.loop.model import AssistantMessage, Model, ModelRequest, ModelStream
from harness.runtimes.loop.turn import Agent

_Hook = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class _HostModel:
    model: Model
    host_calls: HostCalls

    async def respond(self, request: ModelRequest, stream: ModelStream) -> AssistantMessage:
        respond = partial(self.model.respond, request, stream)
        message: AssistantMessage = await self.host_calls.call("the model", respond)
        return message


def calling_through(host_calls: HostCalls, agent: Agent) -> Agent:
    def wrap(name: str, hook: _Hook | None) -> _Hook | None:
        if hook is None:
            return None
        return lambda *arguments: host_calls.call(name, partial(hook, *arguments))

    model = agent.model
    if not isinstance(model, HttpModel):
        model = _HostModel(model, host_calls)
    before, after = wrap("before_tool", agent.policy.before), wrap("after_tool", agent.policy.after)
    policy = replace(agent.policy, before=before, after=after)
    return replace(agent, model=model, policy=policy, follow_up=wrap("follow_up", agent.follow_up))
