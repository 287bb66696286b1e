"""What the API has for pages: a search, all open requests, a token's rights, and Markdown."""

import pytest

from harness import Profile, Quote, Role
from harness.events import Question
from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from tests.gateway.asking import ASK, ask_tool
from tests.gateway.clients import Client, at, refusal, site
from tests.watching import HOLD

pytestmark = pytest.mark.anyio


async def found(client, **query):
    page = (await client.get("/v1/search", params=query)).json()
    return [each["session"] for each in page["sessions"]], page["more"]


async def test_a_search_and_the_requests_put_the_pressing_first_and_keep_to_a_prefix(tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    async with site(HOLD, ASK, ASK, tools=[ask_tool()], token_dir=tokens.folder) as s:
        await s.say("Go", "b:Runs")
        await s.hold.reached()
        for count, key in enumerate(("c:asks", "b:z asks"), 1):
            await s.say("Go", key)
            await s.event("approval.requested", count)
        for key in ("a:idle", "b:idle", "c:idle"):
            await s.say("/queue collect", key)
        active = ["b:z asks", "c:asks", "b:Runs"]
        assert await found(s.http) == ([*active, "c:idle", "b:idle", "a:idle"], False)
        assert await found(s.http, limit=4) == ([*active, "c:idle"], True)
        assert await found(s.http, state="active") == (active, False)
        assert await found(s.http, state="asking", limit=1) == (["b:z asks"], True)
        assert await found(s.http, state="idle", text="B:") == (["b:idle"], False)
        assert await found(s.http, text=" runs b: ") == (["b:Runs"], False)
        requests = (await s.http.get("/v1/requests")).json()["requests"]
        assert [each["session"] for each in requests] == ["c:asks", "b:z asks"]
        async with Client(s.url, tokens.create(Rights(name="bot", prefix="b:"))) as bot:
            assert await found(bot) == (["b:z asks", "b:Runs", "b:idle"], False)
            assert (await bot.get("/v1/requests")).json()["requests"] == requests[1:]


async def titles(client, **query):
    page = (await client.get("/v1/search", params=query)).json()
    return [(each["session"], each["title"]) for each in page["sessions"]]


async def test_sessions_are_named_by_their_first_message_and_the_most_recent_is_first(tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    async with site(default="Done", token_dir=tokens.folder) as s:
        for text, key in (("Fix\n the  Straße", "a"), ("x" * 200, "b"), ("Thanks", "a")):
            await s.settled(await s.say(text, key))
        assert await titles(s.http) == [("a", "Fix the Straße"), ("b", "x" * 99 + "…")]
        assert await found(s.http, text="STRASSE fix") == (["a"], False)
        assert await s.settled(await s.say("", "b")) == ["rejected"]
        assert await found(s.http) == (["a", "b"], False)
        async with Client(s.url, tokens.create(Rights(name="bot", prefix="b"))) as bot:
            assert await found(bot) == (["b"], False)
            assert await found(bot, text="fix") == ([], False)

        await s.settled(await s.say("/new Another matter", "b"))
        await s.agent.fork("a", "c")
        assert await titles(s.http, limit=2) == [("c", None), ("b", "Another matter")]
        await s.agent.forget("a")
        await s.say("/queue collect", "a")
        assert await titles(s.http, limit=1) == [("a", None)]


async def test_a_harness_that_keeps_no_history_keeps_no_title():
    async with site(keep_history_s=0) as s:
        await s.settled(await s.say("Private"))
        assert await titles(s.http) == [("s", None)]


async def test_the_history_has_a_messages_quotes():
    async with site() as s:
        await s.settled(await s.say("Why?", context=[Quote("It failed", sender="ci")]))
        message, reply = (await s.http.get(at("s", "history"))).json()["items"]
    quote = {"text": "It failed", "sender": "ci", "sender_name": None, "source": None}
    assert (message["context"], reply["context"]) == ([quote], [])


async def test_answers_are_announced_unless_they_are_secret():
    questions = Question("user", "Who?"), Question("pin", "PIN?", secret=True)
    async with site(ASK, tools=[ask_tool(kind="question", questions=questions)]) as s:
        await s.say("Go")
        path = at("s", f"approvals/{(await s.event('approval.requested')).request_id}")
        await s.http.post(path, json={"decision": "answer", "answers": {"user": "a", "pin": "7"}})
        assert (await s.event("approval.resolved")).answers == {"user": ["a"]}


async def test_a_token_is_offered_only_what_it_can_choose(tmp_path):
    tokens = NamedTokens(tmp_path / "tokens")
    team = {"roles": {"lead": Role(), "guest": Role()}, "profiles": {"docs": Profile()}}
    async with site(token_dir=tokens.folder, **team) as s:
        own = (await s.http.get("/v1/access")).json()
        assert (own["roles"], own["profiles"]) == (["lead", "guest"], ["docs"])
        async with Client(s.url, tokens.create(Rights(name="bot", roles=("guest",)))) as bot:
            held = (await bot.get("/v1/access")).json()
        assert (held["token"]["name"], held["roles"], held["profiles"]) == ("bot", ["guest"], [])


def flatten(element):
    yield element
    for child in element["children"]:
        if isinstance(child, dict):
            yield from flatten(child)


async def test_markdown_gives_no_html_no_image_and_only_links_to_the_web():
    texts = [
        "<script>x</script> ![cat](https://example.org/c.png) [a](javascript:x) [b](/v1/load)",
        "3. `x`\n\n```py\n<b>\n```\n\n| n |\n| -: |\n| 1 |",
        "*" * 3000 + "deep" + "*" * 3000,
    ]
    async with site() as s:
        trees = (await s.http.post("/v1/markdown", json={"texts": texts})).json()["trees"]
        too_long = await s.http.post("/v1/markdown", json={"texts": ["x" * 100_001] * 2})
    hostile, plain, deep = (list(flatten(tree)) for tree in trees)
    assert [each["tag"] for each in hostile] == ["div", "p", "a", "span"]
    assert hostile[1]["children"][0] == "<script>x</script> "
    assert hostile[2]["children"] == ["Image: cat"]
    assert hostile[3] == {"tag": "span", "children": ["b"], "path": "/v1/load"}
    assert {"tag": "pre", "children": ["<b>\n"], "language": "py"} in plain
    assert {"tag": "td", "children": ["1"], "align": "right"} in plain
    assert plain[1]["start"] == 3
    assert "deep" in deep[-1]["children"]
    assert refusal(too_long) == (413, "too_large")
