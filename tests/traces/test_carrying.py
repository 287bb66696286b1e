"""`traceparent` gets to a message's span through the queue, a restart and another host."""

import sys
from pathlib import Path

import pytest
from opentelemetry import propagate

from harness.gateway import Gateway
from harness.testing import Fail, Gate, Say, ScriptedModel
from tests.cluster.hosts import cluster_on
from tests.gateway import clients
from tests.gateway.clients import TOKEN, Client, at, flags_for, on_loopback, served, site
from tests.gateway.test_serve import gone
from tests.sessions.toy import Toy, until_stopped
from tests.traces.collector import CALLER, HEADERS, TRACE, collecting
from tests.watching import HOLD, codex_children, watching

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """uvicorn runs on asyncio alone."""
    return "asyncio"


async def send(http, message_id, headers=HEADERS):
    body = {"text": message_id, "message_id": message_id, "mode": "followup"}
    answer = await http.post(at("s", "messages"), json=body, headers=headers)
    assert answer.status_code == 202
    return answer.json()


def assert_carried(collector, message_id, arrival):
    (message,) = collector.of_message(message_id)
    (run,) = [span for span in collector.named("invoke_agent") if span.parent == message.id]
    assert (message.trace, message.parent, message.state) == (TRACE, CALLER, "shop=7")
    assert (run.trace, message.links) == (TRACE, [run.id])
    assert message["midturn.message.state"] == "answered"
    assert message.start == pytest.approx(arrival, abs=1e-5)


async def test_it_waits_in_the_queue_and_reaches_no_other_message(collector):
    async with site(HOLD) as w:
        await send(w.http, "before", {})
        await w.hold.reached()
        traced = await send(w.http, "traced")
        await send(w.http, "after", {})
        await send(w.http, "damaged", {"traceparent": f"00-{TRACE}-nonsense"})
        await send(w.http, "unsampled", {"traceparent": f"00-{TRACE}-{CALLER}-00"})
        w.hold.release()
        await w.event("run.ended", 5)
    assert_carried(collector, "traced", traced["at"])
    others = [span for span in collector.named("message") if span.trace != TRACE]
    assert [span["midturn.message.id"] for span in others] == ["before", "after", "damaged"]
    assert len({span.trace for span in others}) == 3
    assert len(collector.spans) == 4 + 4 + 1


async def test_a_retry_is_in_the_trace_of_who_asked_for_it(collector):
    async with site(Fail(400)) as w:
        assert (await w.http.outcome(await send(w.http, "m")))["state"] == "failed"
        again = (await w.http.post(at("s", "messages/m/retry"))).json()
        await w.http.outcome(again)
    (failed,), (retried,) = collector.of_message("m"), collector.of_message(again["id"])
    assert (failed.is_error, failed.trace, retried.parent) == (True, TRACE, "")


async def test_a_middlewares_span_is_the_nearer_parent(collector):
    async def app(scope, receive, send):
        with collector.tracer.start_as_current_span("POST", propagate.extract(HEADERS)):
            await gateway(scope, receive, send)

    async with (
        watching(Toy()) as w,
        Gateway(w.agent, token=TOKEN) as gateway,
        on_loopback(app) as url,
        Client(url) as http,
    ):
        await send(http, "m")
        await w.event("run.ended")
    assert collector.of_message("m")[0].parent == collector.named("POST")[0].id


async def test_a_message_that_waits_through_a_restart_has_one_span(collector, tmp_path):
    async with watching(Toy(wait=until_stopped), state_dir=tmp_path) as w:
        await w.reach(await w.say("wait"), "seen")
        with collector.tracer.start_as_current_span("webhook"):
            kept = await w.say("kept", mode="followup")
    async with watching(Toy(), state_dir=tmp_path) as w:
        await w.reach(kept, "answered")
    (message,) = collector.of_message(kept.id)
    assert message.parent == collector.named("webhook")[0].id


@pytest.mark.slow
async def test_midturn_serve_carries_it_through_a_kill(tmp_path, monkeypatch):
    gate, launcher = Gate(), Path(sys.executable).with_name("opentelemetry-instrument")
    monkeypatch.setattr(clients, "SERVE", [str(launcher), "--", *clients.SERVE])
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
        monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
        async with ScriptedModel(Say("Never finished", gate=gate), default="OK") as model:
            flags = flags_for(model, tmp_path)
            async with served(tmp_path, *flags) as server:
                await send(server.http, "cut", {})
                await gate.reached()
                kept = await send(server.http, "kept")
                orphans = codex_children(server.process.pid)
                server.process.kill()
            await gone(orphans)
            async with served(tmp_path, *flags) as server:
                await server.http.outcome(kept)
    assert_carried(collector, "kept", kept["at"])
    assert len(collector.of_message("cut")) == 1


@pytest.mark.postgres
async def test_it_reaches_the_owning_host_and_then_the_heir(collector, database):
    async with cluster_on(database, HOLD) as cluster:
        owner, other = await cluster.start(), await cluster.start()
        first = await owner.say("start")
        await cluster.hold.reached()
        async with (
            Gateway(other.agent, token=TOKEN) as gateway,
            on_loopback(gateway) as url,
            Client(url) as http,
        ):
            traced = await send(http, "traced")
            assert (await other.agent.status("s")).owner == owner.name
            await owner.close()
            await other.event("run.ended", 2)
    assert_carried(collector, "traced", traced["at"])
    assert (len(collector.of_message(first.id)), len(collector.named("invoke_agent"))) == (1, 2)
