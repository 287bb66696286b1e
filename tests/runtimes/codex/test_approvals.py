import functools

import anyio
import pytest

from harness import ConfigError, UnknownRequest
from harness.testing import shell
from tests.puppet import puppeted
from tests.watching import codex_on, patch, scripted_harness, texts, virtual_time

asking = functools.partial(codex_on, approval_policy="untrusted")


@pytest.mark.anyio
@pytest.mark.parametrize("verdict", ["approve", "deny"])
@pytest.mark.parametrize(
    ("command", "kind", "shown"),
    [
        ("echo x > made", "command", "echo x > made"),
        (patch("made", "a line"), "file_change", "a line"),
    ],
    ids=["command", "edit"],
)
async def test_only_an_approval_lets_it_happen(verdict, command, kind, shown):
    async with scripted_harness(asking, shell(command)) as r:
        first = await r.say("start", sender="ana")
        request = await r.event("approval.requested")
        assert (request.kind, request.sender, shown in request.detail) == (kind, "ana", True)
        assert await r.settled(await r.say("meanwhile", "other")) == ["answered"]
        steer = await r.say("steer")
        await r.reach(steer, "sent")
        assert not (r.model.cwd / "made").exists()
        await getattr(r.agent, verdict)("s", request.request_id)
        assert await r.settled(first, steer) == ["answered"] * 2
        assert (r.model.cwd / "made").exists() == (verdict == "approve")
    assert texts(r.model.prompts[-1]) == ["start", "steer"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        ("Add File: new\n+-one\n+two", "whole new content @@\n+-one\n+two\n"),
        ("Delete File: old", "is deleted @@\n-one\n-two\n"),
        ("Update File: old\n@@\n-one\n+three", "\n-one\n+three\n two\n"),
        ("Update File: old\n*** Move to: moved\n@@\n-one\n+three", "/moved"),
    ],
    ids=["add", "delete", "update", "move"],
)
async def test_a_request_to_edit_says_what_becomes_of_the_file(edit, shown):
    command = f"apply_patch <<'EOF'\n*** Begin Patch\n*** {edit}\n*** End Patch\nEOF"
    async with scripted_harness(asking, shell(command)) as r:
        (r.model.cwd / "old").write_text("one\ntwo\n")
        await r.say("start")
        assert (await r.event("approval.requested")).detail.endswith(shown)
        await r.agent.stop("s")


@pytest.mark.anyio
async def test_a_stop_withdraws_the_request_and_the_model_does_not_go_on():
    async with scripted_harness(asking, shell("touch made")) as r:
        await r.say("start")
        request = await r.event("approval.requested")
        await r.agent.stop("s")
        await r.event("approval.resolved", request_id=request.request_id, outcome="withdrawn")
        with pytest.raises(UnknownRequest):
            await r.agent.approve("s", request.request_id)
        assert (len(r.model.prompts), (r.model.cwd / "made").exists()) == (1, False)


async def asked(r, method="item/commandExecution/requestApproval", **params):
    """Open a request in the session's run. Return its event, and a wait for Codex's answer."""
    if not hasattr(r, "turn"):
        await r.say("start", sender="ana")
        r.turn = await r.codex.turn()
    count = len(r.all("approval.requested")) + 1
    answer = await r.codex.ask(method, threadId=r.turn.thread, **params)
    return await r.event("approval.requested", count), answer


@virtual_time
async def test_approving_is_for_the_starter_in_that_session_and_needs_an_id_among_several():
    async with puppeted() as r:
        (one, first), (two, second) = await asked(r), await asked(r)
        assert "not allowed" in (await r.say(f"/approve {one.request_id}", sender="ben")).reply
        elsewhere = await r.say(f"/approve {one.request_id}", "other", sender="ana")
        assert "no request" in elsewhere.reply
        assert "several" in (await r.say("/approve", sender="ana")).reply
        assert r.codex.answers == {}
        await r.say(f"/deny {two.request_id}", sender="ben")
        await r.say("/approve", sender="ana")
        decisions = [(await answer())["result"]["decision"] for answer in (first, second)]
    assert decisions == ["accept", "decline"]


@virtual_time
async def test_a_run_that_a_result_starts_belongs_to_whoever_started_the_one_before():
    async with puppeted() as r:
        await r.say("Delegate.", sender="ana")
        await (await r.codex.turn()).answer()
        await r.event("run.ended")
        await r.agent.report("s", "42")
        r.turn = await r.codex.turn()
        request, _ = await asked(r)
        assert "not allowed" in (await r.say("/approve")).reply
        assert "Approved" in (await r.say("/approve", sender=request.sender)).reply
    assert request.sender == "ana"


@virtual_time
async def test_an_unanswered_request_is_denied_after_its_time_limit():
    async with puppeted(approval_timeout_s=90) as r:
        _, answer = await asked(r)
        assert ((await answer())["result"], anyio.current_time()) == ({"decision": "decline"}, 90)
        await r.event("approval.resolved", outcome="expired")


@pytest.mark.parametrize("cause", ["resolved", "crash"])
@virtual_time
async def test_a_request_that_codex_takes_back_is_announced(cause):
    async with puppeted() as r:
        await asked(r)
        if cause == "crash":
            r.codex.crash()
        else:
            await r.turn.notify("serverRequest/resolved", requestId=r.codex.last_asked)
        await r.event("approval.resolved", outcome="withdrawn")
        assert anyio.current_time() < 1 and not r.codex.answers


@virtual_time
async def test_permissions_are_granted_for_the_run_alone():
    wanted = {"network": {"enabled": True}}
    async with puppeted() as r:
        request, answer = await asked(r, "item/permissions/requestApproval", permissions=wanted)
        assert "network" in request.detail
        await r.agent.approve("s", request.request_id)
        assert (await answer())["result"] == {"permissions": wanted, "scope": "turn"}


@virtual_time
async def test_a_question_takes_an_answer_and_nothing_else():
    questions = [{"id": "colour", "question": "Which?", "options": [{"label": "Red"}]}]
    async with puppeted() as r:
        request, answer = await asked(r, "item/tool/requestUserInput", questions=questions)
        assert request.questions[0].options == ("Red",)
        with pytest.raises(ConfigError, match="answer it"):
            await r.agent.approve("s", request.request_id)
        with pytest.raises(ConfigError, match="choose colour"):
            await r.agent.answer("s", request.request_id, {"color": "Red"})
        await r.agent.answer("s", request.request_id, {"colour": "Red"})
        assert (await answer())["result"] == {"answers": {"colour": {"answers": ["Red"]}}}


@pytest.mark.parametrize(
    ("answers", "why"),
    [
        ({"day": "Someday"}, "must be one of: Monday, Thursday"),
        ({"day": "Monday", "teams": ["Web", "Sales"]}, "must be one of: Web, API"),
        ({"day": "Monday", "sure": "maybe"}, "must be one of: true, false"),
        ({"day": "Monday", "note": " \t"}, "'note' is blank"),
        ({"day": ["Monday", "Thursday"]}, "'day' takes only one answer"),
        ({"day": "Monday", "sure": ["true", "false"]}, "'sure' takes only one answer"),
        ({"day": "Monday", "note": ["a", "b"]}, "'note' takes only one answer"),
        ({"day": "Monday", "seats": "1.5"}, "'seats' must be a whole number"),
        ({"day": "Monday", "seats": "true"}, "'seats' must be a whole number"),
        ({"day": "Monday", "seats": 0}, "'seats' must be at least 1"),
        ({"day": "Monday", "seats": "10"}, "'seats' must be at most 9"),
        ({"day": "Monday", "price": "NaN"}, "'price' must be a number"),
        ({"day": "Monday", "price": "1e999"}, "'price' must be a number"),
        ({"day": "Monday", "code": "é"}, "'code' must have at least 2 characters"),
        ({"day": "Monday", "code": "abcd"}, "'code' must have at most 3 characters"),
        ({"day": "Monday", "pair": "a"}, "'pair' must have at least 2 choices"),
        ({"day": "Monday", "pair": ["a", "b", "c"]}, "'pair' must have at most 2 choices"),
        ({"day": "Monday", "email": "ana at example.com"}, "must be an email address"),
        ({"day": "Monday", "uri": "example.com"}, "must be a URL"),
        ({"day": "Monday", "date": "2027-02-30"}, "must be a date"),
        ({"day": "Monday", "date-time": "2027-02-03T10:00:00"}, "must be a date and a time"),
        ({"day": []}, "'day' needs an answer"),
        ({}, "'day' needs an answer"),
    ],
)
@virtual_time
async def test_a_form_stays_open_after_an_answer_that_it_does_not_take(answers, why):
    fields = {
        "day": {"type": "string", "enum": ["Monday", "Thursday"]},
        "teams": {"type": "array", "items": {"enum": ["Web", "API"]}},
        "sure": {"type": "boolean"},
        "note": {"type": "string"},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "price": {"type": "number"},
        "code": {"type": "string", "minLength": 2, "maxLength": 3},
        "pair": {"type": "array", "items": {"enum": ["a", "b", "c"]}, "minItems": 2, "maxItems": 2},
    }
    valid = {
        "email": "ana@example.com",
        "uri": "https://example.com/a",
        "date": "2027-02-03",
        "date-time": "2027-02-03T10:00:00Z",
    }
    fields |= {name: {"type": "string", "format": name} for name in valid}
    valid |= {"code": "ééé", "pair": ["a", "c"]}
    form = {"properties": fields, "required": ["day"]}
    async with puppeted() as r:
        request, answer = await asked(
            r, "mcpServer/elicitation/request", serverName="db", message="?", requestedSchema=form
        )
        with pytest.raises(ConfigError, match=why):
            await r.agent.answer("s", request.request_id, answers)
        await r.agent.answer("s", request.request_id, {"day": "monday "} | valid)
        content = {"day": "Monday"} | valid
        assert (await answer())["result"] == {"action": "accept", "content": content}


@virtual_time
async def test_a_question_takes_other_words_than_its_options_but_not_none():
    questions = [{"id": "colour", "question": "Which?", "options": [{"label": "Red"}]}]
    async with puppeted() as r:
        request, answer = await asked(r, "item/tool/requestUserInput", questions=questions)
        for blank in ({}, {"colour": ""}, {"colour": "   "}, {"colour": []}, {"colour": ["\n"]}):
            with pytest.raises(ConfigError, match=r"is blank|no answer was given"):
                await r.agent.answer("s", request.request_id, blank)
        await r.agent.answer("s", request.request_id, {"colour": "Teal"})
        assert (await answer())["result"] == {"answers": {"colour": {"answers": ["Teal"]}}}


@virtual_time
async def test_an_elicitations_answers_take_the_types_of_its_form():
    types = {"name": "string", "count": "integer", "sure": "boolean"}
    types |= {"price": "number", "loud": "boolean", "tags": "array"}
    form = {"properties": {name: {"type": type} for name, type in types.items()}}
    async with puppeted() as r:
        request, answer = await asked(
            r, "mcpServer/elicitation/request", serverName="db", message="?", requestedSchema=form
        )
        given = {"name": "7", "count": "7", "sure": "True"}
        given |= {"price": " -1.5", "loud": False, "tags": ["a", "b"]}
        await r.agent.answer("s", request.request_id, given)
        content = {"name": "7", "count": 7, "sure": True}
        content |= {"price": -1.5, "loud": False, "tags": ["a", "b"]}
        assert (await answer())["result"] == {"action": "accept", "content": content}
