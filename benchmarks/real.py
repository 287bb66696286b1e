"""Midturn's share of the CPU, with many sessions on the real binary."""

import asyncio
import resource
import time

from benchmarks.common import Row, ask, isolated

SESSIONS = 100
ROUNDS = 3


async def host(home, cwd, sessions):
    from harness import CodexRuntime, Harness, QueueSettings

    async def chat(session):
        for _ in range(ROUNDS):
            async with agent.events(session) as events:
                first = await agent.submit(session, "Explain.")
                while (await anext(events)).type != "text.delta":
                    pass
                steer = asyncio.create_task(ask(agent, session, "And briefly."))
                while not steer.done():
                    if (await anext(events)).type == "run.ended":
                        break
            await asyncio.gather(steer, first.wait())

    runtime, queue = CodexRuntime(home=home, cwd=cwd), QueueSettings(debounce_ms=100)
    began = time.process_time()
    async with Harness(runtime, queue=queue, max_concurrent=sessions) as agent:
        await asyncio.gather(*(chat(f"s{number}") for number in range(sessions)))
    codex = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() - began, codex.ru_utime + codex.ru_stime


async def with_model(sessions=SESSIONS, tree=None):
    """The scripted model stays in this process, so that neither side is charged for it."""
    from harness.testing import Say, ScriptedModel

    async with ScriptedModel(default=Say("word " * 100, word_delay_s=0.02)) as model:
        return await asyncio.to_thread(isolated, host, model.home, model.cwd, sessions, tree=tree)


def real():
    ours, codex = asyncio.run(with_model())
    yield Row(
        f"{SESSIONS} sessions at once on the real Codex, {ROUNDS} steered turns each",
        f"Midturn {ours:.1f} s of CPU; Codex {codex:.1f} s",
        f"Midturn's share: {ours / (ours + codex):.0%}",
        "6%",
        ours / (ours + codex) <= 0.06,
    )
