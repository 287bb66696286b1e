"""SIGHUP, and the calls behind it."""

import signal

import anyio
import msgspec
import pytest

from harness import (
    Config,
    ConfigError,
    NotAllowed,
    Profile,
    QueueSettings,
    Role,
    Route,
    StartupError,
)
from harness.connectors import ChatConnector
from harness.runtimes import GoalState
from harness.testing import Gate, Say, ScriptedModel
from tests.connectors.paper import Paper, harness
from tests.gateway.clients import at, flags_for, served
from tests.sessions.team import ROLES, TeamToy
from tests.sessions.test_roles import held_by
from tests.watching import eventually, virtual_time, watching

ROOM = Route(channel="chat", to="room")


@pytest.mark.anyio
async def test_sighup_takes_a_good_file_whole_and_a_bad_one_not_at_all(tmp_path):
    async def reload(text):
        path.write_text(first + text)
        server.output = ""
        server.process.send_signal(signal.SIGHUP)
        return await server.printed(r"((?:Not r|R)eloaded.*)\n")

    async def roles():
        return (await server.http.get("/v1/access")).json()["roles"]

    gate, lead = Gate(), "[roles.lead]\nreads = 'host'\n"
    more = lead + "[roles.guest]\nsandbox = 'read-only'\n"
    async with ScriptedModel(Say("Finished", gate=gate)) as model:
        flags, path = flags_for(model, tmp_path), tmp_path / "midturn.toml"
        first = path.read_text()
        path.write_text(first + lead)
        async with served(tmp_path, *flags) as server:
            going = await server.http.say("Work", role="lead")
            await gate.reached()
            for text, why in [
                ("[roles.guest", "midturn.toml"),
                ("steers = ['nobody']", "unknown role 'nobody'"),
                ("[queue]\ncap = 3", "a change of queue.cap needs a restart"),
                ("[profiles.a]\ncwd = 'missing'", "does not exist"),
                (f"[profiles.a]\ncwd = '{tmp_path}'", "where the agent may write"),
                ("[profiles.a]\nruntime = 'pi'\ncwd = '/usr'", "adds a runtime"),
            ]:
                said = await reload(more + text)
                assert said.startswith("Not reloaded")
                assert why in said
                assert await roles() == ["lead"]
            body = {"text": "Too soon", "role": "guest"}
            assert (await server.http.post(at("s", "messages"), json=body)).is_client_error
            assert (await reload(more)).startswith("Reloaded")
            assert await roles() == ["lead", "guest"]
            new = await server.http.say("Hello", role="guest")
            gate.release()
            assert (await server.http.outcome(going))["reply"] == "Finished"
            assert (await server.http.outcome(new))["state"] == "answered"
    assert [model.prompts[-1].count(text) for text in ("Too soon", "Hello")] == [0, 1]


@virtual_time
async def test_a_narrowed_role_steers_no_run_that_has_its_old_rights(tmp_path):
    async with held_by("lead") as chat:
        chat.agent.hide(tmp_path)
        await chat.agent.reload(roles=ROLES | {"lead": Role(sandbox="read-only")})
        later = await chat.say("write", role="lead")
        chat.toy.released = True
        assert await chat.settled(chat.first, later) == ["answered"] * 2
    assert chat.toy.summary() == [("lead", ["hold"]), ("lead", ["write"])]
    setup = chat.toy.runs[1].setup
    assert (later.fallback, setup.sandbox) == ("permissions", "read-only")
    assert str(tmp_path) in setup.limits.hidden


@virtual_time
async def test_a_run_whose_settings_stay_is_steered_but_only_by_those_who_still_may():
    async with held_by("guest", queue=QueueSettings(debounce_ms=1000)) as chat:
        waiting = await chat.say("from the lead", role="lead")
        await chat.agent.reload(roles=ROLES | {"lead": Role(), "new": Role(steers=["guest"])})
        new = await chat.say("from the new role", role="new")
        await chat.reach(new, "seen")
        with pytest.raises(NotAllowed):
            await chat.agent.cancel("s", chat.first.id, role="lead")
        chat.toy.released = True
        assert await chat.settled(chat.first, waiting, new) == ["answered"] * 3
    assert chat.toy.summary() == [
        ("guest", ["hold", "from the new role"]),
        ("lead", ["from the lead"]),
    ]


@virtual_time
async def test_a_refused_reload_changes_nothing(tmp_path):
    async with held_by("lead") as chat:
        for error, arguments in [
            (ConfigError, {"roles": {}}),
            (ConfigError, {"default_role": "nobody"}),
            (ConfigError, {"profiles": {"a": Profile(cwd=tmp_path, worktree=True)}}),
            (StartupError, {"profiles": {"a": Profile(cwd=tmp_path / "missing")}}),
        ]:
            with pytest.raises(error):
                await chat.agent.reload(**{"roles": {"other": Role()}} | arguments)
        assert list(chat.agent.roles) == list(ROLES)
        await chat.reach(await chat.say("go on", role="lead"), "seen")
        chat.toy.released = True


@virtual_time
async def test_a_restricted_sender_loses_what_waits_and_nobody_else_does():
    async with held_by("lead") as chat:
        as_ann = {"role": "lead", "sender": "ann", "mode": "followup"}
        lost = await chat.say("lost", route=ROOM, **as_ann)
        await chat.say("/goal for ever", route=ROOM, **as_ann)
        elsewhere = await chat.say("elsewhere", route=Route(channel="other"), **as_ann)
        chat.agent.restrict("chat", {"ann": ["guest"]})
        late = await chat.say("late", route=ROOM, **as_ann)
        kept = await chat.say("as a guest", route=ROOM, **as_ann | {"role": "guest"})
        assert (await chat.agent.status("s")).goal.state is GoalState.PAUSED
        chat.toy.released = True
        assert await chat.settled(chat.first, elsewhere, kept) == ["answered"] * 3
    assert [(each.state, each.code) for each in (lost, late)] == [("rejected", "revoked")] * 2
    assert [texts for _, texts in chat.toy.summary()] == [["hold"], ["elsewhere"], ["as a guest"]]


@virtual_time
async def test_a_removed_senders_run_is_stopped_and_anothers_message_is_still_answered():
    async with watching(TeamToy(), roles=ROLES) as chat:
        held = await chat.say("hold", route=ROOM, role="lead", sender="ann")
        await chat.reach(held, "seen")
        chat.agent.restrict("chat", {"ann": ["lead"], "cal": []})
        other = await chat.say("mine", route=ROOM, role="lead", sender="ben", mode="followup")
        await anyio.sleep(1)
        assert held.state == "seen"
        chat.agent.restrict("chat", {"ann": []})
        assert await chat.settled(held, other) == ["interrupted", "answered"]
    assert held.code == "revoked"


@pytest.mark.anyio
async def test_a_bot_takes_new_users_and_rooms_also_for_what_waits():
    def config(users, rooms):
        tables = {"roles": {n: {} for n in ROLES}, "profiles": {n: {} for n in profiles}}
        slack = {"users": users, "rooms": rooms}
        return msgspec.convert(tables | {"connectors": {"slack": slack}}, Config)

    paper, toy = Paper(), TeamToy()
    paper.name = "slack"
    profiles = {"wide": Profile(model="wide"), "narrow": Profile(model="narrow")}
    users = {"ann": "lead", "ben": "guest", "cal": "guest"}
    bot = ChatConnector(paper, users=users, rooms={"dm": "wide"})
    async with harness(toy, roles=ROLES, profiles=profiles) as agent, bot.open(agent):
        await paper.write("hold")
        await eventually(lambda: toy.runs)
        await paper.write("from ben", sender="ben")
        await paper.write("from cal", sender="cal")
        with pytest.raises(ConfigError, match="unknown role 'boss'"):
            bot.check(config({"ann": "boss"}, {}))
        changed = config({"ann": "lead", "cal": "guest", "dee": "guest"}, {"dm": "narrow"})
        assert bot.reload(agent, changed)
        await bot.update_sessions(agent)
        await paper.write("ben again", sender="ben")
        toy.released = True
        await eventually(lambda: len(toy.runs) == 2 and not agent.load().active_sessions)
        await paper.write("from dee", sender="dee")
        await eventually(lambda: len(toy.runs) == 3 and not agent.load().active_sessions)
        await paper.until(lambda: any("rights have changed" in text for text in paper.texts()))
    assert [texts for _, texts in toy.summary()] == [["hold"], ["from cal"], ["from dee"]]
    assert [run.setup.model for run in toy.runs] == ["wide", "narrow", "narrow"]
