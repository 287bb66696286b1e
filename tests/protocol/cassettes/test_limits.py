"""A recording holds nothing of the limits that describe its machine, and replays on another."""

import dataclasses
import json
import re

import anyio
import pytest

from harness import Role
from harness.testing import ScriptedModel
from protocol import find_codex
from protocol.cassettes import Player, ReplayMismatch
from tests.released.test_permissions import STORIES, story

pytestmark = pytest.mark.slow

# What Codex's own files give a thread that names no sandbox.
OPERATORS = {
    "named": 'sandbox_workspace_write.writable_roots = ["/srv/cache"]',
    "unnamed": 'sandbox_mode = "workspace-write"',
    "unlimited": 'sandbox_mode = "danger-full-access"',
}
ROLES = STORIES | {"unlimited": {"lead": Role(reads="host"), "guest": Role("read-only")}}


@pytest.fixture(scope="module", params=OPERATORS)
def recorded(request, tmp_path_factory):
    root, roles = tmp_path_factory.mktemp("recording-machine"), ROLES[request.param]

    async def record():
        async with ScriptedModel() as model:
            config = model.home / "config.toml"
            server = 'mcp_servers.payroll = { command = "true", enabled = false }'
            config.write_text(f"{OPERATORS[request.param]}\n{server}\n{config.read_text()}")
            await story(root, roles, home=model.home, record=root / "team.jsonl")

    anyio.run(record)
    return root / "team.jsonl", roles


def test_it_names_no_path_or_setting_of_the_machine(recorded):
    text = recorded[0].read_text()
    for private in ("recording-machine", "auth.json", "payroll", "/srv", str(find_codex().parent)):
        assert private not in text
    assert not re.search(r'off-record|midturn-[a-z-]*[0-9a-f]{12}"', text)
    results = [json.loads(line).get("server", {}).get("result", {}) for line in text.splitlines()]
    loaded = {result["thread"]["id"] for result in results if "thread" in result}
    assert set(re.findall(r'"(?:threadId|sessionId)":"([^"]+)"', text)) == loaded


@pytest.mark.parametrize("match", ["exact", "prompt"])
def test_it_replays_with_another_state_directory_home_and_binary(recorded, match, tmp_path):
    cassette, roles = recorded
    elsewhere = {"home": tmp_path / "codex-home", "binary": tmp_path / "no-codex"}
    player = Player(cassette, match=match)
    anyio.run(lambda: story(tmp_path, roles, replay=player, **elsewhere))


def test_a_role_that_reads_more_than_was_recorded_is_a_mismatch(recorded, tmp_path):
    cassette, roles = recorded
    wider = roles | {"guest": dataclasses.replace(roles["guest"], reads="host")}
    with pytest.raises(ReplayMismatch, match=r"params\.permissions differs"):
        anyio.run(lambda: story(tmp_path, wider, replay=Player(cassette, match="shape")))
