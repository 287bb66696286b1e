"""An ordinary short turn on the real Codex, against the official SDK."""

import asyncio
import statistics
import time

from benchmarks.common import Row, ask, isolated

TURNS = 40
REPLY = "The tests pass now, and I have changed nothing else in the project."
SANDBOX = "workspace-write"


async def cost(turn):
    """The process's CPU time and the clock's time, in seconds."""
    cpu, clock = time.process_time(), time.perf_counter()
    await turn
    clock = time.perf_counter() - clock
    await asyncio.sleep(0.05)  # What a client does after it has answered is its cost too.
    return time.process_time() - cpu, clock


async def take_turns(our_home, their_home, cwd, turns):
    """For a new session and an old one: the medians of Midturn's cost, and of the SDK's."""
    from openai_codex import ApprovalMode, AsyncCodex, CodexConfig, Sandbox

    from harness import CodexRuntime, Harness

    async def start_thread():
        return await codex.thread_start(
            cwd=str(cwd), sandbox=Sandbox(SANDBOX), approval_mode=ApprovalMode.deny_all
        )

    async def ask_official(thread=None):
        result = await (thread or await start_thread()).run("Hello.")
        assert result.final_response == REPLY, result

    runtime = CodexRuntime(home=our_home, cwd=cwd, sandbox=SANDBOX, approval_policy="never")
    async with (
        Harness(runtime) as agent,
        AsyncCodex(CodexConfig(env={"CODEX_HOME": str(their_home)})) as codex,
    ):
        old_thread = await start_thread()
        await ask(agent, "old")
        await ask_official(old_thread)
        rounds = [
            (
                await cost(ask(agent, f"new{number}")),
                await cost(ask_official()),
                await cost(ask(agent, "old")),
                await cost(ask_official(old_thread)),
            )
            for number in range(turns)
        ]
    medians = [
        [statistics.median(figures) for figures in zip(*costs, strict=True)]
        for costs in zip(*rounds, strict=True)
    ]
    return {"a new": medians[:2], "an old": medians[2:]}


async def with_models(turns=TURNS, tree=None):
    """The scripted models stay in this process, so that neither side is charged for them."""
    from harness.testing import Say, ScriptedModel

    async with (
        ScriptedModel(default=Say(REPLY)) as ours,
        ScriptedModel(default=Say(REPLY)) as theirs,
    ):
        places = ours.home, theirs.home, ours.cwd
        return await asyncio.to_thread(isolated, take_turns, *places, turns, tree=tree)


def turn():
    for session, (ours, theirs) in asyncio.run(with_models()).items():
        for kind, our_s, their_s, target in zip(
            ("CPU", "Time"), ours, theirs, (0.8, 1.03), strict=True
        ):
            yield Row(
                f"{kind} of a short turn in {session} session",
                f"Midturn {our_s * 1e3:.1f} ms; official {their_s * 1e3:.1f} ms",
                f"{our_s / their_s:.2f} times",
                str(target),
                our_s / their_s <= target,
            )
