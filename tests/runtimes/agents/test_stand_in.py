"""An agent that declares nothing, or that misbehaves."""

import json
import sys
from pathlib import Path

import pytest

from harness import AcpRuntime, StartupError
from tests.watching import picture, watching

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


def stand_in(*arguments, **env):
    program = Path(__file__).with_name("stand_in.py")
    return AcpRuntime([sys.executable, program, *arguments], env=env)


async def outcome(r, text, **options):
    receipt = await r.say(text, **options)
    await r.settled(receipt)
    return receipt


async def test_it_gets_no_file_and_no_terminal():
    async with watching(stand_in()) as r:
        offered, codes = json.loads((await outcome(r, "files")).reply)
    assert (any(offered["fs"].values()), offered["terminal"]) == (False, False)
    assert codes == [-32601, -32601]


async def test_images_in_both_directions_and_a_refusal():
    async with watching(stand_in()) as r:
        assert (await outcome(r, "draw")).reply == "Drawn."
        [image] = r.all("attachment")
        assert (image.name, await r.agent.attachment("s", image.id)) == ("image.png", b"png")
        shown = await outcome(r, "look", images=[picture()])
        assert (shown.state, shown.reason) == ("rejected", "the agent takes no images")
        refused = await outcome(r, "refuse")
        assert (refused.state, refused.reason) == ("failed", "the model refused to go on")


async def test_an_approval_is_never_for_always():
    async with watching(stand_in()) as r:
        receipt = await r.say("edit")
        request = await r.event("approval.requested")
        assert (request.kind, request.detail.split()[-2:]) == ("file_change", ["-old", "+new"])
        await r.agent.approve("s", request.request_id)
        await r.settled(receipt)
        assert receipt.reply == "allow_once"
        assert (await outcome(r, "always")).reply == "reject_once"


async def test_an_agent_that_dies_and_cannot_load_loses_its_context_and_repeats_nothing():
    async with watching(stand_in()) as r:
        await outcome(r, "hello")
        died = await outcome(r, "die")
        assert (died.state, died.code) == ("failed", "unverified")
        assert "out of memory" in died.reason
        assert (await outcome(r, "hello")).reply == "OK"
    assert len(r.all("notice", code="context_lost")) == 1


def listing(*ids, **more):
    return {"result": {"sessions": [{"sessionId": id, "cwd": "/"} for id in ids], **more}}


async def test_a_load_that_fails_costs_the_context_only_if_a_whole_list_lacks_it(tmp_path):
    no_proof = [
        listing("other", "s1"),
        listing("other", nextCursor="2"),
        listing(*map(str, range(100))),
        {"error": {"code": -32603, "message": "that too"}},
    ]
    runtime = stand_in(LISTS=json.dumps([*no_proof, listing("other")]))
    async with watching(runtime, state_dir=tmp_path) as r:
        await outcome(r, "hello")
    async with watching(runtime, state_dir=tmp_path) as r:
        for _ in no_proof:
            assert "cannot load the conversation: it failed" in (await outcome(r, "hello")).reason
        assert not r.all("notice", code="context_lost")
        assert (await outcome(r, "hello")).reply == "OK"
    assert len(r.all("notice", code="context_lost")) == 1


async def test_an_agent_that_ignores_a_stop_is_killed(monkeypatch):
    monkeypatch.setattr("harness.runtimes.child.runner.STOP_WAIT_S", 0.2)
    async with watching(stand_in()) as r:
        receipt = await r.say("hang")
        await r.reach(receipt, "seen")
        await r.say("/stop")
        assert await r.settled(receipt) == ["interrupted"]
        assert (await outcome(r, "hello")).reply == "OK"


async def test_another_version_of_the_protocol_is_refused_at_the_start():
    with pytest.raises(StartupError, match="speaks version 7 of ACP, not 1"):
        async with watching(stand_in("7")):
            pass


@pytest.mark.parametrize("word", ["run", "sloppy"])
async def test_what_a_stop_has_cut_off_is_reported_so_whatever_the_agent_calls_it(word):
    async with watching(stand_in()) as r:
        receipt = await r.say(word)
        await r.event("tool.started")
        await r.say("/stop")
        assert await r.settled(receipt) == ["interrupted"]
    assert [event.status for event in r.all("tool.ended")] == ["cancelled"]
