"""Which settings each run is given. tests/runtimes/ shows that they reach the model."""

import msgspec
import pytest

from harness import ConfigError, Harness, Profile, Role, Route, StartupError, Tool
from harness.runtimes import Setup
from tests.sessions.team import TeamToy
from tests.sessions.toy import Toy
from tests.watching import virtual_time, watching

PROFILES = {"web": Profile(model="big", instructions="Use pnpm."), "docs": Profile(model="small")}


async def setup_of_next_run(chat, toy, **options):
    assert await chat.settled(await chat.say("Hi", **options)) == ["answered"]
    return without_limits(toy.runs[-1].setup)


def without_limits(setup):
    """Every run has them, with paths that differ from test to test."""
    assert setup.limits.reads == "host"
    return msgspec.structs.replace(setup, limits=None)


@virtual_time
async def test_a_change_is_in_force_from_the_next_run_and_keeps_the_conversation():
    toy = TeamToy()
    async with watching(toy, profiles=PROFILES) as chat:
        await chat.reach(await chat.say("hold"), "seen")
        await chat.agent.configure("s", profile="web", effort="high")
        toy.released = True
        web = Setup(model="big", effort="high", instructions="Use pnpm.")
        assert await setup_of_next_run(chat, toy, mode="followup") == web
        assert "Model: other. Effort: low." in (await chat.say("/model other low")).reply
        assert "Profile: docs." in (await chat.say("/profile docs")).reply
        assert await setup_of_next_run(chat, toy) == Setup(model="other", effort="low")
        await chat.say("/model default")
        await chat.agent.configure("s", profile=None)
        assert await setup_of_next_run(chat, toy) == without_limits(toy.runs[0].setup) == Setup()
    assert {run.thread for run in toy.runs[1:]} == {"thread of s"}


@virtual_time
async def test_a_session_keeps_the_profile_of_its_first_channel():
    toy, channels = TeamToy(), {"a": {"profile": "web", "cap": 5}, "b": {"profile": "docs"}}
    async with watching(toy, profiles=PROFILES, channels=channels) as chat:
        for route in (Route(channel="a"), Route(channel="b"), None):
            assert (await setup_of_next_run(chat, toy, route=route)).model == "big"
        assert (await chat.agent.status("s")).profile == "web"


@pytest.mark.anyio
async def test_a_profile_that_has_left_the_config_gives_way_to_no_other(tmp_path):
    async with watching(TeamToy(), profiles=PROFILES, state_dir=tmp_path) as chat:
        await chat.agent.configure("s", profile="web")
        await chat.agent.configure("kept", profile="docs")
        await chat.reach(await chat.say("hold"), "seen")
        await chat.say("later", mode="followup", message_id="waiting")
    toy = TeamToy()
    async with watching(toy, profiles={"docs": PROFILES["docs"]}, state_dir=tmp_path) as chat:
        waiting, new = await chat.agent.receipt("s", "waiting"), await chat.say("Hi")
        assert await chat.settled(waiting, new) == ["failed", "rejected"]
        assert "no profile 'web'" in waiting.reason and new.code == "unknown_profile"
        assert "Nothing changed" in (await chat.say("/profile docs")).reply
        assert toy.runs == []
        assert (await setup_of_next_run(chat, toy, session="kept")).model == "small"
        await chat.agent.configure("s", profile="docs")
        assert (await setup_of_next_run(chat, toy)).model == "small"


@pytest.mark.parametrize(
    ("wider", "what"),
    [
        ({"sandbox": "danger-full-access"}, "sandbox"),
        ({"sandbox": None}, "sandbox"),
        ({"approval_policy": "on-request"}, "approval policy"),
        ({"tools": None}, "tools"),
        ({"config": {"mcp_servers.db": {}}}, "access"),
        ({"runtime": TeamToy()}, "runtime"),
    ],
)
@virtual_time
async def test_chat_chooses_no_profile_wider_than_the_hosts(wider, what):
    given = {"sandbox": "workspace-write", "approval_policy": "never", "tools": []}
    profiles = {"given": Profile(**given), "wider": Profile(**given | wider)}
    profiles["narrow"] = Profile(**given | {"sandbox": "read-only"})
    roles = {"r": Role(profiles=list(profiles))}
    options = {"roles": roles, "default_role": "r", "tools": [Tool("t", "", {}, None)]}
    async with watching(TeamToy(), profiles=profiles, **options) as chat:
        await chat.agent.configure("s", profile="given")
        assert f"would widen your {what}" in (await chat.say("/profile wider")).reply
        assert (await chat.agent.status("s")).profile == "given"
        assert (await chat.say("/profile")).reply.endswith("You may choose: given, narrow.")
        for name in ("narrow", "given"):
            await chat.say(f"/profile {name}")
            assert (await chat.agent.status("s")).profile == name


@virtual_time
async def test_a_profile_with_another_runtime_starts_afresh_and_says_so():
    first, second = TeamToy(), TeamToy()
    async with watching(first, profiles={"other": Profile(runtime=second)}) as chat:
        held = await chat.say("hold")
        await chat.reach(held, "seen")
        with pytest.raises(ConfigError, match="still has work"):
            await chat.agent.configure("s", profile="other")
        await chat.agent.stop("s")
        await chat.agent.configure("s", profile="other")
        await setup_of_next_run(chat, second)
        await setup_of_next_run(chat, second)
    assert [run.thread for run in second.runs] == [None, "thread of s"]
    assert len(first.runs) == len(chat.all("notice", code="context_lost")) == 1


@virtual_time
async def test_a_missing_folder_is_named(tmp_path):
    folder = tmp_path / "web"
    profiles = {"web": Profile(cwd=folder)}
    with pytest.raises(StartupError, match=f"{folder} of the profile web"):
        async with Harness(TeamToy(), profiles=profiles):
            pass
    folder.mkdir()
    async with watching(TeamToy(), profiles=profiles) as chat:
        await chat.agent.configure("s", profile="web")
        assert (await chat.agent.status("s")).cwd == str(folder)
        folder.rmdir()
        receipt = await chat.say("Hi")
        assert await chat.settled(receipt) == ["failed"] and str(folder) in receipt.reason


@virtual_time
async def test_a_choice_that_cannot_hold_is_refused_and_changes_nothing():
    with pytest.raises(ConfigError, match="profile web sets model, which Toy cannot"):
        Harness(Toy(), profiles=PROFILES)
    with pytest.raises(ConfigError, match="channel a names the unknown profile 'x'"):
        Harness(Toy(), channels={"a": {"profile": "x"}})
    async with watching(Toy()) as chat:
        for choice, cause in [
            ({"profile": "x"}, "no profile 'x'"),
            ({"model": "big"}, "sets model, which Toy cannot"),
            ({"effort": "a\nb"}, "one word"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                await chat.agent.configure("s", **choice)
        assert await chat.agent.sessions() == []
