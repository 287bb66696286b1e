"""What the stand-ins for Slack and Telegram share."""

from contextlib import asynccontextmanager

import anyio
from aiohttp import web

from tests.watching import WAIT_S


@asynccontextmanager
async def serving(routes):
    """Gives the server's address."""
    app = web.Application(client_max_size=1 << 26)
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


async def first_given_up(agent, outbox):
    with anyio.fail_after(WAIT_S):
        while not (posts := await agent.outboxes.given_up(outbox)):
            await anyio.sleep(0.01)
    return posts[0]
