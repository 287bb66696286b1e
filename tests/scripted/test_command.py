"""`midturn scripted` as a process, with clients that know nothing of Midturn."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx
import pytest
from openai_codex import Codex, CodexConfig

from harness import AcpRuntime, Harness
from protocol import find_codex
from protocol.cassettes.format import load
from protocol.processes import marked
from tests.agents import Agents
from tests.cli.terminals import MIDTURN, midturn
from tests.watching import eventually

# The SDK leaves the pipes of its child to the garbage collector.
pytestmark = [pytest.mark.filterwarnings("ignore::ResourceWarning"), pytest.mark.slow]

HELLO = {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "t", "version": "1"}}}
HELLO_LINE = json.dumps(HELLO).encode() + b"\n"
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.fixture
def scripted(tmp_path):
    """Writes a script, and returns the command for it."""

    def scripted(*responses, **keys):
        path = tmp_path / "script.json"
        path.write_text(json.dumps({"version": 1, "responses": responses, **keys}, indent=1))
        return [*MIDTURN, "scripted", str(path), "--codex", str(find_codex())]

    return scripted


@contextmanager
def serving(command):
    with subprocess.Popen([*command, "--serve"], **PIPES) as process:
        yield process, json.loads(process.stdout.readline())


def control(info):
    return httpx.Client(base_url=info["url"], timeout=90)


def wait_until(condition):
    anyio.run(eventually, condition)


def left_over(info):
    return [process.arguments for process in marked([f"CODEX_HOME={info['home']}"])]


def test_the_official_sdk_steers_at_a_gate_and_the_test_reads_the_prompts(scripted, tmp_path):
    command = scripted([{"gate": "still thinking"}, "Cut off."], "Done.")
    with serving([*command, "--record", tmp_path / "c.jsonl"]) as (process, info):
        with Codex(CodexConfig(codex_bin=info["codex"])) as codex, control(info) as http:
            turn = codex.thread_start(cwd=info["cwd"]).turn("Tidy up")
            assert http.get("/gates/still thinking").status_code == 200
            turn.steer("Keep the logs")
            assert http.post("/gates/still thinking").status_code == 200
            assert http.get("/prompts/1").json()["user_texts"] == ["Tidy up", "Keep the logs"]
            assert turn.run().final_response == "Done."
        with control(info) as http:
            assert [len(prompt["user_texts"]) for prompt in http.get("/prompts").json()] == [1, 2]
        assert (process.communicate(), process.returncode) == ((b"", b""), 0)
    assert not Path(info["home"]).exists() and not Path(info["codex"]).exists()
    assert load(tmp_path / "c.jsonl").entries


def test_in_place_of_codex_it_makes_a_fault_and_names_the_one_that_never_struck(scripted, tmp_path):
    faults = [
        {"fault": "unseen_steer", "release": "end"},
        {"fault": "crash", "after": "turn/stear"},
    ]
    command = scripted(["Done.", {"gate": "end"}], faults=faults)
    command += ["--info", str(tmp_path / "info.json"), "--", "app-server", "--listen", "stdio://"]
    logged = ("sh", "-c", f"exec {shlex.join(command)} 2>{shlex.quote(str(tmp_path / 'log'))}")
    with Codex(CodexConfig(launch_args_override=logged)) as codex:
        info = json.loads((tmp_path / "info.json").read_text())
        turn = codex.thread_start(cwd=info["cwd"]).turn("Tidy up")
        with control(info) as http:
            http.get("/gates/end")
            turn.steer("Keep the logs")
            assert http.get("/faults/0").status_code == 200
            turn.run()
            assert [prompt["user_texts"] for prompt in http.get("/prompts").json()] == [["Tidy up"]]
    wait_until(lambda: "never struck" in (tmp_path / "log").read_text())
    assert (tmp_path / "log").read_text().endswith("json, line 16: this fault never struck\n")
    assert left_over(info) == []


def test_control_calls_that_are_wrong_are_named_and_a_crash_can_be_asked_for(scripted):
    with serving(scripted({"gate": "a"})) as (_, info), control(info) as http:
        assert httpx.URL(info["url"]).host == "127.0.0.1"
        for path, problem in {
            "/gates/b": "no gate 'b'; it has ['a']",
            "/faults/0": "no fault '0'",
            "/prompts/-1": "no such call",
            "/crash": "no such call",
            info["url"].rpartition("/")[0] + "/prompts": "use the whole url",
        }.items():
            answer = http.get(path)
            assert (answer.status_code, problem in answer.json()["error"]) == (404, True)
        with subprocess.Popen([info["codex"], "app-server"], bufsize=0, **PIPES) as codex:
            codex.stdin.write(HELLO_LINE)
            codex.stdout.readline()
            http.post("/crash")
            assert codex.wait() == -signal.SIGKILL


def test_stdout_has_only_frames_and_the_users_codex_home_and_keys_are_not_used(scripted, tmp_path):
    own = tmp_path / "user/.codex"
    own.mkdir(parents=True)
    (own / "auth.json").write_text('{"OPENAI_API_KEY": "sk-own"}')
    (own / "config.toml").write_text("this is no TOML")
    env = os.environ | {"HOME": str(own.parent), "CODEX_HOME": str(own)}
    env |= {"OPENAI_API_KEY": "sk-own", "CODEX_API_KEY": "sk-own"}
    run = {"command": ["env"], "sandboxPolicy": {"type": "dangerFullAccess"}}
    lines = HELLO_LINE + json.dumps({"id": 2, "method": "command/exec", "params": run}).encode()
    with subprocess.Popen([*scripted(), "--log-level", "debug"], env=env, **PIPES) as process:
        process.stdin.write(lines + b"\n")
        process.stdin.flush()
        reply = next(frame for frame in map(json.loads, process.stdout) if frame.get("id") == 2)
        rest, _ = process.communicate()
    variables = reply["result"]["stdout"]
    assert "CODEX_HOME=" in variables
    assert "sk-own" not in variables and str(own.parent) not in variables
    assert all("method" in json.loads(line) for line in rest.splitlines())
    assert sorted(path.name for path in own.parent.rglob("*")) == [
        ".codex",
        "auth.json",
        "config.toml",
    ]
    assert process.returncode == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_no_codex_is_left_when_the_client_ends_it_by_a_signal(scripted, tmp_path, number, status):
    command = [*scripted(), "--info", tmp_path / "info.json"]
    with subprocess.Popen(command, bufsize=0, **PIPES) as process:
        process.stdin.write(HELLO_LINE)
        process.stdout.readline()
        info = json.loads((tmp_path / "info.json").read_text())
        assert left_over(info)
        process.send_signal(number)
        assert process.wait() == status
        wait_until(lambda: not left_over(info))
    if number == signal.SIGKILL:
        for path in info["home"], info["codex"]:
            shutil.rmtree(Path(path).parent)


def test_it_stops_serving_when_the_test_that_started_it_has_gone(scripted):
    test = "import subprocess as s, sys; p = s.Popen(sys.argv[1:], stdin=s.DEVNULL, stdout=s.PIPE)"
    test += "; print(p.stdout.readline().decode())"
    info = json.loads(subprocess.check_output([sys.executable, "-c", test, *scripted(), "--serve"]))
    wait_until(lambda: not Path(info["home"]).exists())


def test_other_arguments_reach_the_real_codex(scripted):
    command = scripted()[len(MIDTURN) :]
    assert midturn(*command, "--", "--version")[1].startswith("codex-cli ")
    status, output, errors = midturn(*command, "--", "app-server", "--listen=unix://")
    assert (status, output, "drop --listen" in errors) == (1, "", True)


def test_a_mistake_is_one_line_on_stderr(scripted, tmp_path):
    status, output, errors = midturn(*scripted({"sya": "x"})[len(MIDTURN) :])
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert "script.json, line 4: responses[0]: unknown step 'sya'" in errors


@pytest.mark.agents
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_codex_acp_takes_it_as_its_codex(scripted):
    with serving(scripted("Done.", asides=["generate a very short title"])) as (_, info):
        env = {"CODEX_PATH": info["codex"], "NO_BROWSER": "1"}
        runtime = AcpRuntime([Agents().program("codex-acp")], cwd=info["cwd"], env=env)
        async with Harness(runtime) as agent:
            assert (await (await agent.submit("chat", "Tidy up")).wait()).reply.endswith("Done.")
        with control(info) as http:
            [prompt] = http.get("/prompts").json()
    assert "Tidy up" in "".join(prompt["user_texts"])
