"""Named tokens: what each limit keeps out, and revocation."""

import json
import re
from contextlib import asynccontextmanager

import anyio
import pytest

from harness import ConfigError, Profile, Role, Tool
from harness.events import ApprovalRequested
from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from harness.sessions.run import current_run
from harness.testing import Call
from tests.gateway.clients import Client, at, refusal, site
from tests.watching import HOLD, WAIT_S, texts

pytestmark = pytest.mark.anyio

REFUSED = (403, "not_allowed")
MESSAGES = at("s", "messages")
ROLES = {
    "lead": Role(steers=["guest"], approves=["lead", "guest"]),
    "guest": Role(commands=["stop", "cancel", "steer", "approve"]),
}


@pytest.fixture
def tokens(tmp_path):
    return NamedTokens(tmp_path / "tokens")


@pytest.fixture
def limited(tokens):
    @asynccontextmanager
    async def limited(*script, rights, **options):
        """`.bot` has a token with those rights, which is made while the server runs."""
        async with site(*script, token_dir=tokens.folder, **options) as s:
            s.token = tokens.create(Rights(name="bot", **rights))
            async with Client(s.url, s.token) as s.bot:
                yield s

    return limited


async def allowed_routes(s, session):
    """Of all the routes there are, so that a new one is refused or is named in a test."""
    allowed = set()
    for path, methods in (await s.http.get("/openapi.json")).json()["paths"].items():
        for method in methods:
            url = re.sub(r"\{\w+\}", "x", path.replace("{session}", session))
            async with s.bot.stream(method, url) as answer:
                if answer.status_code != 403:
                    allowed.add(f"{method.upper()} {path.removeprefix('/v1/sessions/{session}')}")
    return allowed


FOR_EVERYONE = {
    "GET /v1/access",
    "POST /v1/markdown",
    "GET /healthz",
    "GET /readyz",
    "GET /openapi.json",
}
FILTERED = {"GET /v1/search", "GET /v1/requests", "GET /v1/sessions", "GET /v1/events"}
FILTERED |= {"GET /v1/outboxes", "GET /v1/outboxes/{name}/given-up"}
OF_ALL_SESSIONS = {"GET /metrics", "GET /v1/load", "GET /v1/usage"}
READING = {
    "GET /status",
    "GET /allowed",
    "GET /history",
    "GET /usage",
    "GET /diff",
    "GET /worktree",
    "GET /events",
    "GET /attachments/{attachment_id}",
    "GET /messages/{message_id}",
    "GET /messages/{message_id}/posts",
}
ACTING = {
    "POST /messages",
    "POST /review",
    "POST /compact",
    "POST /results",
    "POST /stop",
    "POST /undo",
    "POST /sync",
    "POST /publish",
    "POST /approvals/{request_id}",
    "POST /messages/{message_id}/retry",
    "POST /messages/{message_id}/promote",
    "PATCH /messages/{message_id}",
    "DELETE /messages/{message_id}",
}
MANAGING = {"POST /configure", "POST /fork", "POST /forget"}
ON_OWN_OUTBOXES = {"DELETE /v1/outboxes/{name}"} | {
    "POST /v1/outboxes/{name}/posts/{key}/" + verb
    for verb in ("ack", "retry", "give-up", "advance", "resend")
}


@pytest.mark.parametrize(
    ("rights", "session", "expected"),
    [
        ({"read_only": True}, "s", OF_ALL_SESSIONS | READING),
        ({"roles": ("lead",)}, "s", OF_ALL_SESSIONS | READING | ACTING),
        ({"prefix": "a:"}, "a:1", READING | ACTING | MANAGING | ON_OWN_OUTBOXES),
        ({"prefix": "a:"}, "b:1", ON_OWN_OUTBOXES),
    ],
)
async def test_each_limit_leaves_just_these_routes(limited, rights, session, expected):
    async with limited(rights=rights, roles=ROLES) as s:
        assert await allowed_routes(s, session) == FOR_EVERYONE | FILTERED | expected


async def test_a_token_is_told_what_its_role_may_do_and_not_what_another_may(limited):
    async with limited(rights={"roles": ("guest",)}, roles=ROLES) as s:
        guest = (await s.bot.get(at("s", "allowed"))).json()
        assert set(guest["commands"]) == {"stop", "cancel", "steer", "approve", "help"}
        assert guest["actions"]["lead"] == []
        assert set(guest["actions"]["guest"]) == {
            *("answer", "stop"),
            *("edit", "retry", "cancel", "promote"),
        }
        assert refusal(await s.bot.get(at("s", "allowed?role=lead"))) == REFUSED
        lead = (await s.http.get(at("s", "allowed?role=lead"))).json()
        assert {"approve", "deny", "answer_form"} < set(lead["actions"]["guest"])
        host = (await s.http.get(at("s", "allowed"))).json()
        assert host["commands"] == [] and "approve" in host["actions"]["lead"]
        assert refusal(await s.http.get(at("s", "allowed?role=nobody"))) == (422, "invalid")


async def test_a_prefix_hides_other_sessions_in_lists_events_and_forks(limited):
    async with limited(rights={"prefix": "b:"}) as s, s.bot.follow("/v1/events") as live:
        for session in ("a", "b9\U0010ffff", "b:", "b;", "b:1", "c", "b:2"):
            await s.http.say("Hi", session, wait_s=60)
        pages, after = [], "a"
        while after is not None:
            page = (await s.bot.get("/v1/sessions", params={"after": after, "limit": 2})).json()
            pages.append([each["session"] for each in page["sessions"]])
            after = page["next"]
        assert pages == [["b:", "b:1"], ["b:2"]]
        await live.until("reply", session="b:2")
        async with s.bot.follow("/v1/events", last_id=1) as resumed:
            await resumed.until("reply", session="b:2")
        for stream in (live, resumed):
            assert {event["session"] for event in stream.events} == {"b:", "b:1", "b:2"}
        forks = [await s.bot.post(at("b:1", "fork"), json={"new_session": to}) for to in "cz"]
        assert refusal(forks[0]) == REFUSED
        assert forks[0].content == forks[1].content


async def test_another_sessions_ids_are_no_use_inside_the_prefix(limited):
    async def ask(arguments):
        current_run.get().attach("plot.png", "image/png", b"secret")
        await current_run.get().ask(ApprovalRequested(kind="command", summary="deploy"))
        return "asked"

    tools = [Tool("ask", "Asks.", {"type": "object"}, ask)]
    async with limited(Call("ask", {}), rights={"prefix": "b:"}, tools=tools) as s:
        await s.http.say("work", message_id="m")
        request, made = await s.event("approval.requested"), await s.event("attachment")
        for method, route, body in (
            ("GET", f"attachments/{made.id}", None),
            ("GET", "messages/m", None),
            ("POST", f"approvals/{request.request_id}", {"decision": "approve"}),
        ):
            inside = await s.bot.request(method, at("b:1", route), json=body)
            climbing = await s.bot.request(method, at("b:/../s", route), json=body)
            assert inside.status_code == climbing.status_code == 404
            assert (await s.http.request(method, at("s", route), json=body)).is_success


async def test_a_token_with_a_role_acts_as_no_other(limited):
    options = {"roles": ROLES, "default_role": "lead"}
    async with limited(HOLD, rights={"roles": ("guest",)}, **options) as s:
        await s.http.say("work")
        await s.hold.reached()
        kept = await s.http.say("the lead's", mode="followup", message_id="m")
        own = await s.bot.say("the guest's", sender="ana", message_id="own")
        assert (own["role"], own["sender"]) == ("guest", "ana (via bot)")
        for method, route, body in (
            ("POST", "messages", {"text": "x", "role": "lead"}),
            ("POST", "messages", {"text": "x", "lane": "made-up"}),
            ("POST", "results", {"text": "x", "role": "lead"}),
            ("POST", "stop?role=lead", {}),
            ("POST", "review", {}),
            ("POST", "compact", {}),
            ("POST", "undo", {}),
            ("POST", "sync", {}),
            ("POST", "publish", {"title": "Fix"}),
            ("GET", "worktree", None),
            ("GET", "diff", None),
            ("PATCH", "messages/m", {"text": "x"}),
            ("DELETE", "messages/m", None),
            ("POST", "messages/m/promote", None),
            ("POST", "messages/m/retry", None),
        ):
            assert refusal(await s.bot.request(method, at("s", route), json=body)) == REFUSED
        assert (await s.bot.patch(f"{MESSAGES}/own", json={"text": "mine"})).status_code == 200
        assert (await s.bot.post(at("s", "stop"))).json()["cancelled"] == ["own"]
        s.hold.release()
        await s.http.outcome(kept)
    assert texts(s.model.prompts[-1]) == ["work", "the lead's"]


async def test_a_change_to_a_message_is_made_in_the_role_and_under_the_name_given(limited):
    async with limited(HOLD, rights={"roles": ("guest", "lead")}, roles=ROLES) as s:
        await s.http.say("work", role="lead")
        await s.hold.reached()
        await s.http.say("old", sender="ana", role="lead", mode="followup", message_id="m")
        for client in (s.http, s.bot):
            for method, route, body in (
                ("PATCH", "m", {"text": "x", "role": "guest"}),
                ("DELETE", "m", {"role": "guest"}),
                ("DELETE", "m?role=guest", None),
                ("POST", "m/promote", {"role": "guest"}),
                ("POST", "m/retry", {"role": "guest"}),
            ):
                answer = await client.request(method, f"{MESSAGES}/{route}", json=body)
                assert refusal(answer) == REFUSED
        edited = (await s.bot.patch(f"{MESSAGES}/m", json={"text": "new"})).json()
        assert [edited[key] for key in ("sender", "edited_by", "editor_role")] == [
            "ana",
            "bot",
            "lead",
        ]
        cancelled = (await s.bot.delete(f"{MESSAGES}/m?by=ben")).json()
        assert cancelled["reason"] == "it was withdrawn by ben (via bot) while it waited"
        s.hold.release()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("messages", {"text": "x", "sender": "ana", "message_id": "42"}),
        ("review", {"message_id": "42"}),
        ("compact", {"message_id": "42"}),
        ("results", {"text": "x", "run_id": "42"}),
    ],
)
async def test_one_token_never_gets_the_receipt_for_an_id_of_another(limited, tokens, route, body):
    roles, body = ROLES | {"guest": Role()}, body | {"role": "guest"}
    async with limited(rights={"roles": ("guest",)}, roles=roles) as s:
        first = (await s.bot.post(at("s", route), json=body)).json()
        async with Client(s.url, tokens.create(Rights(name="twin", roles=("guest",)))) as twin:
            for client in (twin, s.http):
                assert refusal(await client.post(at("s", route), json=body)) == (409, "id_conflict")
        again = await s.bot.post(at("s", route), json=body)
        assert (again.status_code, again.json()["id"]) == (202, first["id"])


@pytest.mark.parametrize(("default", "status"), [("guest", 202), ("owner", 403), (None, 403)])
async def test_with_several_roles_the_default_counts_only_if_it_is_one(limited, default, status):
    options = {"roles": ROLES | {"owner": Role()}, "default_role": default}
    async with limited(rights={"roles": ("lead", "guest")}, **options) as s:
        assert (await s.bot.post(MESSAGES, json={"text": "x"})).status_code == status


async def test_a_role_that_the_server_lacks_can_do_nothing(limited):
    async with limited(rights={"roles": ("guest",)}) as s:
        assert refusal(await s.bot.post(at("s", "stop"))) == REFUSED


async def test_a_token_with_a_role_cannot_choose_a_profile_by_its_channel(limited):
    team = {"profiles": {"ops": Profile()}, "channels": {"ops": {"profile": "ops"}}}
    body = {"text": "x", "route": {"channel": "ops"}}
    async with limited(rights={"roles": ("guest",)}, roles=ROLES, **team) as s:
        for route in ("messages", "results"):
            assert refusal(await s.bot.post(at("s", route), json=body)) == REFUSED
        assert (await s.agent.status("s")).profile is None
        await s.agent.configure("s", profile="ops")
        assert (await s.bot.post(MESSAGES, json=body)).status_code == 202


@pytest.mark.parametrize(
    ("rights", "by", "recorded"),
    [
        ({}, None, "bot"),
        ({}, "ana", "ana"),
        ({"roles": ("lead",)}, None, "bot"),
        ({"roles": ("lead",)}, "ana", "ana (via bot)"),
    ],
)
async def test_a_decision_names_who_made_it(limited, tokens, rights, by, recorded):
    async def ask(arguments):
        await current_run.get().ask(ApprovalRequested(kind="command", summary="deploy"))
        return "asked"

    options = {"roles": ROLES, "tools": [Tool("ask", "Asks.", {"type": "object"}, ask)]}
    async with limited(Call("ask", {}), rights=rights, **options) as s:
        await s.http.say("work", role="guest")
        path = at("s", f"approvals/{(await s.event('approval.requested')).request_id}")
        async with Client(s.url, tokens.create(Rights(name="g", roles=("guest",)))) as guest:
            assert refusal(await guest.post(path, json={"decision": "approve"})) == REFUSED
        await s.bot.post(path, json={"decision": "approve", "by": by})
        assert (await s.event("approval.resolved")).by == recorded


async def test_a_revocation_ends_streams_and_waits_before_they_tell_more(limited, tokens, caplog):
    async def wait():
        assert refusal(await s.bot.get(f"{MESSAGES}/m?wait_s=3600")) == (401, "unauthorized")

    async with limited(HOLD, rights={}) as s:
        await s.bot.say("work", message_id="m")
        await s.hold.reached()
        async with (
            s.bot.follow(at("idle", "events")) as idle,
            s.bot.follow(at("t", "events")) as busy,
        ):
            with anyio.fail_after(WAIT_S):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(wait)
                    await s.http.open_streams_reach(3)
                    tokens.revoke("bot")
                    tokens.create(Rights(name="bot"))
                    await s.http.say("secret", "t")
            await idle.to_the_end()
            await busy.to_the_end()
        assert idle.events == busy.events == []
        assert refusal(await s.bot.get("/v1/sessions")) == (401, "unauthorized")
        await s.http.open_streams_reach(0)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_body_that_arrives_after_the_revocation_is_not_acted_on(limited, tokens):
    async def body():
        yield b'{"text": "late", '
        await s.http.get("/healthz")
        tokens.revoke("bot")
        yield b'"message_id": "m"}'

    async with limited(rights={}) as s:
        assert refusal(await s.bot.post(MESSAGES, content=body())) == (401, "unauthorized")
        assert await s.agent.receipt("s", "m") is None


@pytest.mark.parametrize("change", [{"version": 2}, {"expires": 1}, {"prefix": None}])
async def test_a_file_that_is_not_understood_admits_nobody(limited, tokens, change):
    async with limited(rights={"prefix": "a"}) as s:
        path = tokens.folder / "bot.json"
        assert s.token.partition(".")[2] not in path.read_text()
        assert path.stat().st_mode & 0o077 == 0
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        assert refusal(await s.bot.get("/v1/sessions")) == (401, "unauthorized")


def test_a_name_is_taken_once_and_is_never_a_path(tokens):
    token = tokens.create(Rights(name="bot"))
    for name in ("bot", "../bot", "Bot", ""):
        with pytest.raises(ConfigError):
            tokens.create(Rights(name=name))
    assert [path.name for path in tokens.folder.iterdir()] == ["bot.json"]
    assert tokens.rights_of(f"Bearer {token}") == Rights(name="bot")
    assert tokens.rights_of(f"Bearer {token}x") is None
