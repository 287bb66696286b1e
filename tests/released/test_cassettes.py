"""What the release recorded still replays. test_gateway.py shows that for a steer."""

import json
from pathlib import Path

import pytest

from harness import CodexRuntime
from tests.watching import watching

CASSETTES = Path(__file__).parent / "cassettes"


@pytest.mark.anyio
async def test_a_recorded_stop_replays():
    runtime = CodexRuntime(
        replay=CASSETTES / "interrupt.jsonl", sandbox="workspace-write", approval_policy="never"
    )
    async with watching(runtime) as chat:
        task = await chat.say("Rewrite everything.")
        await chat.event("commentary")
        urgent = await chat.say("No, leave it.", mode="interrupt")
        assert await chat.settled(task, urgent) == ["interrupted", "answered"]
    assert urgent.reply == "Stopped."


def test_none_has_been_recorded_again():
    headers = [path.read_bytes().splitlines()[0] for path in CASSETTES.rglob("*.jsonl")]
    assert [json.loads(header)["cassette"] for header in headers] == [1, 1]
