"""An agent that declares nothing, or that misbehaves."""

import json
import os
import sys
from pathlib import Path

import pytest

from harness import AcpRuntime, Route, StartupError
from tests.watching import picture, watching

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


def stand_in(*arguments, auth_method=None, **env):
    program = Path(__file__).with_name("stand_in.py")
    return AcpRuntime([sys.executable, program, *arguments], env=env, auth_method=auth_method)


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


async def test_text_just_after_the_end_of_a_turn_belongs_to_its_reply():
    async with watching(stand_in()) as r:
        assert (await outcome(r, "late")).reply == "do not deploy."
    assert len(r.all("reply")) == 1


async def test_another_message_just_after_the_end_of_a_turn_leaves_its_reply_alone():
    async with watching(stand_in()) as r:
        receipt = await outcome(r, "aside")
        following = await outcome(r, "hello")
    assert (receipt.reply, following.reply) == ("OK", "OK")
    replies = [(each.text, len(each.messages)) for each in r.all("reply")]
    assert replies == [("OK", 1), ("A new version is out.", 0), ("OK", 1)]


async def test_text_between_turns_is_a_reply_to_no_message(tmp_path):
    route = Route(channel="chat", to="room")
    async with watching(stand_in(GO=str(tmp_path / "go"))) as r:
        await outcome(r, "later", route=route)
        (tmp_path / "go").touch()
        reply = await r.event("reply", 2)
    assert (reply.text, reply.messages, reply.routes) == ("The build has passed.", (), (route,))


async def test_a_turn_that_the_agent_begins_can_ask_for_approval(tmp_path):
    async with watching(stand_in(GO=str(tmp_path / "go"))) as r:
        await outcome(r, "later-edit")
        (tmp_path / "go").touch()
        await r.agent.approve("s", (await r.event("approval.requested")).request_id)
        assert (await r.event("reply", 2)).text == "allow_once"


async def test_a_turn_that_the_agent_begins_can_be_stopped(tmp_path):
    async with watching(stand_in(GO=str(tmp_path / "go"))) as r:
        await outcome(r, "later-run")
        (tmp_path / "go").touch()
        await r.event("tool.started")
        await r.say("/stop")
        assert (await r.event("tool.ended")).status == "cancelled"
        assert (await outcome(r, "hello")).reply == "OK"


@pytest.mark.slow
async def test_a_turn_that_the_agent_begins_after_a_stop_is_stopped_until_there_is_new_work(
    tmp_path,
):
    async with watching(stand_in(GO=str(tmp_path / "go"))) as r:
        await outcome(r, "later-run")
        await r.agent.stop("s")
        (tmp_path / "go").touch()
        assert (await r.event("run.ended", 2)).status == "interrupted"
        await outcome(r, "later")
        (tmp_path / "go").touch()
        await r.event("reply", text="The build has passed.")


async def test_a_call_that_the_agent_never_closes_does_not_hold_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.runtimes.acp.turn.OPEN_TOOL_SILENCE_S", 1)
    async with watching(stand_in(GO=str(tmp_path / "go"))) as r:
        await outcome(r, "later-run")
        (tmp_path / "go").touch()
        assert (await r.event("tool.ended")).status == "left_running"
        assert (await r.event("run.ended", 2)).status == "completed"


def guarded(methods, *offered, log=os.devnull, auth_method=None, **hello):
    hello["authMethods"] = [{"id": each, "name": each} for each in offered]
    env = {"GUARDED": methods, "HELLO": json.dumps(hello), "LOG": str(log)}
    return stand_in(auth_method=auth_method, **env)


@pytest.mark.parametrize(
    "runtime",
    [
        lambda: guarded("session/new", "cached"),
        lambda: guarded("session/prompt", "cached"),
        lambda: guarded("session/new", "web", "cached", _meta={"defaultAuthMethodId": "cached"}),
        lambda: guarded("session/new", "web", "cached", auth_method="cached"),
    ],
    ids=["the only method", "at the prompt", "its default", "the setting"],
)
async def test_an_agent_that_wants_authenticate_first_gets_it(runtime):
    async with watching(runtime()) as r:
        assert (await outcome(r, "hello")).reply == "OK"


@pytest.mark.parametrize(
    ("method", "offered", "advice", "tries"),
    [
        ("session/new", ["web", "cached"], "set auth_method to one of web, cached", 0),
        ("session/new", ["web"], "web failed: no browser", 1),
        ("session/prompt", ["web"], "web failed: no browser", 1),
    ],
)
async def test_a_login_that_fails_pauses_the_queue(tmp_path, method, offered, advice, tries):
    async with watching(guarded(method, *offered, log=tmp_path / "log")) as r:
        receipt = await r.say("hello")
        assert advice in (await r.event("notice", code="paused")).text
        assert receipt.state == "queued"
    assert (tmp_path / "log").read_text().count("authenticate") == tries


async def test_after_a_login_elsewhere_resume_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with watching(guarded("session/new")) as r:
        receipt = await r.say("hello")
        await r.event("notice", code="paused")
        (tmp_path / "logged-in").touch()
        await r.say("/resume")
        assert await r.settled(receipt) == ["answered"]


async def test_an_auth_method_that_the_agent_lacks_is_refused_at_the_start():
    with pytest.raises(StartupError, match="no auth_method 'cahced'; it offers cached"):
        async with watching(guarded("", "cached", auth_method="cahced")):
            pass


async def test_an_agent_that_can_only_resume_keeps_its_conversation(tmp_path):
    resumes = {"sessionCapabilities": {"resume": {}}}
    runtime = guarded("session/resume", "cached", log=tmp_path / "log", agentCapabilities=resumes)
    async with watching(runtime, state_dir=tmp_path / "state") as r:
        await outcome(r, "hello")
    async with watching(runtime, state_dir=tmp_path / "state") as r:
        assert (await outcome(r, "hello")).reply == "OK"
        # It cannot show its history, so nothing says whether this message had entered.
        assert (await outcome(r, "die")).code == "unverified"
        assert (await outcome(r, "hello")).reply == "OK"
    assert not r.all("notice", code="context_lost")
    methods = (tmp_path / "log").read_text().split()
    assert (methods.count("session/new"), methods.count("session/prompt")) == (1, 4)
