"""A post that keeps bringing down its host or its connector is set aside, and no other is."""

import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness import Harness, QueueSettings
from harness.connectors import webhook
from tests.connectors.test_webhook import SECRET
from tests.sessions.toy import Toy
from tests.watching import virtual_time

pytestmark = pytest.mark.slow

HOST = """
import os, signal, sys, anyio, httpx
from harness import Harness, QueueSettings
from harness.connectors import webhook
from harness import quarantine
from tests.sessions.toy import Toy

async def send(request, tls):
    if b'"session":"poison"' in request.content:
        await anyio.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    await anyio.sleep(0.3)
    return httpx.Response(204)

async def main(state_dir, secret, *sessions):
    async with Harness(Toy(), state_dir=state_dir, queue=QueueSettings(debounce_ms=0)) as agent:
        async with agent.outbox("webhook:shop"):
            for session in sessions:
                await (await agent.submit(session, "hello", message_id="m")).wait()
        async with webhook.Webhook("shop", "http://127.0.0.1", secret).open(agent):
            while (await agent.outboxes.backlogs())[0].waiting:
                await anyio.sleep(0.05)

webhook._send, quarantine.HOST_START_UP_S = send, 0
anyio.run(main, *sys.argv[1:])
"""
SESSIONS = ["before", "poison", "after"]


async def fates(agent):
    posts = [post for session in SESSIONS for post in await agent.posts(session, "m")]
    return [(post.state, post.reason) for post in posts]


def test_a_post_that_kills_its_host_is_set_aside_after_it_was_tried_alone(tmp_path):
    def start_host(*sessions):
        command = [sys.executable, "-c", HOST, tmp_path, SECRET, *sessions]
        return subprocess.run(command, cwd=Path(__file__).parents[2], timeout=60).returncode

    async def read_back():
        async with Harness(Toy(), state_dir=tmp_path) as agent:
            return await fates(agent)

    codes = [start_host(*SESSIONS), start_host(), start_host(), start_host()]
    assert codes == [-signal.SIGKILL] * 3 + [0]
    why = "set aside: a host died or stalled twice while sending it again"
    assert anyio.run(read_back) == [("posted", None), ("given_up", why), ("posted", None)]


@pytest.mark.parametrize("error", [MemoryError, RecursionError])
@virtual_time
async def test_a_post_whose_sending_raises_cuts_no_other_short(monkeypatch, error):
    sent = []

    async def send(request, tls):
        if b'"session":"poison"' in request.content:
            await anyio.sleep(1)
            raise error
        sent.append(request)
        await anyio.sleep(10)
        return webhook.httpx.Response(204)

    monkeypatch.setattr(webhook, "_send", send)
    async with (
        Harness(Toy(), queue=QueueSettings(debounce_ms=0)) as agent,
        webhook.Webhook("shop", "http://127.0.0.1", SECRET).open(agent),
    ):
        for session in SESSIONS:
            await agent.submit(session, "hello", message_id="m")
        await anyio.sleep(600)
        why = f"set aside: sending it raised {error.__name__}"
        assert await fates(agent) == [("posted", None), ("given_up", why), ("posted", None)]
    assert len(sent) == 2
