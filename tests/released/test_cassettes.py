"""What a release recorded still replays. The tests in the releases' folders show more of that."""

import json
from pathlib import Path

import pytest

from harness import CodexRuntime
from tests.watching import watching

HERE = Path(__file__).parent


@pytest.mark.anyio
async def test_a_recorded_stop_replays():
    runtime = CodexRuntime(
        replay=HERE / "0.1.0/cassettes/interrupt.jsonl",
        sandbox="workspace-write",
        approval_policy="never",
    )
    async with watching(runtime) as chat:
        task = await chat.say("Rewrite everything.")
        await chat.event("commentary")
        urgent = await chat.say("No, leave it.", mode="interrupt")
        assert await chat.settled(task, urgent) == ["interrupted", "answered"]
    assert urgent.reply == "Stopped."


@pytest.mark.parametrize(("release", "formats"), [("0.1.0", [1, 1]), ("0.2.0", [2, 2, 2, 2])])
def test_none_has_been_recorded_again(release, formats):
    paths = (HERE / release / "cassettes").rglob("*.jsonl")
    assert [json.loads(path.read_bytes().splitlines()[0])["cassette"] for path in paths] == formats
