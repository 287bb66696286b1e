import codecs
import re

import anyio
import pytest

from harness import ConfigError, Harness, StoreError
from harness.gateway import Gateway, bodies
from harness.store.sqlite import SqliteStore
from harness.testing import ScriptedModel
from tests.gateway.clients import TOKEN, Client, at, on_loopback, refusal, site
from tests.watching import HOLD, WAIT_S, loop_on

pytestmark = pytest.mark.anyio

MESSAGES = at("s", "messages")


async def test_every_route_but_health_needs_the_token():
    async with site() as s, Client(s.url, token=None) as stranger:
        paths = (await s.http.get("/openapi.json")).json()["paths"]
        for path in ("/healthz", "/readyz"):
            assert (await stranger.get(path)).json() == {"status": "ok"}
            del paths[path]
        for path, methods in (paths | {"/nowhere": ["get"]}).items():
            for method in methods:
                url = re.sub(r"\{\w+\}", "s", path) + f"?token={TOKEN}"
                for header in ("", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xff"):
                    headers = {"authorization": header} if header else {}
                    answer = await stranger.request(method, url, headers=headers)
                    assert refusal(answer) == (401, "unauthorized")
                    assert answer.headers["www-authenticate"] == "Bearer"
        assert not s.events


@pytest.mark.parametrize("token", ["", None, "two words", "naïve"])
def test_there_is_no_gateway_without_a_usable_token(token):
    with pytest.raises(ConfigError, match="the token must be"):
        Gateway(None, token=token)


async def test_bad_input_is_named_and_reaches_no_model():
    deep = b"[" * 100_000 + b"]" * 100_000
    async with site() as s:
        for body, status, code, cause in (
            (b"", 422, "empty", "no text"),
            (b'{"text": "a"', 400, "bad_request", "not JSON"),
            (b'{"text": "\xff"}', 400, "bad_request", "UTF-8"),
            (b'{"text": "\\ud800 alone"}', 400, "bad_request", "surrogate"),
            (b'{"text": 5}', 422, "invalid", "$.text"),
            (b'{"txet": "a"}', 422, "invalid", "txet"),
            (b'{"text": "a", "mode": "fast"}', 422, "invalid", "fast"),
            (b'{"text": "a", "route": {"room": "1"}}', 422, "invalid", "room"),
            (b'{"text": "a", "message_id": ""}', 422, "invalid", "message_id"),
            (b'{"images": %b}' % deep, 422, "invalid", "$.images[0]"),
            (b'{"other": %b}' % deep, 422, "invalid", "other"),
            (b'{"text": "%b"}' % (b"a" * 5_000_000), 413, "too_large", "limit"),
        ):
            answer = await s.http.post(MESSAGES, content=body)
            assert refusal(answer) == (status, code)
            assert cause in answer.json()["error"]["message"]
        for method, path, expected in (
            ("GET", "/v1/nothing", (404, "not_found")),
            ("GET", "/console/%2E%2E/tokens.py", (404, "not_found")),
            ("PUT", MESSAGES, (405, "method_not_allowed")),
            ("GET", "/v1/sessions/%FF/status", (400, "bad_request")),
            ("GET", at("k" * 513, "status"), (422, "invalid")),
            ("GET", at("k" * 513, "events"), (422, "invalid")),
            ("GET", "/v1/sessions?limit=0", (422, "invalid")),
            ("POST", f"{MESSAGES}?wait_s=nan", (422, "invalid")),
        ):
            assert refusal(await s.http.request(method, path)) == expected
        assert not s.model.prompts


async def test_a_body_saved_with_a_byte_order_mark_works():
    async with site() as s:
        answer = await s.http.post(MESSAGES, content=codecs.BOM_UTF8 + b'{"text": "Hi"}\r\n')
        assert answer.json()["preview"] == "Hi"


async def status_of_unfinished_post(url, header, body):
    head = (
        f"POST {MESSAGES} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n{header}\r\n\r\n"
    )
    with anyio.fail_after(WAIT_S):
        async with await anyio.connect_tcp("127.0.0.1", int(url.rpartition(":")[2])) as stream:
            await stream.send(head.encode() + body)
            return int((await stream.receive()).split()[1])


async def test_a_body_that_is_too_large_or_too_slow_is_refused_before_its_end(monkeypatch):
    size = bodies.MAX_BODY_BYTES + 1
    chunk = b"%x\r\n%b\r\n" % (size, b" " * size)
    async with site() as s:
        assert await status_of_unfinished_post(s.url, f"content-length: {size}", b"") == 413
        assert await status_of_unfinished_post(s.url, "transfer-encoding: chunked", chunk) == 413
        monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.01)
        assert await status_of_unfinished_post(s.url, "content-length: 9", b"{") == 408


async def test_streams_and_waits_share_a_limit_and_a_client_that_leaves_frees_its_place():
    async with site(HOLD, max_streams=2) as s:
        async with s.http.follow(), anyio.create_task_group() as tasks:
            tasks.start_soon(s.http.say, "Work", "s", 3600)
            await s.event("tool.started")
            assert refusal(await s.http.get("/v1/events")) == (429, "too_many_streams")
            body = {"text": "Refused", "message_id": "m"}
            answer = await s.http.post(f"{MESSAGES}?wait_s=1", json=body)
            assert refusal(answer) == (429, "too_many_streams")
            assert await s.agent.receipt("s", "m") is None
            tasks.cancel_scope.cancel()
        await s.http.open_streams_reach(0)
        assert (await s.agent.status("s")).state == "running"


async def test_one_busy_session_too_many_is_refused(monkeypatch):
    monkeypatch.setattr("harness.intake.admission.MAX_ACTIVE_SESSIONS", 1)
    async with site(HOLD) as s:
        await s.http.say("Work")
        answer = await s.http.post(at("other", "messages"), json={"text": "Hi"})
    assert refusal(answer) == (503, "overloaded")
    assert answer.headers["retry-after"] == "1"


async def test_a_failed_store_fails_the_message_and_the_health_check(tmp_path, monkeypatch):
    async def commit(*_):
        raise StoreError("the disk is full")

    async with ScriptedModel() as model:
        agent = Harness(loop_on(model), state_dir=tmp_path)
        gateway = Gateway(agent, token=TOKEN)
        async with agent, gateway, on_loopback(gateway) as url, Client(url) as http:
            monkeypatch.setattr(SqliteStore, "commit", commit)
            assert refusal(await http.post(MESSAGES, json={"text": "Hi"})) == (503, "store_failed")
            for path in ("/healthz", "/readyz"):
                assert refusal(await http.get(path)) == (503, "store_failed")
