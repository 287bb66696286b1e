"""Plain words, a request's decision, `/help`, `/plan` and `/model`, as the model gets them."""

from functools import partial

import pytest

from harness import CodexRuntime, Command, ConfigError, QueueSettings, Role
from harness.connectors.command_prefixes import as_command, message_within
from harness.events import ApprovalRequested, Question
from harness.queue.commands import parse_command
from harness.testing import Call, ScriptedModel, shell
from tests.sessions.team import ROLES, TeamToy
from tests.sessions.toy import COMPLETED, Toy, begin
from tests.watching import HOLD, codex_on, scripted_harness, texts, virtual_time, watching

asking_codex = partial(codex_on, approval_policy="untrusted")
WHERE = Question("env", "Which environment?", ("Staging (Recommended)", "Production"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


def asking(**request):
    """A runtime that puts this request for the message `ask`, and notes each decision."""

    async def ask(run):
        begin(run)
        toy.decisions.append(await run.ask(ApprovalRequested(summary="?", **request)))
        run.reply("Done.")
        return COMPLETED

    toy = TeamToy(ask=ask)
    toy.decisions = []
    return toy


# Commands, however they are typed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\u200f/stop\u200e", ("stop", "")),
        ("\uff0f\uff53\uff54\uff4f\uff50\u3000all", ("stop", "all")),
        ("@机器人/stop", ("stop", "")),
        ("@机器人\uff1a/stop\u3002", ("stop", "")),
        ("@my_bot/stop", ("stop", "")),
        ("/queue: collect", ("queue", "collect")),
        ("/steer \uff41 stays", ("steer", "\uff41 stays")),
        ("/start", ("help", "")),
        ("@types/diff is broken", None),
        ("/status:200", None),
    ],
)
def test_spellings(text, expected):
    assert parse_command(text, "my_bot") == expected


def test_a_connector_reads_an_exclamation_mark_as_a_slash():
    for text in "\uff01stop", "!stop\u3002", "\u200e!STOP":
        assert as_command(text) == "/stop"
    assert as_command("!important") is as_command("/stop@other_bot") is None
    assert message_within("!plan the move") == "the move"


@pytest.mark.parametrize(
    "word", ["Stop!", "停止。", "やめて", "СТОП", "¡Basta!", "stopp", "arrête !"]
)
@virtual_time
async def test_a_stop_word_stops_only_a_session_that_has_work(word):
    toy = TeamToy()
    async with watching(toy) as r:
        assert await r.settled(await r.say(word)) == ["answered"]
        work = await r.say("hold")
        for text, commands in ("stop using tabs", True), ("stop?", True), (word, False):
            await r.reach(await r.say(text, commands=commands), "seen")
        stop = await r.say(word)
        assert await r.settled(stop, work) == ["handled", "interrupted"]


@virtual_time
async def test_a_stop_word_needs_the_right_to_stop():
    async with watching(TeamToy(), authorize=lambda message, command: False) as r:
        await r.reach(await r.say("hold"), "seen")
        assert "not allowed to use /stop" in (await r.say("stop")).reply
        assert (await r.agent.status("s")).state == "running"


# Questions


@virtual_time
async def test_a_choice_is_the_answer_only_from_someone_who_may_answer():
    toy = asking(kind="question", questions=(WHERE,))
    async with watching(toy, roles=ROLES) as r:
        first = await r.say("ask", role="lead")
        await r.event("approval.requested")
        assert (await r.say("production", role="guest")).state == "queued"
        assert (await r.say("staging!", role="lead")).state == "handled"
        await r.settled(first)
    assert [each.answers for each in toy.decisions] == [{"env": ["Staging (Recommended)"]}]


@pytest.mark.anyio
async def test_other_text_closes_a_question_and_steers():
    options = [{"label": label, "description": label} for label in WHERE.options]
    question = {"id": "env", "header": "Env", "question": WHERE.text, "options": options}
    ask = Call("request_user_input", {"questions": [question]})
    queue = QueueSettings(mode="followup", debounce_ms=60_000)
    async with scripted_harness(codex_on, ask, queue=queue) as r:
        first = await r.say("/plan the deploy", sender="ana")
        await r.event("approval.requested")
        correction = await r.say("neither, use my laptop", sender="ana")
        assert await r.settled(first, correction) == ["answered", "answered"]
    assert r.all("approval.resolved")[0].outcome == "skipped"
    assert [texts(each)[-1] for each in r.model.prompts] == ["the deploy", "neither, use my laptop"]


@pytest.mark.anyio
async def test_no_secret_is_taken_from_the_chat(tmp_path):
    toy = asking(kind="question", questions=(Question("key", "Your key?", secret=True),))
    async with watching(toy, state_dir=tmp_path) as r:
        await r.say("ask", sender="ana")
        await r.event("approval.requested")
        assert "neither read nor kept" in (await r.say("hunter2", sender="ana")).reply
        assert len((await r.agent.status("s")).approvals) == 1
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert b"Your key?" in stored
    assert b"hunter2" not in stored and toy.given == ["ask"]


# Approvals


@virtual_time
async def test_a_plain_yes_gets_a_hint():
    toy = asking(kind="command")
    async with watching(toy) as r:
        await r.say("ask", sender="ana")
        request = await r.event("approval.requested")
        assert f"/approve {request.request_id}" in (await r.say("Yes!", sender="ana")).reply
        assert "only be approved once" in (await r.say("/approve session", sender="ana")).reply
        assert "not allowed" in (await r.say("/approve session", sender="ben")).reply
        assert toy.decisions == []


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_model_reads_why_it_was_denied_or_that_nobody_decided():
    script = [shell("touch x"), "OK"] * 3
    queue = QueueSettings(debounce_ms=60_000)
    async with scripted_harness(asking_codex, *script, queue=queue, approval_timeout_s=3) as r:
        first = await r.say("one")
        await r.event("approval.requested")
        await r.say("/deny use the staging db instead")
        await r.settled(first)
        second = await r.say("two")
        request = await r.event("approval.requested", 2)
        await r.agent.deny("s", request.request_id, by="ana", reason="not today")
        await r.settled(second)
        await r.settled(await r.say("three"))
        assert not (r.model.cwd / "x").exists()
    assert len(r.model.prompts) == 6
    assert texts(r.model.prompts[1])[-1] == "I denied your request: use the staging db instead"
    assert texts(r.model.prompts[3])[-1] == "I denied your request: not today"
    assert [str(each.input).count("request expired]") for each in r.model.prompts[3:]] == [0, 0, 1]


@pytest.mark.anyio
async def test_an_approval_for_the_session_outlasts_codex_and_serves_one_role(tmp_path):
    roles = {"lead": Role(approves=["lead", "dev"]), "dev": Role(reads="host")}

    async def asks(role, command="echo >> x"):
        model.add(shell(command), "OK")
        receipt, count = await r.say("go", role=role), len(r.all("approval.requested"))
        request = await r.event("approval.requested", count + 1)
        await r.say("/deny", role="lead")
        await r.settled(receipt)
        return request.offers_session

    async with ScriptedModel(shell("echo >> x"), "OK", shell("echo >> x"), "OK") as model:
        async with watching(asking_codex(model), roles=roles, state_dir=tmp_path) as r:
            first = await r.say("go", role="lead")
            request = await r.event("approval.requested")
            await r.say(f"/approve {request.request_id} session", role="lead")
            await r.settled(first)
            assert r.all("approval.resolved")[0].for_session
        async with watching(asking_codex(model), roles=roles, state_dir=tmp_path) as r:
            assert await r.settled(await r.say("again", role="lead")) == ["answered"]
            assert await asks("dev") and await asks("lead", "echo >> y")
            await r.say("/new", role="lead")
            assert await asks("lead")
        assert (model.cwd / "x").read_text() == "\n\n"


@virtual_time
async def test_a_reason_that_is_too_long_changes_nothing():
    async with watching(asking(kind="command")) as r:
        await r.say("ask")
        request = await r.event("approval.requested")
        with pytest.raises(ConfigError, match="limit is 4,000"):
            await r.agent.deny("s", request.request_id, reason="x" * 4001)
        assert "no request" in (await r.say("/deny 0123abcd wrong one")).reply
        assert not r.all("approval.resolved")


# /help, /plan and /model


@virtual_time
async def test_help_lists_what_the_sender_may_use():
    def listed(receipt):
        return {line.split()[1].strip("/:") for line in receipt.reply.splitlines()[1:]}

    roles = ROLES | {"viewer": Role(commands=["status"])}
    async with watching(TeamToy(), roles=roles) as r:
        assert listed(await r.say("/start", role="viewer")) == {"status", "help"}
        lead = listed(await r.say("/help", role="lead"))
        assert set(Command) - lead == {"profile", "diff", "undo", "sync", "publish"}
        assert lead - listed(await r.say("/help", role="guest")) == {"approve"}


@virtual_time
async def test_a_runtime_with_no_plan_mode_refuses_a_plan():
    async with watching(Toy()) as r:
        assert (await r.say("/plan it")).code == "unsupported"
        assert "/plan" not in (await r.say("/help")).reply


def mode_of(prompt):
    return str(prompt.input).rpartition("<collaboration_mode>")[2][:40]


@pytest.mark.anyio
async def test_a_plan_gets_a_read_only_run_and_the_next_one_can_write():
    plan = "<proposed_plan>\n1. Dig\n</proposed_plan>"
    script = [HOLD, "OK", shell("touch planned"), plan, shell("touch done")]
    async with scripted_harness(codex_on, *script) as r:
        await r.agent.configure("s", effort="high")
        await r.say("start")
        await r.hold.reached()
        planning = await r.say("/plan a hole")
        r.hold.release()
        await r.settled(planning)
        await r.agent.fork("s", "copy")
        await r.settled(await r.say("dig"))
        await r.settled(await r.say("dig", "copy"))
        assert sorted(path.name for path in r.model.cwd.glob("[pd]*")) == ["done"]
    assert planning.reply.strip() == "1. Dig"
    modes = ["Plan Mode" in mode_of(each) for each in r.model.prompts]
    assert modes == [False, False, True, True, False, False, False]
    assert {each.body["reasoning"]["effort"] for each in r.model.prompts} == {"high"}


@pytest.mark.anyio
async def test_a_model_is_checked_only_where_the_catalogue_is_the_providers(tmp_path):
    async with watching(CodexRuntime(home=tmp_path, cwd=tmp_path)) as r:
        name, _, efforts = (await r.say("/model")).reply.splitlines()[2][2:].partition(": ")
        assert f"choose {name}" in (await r.say("/model gpt-nope")).reply
        assert f"one of {efforts}" in (await r.say(f"/model {name} huge")).reply
        assert (await r.agent.status("s")).model is None
        await r.say(f"/model {name} low")
        assert (await r.agent.status("s")).model == name
    async with scripted_harness(codex_on) as r:
        assert (await r.say("/model my-own huge")).reply.startswith("Model: my-own.")
