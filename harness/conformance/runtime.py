"""Checks for any implementation of the runtime contract."""

import re
from collections.abc import Callable, Collection

import anyio

from harness.conformance.host import Host, WatchedRun, open_host
from harness.conformance.report import Report
from harness.conformance.suite import (
    WAIT_S,
    Checks,
    Progress,
    expect,
    judge,
    run_suite,
    same,
    select,
)
from harness.conformance.under_test import PIXEL
from harness.events import Commentary, ToolEnded, ToolStarted
from harness.runtimes import End, Part, RunKind, Runtime
from harness.testing import Fail, Gate, Say, ScriptedModel

checks = Checks[Host]()


async def check_runtime(
    make: Callable[[ScriptedModel], Runtime],
    *,
    only: Collection[str] = (),
    baseline: Collection[str] = (),
    on_result: Progress = lambda _: None,
) -> Report:
    """Check a runtime against the contract. The options are those of `check_codex`.

    `make` returns a new, unopened runtime that calls the given model. Each check has a model of
    its own, and calls `make` with it again to imitate a restart.
    """
    return await run_suite(
        "Runtime contract",
        select(checks, only),
        lambda check: judge(check, open_host(make, WAIT_S)),
        baseline=baseline,
        on_result=on_result,
    )


async def _in_tool(host: Host) -> WatchedRun:
    run = host.start("<first>", lambda prompt: prompt.call("hold", {"key": 7}), "the answer")
    await host.until(lambda: host.calls or run.ending, "the host's tool to be called")
    same("the tool's calls", host.calls, [{"key": 7}])
    return run


async def _in_model_call(host: Host) -> tuple[WatchedRun, Gate]:
    gate = Gate()
    run = host.start("<first>", [gate, "the answer"])
    await host.until(lambda: host.model.prompts, "a call to the model")
    return run, gate


async def _entered_is_true(host: Host, run: WatchedRun, text: str) -> None:
    reports = [fact for fact in run.facts if fact in (f"entered {text}", f"missing {text}")]
    entered = reports[-1:] == [f"entered {text}"]
    copies = (await host.prompt_of("<second>")).count(text)
    if entered:
        expect(copies == 1, f"{text} counts as entered, but the next prompt has {copies} of it")
    else:
        expect(not copies, f"{text} counts as not entered, but the next prompt has {copies} of it")


@checks.add("runtime.answer")
async def answer(host: Host) -> None:
    """A run reports entered, seen and its reply, in that order, and completes."""
    run = host.start("<first>", "the answer")
    await run.ended()
    same("the facts", run.facts, ["entered <first>", "seen", "reply the answer"])


@checks.add("runtime.seen")
async def seen(host: Host) -> None:
    """Nothing counts as seen while the model is silent."""
    run, _ = await _in_model_call(host)
    await anyio.sleep(0.1)
    expect("seen" not in run.facts, "`seen` came before the model had produced any output")
    run.stopping = True
    await run.ended(End.INTERRUPTED)


@checks.add("runtime.stream")
async def stream(host: Host) -> None:
    """Text is passed on while it streams, and adds up to the reply."""
    gate = Gate()
    run = host.start("<first>", Say("one two three", gate=gate))
    await host.until(lambda: run.streamed, "the first text")
    gate.release()
    await run.ended()
    same("the text", run.streamed, "one two three")


@checks.add("runtime.parts")
async def parts(host: Host) -> None:
    """Every part of a delivery reaches the model, in order, with its images."""
    prompt = await host.prompt_of([Part("<one>", (PIXEL,)), Part("<two>")])
    same("the parts", re.findall("<one>|<two>", "".join(prompt.user_texts)), ["<one>", "<two>"])
    same("images in the prompt", len(prompt.images), 1)


@checks.add("runtime.history")
async def history(host: Host) -> None:
    """A session's history lasts over runs, and over a restart."""
    await host.prompt_of("<first>")
    await host.prompt_of("<second>")
    await host.reopen()
    prompt = await host.prompt_of("<third>")
    same(
        "copies of each earlier input", [prompt.count("<first>"), prompt.count("<second>")], [1, 1]
    )


@checks.add("runtime.sessions")
async def sessions(host: Host) -> None:
    """One session runs while another waits, and does not see it."""
    run, gate = await _in_model_call(host)
    prompt = await host.prompt_of("<other>", session="other")
    expect(not prompt.count("<first>"), "one session's input is in another's prompt")
    gate.release()
    await run.ended()
    same("the waiting run's last fact", run.facts[-1:], ["reply the answer"])


@checks.add("runtime.continuation")
async def continuation(host: Host) -> None:
    """A run with no input calls the model on the history as it stands."""
    await host.start("<first>", []).ended()
    run = host.start(None, "the answer", pending=["<first>"])
    await run.ended()
    same(
        "copies of the input in each prompt",
        [p.count("<first>") for p in host.model.prompts],
        [1, 1],
    )
    same("the facts", run.facts[-2:], ["seen", "reply the answer"])


@checks.add("runtime.tool")
async def tool(host: Host) -> None:
    """A host's tool runs between its two events, and the model gets its result."""
    run = await _in_tool(host)
    host.held = False
    await run.ended()
    results = "".join(host.model.prompts[-1].tool_results)
    expect("the tool's result" in results, "the model did not get the tool's result")
    events = [e for e in run.events if isinstance(e, ToolStarted | ToolEnded)]
    same("the tool's events", [e.type for e in events], ["tool.started", "tool.ended"])
    same("the call that ended", events[1].call, events[0].call)


@checks.add("runtime.commentary")
async def commentary(host: Host) -> None:
    """What the model says on its way to a tool is commentary, and no reply."""
    host.held = False
    run = host.start("<first>", lambda prompt: ["let me look", prompt.call("hold")], "the answer")
    await run.ended()
    same("the replies", [f for f in run.facts if f.startswith("reply")], ["reply the answer"])
    same("commentary", [e.text for e in run.events if isinstance(e, Commentary)], ["let me look"])


@checks.add("runtime.steer")
async def steer(host: Host) -> None:
    """A steer during a tool lets it finish, then enters once and is seen in the same run."""
    run = await _in_tool(host)
    expect(await run.steer("<note>"), "the steer was refused")
    host.held = False
    await run.ended()
    prompt = host.model.prompts[-1]
    same("copies of the steer in the prompt", prompt.count("<note>"), 1)
    expect("the tool's result" in "".join(prompt.tool_results), "the tool was cut off")
    same("the last facts", run.facts[-3:], ["entered <note>", "seen", "reply the answer"])


@checks.add("runtime.late-steer")
async def late_steer(host: Host) -> None:
    """A steer during the last answer is in the history exactly if it is reported as entered."""
    gate = Gate()
    run = host.start("<first>", Say("the first answer", gate=gate))
    await host.until(lambda: run.streamed, "the first text")
    await run.steer("<note>")
    gate.release()
    await run.ended()
    await _entered_is_true(host, run, "<note>")


@checks.add("runtime.stop")
async def stop(host: Host) -> None:
    """A run that is stopped in a model call returns as interrupted, and the session goes on."""
    run, _ = await _in_model_call(host)
    run.stopping = True
    await run.ended(End.INTERRUPTED)
    await _entered_is_true(host, run, "<first>")


@checks.add("runtime.stop-tool")
async def stop_tool(host: Host) -> None:
    """A stopped run ends its tool before it returns, and is truthful about a waiting steer."""
    run = await _in_tool(host)
    await run.steer("<note>")
    run.stopping = True
    await run.ended(End.INTERRUPTED)
    expect(not host.running_tools, "the tool still runs after the run has returned")
    await _entered_is_true(host, run, "<note>")


@checks.add("runtime.failure")
async def failure(host: Host) -> None:
    """A model that breaks off fails the run with a reason, and the session goes on."""
    host.model.default = ["half an answer", Fail(message="the model broke")]
    run = host.start("<first>")
    expect((await run.ended(End.FAILED)).reason, "the ending has no reason")
    host.model.default = "OK"
    await _entered_is_true(host, run, "<first>")


@checks.add("runtime.blocked")
async def blocked(host: Host) -> None:
    """A usage limit and a failed login end the run as blocked."""
    for host.model.default in Fail(429, code="usage_limit_reached"), Fail(401):
        await host.start("<first>").ended(End.BLOCKED)


@checks.add("runtime.review")
async def review(host: Host) -> None:
    """A review gives the model its instructions, and replies once."""
    await host.prompt_of("<first>")
    run = host.start("<look>", "the findings", kind=RunKind.REVIEW)
    await run.ended()
    same("copies of the instructions in the prompt", host.model.prompts[-1].count("<look>"), 1)
    same("the facts", run.facts, ["entered <look>", "seen", "reply the findings"])


@checks.add("runtime.compact")
async def compact(host: Host) -> None:
    """A compaction is reported as entered and seen, and its summary is in later prompts."""
    await host.prompt_of("<first>")
    run = host.start("", "<summary>", kind=RunKind.COMPACT)
    await run.ended()
    same("the first facts", run.facts[:2], ["entered compact", "seen"])
    expect("<summary>" in str((await host.prompt_of("<second>")).input), "the summary is not used")


@checks.add("runtime.recover")
async def recover(host: Host) -> None:
    """After a restart, a recovery tells stored deliveries from lost ones, with no model call."""
    await host.prompt_of("<first>")
    await host.reopen()
    run = host.start(None, kind=RunKind.RECOVER, pending=["<first>", "<lost>"])
    await run.ended(End.LOST, End.COMPLETED)  # A runtime may know how its last turn ended.
    same("the facts", set(run.facts) - {"reply OK"}, {"entered <first>", "seen", "missing <lost>"})
    same("calls to the model", len(host.model.prompts), 1)
