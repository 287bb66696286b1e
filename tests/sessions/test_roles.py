"""A run has one role. tests/queue/test_properties.py tries that rule at random."""

from contextlib import asynccontextmanager

import anyio
import pytest

from harness import ConfigError, Harness, NotAllowed, Profile, QueueSettings, Role, Tool
from harness.events import ApprovalRequested, Question
from harness.runtimes import Activity, Goal, GoalState, Setup, Subagent
from tests.sessions.team import ROLES, TeamToy
from tests.sessions.toy import COMPLETED, Toy, answer, begin
from tests.watching import virtual_time, watching


@asynccontextmanager
async def held_by(role, toy=None, **options):
    toy = toy or TeamToy()
    async with watching(toy, **{"roles": ROLES} | options) as chat:
        chat.toy, chat.first = toy, await chat.say("hold", role=role, sender=f"a {role}")
        await chat.reach(chat.first, "seen")
        yield chat


@pytest.mark.parametrize(
    ("text", "mode"),
    [("mine", mode) for mode in ("steer", "queue", "steer-backlog", "interrupt")]
    + [("/steer mine", mode) for mode in ("followup", "steer", "interrupt")],
)
@virtual_time
async def test_a_guest_waits_for_a_run_of_its_own_and_holds_up_no_steer_of_the_leads(text, mode):
    async with held_by("lead") as chat:
        guest = await chat.say(text, role="guest", mode=mode)
        assert await chat.agent.promote("s", guest.id)
        assert [(m.role, m.why) for m in (await chat.agent.status("s")).waiting] == [
            ("guest", "permissions")
        ]
        lead = await chat.say("go on", role="lead")
        await chat.reach(lead, "seen")
        chat.toy.released = True
        assert await chat.settled(chat.first, guest, lead) == ["answered"] * 3
    assert chat.toy.summary() == [("lead", ["hold", "go on"]), ("guest", ["mine"])]
    assert (guest.fallback, guest.role) == ("permissions", "guest")
    assert lead.run == chat.first.run == chat.all("run.started")[0].run != guest.run
    setup = chat.toy.runs[1].setup
    assert setup.limits.reads == "folder"
    assert setup == Setup(
        role="guest", sandbox="read-only", approval_policy="never", limits=setup.limits
    )


@virtual_time
async def test_a_lead_steers_and_stops_a_guests_run_which_keeps_its_role():
    async with held_by("guest") as chat:
        await chat.reach(await chat.say("careful", role="lead"), "seen")
        await chat.say("/stop", role="lead")
        assert await chat.settled(chat.first) == ["interrupted"]
    assert chat.toy.summary() == [("guest", ["hold", "careful"])]


@virtual_time
async def test_a_guests_commands_end_only_what_is_the_guests():
    async with held_by("lead") as chat:
        lead = await chat.say("later", role="lead", mode="followup")
        await chat.say("/goal Ship it", role="lead")
        guest = await chat.say("mine", role="guest")
        for text in (f"/cancel {lead.id}", "/new", "/new afresh", "/goal clear", "/goal Other"):
            assert "does not steer" in (await chat.say(text, role="guest")).reply, text
        reply = (await chat.say("/stop all", role="guest")).reply
        assert reply.startswith("Nothing of yours was running.") and "goes on" in reply
        report = await chat.agent.stop("s", role="guest")
        assert (report.was_running, report.spared) == (False, True)
        status = await chat.agent.status("s")
        assert (status.state, status.goal.state) == ("running", "active")
        assert (guest.state, lead.state) == ("cancelled", "queued")


@virtual_time
async def test_a_flood_evicts_nobody_elses_message_and_its_summary_stays_with_its_role():
    async with held_by("lead", queue=QueueSettings("followup", debounce_ms=0, cap=2)) as chat:
        lead = await chat.say("later", role="lead")
        flood = [await chat.say(f"flood {n}", role="guest") for n in range(3)]
        await chat.reach(await chat.say("now", role="lead", mode="steer"), "seen")
        chat.toy.released = True
        await chat.settled(lead, *flood)
        await anyio.sleep(5)
    for run in chat.toy.runs:
        assert run.setup.role == "guest" or "flood" not in "".join(run.texts)
    assert any("flood 0" in "".join(run.texts) for run in chat.toy.runs)
    assert flood[0].state == "summarized"


@virtual_time
async def test_a_continuation_has_the_role_of_the_run_that_was_steered():
    async def swallow(run):
        begin(run)
        arrived = anyio.Event()

        async def send(delivery):
            run.entered(delivery.id)
            arrived.set()

        run.accept_steers(send)
        await arrived.wait()
        return COMPLETED

    toy = TeamToy(hold=swallow)
    async with held_by("guest", toy) as chat:
        assert await chat.settled(await chat.say("careful", role="lead")) == ["answered"]
    assert toy.summary() == [("guest", ["hold"]), ("guest", [])]


@virtual_time
async def test_no_run_starts_beside_another_roles_subagents():
    lines = []

    async def spawn(run):
        lines.append(run.own_work)
        run.own_work.report(Activity(subagents=(Subagent("child"),)))
        return await answer(run)

    async with watching(TeamToy(spawn=spawn), roles=ROLES) as chat:
        await chat.settled(await chat.say("spawn", role="lead"))
        guest = await chat.say("tell the child to write", role="guest")
        await anyio.sleep(30)
        assert [each.why for each in (await chat.agent.status("s")).waiting] == ["permissions"]
        lines[0].report(Activity())
        assert await chat.settled(guest) == ["answered"]


@virtual_time
async def test_a_guests_goal_gets_no_turn_on_the_heels_of_a_leads_run():
    class Goals(TeamToy):
        async def run(self, run):
            if run.kind == "agent":
                roles.append(run.setup.role)
                await run.wait_goal_held("Mine")
                if len(roles) > 1:
                    run.own_work.goal_changed(Goal("Mine", GoalState.COMPLETE))
                return COMPLETED
            await run.wait_goal_held("Mine")
            return await answer(run)

    roles = []
    async with watching(Goals(), roles=ROLES) as chat:
        await chat.say("/goal Mine", role="guest")
        await chat.event("run.started")
        assert await chat.settled(await chat.say("Hi", role="lead", mode="followup")) == [
            "answered"
        ]
        await chat.event("run.started", 2, kind="agent")
        await anyio.sleep(1)
    assert roles == ["guest", "guest"]


@pytest.mark.parametrize(
    ("kind", "asker", "decider", "allowed"),
    [
        ("command", "guest", "guest", ["deny"]),
        ("command", "guest", "lead", ["approve", "deny"]),
        ("command", "lead", "guest", []),
        ("question", "guest", "guest", ["answer", "deny"]),
        ("question", "lead", "guest", []),
        ("elicitation", "guest", "guest", ["deny"]),
        ("elicitation", "guest", "lead", ["answer", "deny"]),
    ],
)
@virtual_time
async def test_who_may_settle_a_request_and_that_it_is_recorded(kind, asker, decider, allowed):
    questions, ways = (Question("q", "Which?"),), {"answer": [{"q": "This"}], "deny": []}
    if kind == "command":
        questions, ways = (), {"approve": [], "deny": []}

    async def ask(run):
        await run.ask(ApprovalRequested(kind=kind, summary="?", questions=questions))
        return await answer(run)

    async with watching(TeamToy(ask=ask), roles=ROLES) as chat:
        for way, arguments in ways.items():
            await chat.say("ask", way, role=asker)
            request = await chat.event("approval.requested", session=way, role=asker)
            settle = getattr(chat.agent, way)(
                way, request.request_id, *arguments, by="x", role=decider
            )
            if way in allowed:
                await settle
                assert (await chat.event("approval.resolved", session=way)).by == "x"
            else:
                with pytest.raises(NotAllowed, match=f"{decider} may not {way}"):
                    await settle
                assert (await chat.agent.status(way)).approvals


@virtual_time
async def test_in_chat_a_guest_cannot_approve_its_own_request():
    async def ask(run):
        await run.ask(ApprovalRequested(kind="command", summary="rm"))
        return await answer(run)

    async with watching(TeamToy(ask=ask), roles=ROLES, authorize=lambda *_: True) as chat:
        await chat.say("ask", role="guest", sender="ben")
        await chat.event("approval.requested")
        assert "may not approve" in (await chat.say("/approve", role="guest", sender="ben")).reply
        await chat.say("/approve", role="lead", sender="ana")
        assert (await chat.event("approval.resolved")).by == "ana"


@virtual_time
async def test_a_message_needs_a_known_role_and_a_command_needs_leave():
    roles = {"guest": Role(commands=["/Status"])}
    async with watching(Toy(), roles=roles) as chat:
        refused = [await chat.say("Hi"), await chat.say("/status", role="boss")]
        refused += [await chat.agent.review("s"), await chat.agent.report("s", "Result")]
        assert {(each.state, each.code) for each in refused} == {("rejected", "unknown_role")}
        assert "Idle" in (await chat.say("/status", role="guest")).reply
        assert "not allowed" in (await chat.say("/queue interrupt", role="guest")).reply
    async with watching(Toy(), roles=roles, default_role="guest") as chat:
        assert (await chat.say("Hi")).role == "guest"
    async with watching(Toy()) as chat:
        assert (await chat.say("Hi", role="guest")).code == "unknown_role"


@virtual_time
async def test_a_run_calls_only_its_roles_tools_and_what_they_submit_has_its_role():
    results, delegated = [], []

    async def delegate(arguments):
        delegated.append(await chat.say("Hi", "child"))
        return "sent"

    tools = [Tool(name, "", {}, delegate) for name in ("deploy", "delegate")]

    async def call(run):
        results.extend([await run.invoke(tool, {}) for tool in tools])
        return await answer(run)

    roles = {"lead": Role(), "guest": Role(tools=["delegate"])}
    async with watching(Toy(call=call), roles=roles, tools=tools, default_role="lead") as chat:
        await chat.settled(await chat.say("call", role="guest"))
    assert [result.failed for result in results] == [True, False]
    assert [receipt.role for receipt in delegated] == ["guest"]


@pytest.mark.parametrize(
    ("own", "profile", "role", "given"),
    [
        (None, None, "workspace-write", "workspace-write"),
        ("read-only", None, "workspace-write", "read-only"),
        ("read-only", "danger-full-access", "workspace-write", "workspace-write"),
        ("danger-full-access", "read-only", "workspace-write", "read-only"),
        ("read-only", None, None, None),
    ],
)
@virtual_time
async def test_a_run_gets_the_stricter_sandbox(own, profile, role, given):
    toy = TeamToy(Setup(sandbox=own))
    team = {"profiles": {"p": Profile(sandbox=profile)}, "roles": {"r": Role(role)}}
    async with watching(toy, **team) as chat:
        await chat.agent.configure("s", profile="p")
        await chat.settled(await chat.say("Hi", role="r"))
    assert toy.runs[0].setup.sandbox == given


@pytest.mark.anyio
async def test_a_role_holds_over_a_restart_and_one_that_has_gone_widens_nothing(tmp_path):
    roles = ROLES | {"temp": Role(sandbox="read-only")}
    async with held_by("lead", state_dir=tmp_path, roles=roles) as chat:
        ids = [(await chat.say(role, role=role)).id for role in ("guest", "temp")]
    toy = TeamToy()
    async with watching(toy, state_dir=tmp_path, roles=ROLES) as chat:
        guest, temp = [await chat.agent.receipt("s", id) for id in ids]
        assert await chat.settled(guest, temp) == ["answered", "failed"]
    assert toy.summary() == [("guest", ["guest"])]
    assert "no role 'temp'" in temp.reason


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Harness(Toy(), roles=ROLES), "role lead sets sandbox, which Toy cannot enforce"),
        (lambda: Harness(Toy(), roles={"a": Role(steers=["b"])}), "unknown role 'b'"),
        (lambda: Harness(Toy(), roles={"a": Role(tools=["t"])}), "unknown tool 't'"),
        (lambda: Harness(Toy(), roles={}), "would let everyone in"),
        (lambda: Harness(Toy(), default_role="a"), "unknown role 'a'"),
        (lambda: Role(steers="guest"), "steers must be a list"),
        (lambda: Role(commands=["stpo"]), "unknown command 'stpo'"),
        (lambda: Role(sandbox="readonly"), "unknown sandbox"),
    ],
)
def test_a_wrong_role_is_refused_at_the_start(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()
