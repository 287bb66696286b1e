"""The proxy variables, with a model and a SOCKS proxy on loopback."""

import os
import traceback
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio
import pytest
from anyio.abc import SocketAttribute

from harness import ConfigError, ResponsesModel
from harness.testing import ScriptedModel
from tests.runtimes.loop.wire import HELLO, URL, Heard

pytestmark = pytest.mark.anyio

HUNG_UP = (anyio.BrokenResourceError, anyio.ClosedResourceError)


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [*os.environ]:
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


async def copy(source, sink):
    with suppress(*HUNG_UP):
        async for data in source:
            await sink.send(data)


@asynccontextmanager
async def socks_proxy(model_port):
    """Yields its URL and the ports that it was asked for. It connects to the model alone."""
    asked_for = []

    async def serve(client):
        async with client, await anyio.connect_tcp("127.0.0.1", model_port) as model:
            await client.receive()
            await client.send(b"\5\0")  # No login is needed.
            asked_for.append(int.from_bytes((await client.receive())[-2:]))
            await client.send(b"\5\0\0\1" + bytes(6))  # Connected.
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(copy, client, model)
                tasks.start_soon(copy, model, client)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve)
        yield f"socks5://127.0.0.1:{listener.extra(SocketAttribute.local_port)}", asked_for
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize(("no_proxy", "proxied"), [("127.0.0.1", False), ("", True)])
async def test_a_socks_proxy_is_used_unless_no_proxy_names_the_model(
    monkeypatch, no_proxy, proxied
):
    async with ScriptedModel("hi") as server:
        port = urlsplit(server.base_url).port
        async with socks_proxy(port) as (url, asked_for):
            monkeypatch.setenv("ALL_PROXY", url)
            monkeypatch.setenv("NO_PROXY", no_proxy)
            message = await ResponsesModel("m", base_url=server.base_url).respond(HELLO, Heard())
    assert (message.text, asked_for) == ("hi", [port] * proxied)


@pytest.mark.parametrize("url", ["socks4://me:hush@proxy.test", "http://me:hush/@proxy.test"])
async def test_an_unusable_proxy_is_named_without_its_password(monkeypatch, url):
    monkeypatch.setenv("ALL_PROXY", url)
    with pytest.raises(ConfigError, match="ALL_PROXY each take an http") as caught:
        async with ResponsesModel("m", base_url=URL):
            pass
    assert "hush" not in "".join(traceback.format_exception(caught.value))
