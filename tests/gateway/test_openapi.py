import sys

import anyio
import jsonschema
import pytest

from tests.gateway.clients import TOKEN, site
from tests.watching import HOLD, codex_on

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_schemathesis_finds_no_fault(tmp_path):
    # A stream never ends, and a drain ends the rest. A message can fit the schema and be empty.
    (tmp_path / "schemathesis.toml").write_text(
        "[checks.positive_data_acceptance]\nexpected-statuses = ['2xx', 404, 409, 422]\n"
        # On an empty outbox, it would wait for as long as it is asked to.
        "[[operations]]\ninclude-operation-id = 'fetch'\nparameters = { 'query.wait_s' = 0 }\n"
    )
    async with site() as s:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{s.url}/openapi.json"]
        command += ["--url", s.url, "-H", f"Authorization: Bearer {TOKEN}", "--checks", "all"]
        command += ["--exclude-path-regex", "/(events|drain)$"]
        command += ["--seed", "1", "--max-examples", "10"]
        command += ["--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"]
        done = await anyio.run_process(command, cwd=tmp_path, check=False)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        assert s.model.prompts


async def test_streamed_events_fit_the_document():
    async with site(HOLD, runtime=codex_on) as s, s.http.follow() as stream:
        components = (await s.http.get("/openapi.json")).json()["components"]
        s.hold.release()
        await s.http.say("Go", sender="ana", route={"channel": "web"})
        await stream.until("run.ended")
    schema = {"$ref": "#/components/schemas/Event", "components": components}
    validator = jsonschema.Draft202012Validator(schema)
    assert not validator.is_valid({"type": "reply"})
    for event in stream.events:
        validator.validate(event)
