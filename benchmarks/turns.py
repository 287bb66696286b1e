"""Ordinary short turns on the real Codex, against the official SDK."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager

from benchmarks.common import Row, ask, isolated

TURNS = 40
REPLY = "The tests pass now, and I have changed nothing else in the project."
PERMISSIONS = {"sandbox": "workspace-write", "approval_policy": "never"}
COMMANDS = 5
COMMAND_TURNS = 8


async def cost(turn):
    """The process's CPU time and the clock's time, in seconds."""
    cpu, clock = time.process_time(), time.perf_counter()
    await turn
    clock = time.perf_counter() - clock
    await asyncio.sleep(0.05)  # What a client does after it has answered is its cost too.
    return time.process_time() - cpu, clock


async def start_thread(codex, cwd):
    from openai_codex import ApprovalMode, Sandbox

    return await codex.thread_start(
        cwd=str(cwd), sandbox=Sandbox.workspace_write, approval_mode=ApprovalMode.deny_all
    )


async def ask_official(thread):
    result = await thread.run("Hello.")
    assert result.final_response == REPLY, result


@asynccontextmanager
async def rivals(our_home, their_home, cwd, **options):
    from openai_codex import AsyncCodex, CodexConfig

    from harness import CodexRuntime, Harness

    runtime = CodexRuntime(home=our_home, cwd=cwd, **PERMISSIONS)
    async with (
        Harness(runtime, **options) as agent,
        AsyncCodex(CodexConfig(env={"CODEX_HOME": str(their_home)})) as codex,
    ):
        yield agent, codex


def median_costs(rounds):
    """For each turn of a round, the median of its CPU time and that of its clock's time."""
    return [
        [statistics.median(figures) for figures in zip(*costs, strict=True)]
        for costs in zip(*rounds, strict=True)
    ]


async def short_turns(our_home, their_home, cwd):
    async def ask_in_new_thread():
        await ask_official(await start_thread(codex, cwd))

    async with rivals(our_home, their_home, cwd) as (agent, codex):
        old_thread = await start_thread(codex, cwd)
        await ask(agent, "old")
        await ask_official(old_thread)
        return median_costs(
            [
                (
                    await cost(ask(agent, f"new{number}")),
                    await cost(ask_in_new_thread()),
                    await cost(ask(agent, "old")),
                    await cost(ask_official(old_thread)),
                )
                for number in range(TURNS)
            ]
        )


async def command_turns(our_home, their_home, cwd):
    """Midturn hides some paths from every run, so the plain sandbox is the official SDK's."""
    from harness import Role

    roles = {"member": Role(reads="folder", **PERMISSIONS)}
    async with rivals(our_home, their_home, cwd, roles=roles) as (agent, codex):
        thread = await start_thread(codex, cwd)
        rounds = [
            (await cost(ask(agent, "s", role="member")), await cost(ask_official(thread)))
            for _ in range(1 + COMMAND_TURNS)
        ]
    return median_costs(rounds[1:])  # The first loads a thread.


async def with_models(measure, script=()):
    """The scripted models stay in this process, so that neither side is charged for them."""
    from harness.testing import ScriptedModel

    async with (
        ScriptedModel(*script, default=REPLY) as ours,
        ScriptedModel(*script, default=REPLY) as theirs,
    ):
        costs = await asyncio.to_thread(isolated, measure, ours.home, theirs.home, ours.cwd)
        for model in (ours, theirs):
            for result in model.prompts[-1].tool_results:
                assert "exited with code 0" in result, result
        return costs


def compared(measure, our_s, their_s, target):
    return Row(
        measure,
        f"Midturn {our_s * 1e3:.1f} ms; official {their_s * 1e3:.1f} ms",
        f"{our_s / their_s:.2f} times",
        str(target),
        our_s / their_s <= target,
    )


def turn():
    costs = asyncio.run(with_models(short_turns))
    for session, (ours, theirs) in (("a new", costs[:2]), ("an old", costs[2:])):
        yield compared(f"CPU of a short turn in {session} session", ours[0], theirs[0], 0.8)
        yield compared(f"Time of a short turn in {session} session", ours[1], theirs[1], 1.03)


def command():
    from harness.testing import shell

    script = [*[shell("true")] * COMMANDS, REPLY] * (1 + COMMAND_TURNS)
    ours, theirs = asyncio.run(with_models(command_turns, script))
    measure = f"Time of a turn of {COMMANDS} commands, under a role that reads only its folder"
    yield compared(measure, ours[1], theirs[1], 1.1)
