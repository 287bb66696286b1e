"""The outbox over HTTP."""

import anyio
import jsonschema
import pytest

from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from harness.store import posts as limits
from harness.testing import ScriptedModel
from tests.gateway.clients import Client, at, flags_for, refusal, served, site
from tests.gateway.test_serve import escalated
from tests.watching import WAIT_S

pytestmark = pytest.mark.anyio

NOT_FOUND, REFUSED, LOST = (404, "not_found"), (403, "not_allowed"), (409, "lease_lost")
VERBS = {"retry": {"after_s": 0}, "give-up": {"reason": "no"}, "advance": {"progress": 1}}


async def fetch(http, name="shop", wait_s=0, **body):
    """Each post gets its lease."""
    answer = await http.post(f"/v1/outboxes/{name}/fetch", json=body, params={"wait_s": wait_s})
    assert answer.status_code == 200, answer.text
    return [post | {"lease": answer.json()["lease"]} for post in answer.json()["posts"]]


async def tell(http, post, verb, **body):
    if verb in VERBS:
        body = VERBS[verb] | {"lease": post["lease"]} | body
    path = f"/v1/outboxes/{post['outbox']}/posts/{post['key']}/{verb}"
    return await http.post(path, json=body)


async def fates(http, message_id):
    posts = (await http.get(at("s", f"messages/{message_id}/posts"))).json()["posts"]
    return [(post["state"], post["reason"]) for post in posts]


async def test_a_post_is_fetched_given_up_listed_sent_again_and_acknowledged():
    async with site("First.", "Second.") as s:
        assert await fetch(s.http) == []
        for id in ("m1", "m2"):
            await s.http.say("Hi", route={"to": "a"}, message_id=id, wait_s=WAIT_S)
        [first] = await fetch(s.http)
        assert (first["text"], first["messages"], await fetch(s.http)) == ("First.", ["m1"], [])
        components = (await s.http.get("/openapi.json")).json()["components"]
        jsonschema.validate(
            first, {"$ref": "#/components/schemas/PostStatus", "components": components}
        )

        assert (await tell(s.http, first, "give-up", reason="too long")).status_code == 204
        assert await fates(s.http, "m1") == [("given_up", "too long")]
        [listed] = (await s.http.get("/v1/outboxes/shop/given-up")).json()["posts"]
        metrics = await s.http.metrics()
        names = "waiting", "given_up", "capacity", "oldest_seconds"
        *counts, age_s = [metrics[f'midturn_outbox_{name}{{outbox="shop"}}'] for name in names]
        assert counts == [1, 1, 10_000] and age_s > 0

        assert (await tell(s.http, listed, "resend")).json()["state"] == "waiting"
        for text in ("Second.", "First."):
            [post] = await fetch(s.http)
            assert (post["text"], (await tell(s.http, post, "ack")).status_code) == (text, 204)
        assert await fates(s.http, "m1") == [("posted", None)]
        for verb in ("ack", "resend"):
            assert refusal(await tell(s.http, post | {"key": "other"}, verb)) == NOT_FOUND


async def test_a_dead_consumers_post_comes_again_and_its_lease_is_then_of_no_use():
    async with site() as s:
        await fetch(s.http)
        await s.http.say("Hi")
        [dead] = await fetch(s.http, wait_s=WAIT_S, lease_s=0.05)
        await tell(s.http, dead, "advance", progress=2)
        [again] = await fetch(s.http, wait_s=WAIT_S)
        assert (again["key"], again["tries"], again["progress"]) == (dead["key"], 1, 2)
        assert [refusal(await tell(s.http, dead, verb)) for verb in VERBS] == [LOST] * 3
        await tell(s.http, again, "retry", after_s=1000)
        await s.http.say("Hi", "other")
        assert [post["session"] for post in await fetch(s.http, wait_s=WAIT_S)] == ["other"]


async def test_a_wait_ends_with_its_client_and_with_its_outbox():
    async def wait_until_removed():
        answer = await s.http.post("/v1/outboxes/shop/fetch", params={"wait_s": WAIT_S})
        assert refusal(answer) == NOT_FOUND

    async with site() as s:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fetch, s.http, "shop", 3600)
            await s.http.open_streams_reach(1)
            tasks.cancel_scope.cancel()
        await s.http.open_streams_reach(0)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_until_removed)
            await s.http.open_streams_reach(1)
            assert (await s.http.delete("/v1/outboxes/shop")).status_code == 204
        assert (await s.http.get("/v1/outboxes")).json() == {"outboxes": []}
        assert refusal(await s.http.delete("/v1/outboxes/shop")) == NOT_FOUND


async def test_a_limited_token_settles_nothing_that_is_not_its_own(tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    async with (
        site(token_dir=tokens.folder) as s,
        Client(s.url, tokens.create(Rights(name="b", prefix="b:"))) as team,
        Client(s.url, tokens.create(Rights(name="r", read_only=True))) as reader,
    ):
        await fetch(s.http)
        await fetch(team, "b.own")
        for session in ("a:1", "b:1"):
            await s.http.say("Hi", session, wait_s=WAIT_S)
        assert [post["session"] for post in await fetch(team, "b.own")] == ["b:1"]
        listed = (await team.get("/v1/outboxes")).json()["outboxes"]
        assert [(each["name"], each["prefix"]) for each in listed] == [("b.own", "b:")]
        for post in await fetch(s.http):
            for verb in ("ack", "resend", *VERBS):
                assert refusal(await tell(team, post, verb)) == NOT_FOUND
                assert refusal(await tell(reader, post, verb)) == REFUSED
        for name, body in (("shop", {}), ("matrix", {}), ("b.wide", {"prefix": ""})):
            assert refusal(await team.post(f"/v1/outboxes/{name}/fetch", json=body)) == REFUSED
        assert refusal(await team.get("/v1/outboxes/shop/given-up")) == NOT_FOUND
        assert refusal(await team.delete("/v1/outboxes/shop")) == NOT_FOUND
        assert refusal(await s.http.post("/v1/outboxes/b.own/fetch")) == (422, "invalid")
        listed = (await reader.get("/v1/outboxes")).json()["outboxes"]
        assert [each["waiting"] for each in listed] == [1, 2]


async def test_a_token_that_has_used_up_its_names_leaves_the_others_theirs(tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    async with (
        site(token_dir=tokens.folder) as s,
        Client(s.url, tokens.create(Rights(name="a", prefix="a:"))) as greedy,
        Client(s.url, tokens.create(Rights(name="b", prefix="b:"))) as other,
    ):
        for number in range(limits.MAX_OUTBOXES):
            await fetch(greedy, f"a.{number}")
        refused = await greedy.post("/v1/outboxes/a.more.still/fetch", json={"prefix": "a:1"})
        assert refusal(refused) == (422, "invalid")
        assert "100 outboxes whose names begin with a. already" in refused.text
        await fetch(other, "b.own")
        await fetch(s.http, "webhook:new")


@pytest.mark.slow
async def test_after_a_kill_a_split_reply_goes_on_and_a_dead_request_is_not_posted(tmp_path):
    async with ScriptedModel("Long.", escalated("touch x")) as model:
        flags = *flags_for(model, tmp_path), "--state-dir", tmp_path / "state"
        async with served(tmp_path, *flags) as server, server.http.follow() as stream:
            await fetch(server.http)
            await server.http.say("Tell me.", wait_s=WAIT_S)
            [cut] = await fetch(server.http, lease_s=3600)
            await tell(server.http, cut, "advance", progress=2)
            await server.http.say("Do it.", message_id="m")
            await stream.until("approval.requested")
            server.process.kill()
        async with served(tmp_path, *flags) as server:
            [post] = await fetch(server.http)
            assert (post["key"], post["text"], post["progress"]) == (cut["key"], "Long.", 2)
            while "m" not in post["messages"]:
                await tell(server.http, post, "ack")
                [post] = await fetch(server.http, wait_s=WAIT_S)
                assert post["kind"] != "request"
            [dead] = (await server.http.get("/v1/outboxes/shop/given-up")).json()["posts"]
            assert dead["reason"].startswith("the request was no longer open")
