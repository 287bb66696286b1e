"""The SDKs' connection pools must not let rooms that hang hold up the others."""

import anyio
import pytest
from aiohttp import web

from harness.connectors.matrix import Matrix
from harness.connectors.platform import Outgoing, Place
from harness.connectors.slack import Slack
from harness.connectors.slack.bot import MANIFEST
from harness.connectors.telegram import Telegram
from protocol.tasks import background
from tests.connectors.bot_api import TOKEN
from tests.connectors.loopback import serving
from tests.watching import eventually

pytestmark = pytest.mark.anyio

ROOMS = 120
"""More than aiohttp's default of 100 connections."""
PLATFORMS = {
    "matrix": lambda url: Matrix(url, "token"),
    "slack": lambda url: Slack("xoxb-1", "xapp-1", api=f"{url}/"),
    "telegram": lambda url: Telegram(TOKEN, api=url),
}
# It serves as the answer to every call by which any of the three connects.
WELCOME = {
    "ok": True,
    "user_id": "@bot:example.com",
    "url": "ws://127.0.0.1/",
    "next_batch": "1",
    "result": {"id": 42, "is_bot": True, "first_name": "Bot", "username": "bot", "url": ""},
}
SCOPES = {"X-OAuth-Scopes": ",".join(MANIFEST["oauth_config"]["scopes"]["bot"])}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("name", PLATFORMS)
async def test_every_send_reaches_the_server_while_the_earlier_ones_hang(name):
    connected, hanging = anyio.Event(), []

    async def answer(request):
        if connected.is_set():
            hanging.append(request.path)
            await anyio.sleep_forever()
        return web.json_response(WELCOME, headers=SCOPES)

    async with serving([web.route("*", "/{path:.*}", answer)]) as url:
        platform = PLATFORMS[name](url)
        async with platform.connect(), background() as tasks:
            connected.set()
            for room in range(1, ROOMS + 1):
                tasks.start_soon(platform.send, Place(str(room)), Outgoing(f"{room:x}", "Hi", "Hi"))
            await eventually(lambda: len(hanging) == ROOMS)
