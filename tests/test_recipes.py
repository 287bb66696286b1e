"""docs/recipes.md, run as it is printed, on the real Codex and a stand-in for the chat product."""

import os
import re
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import anyio
import httpx
import pytest

from harness import load_config
from harness.connectors import ChatConnector
from harness.gateway import Gateway
from harness.testing import ScriptedModel
from tests.connectors.paper import Paper
from tests.gateway.clients import TOKEN, environment, on_loopback
from tests.test_docs import CODE_BLOCK, ROOT
from tests.watching import WAIT_S, codex_on

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ROOM, ANA = "!team:example.org", "@ana:example.org"
CONFIG, NIGHTLY, CRONTAB, ALERTS, *_ = (
    code for _, code in CODE_BLOCK.findall((ROOT / "docs/recipes.md").read_text())
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def team(home):
    folder = home / "midturn"
    (folder / "my-repo").mkdir(parents=True)
    (folder / "midturn.toml").write_text(CONFIG)
    config, paper = load_config(folder / "midturn.toml"), Paper()
    bot = ChatConnector(paper, name="matrix", users=config.connectors.matrix.users)
    async with (
        ScriptedModel("It is the cache.", "Since Monday.") as model,
        config.make_harness(codex_on(model)) as agent,
        bot.open(agent),
        Gateway(agent, token=TOKEN, token_dir=folder / "state/tokens") as gateway,
        on_loopback(gateway) as url,
    ):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = environment(home) | {"HOME": str(home), "PATH": path, "MIDTURN_SERVER": url}
        env |= {"PORT": "0", "no_proxy": "*"}
        shell = {"cwd": folder, "env": env}
        yield SimpleNamespace(agent=agent, paper=paper, model=model, shell=shell)


async def reply_to_the_one_answer(site, task):
    paper = site.paper
    await paper.until(lambda: paper.sent)
    with anyio.fail_after(WAIT_S):
        # The bot knows the post as its own once it has stored the id that the product gave it.
        while any(backlog.waiting for backlog in await site.agent.outboxes.backlogs()):
            await anyio.sleep(0.01)
    await paper.write("Since when?", sender=ANA, room=ROOM, thread=paper.sent[0].id)
    await paper.until(lambda: len(paper.sent) == 2)
    assert paper.texts(ROOM) == ["It is the cache.", "Since Monday."]
    _, second = site.model.prompts
    assert [second.count(text) for text in (task, "Since when?")] == [1, 1]


async def test_a_nightly_job_runs_once_and_takes_a_reply(tmp_path):
    async with team(tmp_path) as site:
        await anyio.run_process(NIGHTLY, **site.shell)
        for _ in range(2):
            await anyio.run_process(CRONTAB.split(maxsplit=5)[5], env=site.shell["env"])
        await reply_to_the_one_answer(site, "Summarize the commits")


async def test_an_alert_is_looked_into_once_and_takes_a_reply(tmp_path):
    firing = {
        "status": "firing",
        "labels": {"alertname": "SlowCheckout"},
        "startsAt": "2026-03-02T10:00:00.123Z",
        "fingerprint": "c4ca4238a0b92382",
    }
    body = {"version": "4", "alerts": [firing, firing | {"status": "resolved", "fingerprint": "b"}]}
    async with (
        team(tmp_path) as site,
        await anyio.open_process(ALERTS, start_new_session=True, **site.shell) as receiver,
        httpx.AsyncClient(trust_env=False, timeout=WAIT_S) as http,
    ):
        try:
            said = b""
            with anyio.fail_after(WAIT_S):
                while not (port := re.search(r"port (\d+)\n", said.decode())):
                    said += await receiver.stdout.receive()
            for _ in range(2):
                answer = await http.post(f"http://127.0.0.1:{port[1]}", json=body)
                assert answer.status_code == 204
            await reply_to_the_one_answer(site, "SlowCheckout")
        finally:
            os.killpg(receiver.pid, signal.SIGTERM)
