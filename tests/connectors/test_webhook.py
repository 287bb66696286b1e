"""Webhooks, against a receiver on loopback that verifies with the standard's own library."""

import base64
import logging
import os
import socket
import time
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
import standardwebhooks
from starlette.requests import Request
from starlette.responses import Response

from harness import ConfigError, Harness, QueueSettings, Route, load_config
from harness.connectors import make_connectors, running, webhook
from harness.connectors.webhook import Webhook
from harness.gateway.server import serving
from harness.testing import ScriptedModel
from protocol.backoff import Backoff
from tests.gateway.clients import flags_for, on_loopback, served
from tests.sessions.toy import Toy
from tests.watching import WAIT_S, eventually, virtual_time

pytestmark = pytest.mark.anyio

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes for these tests").decode()
NEW_SECRET = "whsec_" + base64.b64encode(b"another thirty-two bytes to test").decode()
HANG = object()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(webhook, "_BACKOFF", Backoff(first_s=0.05, longest_s=0.2))
    monkeypatch.setattr(webhook, "_LAST_POSTS_S", 0)


class Receiver:
    """`Receiver(a=[…])` gives those answers to the posts of the session `a`, and then 204."""

    secret = SECRET

    def __init__(self, **answers):
        self.answers, self.calls, self.times = answers, [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        verify = standardwebhooks.Webhook(self.secret).verify
        try:
            body = verify(await request.body(), dict(request.headers))
        except standardwebhooks.WebhookVerificationError:
            await Response(status_code=401)(scope, receive, send)
            return
        assert request.headers["webhook-id"] == body["data"]["key"]
        self.calls.append(body["data"])
        self.times.append(time.monotonic())
        answer = (self.answers.get(body["data"]["session"]) or [Response(status_code=204)]).pop(0)
        if answer is HANG:
            await receive()
        else:
            await answer(scope, receive, send)


@asynccontextmanager
async def hooked(url, secret=SECRET):
    agent = Harness(Toy(), queue=QueueSettings(debounce_ms=0), drain_s=0)
    async with agent, running(agent, [Webhook("shop", url, secret)]):
        yield agent


async def say(agent, session, id):
    await (await agent.submit(session, "Hi", route=Route(to=session), message_id=id)).wait()


async def fate(agent, session, id):
    with anyio.fail_after(WAIT_S):
        while (post := (await agent.posts(session, id))[0]).state == "waiting":
            await anyio.sleep(0.01)
    return post.state, post.reason


async def test_a_passing_error_is_retried_with_the_same_id_and_growing_pauses(caplog):
    caplog.set_level(logging.DEBUG)
    wait = Response(status_code=429, headers={"retry-after": "1"})
    odd = Response(status_code=503, headers={"retry-after": "nan"})
    receiver = Receiver(a=[Response(status_code=500), odd, wait])
    async with on_loopback(receiver) as url, hooked(f"{url}/hidden-path") as agent:
        await say(agent, "a", "m")
        assert await fate(agent, "a", "m") == ("posted", None)
    assert receiver.calls == [receiver.calls[0]] * 4
    first, second, third, fourth = receiver.times
    assert second - first >= 0.05 and third - second >= 0.1 and fourth - third >= 1
    logged = [each.getMessage() for each in caplog.records if not each.name.startswith("uvicorn")]
    assert any("HTTP 429" in line for line in logged)
    assert not any(SECRET[6:20] in line or "hidden-path" in line for line in logged)


@pytest.mark.parametrize("status", [400, 410, 308])
async def test_a_permanent_error_or_a_redirect_is_given_up_and_its_route_goes_on(status):
    receiver = Receiver(a=[Response(status_code=status, headers={"location": "/elsewhere"})])
    async with on_loopback(receiver) as url, hooked(url) as agent:
        await say(agent, "a", "m1")
        await say(agent, "a", "m2")
        assert await fate(agent, "a", "m2") == ("posted", None)
        state, reason = await fate(agent, "a", "m1")
        assert state == "given_up" and str(status) in reason
    assert [call["messages"] for call in receiver.calls] == [["m1"], ["m2"]]


async def test_a_route_that_hangs_or_must_wait_holds_up_no_other():
    later = Response(status_code=503, headers={"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"})
    receiver = Receiver(a=[HANG], b=[later])
    async with on_loopback(receiver) as url, hooked(url) as agent:
        for session in "ab":
            await say(agent, session, "m1")
            await say(agent, session, "m2")
        await eventually(lambda: len(receiver.calls) == 2)
        await say(agent, "c", "m1")
        assert await fate(agent, "c", "m1") == ("posted", None)
    assert [call["messages"] for call in receiver.calls] == [["m1"]] * 3


async def test_two_hundred_routes_that_hang_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(webhook, "_TIMEOUT_S", 10 * WAIT_S)
    hung = {str(number): [HANG] for number in range(200)}
    receiver = Receiver(**hung)
    async with on_loopback(receiver) as url, hooked(url) as agent:
        for session in (*hung, "healthy"):
            await say(agent, session, "m")
        assert await fate(agent, "healthy", "m") == ("posted", None)
        await eventually(lambda: len(receiver.calls) > 200)
        assert len(receiver.calls) == 201  # No lease had to end for it.


@asynccontextmanager
async def answering(monkeypatch, status_at):
    """In virtual time. `status_at(seconds)` is the receiver's answer at that time."""

    async def send(request, tls):
        return httpx.Response(status_at(anyio.current_time()))

    with monkeypatch.context() as patch:
        patch.setattr(webhook, "_send", send)
        patch.setattr(webhook, "_BACKOFF", Backoff(first_s=1, longest_s=300))
        patch.setattr(time, "time", lambda: 1_800_000_000 + anyio.current_time())
        async with hooked("http://127.0.0.1/") as agent:
            yield agent


async def states(agent, *ids):
    return {(await agent.posts("a", id))[0].state for id in ids}


@pytest.mark.parametrize("status", [302, 303, 307, 401, 403, 404, 405, 421])
@virtual_time
async def test_a_deploy_of_nine_minutes_loses_nothing(monkeypatch, status):
    async with answering(monkeypatch, lambda at: status if at < 540 else 204) as agent:
        for id in "123":
            await say(agent, "a", id)
        await anyio.sleep(540 + 31)
        assert await states(agent, *"123") == {"posted"}


@virtual_time
async def test_a_lasting_404_blocks_a_route_for_ten_minutes_however_many_posts_wait(monkeypatch):
    ids = [str(number) for number in range(50)]
    async with answering(monkeypatch, lambda at: 404 if at < 1000 else 204) as agent:
        for id in ids:
            await say(agent, "a", id)
        await anyio.sleep_until(590)
        await say(agent, "a", "late")
        assert await states(agent, *ids) == {"waiting"}
        await anyio.sleep_until(631)
        assert await states(agent, *ids) == {"given_up"}
        assert await fate(agent, "a", "49") == ("given_up", "the receiver answered 404")
        await anyio.sleep_until(1031)
        assert await states(agent, "late") == {"posted"}


@virtual_time
async def test_posts_that_waited_through_an_outage_outlast_the_deploy_that_ends_it(monkeypatch):
    def status_at(at):
        if at < 60 or 3600 < at < 4100:
            return 404
        return 503 if at < 4100 else 204

    async with answering(monkeypatch, status_at) as agent:
        for id in "123":
            await say(agent, "a", id)
        await anyio.sleep_until(4500)
        assert await states(agent, *"123") == {"posted"}


async def test_with_two_secrets_the_receiver_can_change_over_at_any_time():
    receiver = Receiver()
    async with on_loopback(receiver) as url, hooked(url, f"{NEW_SECRET} {SECRET}") as agent:
        for id, receiver.secret in (("before", SECRET), ("after", NEW_SECRET)):
            await say(agent, "a", id)
            assert await fate(agent, "a", id) == ("posted", None)
            assert (await agent.posts("a", id))[0].tries == 1


async def test_a_post_waits_for_a_receiver_that_gets_the_new_secret_late(caplog):
    receiver = Receiver()
    async with on_loopback(receiver) as url, hooked(url, NEW_SECRET) as agent:
        await say(agent, "a", "m")
        await eventually(lambda: "HTTP 401" in caplog.text)
        receiver.secret = NEW_SECRET
        assert await fate(agent, "a", "m") == ("posted", None)


async def test_a_receiver_that_never_answers_is_tried_again(monkeypatch):
    monkeypatch.setattr(webhook, "_TIMEOUT_S", 0.5)
    receiver = Receiver(a=[HANG])
    async with on_loopback(receiver) as url, hooked(url) as agent:
        await say(agent, "a", "m")
        await eventually(lambda: len(receiver.calls) > 1)


async def test_posts_wait_for_a_receiver_that_is_down_at_the_start_and_need_no_restart(caplog):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        async with hooked(f"http://127.0.0.1:{port.getsockname()[1]}") as agent:
            await say(agent, "a", "m")
            await eventually(lambda: "ConnectError" in caplog.text)
            port.listen()
            async with serving(Receiver(), port):
                assert await fate(agent, "a", "m") == ("posted", None)


async def test_the_last_reply_goes_out_before_the_end(monkeypatch):
    monkeypatch.setattr(webhook, "_LAST_POSTS_S", WAIT_S)
    receiver = Receiver()
    async with on_loopback(receiver) as url, hooked(url) as agent:
        await say(agent, "a", "m")
    assert [call["text"] for call in receiver.calls] == ["Done."]


@pytest.mark.slow
async def test_serve_sends_a_post_again_that_a_kill_cut_off(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_SECRET", f"{NEW_SECRET} {SECRET}")
    receiver = Receiver(s=[HANG])
    async with ScriptedModel("Grüße 🙂") as model, on_loopback(receiver) as url:
        flags = *flags_for(model, tmp_path), "--state-dir", tmp_path / "state"
        with (tmp_path / "midturn.toml").open("a") as config:
            config.write(f"[webhooks.shop]\nurl = '{url}'\nsecret_env = 'SHOP_SECRET'\n")
        async with served(tmp_path, *flags) as server:
            await server.http.say("Hi", route={"to": "ana"})
            await eventually(lambda: receiver.calls)
            server.process.kill()
        async with served(tmp_path, *flags):
            await eventually(lambda: len(receiver.calls) > 1)
    first, second = receiver.calls[:2]
    assert first == second and (first["text"], first["route"]["to"]) == ("Grüße 🙂", "ana")


def test_webhooks_can_share_a_variable_which_is_then_gone(tmp_path, monkeypatch):
    path = tmp_path / "midturn.toml"
    path.write_text(
        "".join(f"[webhooks.{n}]\nurl = 'http://127.0.0.1/'\nsecret_env = 'HOOK'\n" for n in "ab")
    )
    with pytest.raises(ConfigError, match="set the variable HOOK"):
        make_connectors(load_config(path))
    monkeypatch.setenv("HOOK", SECRET)
    assert [each.name for each in make_connectors(load_config(path))] == ["webhook:a", "webhook:b"]
    assert "HOOK" not in os.environ


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("ftp://127.0.0.1/hunter2", SECRET),
        ("http://ana:hunter2@127.0.0.1/", SECRET),
        ("http://127.0.0.1:99999/hunter2", SECRET),
        ("hunter2", SECRET),
        ("http://127.0.0.1/", "whsec_hunter2"),
        ("http://127.0.0.1/", f"{SECRET} whsec_hunter2"),
        ("http://127.0.0.1/", " "),
        ("http://127.0.0.1/", "hunter2 is no base64, however long it gets"),
    ],
)
def test_a_bad_url_or_secret_is_refused_and_not_quoted(url, secret):
    with pytest.raises(ConfigError, match="webhook:shop: ") as raised:
        Webhook("shop", url, secret)
    assert "hunter2" not in str(raised.value)
