"""`midturn serve` as a process of its own."""

import signal
import sys
from pathlib import Path

import anyio
import pytest

from harness import StoreError
from harness.gateway import tokens
from harness.gateway.server import listen
from harness.testing import Gate, Say, ScriptedModel, shell
from tests.gateway.clients import SERVE, TOKEN, Client, at, environment, flags_for, refusal, served
from tests.watching import codex_children, eventually, processes

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def escalated(command):
    return shell(command, sandbox_permissions="require_escalated", justification="To test")


async def approve(http, request):
    path = at("s", f"approvals/{request['request_id']}")
    assert (await http.post(path, json={"decision": "approve"})).status_code == 204


async def gone(pids):
    await eventually(lambda: not set(pids) & set(processes(lambda *_: True)))


async def test_steer_approve_kill_and_read_the_rest(tmp_path):
    gate = Gate()
    script = escalated("touch made"), "The plan", Say("Never finished", gate=gate)
    async with ScriptedModel(*script, default="After the restart") as model:
        flags = flags_for(model, tmp_path)
        async with served(tmp_path, *flags) as server:
            http = server.http
            async with http.follow() as before:
                await http.say("Fix it")
                request = await before.until("approval.requested")
                await http.say("Plan first", message_id="note")
                await before.until("receipt", id="note", state="sent")
                await approve(http, request)
                await before.until("receipt", id="note", state="seen")
            note = await http.outcome({"session": "s", "id": "note"})
            await http.say("Be cut off", message_id="cut")
            await gate.reached()
            await http.say("Survive", message_id="kept", mode="followup")
            orphans = codex_children(server.process.pid)
            server.process.kill()
        await gone(orphans)
        async with served(tmp_path, *flags) as server:
            async with server.http.follow(last_id=before.last_id) as after:
                await after.until("receipt", id="kept", state="answered")
            async with server.http.follow(at("s", "events?after=0")) as whole:
                await whole.until("receipt", id="kept", state="answered")
            assert await server.http.outcome(note) == note
        assert (model.cwd / "made").exists()
    assert (note["state"], note["via"]) == ("answered", "steer")
    assert before.stored() + after.stored() == whole.events
    replies = [event["text"] for event in after.events if event["type"] == "reply"]
    assert (replies[0], replies[-1]) == ("The plan", "After the restart")
    texts = ("Fix it", "Plan first", "Be cut off", "Survive")
    assert [model.prompts[-1].count(text) for text in texts] == [1, 1, 1, 1]


async def test_sigterm_refuses_new_work_and_lets_the_run_finish(tmp_path):
    async with (
        ScriptedModel(escalated("true"), "Finished") as model,
        served(tmp_path, *flags_for(model, tmp_path, drain_s=120)) as server,
        server.http.follow() as stream,
    ):
        http, children = server.http, codex_children(server.process.pid)
        await http.say("Work", message_id="work")
        request = await stream.until("approval.requested")
        server.process.terminate()
        await server.printed("(Draining)")
        assert refusal(await http.get("/readyz")) == (503, "shutdown")
        assert (await http.get("/healthz")).status_code == 200
        assert refusal(await http.post(at("s", "messages"), json={"text": "x"})) == (
            503,
            "shutdown",
        )
        await approve(http, request)
        await stream.until("receipt", id="work", state="answered", reply="Finished")
        await stream.to_the_end()
        assert await server.exit_status() == 0
        assert server.output.splitlines()[-1].startswith("Draining")
        await gone(children)


async def test_a_run_that_outlasts_the_drain_is_stopped_and_its_clients_are_told(tmp_path):
    async def wait_for_the_outcome():
        body = {"text": "Later", "mode": "followup", "message_id": "kept"}
        answers.append(await server.http.post(at("s", "messages?wait_s=3600"), json=body))

    answers = []
    async with (
        ScriptedModel(gate := Gate()) as model,
        served(tmp_path, *flags_for(model, tmp_path)) as server,
        server.http.follow() as stream,
        anyio.create_task_group() as tasks,
    ):
        await server.http.say("Work")
        await gate.reached()
        tasks.start_soon(wait_for_the_outcome)
        await stream.until("receipt", id="kept")
        server.process.terminate()
        await stream.until("run.ended", status="interrupted")
        await stream.to_the_end()
        assert await server.exit_status() == 0
    assert (answers[0].status_code, answers[0].json()["state"]) == (202, "queued")


async def test_a_second_signal_ends_the_drain_and_what_waits_is_kept(tmp_path):
    async with ScriptedModel(gate := Gate()) as model:
        flags = flags_for(model, tmp_path, drain_s=3600)
        async with served(tmp_path, *flags) as server, server.http.follow():
            await server.http.say("Work")
            await gate.reached()
            kept = await server.http.say("Later", mode="followup")
            server.process.send_signal(signal.SIGINT)
            await server.printed("(Draining)")
            server.process.send_signal(signal.SIGINT)
            assert await server.exit_status() == 0
            assert server.output.splitlines()[-1].startswith("Draining")
        async with served(tmp_path, *flags) as server:
            assert (await server.http.outcome(kept))["state"] == "answered"


def files_with(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


async def test_the_given_token_is_nowhere_for_the_agent_to_find(tmp_path):
    async with ScriptedModel(shell("env")) as model:
        async with served(tmp_path, *flags_for(model, tmp_path)) as server:
            await server.http.say("Look around", wait_s=60)
            await server.http.get(f"/v1/sessions?token={TOKEN}")
            for pid in (server.process.pid, *codex_children(server.process.pid)):
                variables = Path(f"/proc/{pid}/environ").read_text()
                assert "PATH=" in variables and TOKEN not in variables
        (output,) = model.prompts[1].tool_results
        assert "PATH=" in output and TOKEN not in output + server.output
        assert not files_with(TOKEN, tmp_path, model.home)


async def test_a_generated_token_is_shown_once_and_only_its_hash_is_kept(tmp_path):
    async def admits(server, token):
        async with Client(server.url, token) as http:
            return (await http.get("/v1/sessions")).status_code == 200

    flags = "--scripted", "--runtime", "loop"
    async with served(tmp_path, *flags, token=None) as server:
        token = await server.printed(r"Token: +(mt_\S+)")
        assert server.url.startswith("http://127.0.0.1:")
        async with Client(server.url, token) as http:
            receipt = await http.say("Please answer now", wait_s=60)
        assert "Please answer now" in receipt["reply"]
    async with served(tmp_path, *flags, token=None) as server, Client(server.url, token) as http:
        assert await http.outcome(receipt) == receipt
        assert not await admits(server, None)
    assert "mt_" not in server.output and not files_with(token, tmp_path)
    async with served(tmp_path, *flags, "--new-token", token=None) as server:
        assert await admits(server, await server.printed(r"Token: +(mt_\S+)"))
        assert not await admits(server, token)


async def test_each_folder_of_work_has_a_state_directory_of_its_own(tmp_path):
    async with ScriptedModel() as model:
        flags = flags_for(model, tmp_path)
        async with served(tmp_path, *flags) as one, served(tmp_path, *flags, "--cwd", ".") as two:
            await one.http.say("Hi", wait_s=60)
            assert (await two.http.get("/v1/sessions")).json()["sessions"] == []


async def test_a_start_that_fails_says_why_in_one_line(tmp_path):
    hidden = "import sys; sys.modules['uvicorn'] = None; from harness.cli import main; main()"
    with listen("127.0.0.1", 0) as taken:
        for command, token, status, cause in (
            ([*SERVE, "--port", str(taken.getsockname()[1])], None, 1, "another --host or --port"),
            (SERVE, "", 2, "MIDTURN_TOKEN must be"),
            ([*SERVE, "--new-token"], TOKEN, 2, "no effect"),
            ([sys.executable, "-c", hidden, "serve"], None, 1, "`serve` extra"),
        ):
            env = environment(tmp_path, token)
            done = await anyio.run_process([*command, "--scripted"], env=env, check=False)
            (line,) = done.stderr.decode().splitlines()
            assert done.returncode == status and cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content, cause", [("", "--new-token"), ('{"version": 2}', "newer format version 2")]
)
def test_a_token_file_that_cannot_be_used_is_an_error(tmp_path, content, cause):
    (tmp_path / tokens.FILE_NAME).write_text(content)
    with pytest.raises(StoreError, match=cause):
        tokens.load_own(tmp_path)
