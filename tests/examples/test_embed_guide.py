"""The first programs of docs/embed.md, as they stand there."""

import json
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from harness import HarnessClosed
from harness.testing import Call, Gate, Say, shell
from tests.gateway.clients import on_loopback
from tests.protocol.cassettes.test_plugin import run_pytest
from tests.test_docs import EMBED_GUIDE
from tests.watching import WAIT_S, loop_on

pytestmark = pytest.mark.slow

SHORTEST, FASTAPI, FLASK, FLASK_TEST, FASTAPI_TEST, GUNICORN = EMBED_GUIDE

SDK = """\
from openai_codex import Codex

with Codex() as codex:
    for event in codex.thread_start().turn("Explain this folder").stream():
        if event.method == "item/agentMessage/delta":
            print(event.payload.delta, end="", flush=True)
"""


def names_of(code, folder):
    (folder / "app.py").write_text(code)
    return SimpleNamespace(**runpy.run_path(folder / "app.py"))


@pytest.mark.parametrize("code", [SHORTEST, SDK], ids=["ours", "sdk"])
def test_the_shortest_program_streams_and_is_no_longer_than_the_sdks(code, scripted_codex):
    assert len(SHORTEST.splitlines()) <= len(SDK.splitlines())
    gate = Gate()
    with scripted_codex(Say("It is empty.", gate=gate)) as codex:
        options = {"env": os.environ | {"CODEX_HOME": str(codex.model.home)}, "cwd": codex.cwd}
        with subprocess.Popen(
            [sys.executable, "-c", code], stdout=subprocess.PIPE, **options
        ) as run:
            first = run.stdout.read(3)
            gate.release()
            assert (first, run.stdout.read(), run.wait()) == (b"It ", b"is empty.", 0)


@pytest.mark.parametrize("name", ["harness", "protocol"])
def test_a_users_module_of_the_same_name_fails_the_import(name, tmp_path):
    (tmp_path / f"{name}.py").touch()
    done = subprocess.run([sys.executable, "-c", SHORTEST], cwd=tmp_path, capture_output=True)
    assert f"'{name}".encode() in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("app", "test"), [(FLASK, FLASK_TEST), (FASTAPI, FASTAPI_TEST)], ids=["flask", "fastapi"]
)
def test_an_apps_test_records_replays_and_shows_a_miss(app, test, tmp_path):
    (tmp_path / "app.py").write_text(app)
    (tmp_path / "test_app.py").write_text(test)
    assert "1 passed" in run_pytest(tmp_path, "--midturn-record=once").stdout
    (cassette,) = tmp_path.glob("cassettes/test_app/*.jsonl")
    assert "requestApproval" in cassette.read_text() and "customer" in cassette.read_text()
    assert "1 passed" in run_pytest(tmp_path).stdout
    (tmp_path / "app.py").write_text(app.replace('"id": 7', '"id": 1234'))
    missed = run_pytest(tmp_path)
    assert missed.returncode == 1 and "To record again" in missed.stdout, missed.stdout


def test_gunicorns_hooks_open_and_close_the_harness(tmp_path, scripted_codex):
    hooks = names_of(GUNICORN, tmp_path)
    with scripted_codex("Hello.") as codex:
        worker = SimpleNamespace(wsgi=names_of(FLASK, tmp_path).create_app(loop_on(codex.model)))
        hooks.post_worker_init(worker)
        try:
            answer = worker.wsgi.test_client().post("/chats/1", json={"text": "Hi"}).text
            assert worker.wsgi.test_client().post("/chats/1/approve/gone").status_code == 404
        finally:
            hooks.worker_exit(None, worker)
    assert json.loads(answer.splitlines()[-1])["reply"] == "Hello."
    with pytest.raises(HarnessClosed):
        worker.wsgi.agent.status("1")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_fastapi_app_streams_with_a_tool_and_an_approval(tmp_path, scripted_codex):
    async with scripted_codex(Call("my_orders"), shell("touch refund"), "Refunded.") as codex:
        runtime = codex.runtime(sandbox="workspace-write", approval_policy="untrusted")
        app = names_of(FASTAPI, tmp_path).create_app(runtime)
        async with (
            app.router.lifespan_context(app),
            on_loopback(app) as url,
            httpx.AsyncClient(base_url=url, timeout=WAIT_S, trust_env=False) as client,
            client.stream("POST", "/chats/42", json={"text": "Refund my order"}) as answer,
        ):
            async for line in answer.aiter_lines():
                event = json.loads(line)
                if event["type"] == "approval.requested":
                    path = f"/chats/42/approve/{event['request_id']}"
                    clicks = [(await client.post(path)).status_code for _ in range(2)]
        assert (codex.cwd / "refund").exists()
    assert (event["reply"], clicks) == ("Refunded.", [204, 404])
    assert json.loads(codex.model.prompts[1].tool_results[0]) == [{"id": 7, "customer": "ana"}]
