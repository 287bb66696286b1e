"""`Role(tokens_per_day=)`, and goals that would not end. A scripted model call costs 15 tokens."""

import itertools
import time

import anyio
import pytest

from harness import ConfigError, Role, Route
from harness.events import ToolStarted, Usage
from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from harness.queue.goals import MAX_TURNS
from harness.runtimes import GoalState
from harness.sessions import budgets
from harness.testing import Call, shell
from tests.gateway.clients import Client, at, refusal, site
from tests.runtimes.codex.agents import spawn
from tests.sessions.team import TeamToy
from tests.sessions.toy import COMPLETED, begin
from tests.watching import codex_on, eventually, loop_on, scripted_harness, virtual_time, watching


def capped(tokens):
    return {"roles": {"dev": Role(reads="host", tokens_per_day=tokens)}, "default_role": "dev"}


async def spend(run):
    begin(run)
    run.emit(Usage(input_tokens=60, cached_input_tokens=50, output_tokens=40))
    run.reply("Spent.")
    return COMPLETED


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, "9"])
def test_a_limit_is_a_whole_number_from_one(limit):
    with pytest.raises(ConfigError, match="tokens_per_day"):
        Role(tokens_per_day=limit)


@virtual_time
async def test_nothing_but_the_next_day_refills_a_budget(monkeypatch):
    async with watching(TeamToy(spend=spend), **capped(200)) as chat:
        for session in ("a", "b"):
            spent = await chat.say("spend", session, sender="ann")
            assert await chat.settled(spent) == ["answered"]
        await eventually(lambda: not chat.agent.load().active_sessions)
        await chat.agent.forget("a")
        await chat.say("/new", "b", sender="ann")
        refused = [
            await chat.say("spend", "a", sender="ann"),
            await chat.say("/new spend", "b", sender="ann"),
            await chat.agent.review("c", sender="ann"),
        ]
        assert {(each.state, each.code) for each in refused} == {("rejected", "over_budget")}
        assert "used up" in (await chat.say("/goal more", sender="ann")).reply
        assert "200 of your 200" in (await chat.say("/usage", sender="ann")).reply
        assert await chat.settled(await chat.say("spend", sender="ben")) == ["answered"]
        totals = await chat.agent.total_usage()
        assert [(each.sender, each.input_tokens) for each in totals] == [("ann", 120), ("ben", 60)]
        tomorrow = budgets.day_of(time.time()) + 1
        monkeypatch.setattr(budgets, "day_of", lambda _: tomorrow)
        assert await chat.settled(await chat.say("hello", sender="ann")) == ["answered"]


@pytest.mark.anyio
async def test_a_restart_refills_nothing_and_a_limited_token_is_one_sender(tmp_path):
    async with watching(TeamToy(spend=spend), state_dir=tmp_path, **capped(100)) as chat:
        await chat.settled(await chat.say("spend", sender="ann (via ben) (via ci)"))
    async with watching(TeamToy(), state_dir=tmp_path, **capped(100)) as chat:
        codes = [(await chat.say("hi", sender=who)).code for who in ("x (via ci)", "ci", "ben")]
    assert codes == ["over_budget", "over_budget", None]


@virtual_time
async def test_passing_the_budget_ends_all_of_that_senders_work_and_nobody_elses():
    toy = TeamToy(spend=spend)
    async with watching(toy, **capped(100)) as chat:
        going = await chat.say("hold", "a", sender="ann")
        waiting = await chat.say("later", "a", sender="ann", mode="followup")
        bens = await chat.say("mine", "a", sender="ben", mode="followup")
        await chat.say("/goal more", "a", sender="ann")
        beside = await chat.say("hold", "b", sender="ben")
        await chat.reach(going, "seen")
        await chat.say("spend", "c", sender="ann")
        assert await chat.settled(going, waiting, bens) == ["interrupted", "rejected", "answered"]
        assert going.code == waiting.code == "over_budget"
        assert "used up" in (await chat.event("notice", code="goal_paused")).text
        toy.released = True
        assert await chat.settled(beside) == ["answered"]


@pytest.mark.anyio
async def test_the_answer_that_passes_the_budget_is_delivered(runtime):
    async with scripted_harness(runtime, "Paid for", **capped(1)) as chat:
        receipt = await chat.say("Hello", sender="ann")
        assert await chat.settled(receipt) == ["answered"]
        assert receipt.reply == "Paid for"
        assert (await chat.say("More", sender="ann")).code == "over_budget"
        assert len(chat.model.prompts) == 1


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("make_runtime", "step", "most_calls"),
    [(loop_on, Call("none"), 3), (codex_on, shell("true"), 4)],
)
async def test_a_run_ends_at_the_call_that_passes_the_budget(make_runtime, step, most_calls):
    """Codex does not wait for the stop, so its next call may reach the model."""
    async with scripted_harness(make_runtime, default=step, **capped(40)) as chat:
        receipt = await chat.say("Work", sender="ann")
        assert await chat.settled(receipt) == ["interrupted"]
        assert receipt.code == "over_budget"
        assert 3 <= len(chat.model.prompts) <= most_calls


@pytest.mark.anyio
async def test_subagents_that_outlive_their_run_spend_its_senders_budget_and_end_with_it():
    steps = iter([spawn("second"), lambda _: "Started"])

    def respond(prompt):
        return shell("true") if prompt.subagent else next(steps)(prompt)

    async with scripted_harness(codex_on, default=respond, **capped(150)) as chat:
        await chat.say("Delegate", sender="ann")
        await chat.event("usage", count=10)
        await eventually(lambda: not chat.agent.load().active_sessions)
        [total] = await chat.agent.total_usage()
        assert (total.sender, total.output_tokens >= 50) == ("ann", True)
        assert any("used up" in notice.text for notice in chat.all("notice"))


@pytest.mark.anyio
async def test_a_review_is_paid_for_although_codex_reports_no_tokens():
    async with scripted_harness(codex_on, shell("true"), "Fine", "Fine", **capped(45)) as chat:
        for used in (30, 45):
            review = await chat.agent.review("s", "Look", sender="ann")
            assert await chat.settled(review) == ["answered"]
            assert f"{used} of your 45" in (await chat.say("/usage", sender="ann")).reply
        assert (await chat.agent.review("s", "Look", sender="ann")).code == "over_budget"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_over_http_a_token_has_one_budget_and_the_totals_show_it(tmp_path):
    token = NamedTokens(tmp_path).create(Rights(name="ci", roles=("dev",)))
    async with site(token_dir=tmp_path, **capped(30)) as s, Client(s.url, token) as ci:
        for name in ("ann", "ben"):
            await ci.say("Hi", name, wait_s=60, sender=name)
        answer = await ci.post(at("s", "messages"), json={"text": "Hi", "sender": "cal"})
        assert (refusal(answer), "retry-after" in answer.headers) == ((429, "over_budget"), False)
        [total] = (await s.http.get("/v1/usage?days=7")).json()["usage"]
        assert (total["sender"], total["input_tokens"], total["output_tokens"]) == ("ci", 20, 10)
        assert (await s.http.metrics())['midturn_tokens_total{kind="output"}'] == 10


@pytest.mark.anyio
@pytest.mark.postgres
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_hosts_share_a_budget(database):
    options = {"store": database, **capped(200)}
    async with (
        watching(TeamToy(spend=spend), **options) as one,
        watching(TeamToy(spend=spend), **options) as other,
    ):
        for chat, session in [(one, "a"), (other, "b")]:
            spent = await chat.say("spend", session, sender="ann")
            assert await chat.settled(spent) == ["answered"]
        await one.agent.forget("a")
        for chat, session in [(one, "c"), (other, "d")]:
            assert (await chat.say("spend", session, sender="ann")).code == "over_budget"
            [total] = await chat.agent.total_usage(days=2)
            assert (total.input_tokens, total.cached_input_tokens) == (120, 100)


class GoalToy(TeamToy):
    """Each turn of a goal runs the command and gives the answer that come next in `turns`."""

    def __init__(self, turns):
        super().__init__()
        self.turns = turns

    async def run(self, run):
        command, text = next(self.turns)
        await anyio.sleep(1)
        run.emit(ToolStarted(call="1", name="shell", detail=command))
        run.reply(text)
        return COMPLETED


@pytest.mark.parametrize(
    ("turns", "count", "why"),
    [
        (lambda: itertools.repeat(("ci", "Still red")), 3, "the same"),
        (lambda: itertools.cycle([("ci", "Red"), ("ci", "Still red")]), 5, "the same"),
        (lambda: ((f"fix {n}", "Going on") for n in itertools.count()), MAX_TURNS, "no word"),
    ],
)
@virtual_time
async def test_a_goal_that_repeats_itself_or_never_ends_is_paused(turns, count, why):
    route = Route(to="room")
    async with watching(GoalToy(turns())) as chat:
        chat.wait_s = 1000
        for times, command in enumerate(["/goal check CI", "/goal resume"], 1):
            await chat.say(command, route=route)
            notice = await chat.event("notice", count=times, code="goal_paused")
            await anyio.sleep(100)
            assert (why in notice.text, notice.routes) == (True, (route,))
            assert len(chat.all("reply")) == count * times


@pytest.mark.anyio
async def test_codex_stops_a_goal_that_repeats_itself():
    async with scripted_harness(codex_on, default="CI is still red") as chat:
        await chat.say("/goal check CI every 10 minutes")
        await chat.event("notice", code="goal_paused")
        await eventually(lambda: not chat.agent.load().active_sessions)
        assert (await chat.agent.status("s")).goal.state is GoalState.PAUSED
        assert len(chat.all("reply")) >= 3
