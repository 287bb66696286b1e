"""`midturn serve`, `token` and `doctor` as processes on one database."""

import sys
from pathlib import Path

import anyio
import httpx
import pytest

from harness.testing import ScriptedModel, shell
from tests.gateway.clients import Client, at, environment, flags_for, refusal, served
from tests.postgres import PASSWORD, run
from tests.watching import WAIT_S, codex_children, watchdogs

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
SCRIPTED = "--scripted", "--runtime", "loop"


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def midturn(folder, *words, **variables):
    command = [sys.executable, "-m", "harness.cli", *words]
    done = await anyio.run_process(command, env=environment(folder) | variables, check=False)
    return done.returncode, (done.stdout or done.stderr).decode()


async def test_tokens_hold_on_every_host_until_they_are_revoked(tmp_path, database):
    flags = "--store", database, *SCRIPTED
    async with (
        served(tmp_path, *flags, token=None) as first,
        served(tmp_path, *flags, token=None) as second,
    ):
        own = await first.printed(r"Token: +(mt_\S+)")
        assert "as before" in second.output and "in PostgreSQL" in second.output
        async with Client(second.url, own) as http:
            assert (await http.say("/status", wait_s=WAIT_S))["state"] == "handled"

        async def token(*words):
            return await midturn(tmp_path, "token", *words, MIDTURN_STORE=database)

        _, reader = await token("create", "reader", "--read-only")
        assert (await token("create", "reader"))[0] == 2
        assert "read-only" in (await token("list"))[1]
        async with Client(second.url, reader.strip()) as http:
            assert refusal(await http.post(at("s", "stop")))[0] == 403
            async with http.stream("GET", at("s", "events")) as events:
                assert (events.status_code, (await token("revoke", "reader"))[0]) == (200, 0)
                await events.aread()
            assert refusal(await http.get(at("s", "status")))[0] == 401

        async with (
            Client(second.url, own) as old,
            old.stream("GET", at("s", "events")) as events,
            served(tmp_path, *flags, "--new-token", token=None) as third,
            Client(second.url, await third.printed(r"Token: +(mt_\S+)")) as new,
        ):
            with anyio.fail_after(WAIT_S):
                await events.aread()
            assert (events.status_code, (await old.get(at("s", "status"))).status_code) == (
                200,
                401,
            )
            assert (await new.get(at("s", "status"))).status_code == 200
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("variable", ["MIDTURN_STORE", "PGPASSWORD"])
async def test_the_agent_cannot_find_the_password(tmp_path, database, variable):
    variables = {"MIDTURN_STORE": database, "MIDTURN_LOG_LEVEL": "debug"}
    if variable == "PGPASSWORD":
        variables |= {"MIDTURN_STORE": database.replace(f":{PASSWORD}", ""), variable: PASSWORD}
    async with (
        ScriptedModel(shell("env")) as model,
        served(tmp_path, *flags_for(model, tmp_path), variables=variables) as server,
    ):
        assert (await server.http.say("Look", wait_s=WAIT_S))["state"] == "answered"
        pids = (
            server.process.pid,
            *watchdogs(server.process.pid),
            *codex_children(server.process.pid),
        )
        seen = [Path(f"/proc/{pid}/environ").read_text() for pid in pids]
    [listed] = model.prompts[-1].tool_results
    assert "PATH=" in listed and PASSWORD not in "".join([listed, *seen, server.output])
    assert run(database, "SELECT count(*) FROM midturn.messages") == [(1,)]


async def test_a_scripted_trial_does_not_join_the_store_of_a_variable(tmp_path, database):
    async with served(tmp_path, *SCRIPTED, variables={"MIDTURN_STORE": database}):
        assert run(database, "SELECT FROM pg_namespace WHERE nspname = 'midturn'") == []


async def test_a_host_is_alive_but_not_ready_while_the_database_is_away(
    tmp_path, database, postgres_server
):
    (tmp_path / "midturn.toml").write_text("[limits]\nlease_s = 4\n")
    flags = "--config", "midturn.toml", "--store", database, *SCRIPTED
    async with served(tmp_path, *flags) as server:
        http = server.http

        async def readiness_becomes(status):
            with anyio.fail_after(WAIT_S):
                while (await http.get("/readyz")).status_code != status:
                    await anyio.sleep(0.05)

        postgres_server.stop()
        await readiness_becomes(httpx.codes.SERVICE_UNAVAILABLE)
        assert "lost the database" in (await http.get("/readyz")).text
        answer = await http.post(at("s", "messages"), json={"text": "hello"})
        assert (refusal(answer)[0], (await http.get("/healthz")).status_code) == (503, 200)
        postgres_server.start()
        await readiness_becomes(httpx.codes.OK)
        assert (await http.say("/status", wait_s=WAIT_S))["state"] == "handled"


async def test_doctor_checks_the_store_and_changes_nothing(tmp_path, database):
    async def finding(url):
        _, said = await midturn(tmp_path, "doctor", MIDTURN_STORE=url)
        assert PASSWORD not in said
        return said[said.rindex("\n", 0, said.index(" store  ")) :].strip()

    empty = await finding(database)
    assert empty.startswith("note") and "nothing yet" in empty and "Turn fsync on" in empty
    assert run(database, "SELECT FROM pg_namespace WHERE nspname = 'midturn'") == []
    async with served(tmp_path, "--store", database, *SCRIPTED):
        [(host,)] = run(database, "SELECT name FROM midturn.hosts")
        assert host in await finding(database)
    refused = await finding(database.replace(PASSWORD, PASSWORD + "-not"))
    assert refused.startswith("problem") and "authentication failed" in refused
