"""Stops goals and subagents at random moments: `python -m tests.trials.own_work [COUNT]`.

Each session's model keeps goals, spawns subagents two deep, gives them further tasks, and runs
commands that write to the session's file for as long as they live. After a session's `stop` has
returned, the model must get no request from it and its file must not grow: not later, not after a
restart, and not when its thread is loaded again.
"""

import random
import sys
import tempfile
from collections import Counter

import anyio

from harness.testing import Pause, ScriptedModel, shell
from tests.runtimes.codex.agents import GENERATIONS, complete_goal, create_goal, spawn
from tests.watching import watching

AT_ONCE = 4
_WATCH_S = 1
_WAKE = "Are you there?"


class Trial:
    def __init__(self, seed):
        self.tally = Counter()
        self.generation = None
        self._random = random.Random(seed)
        self._calls = Counter()
        self._spawned = Counter()
        self._at_stop = {}

    def respond(self, prompt):
        if prompt.count(_WAKE):
            self._calls[prompt.thread, _WAKE] += 1
            return "Yes."
        self._calls[prompt.thread] += 1
        writes = f"while true; do echo x >> {prompt.thread}; sleep 0.02; done"
        acts = ["Still at it.", [Pause(0.1), "Still at it."], create_goal(), complete_goal]
        acts += [create_goal(), shell(writes), shell(f"echo x >> {prompt.thread}")]
        if prompt.subagent:
            acts.append(shell(writes, yield_time_ms=250))
        elif self.generation == "second" and self._spawned[prompt.thread]:
            acts.append(prompt.call("followup_task", {"target": "helper", "message": "Go on"}))
        if self._spawned[prompt.thread] < 3 and self._random.random() < 0.4:
            self._spawned[prompt.thread] += 1
            acts = [spawn(self.generation)]
        act = self._random.choice(acts)
        return act(prompt) if callable(act) else act

    def _deeds(self, model, thread):
        file = model.cwd / thread
        return self._calls[thread], file.exists() and file.stat().st_size

    async def _start_and_stop(self, r, model, session):
        await r.say(self._random.choice(["/goal Never finish", "Go."]), session)
        while not (thread := (await r.agent.status(session)).thread):
            await anyio.sleep(0.01)
        await anyio.sleep(self._random.uniform(0, 2))
        report = await r.agent.stop(session)
        self._at_stop[session] = thread, self._deeds(model, thread)
        self.tally.update(
            sessions=1,
            goals=bool(report.paused_goal),
            subagents=len(report.stopped_subagents),
            unconfirmed=report.unconfirmed,
        )

    async def _judge(self, model, when):
        await anyio.sleep(_WATCH_S)
        for session, (thread, (calls, size)) in self._at_stop.items():
            calls_now, size_now = now = self._deeds(model, thread)
            self.tally[f"FAULT: model called {when}"] += calls_now > calls
            self.tally[f"FAULT: file written {when}"] += size_now > size
            self._at_stop[session] = thread, now

    async def run(self, generation, count):
        self.generation, self._at_stop = generation, {}
        sessions = [f"{generation}-{number}" for number in range(count)]
        with tempfile.TemporaryDirectory() as state:
            async with ScriptedModel(default=self.respond) as model:
                async with watching(GENERATIONS[generation](model), state_dir=state) as r:
                    for first in range(0, count, AT_ONCE):
                        async with anyio.create_task_group() as tasks:
                            for session in sessions[first : first + AT_ONCE]:
                                tasks.start_soon(self._start_and_stop, r, model, session)
                    await self._judge(model, "after the stop")
                    self.tally["restarts of Codex"] += r.agent.runtime.restarts
                async with watching(GENERATIONS[generation](model), state_dir=state) as r:
                    await r.settled(*[await r.say(_WAKE, session) for session in sessions])
                    await self._judge(model, "after a restart")
                    for session in sessions:
                        thread = (await r.agent.status(session)).thread
                        self.tally["FAULT: a goal woke"] += self._calls[thread, _WAKE] != 1


async def trial(count, seed=0):
    run = Trial(seed)
    for generation in GENERATIONS:
        await run.run(generation, count // 2)
    return +run.tally


if __name__ == "__main__":
    result = anyio.run(trial, int(sys.argv[1]) if sys.argv[1:] else 100)
    print(dict(result))
    sys.exit(any("FAULT" in key for key in result))
