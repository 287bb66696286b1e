"""Scripts for a model that sets goals and spawns subagents."""

import functools
import uuid

import anyio

from harness.testing import Pause, shell
from tests.watching import codex_on, eventually, processes

FIRST = functools.partial(
    codex_on, config={"agents.max_depth": 2, "features.multi_agent_v2": False}
)
# Only OpenAI's own models are given the spawn tool in a subagent of the second generation.
SECOND = functools.partial(codex_on, model="gpt-6.1-sol")
GENERATIONS = {"first": FIRST, "second": SECOND}


def create_goal(objective="Tidy up", **arguments):
    return lambda prompt: prompt.call("create_goal", {"objective": objective, **arguments})


def complete_goal(prompt):
    return prompt.call("update_goal", {"status": "complete"})


def spawn(generation):
    arguments = {"message": "Look into it"}
    if generation == "second":
        arguments |= {"task_name": "helper", "fork_turns": "none"}
    return lambda prompt: prompt.call("spawn_agent", arguments)


def family(*scripts):
    """A script for the parent, and one for each subagent in the order in which they first ask."""
    steps, askers = [list(script) for script in scripts], [None]

    def respond(prompt):
        if prompt.subagent not in askers:
            askers.append(prompt.subagent)
        script = steps[askers.index(prompt.subagent)]
        step = script.pop(0) if script else Pause()
        return step(prompt) if callable(step) else step

    return respond


class Command:
    """A shell command that runs until it is ended, and can be found among the processes."""

    def __init__(self, **options):
        self.marker = uuid.uuid4().hex
        self.call = shell(f"touch {self.marker}; sleep 100; touch late", **options)

    async def started(self, r):
        await eventually((r.model.cwd / self.marker).exists)

    def alive(self):
        return processes(lambda _, line: self.marker in line)

    async def ended(self):
        await eventually(lambda: not self.alive())


async def status_when(r, condition, session="s"):
    """For what changes a status with no event."""
    with anyio.fail_after(60):
        while not condition(status := await r.agent.status(session)):
            await anyio.sleep(0.01)
    return status


async def codex_goal(r, session="s"):
    thread = (await r.agent.status(session)).thread
    return (await r.agent.runtime.request("thread/goal/get", {"threadId": thread}))["goal"]
