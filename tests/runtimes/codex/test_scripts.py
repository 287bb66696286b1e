"""What Codex gives OpenAI's models: a stand-alone patch tool, and scripts that call tools.

The model is still the scripted one. Its name alone decides which tools Codex offers.
"""

import functools
import json

import pytest

from harness import QueueSettings
from harness.runtimes import SKIPPED
from harness.testing import Call, Gate
from tests.watching import codex_on, scripted_harness, texts

pytestmark = pytest.mark.anyio

scripting = functools.partial(codex_on, model="gpt-5.6-sol")
PATCH = "*** Begin Patch\n*** Add File: made\n+x\n*** End Patch"
HOLD_THEN = "await tools.hold({});"
WRITE = 'await tools.exec_command({cmd: "touch made", login: false});'
EDIT = f"await tools.apply_patch({json.dumps(PATCH)});"


def script(source):
    return Call("exec", source, freeform=True)


@pytest.mark.parametrize("steered", [True, False])
async def test_the_guard_stops_the_stand_alone_patch_tool(steered):
    gate, runtime = Gate(), functools.partial(codex_on, model="gpt-5.5", guard=True)
    call = Call("apply_patch", PATCH, freeform=True)
    async with scripted_harness(
        runtime, [gate, call], queue=QueueSettings(debounce_ms=600_000)
    ) as r:
        first = await r.say("start")
        await gate.reached()
        await r.say("don't" if steered else "/status")
        gate.release()
        await r.settled(first)
        assert (r.model.cwd / "made").exists() != steered
    assert (SKIPPED.rstrip(".") in r.model.prompts[1].tool_results[0]) == steered


@pytest.mark.parametrize("step", [WRITE, EDIT], ids=["write", "edit"])
async def test_the_guard_stops_a_script_between_two_tools(step):
    async with scripted_harness(
        functools.partial(scripting, guard=True), script(HOLD_THEN + step)
    ) as r:
        await r.say("start")
        await r.hold.reached()
        dont = await r.say("don't")
        await r.reach(dont, "sent")
        r.hold.release()
        await r.settled(dont)
        assert not (r.model.cwd / "made").exists()
    assert SKIPPED.rstrip(".") in r.model.prompts[1].tool_results[0]
    assert texts(r.model.prompts[1]) == ["start", "don't"]


async def test_a_script_that_runs_on_in_the_background_does_not_make_a_steer_seen():
    writing, thinking = Gate(), Gate()
    call = script(f"yield_control(); {HOLD_THEN} {WRITE}")
    runtime = functools.partial(scripting, config={"features.instant_interrupt": False})
    async with scripted_harness(runtime, [writing, call], [thinking, "Read it."]) as r:
        await r.say("start")
        await writing.reached()
        steer = await r.say("steer")
        await r.reach(steer, "sent")
        writing.release()
        await thinking.reached()
        r.hold.release()
        await r.event("tool.ended", name="shell")
        assert steer.state == "sent"
        thinking.release()
        assert (await r.settled(steer), steer.reply) == (["answered"], "Read it.")
