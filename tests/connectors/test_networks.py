"""A proxy on the way to the product, and a Telegram server that keeps its files on disk."""

from contextlib import suppress

import anyio
import pytest
from anyio.abc import SocketAttribute

from harness.connectors.lifecycle import proxy_for
from harness.connectors.platform import Refused, RemoteFile, Unavailable
from harness.connectors.telegram import Telegram
from protocol.tasks import background
from tests.connectors.bot_api import TOKEN, BotApi
from tests.connectors.test_hanging import PLATFORMS

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("https_proxy", "http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize("name", PLATFORMS)
async def test_https_proxy_is_obeyed(name, monkeypatch):
    heard = []

    async def refuse(stream):
        async with stream:
            heard.append(await stream.receive())
            await stream.send(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as proxy,
        background() as tasks,
    ):
        tasks.start_soon(proxy.serve, refuse)
        address = f"127.0.0.1:{proxy.extra(SocketAttribute.local_port)}"
        monkeypatch.setenv("HTTPS_PROXY", f"http://{address}")
        with suppress(Unavailable):
            async with PLATFORMS[name](f"https://{address}").connect():
                pass
    assert heard[0].startswith(f"CONNECT {address} ".encode())


def test_no_proxy_and_plain_http_go_direct(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example.org:3128")
    monkeypatch.setenv("NO_PROXY", "inside.example.org")
    assert proxy_for("https://example.org") == "http://proxy.example.org:3128"
    assert proxy_for("https://matrix.inside.example.org:8448") is None
    assert proxy_for("http://localhost:8008") is None


async def test_a_local_telegram_servers_files_are_read_from_the_bots_folder_alone(tmp_path):
    (tmp_path / TOKEN).mkdir()
    (tmp_path / TOKEN / "file_1").write_bytes(b"log")
    (tmp_path / "other").write_bytes(b"not the bot's")
    async with BotApi() as api, (telegram := Telegram(TOKEN, api=api.url)).connect():

        async def download(path, max_bytes=100):
            return await telegram.download(RemoteFile(f"{tmp_path}/{path}", "name"), max_bytes)

        assert await download(f"{TOKEN}/file_1") == b"log"
        for path in ("other", f"{TOKEN}/../other", f"{TOKEN}/missing"):
            with pytest.raises(Refused) as refusal:
                await download(path)
            assert TOKEN not in str(refusal.value)
        with pytest.raises(Refused, match="more than 2 bytes"):
            await download(f"{TOKEN}/file_1", 2)
