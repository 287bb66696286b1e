from functools import partial

import anyio
import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from harness import Harness
from harness.gateway import Gateway
from harness.gateway.server import address_of, listen
from harness.testing import ScriptedModel, shell
from tests.gateway.clients import TOKEN, Client, at, on_loopback, refusal, site
from tests.watching import codex_on, loop_on, scripted_harness

pytestmark = pytest.mark.anyio


async def test_it_works_under_a_prefix_in_another_app():
    key = "telegram:-100123/topic 7"
    async with scripted_harness(loop_on, "Mounted") as r:
        gateway = Gateway(r.agent, token=TOKEN)
        host = Starlette(routes=[Mount("/my tools/agent", gateway)])
        async with on_loopback(host) as url, Client(f"{url}/my tools/agent") as http:
            closed = await http.get("/v1/sessions")
            assert refusal(closed) == (503, "shutdown")
            assert "async with agent, gateway" in closed.text
            async with gateway, http.follow(at(key, "events")) as stream:
                await http.say("Hi", key)
                assert (await stream.until("reply"))["text"] == "Mounted"
                servers = (await http.get("/openapi.json")).json()["servers"]
                assert servers == [{"url": "/my tools/agent"}]
                assert (await http.get("/")).text.startswith("<!doctype html>")


async def test_on_its_own_it_opens_and_closes_the_harness_with_the_lifespan():
    async with ScriptedModel("Alone") as model:
        agent = Harness(loop_on(model))
        config = uvicorn.Config(Gateway(agent, token=TOKEN), ws="none", log_config=None)
        server = uvicorn.Server(config)
        with listen("127.0.0.1", 0) as listener:
            async with anyio.create_task_group() as tasks, Client(address_of(listener)) as http:
                tasks.start_soon(server.serve, [listener])
                assert (await http.say("Hi", wait_s=60))["reply"] == "Alone"
                server.should_exit = True
        assert not agent.load().accepting


async def test_a_hosts_token_reaches_no_cassette(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDTURN_TOKEN", TOKEN)
    cassette = tmp_path / "cassette.jsonl"
    look = shell('echo "token:${MIDTURN_TOKEN:-unset}"')
    async with site(look, runtime=partial(codex_on, record=cassette)) as s:
        await s.http.say("Look around", wait_s=60)
    assert "token:unset" in cassette.read_text() and TOKEN not in cassette.read_text()


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_it_runs_on_trio(anyio_backend):
    async with scripted_harness(loop_on, "On trio") as r, Gateway(r.agent, token=TOKEN) as gateway:
        transport, headers = httpx.ASGITransport(gateway), {"authorization": f"Bearer {TOKEN}"}
        async with httpx.AsyncClient(transport=transport, headers=headers) as http:
            url = "http://gateway" + at("s", "messages?wait_s=60")
            assert (await http.post(url, json={"text": "Hi"})).json()["reply"] == "On trio"


async def test_a_server_that_an_error_has_ended_leaves_nothing_in_the_way_of_the_next():
    with pytest.raises(LookupError):
        async with on_loopback(Starlette()) as url, Client(url) as http:
            await http.get("/")
            raise LookupError
    async with on_loopback(Starlette()) as url, Client(url) as http:
        assert (await http.get("/")).status_code == 404
