"""Edit, promote and retry; and answers that must fit a schema."""

import anyio
import pytest

from harness import ConfigError, NotAllowed, QueueSettings, Role
from harness.runtimes import End, Ending
from tests.sessions.team import ROLES, TeamToy
from tests.sessions.toy import COMPLETED, Toy, begin
from tests.watching import picture, virtual_time, watching

FOLLOWUP = QueueSettings("followup", debounce_ms=0)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.anyio
async def test_an_edit_keeps_the_place_and_survives_a_restart(tmp_path):
    async with watching(TeamToy(), queue=FOLLOWUP, state_dir=tmp_path) as chat:
        held = await chat.say("hold")
        await chat.reach(held, "seen")
        typo, last = await chat.say("tpyo"), await chat.say("last")
        assert await chat.agent.edit("s", typo.id, "/stop is text here")
        assert typo.snapshot().preview == "/stop is text here"
        assert not await chat.agent.edit("s", held.id, "too late")
        with pytest.raises(ConfigError, match="empty"):
            await chat.agent.edit("s", typo.id, " ")
    toy = TeamToy()
    async with watching(toy, state_dir=tmp_path) as chat:
        await chat.settled(await chat.agent.receipt("s", last.id))
        history = await chat.agent.history("s")
    assert toy.given == ["/stop is text here", "last"]
    assert [item.text for item in history if item.id] == ["hold", *toy.given]


@pytest.mark.parametrize("images", [[], [picture()]], ids=["text", "image"])
@pytest.mark.anyio
async def test_the_editor_is_shown_to_people_and_the_model_also_after_a_restart_and_a_retry(
    tmp_path, images
):
    options = {"queue": FOLLOWUP, "state_dir": tmp_path, "roles": ROLES}
    async with watching(TeamToy(), **options) as chat:
        await chat.reach(await chat.say("hold", role="lead"), "seen")
        bens = await chat.say("old", sender="ben", role="guest", images=images)
        assert await chat.agent.edit("s", bens.id, "fail", by="ana", role="lead")
        [waiting] = (await chat.agent.status("s")).waiting

    async def fail(run):
        begin(run)
        return Ending(End.FAILED, "no")

    toy = TeamToy(fail=fail)
    async with watching(toy, **options) as chat:
        stored = await chat.agent.receipt("s", bens.id)
        assert await chat.settled(stored) == ["failed"]
        again = await chat.agent.retry("s", bens.id, by="cy", role="lead")
        await chat.settled(again)
        items = [item for item in await chat.agent.history("s") if item.text == "fail"]
    shown = [bens, waiting, stored.snapshot(), again, *items]
    assert [(each.sender, each.role, each.edited_by, each.editor_role) for each in shown] == 6 * [
        ("ben", "guest", "ana", "lead")
    ]
    label = '{"sender":"ben","role":"guest","edited_by":"ana","editor_role":"lead"}'
    assert [(run.setup.role, run.texts) for run in toy.runs if run.texts] == 2 * [
        ("guest", [f"[midturn message {label}]\nfail"])
    ]


CHAIN = {
    "chief": Role(steers=["lead"]),
    "lead": Role(steers=["guest"]),
    "guest": Role(commands=["status"]),
}


@pytest.mark.parametrize(
    ("role", "owner", "allowed"),
    [
        ("guest", "lead", ""),
        ("guest", "guest", "edit retry"),
        ("lead", "guest", "edit retry promote cancel"),
        # A lead's message can enter a guest's run, which the chief's words may not.
        ("chief", "lead", "promote cancel"),
        (None, "lead", "edit retry promote cancel"),
    ],
)
@virtual_time
async def test_a_role_changes_only_the_messages_that_it_may(role, owner, allowed):
    async def fail(run):
        begin(run)
        return Ending(End.FAILED, "no")

    async with watching(TeamToy(fail=fail), queue=FOLLOWUP, roles=CHAIN) as chat:
        agent, who = chat.agent, {"by": "eve", "role": role}
        failed = await (await chat.say("fail", role=owner)).wait()
        await chat.reach(await chat.say("hold", role="chief"), "seen")
        waits = await chat.say("old", role=owner)
        calls = {
            "edit": lambda: agent.edit("s", waits.id, "new", **who),
            "retry": lambda: agent.retry("s", failed.id, **who),
            "promote": lambda: agent.promote("s", waits.id, **who),
            "cancel": lambda: agent.cancel("s", waits.id, **who),
        }
        for action, call in calls.items():
            if action in allowed:
                assert await call()
                continue
            before = await agent.status("s")
            with pytest.raises(NotAllowed, match=f"{role} may not {action} .* role {owner}"):
                await call()
            assert await agent.status("s") == before
        if "cancel" in allowed:
            assert waits.reason == "it was withdrawn by eve while it waited"
        with pytest.raises(ConfigError, match="no role 'nobody'"):
            await agent.cancel("s", waits.id, role="nobody")
        assert not await agent.edit("s", "unknown", "new", role="lead")


@pytest.mark.parametrize("other", [("ben", "lead"), ("ana", "guest"), (None, "guest")])
@pytest.mark.anyio
async def test_an_id_is_a_duplicate_only_for_its_own_sender_and_role(tmp_path, other):
    async def check(chat):
        second = await chat.say("second", message_id="42", sender=other[0], role=other[1])
        assert (second.state, second.code, second.reply) == ("rejected", "id_conflict", None)
        assert (second.sender, second.role, second.snapshot().preview) == (*other, "second")
        retried = await chat.say("hold", message_id="42", sender="ben", role="guest")
        assert retried.snapshot() == first.snapshot()

    toy = TeamToy()
    async with watching(toy, state_dir=tmp_path, roles=ROLES) as chat:
        first = await chat.say("hold", message_id="42", sender="ben", role="guest")
        await chat.reach(first, "seen")
        await check(chat)
        toy.released = True
        assert await chat.settled(first) == ["answered"]
    async with watching(toy, state_dir=tmp_path, roles=ROLES) as chat:
        await check(chat)
    assert toy.summary() == [("guest", ["hold"])]


@pytest.mark.anyio
async def test_a_message_from_before_there_were_roles_is_still_its_senders_duplicate(tmp_path):
    async with watching(TeamToy(), state_dir=tmp_path) as chat:
        await chat.settled(await chat.say("Hi", message_id="42", sender="ben"))
    async with watching(TeamToy(), state_dir=tmp_path, roles=ROLES, default_role="guest") as chat:
        assert (await chat.say("Hi", message_id="42", sender="ben")).state == "answered"


@pytest.mark.parametrize("delay_s", [0.499, 0.5, 0.501])
@virtual_time
async def test_an_edit_that_races_the_delivery_has_one_true_result(delay_s):
    toy = TeamToy()
    async with watching(toy, queue=QueueSettings(debounce_ms=500)) as chat:
        await chat.reach(await chat.say("hold"), "seen")
        steer = await chat.say("False")
        await anyio.sleep(delay_s)
        edited = await chat.agent.edit("s", steer.id, "True")
        await chat.reach(steer, "seen")
    assert toy.runs[0].texts == ["hold", str(edited)]
    assert delay_s == 0.5 or edited == (delay_s < 0.5)


@virtual_time
async def test_a_promoted_message_steers_at_once_or_else_runs_next():
    toy = TeamToy()
    async with watching(toy, queue=QueueSettings("followup", debounce_ms=9000)) as chat:
        await chat.reach(await chat.say("hold"), "seen")
        first, now = await chat.say("first"), await chat.say("now")
        review = await chat.agent.review("s", "review")
        with anyio.fail_after(1):
            assert await chat.agent.promote("s", now.id) and await chat.agent.promote(
                "s", review.id
            )
            await chat.reach(now, "seen")
        assert not await chat.agent.promote("s", now.id)
        toy.released = True
        await chat.settled(first)
    assert [run.texts for run in toy.runs] == [["hold", "now"], ["review"], ["first"]]


@pytest.mark.anyio
async def test_a_failed_message_is_retried_whole_and_once_also_after_a_restart(tmp_path):
    async def fail(run):
        begin(run)
        return Ending(End.FAILED, "no")

    options = {"state_dir": tmp_path, "roles": ROLES}
    async with watching(TeamToy(work=fail), **options) as chat:
        failed = await chat.say("work", sender="ben", role="guest", images=[picture()])
        assert await chat.settled(failed) == ["failed"]
    inputs = []

    async def note(run):
        inputs.append(run.input)
        begin(run)
        return COMPLETED

    async with watching(TeamToy(work=note), **options) as chat:
        again, twice = [await chat.agent.retry("s", failed.id) for _ in range(2)]
        assert await chat.settled(again) == ["answered"]
        assert (again.sender, again.role) == ("ben", "guest") and failed.id != again.id == twice.id
        for id, cause in [(again.id, "this is answered"), ("nobody", "no message 'nobody'")]:
            with pytest.raises(ConfigError, match=cause):
                await chat.agent.retry("s", id)
    assert [len(each.parts[0].images) for each in inputs] == [1]


@pytest.mark.parametrize(
    ("schema", "reply", "output", "cause"),
    [
        (SCHEMA, '{"n": 3}', {"n": 3}, None),
        ({"type": "boolean"}, "false", False, None),
        (SCHEMA, '{"n": "3"}', None, "breaks the schema at $.n"),
        (SCHEMA, "Three", None, "not JSON"),
        ({"$ref": "http://schemas.invalid/x"}, "3", None, "cannot be applied"),
    ],
)
@virtual_time
async def test_an_answer_is_held_to_its_schema_in_a_run_of_its_own(schema, reply, output, cause):
    async def count(run):
        assert run.output_schema == schema
        begin(run)
        run.reply(reply)
        return COMPLETED

    toy = TeamToy(count=count)
    async with watching(toy) as chat:
        await chat.reach(await chat.say("hold"), "seen")
        receipt = await chat.say("/steer count", output_schema=schema)
        await anyio.sleep(1)
        toy.released = True
        await chat.settled(receipt)
        stored = await chat.agent.receipt("s", receipt.id)
    assert (stored.output, stored.reply) == (output, reply)
    if cause:
        assert (stored.state, stored.code) == (
            "failed",
            "invalid_output",
        ) and cause in stored.reason
    else:
        assert stored.state == "answered"


@virtual_time
async def test_a_schema_that_cannot_be_used_is_refused():
    async with watching(Toy()) as chat:
        assert (await chat.say("Hi", output_schema=SCHEMA)).code == "unsupported"
        for schema in ({"type": "nothing"}, {"$schema": 3}, {"const": object()}, "text"):
            with pytest.raises(ConfigError, match="output_schema"):
                await chat.say("Hi", output_schema=schema)
