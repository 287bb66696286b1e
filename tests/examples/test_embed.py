import os
import sys
from pathlib import Path

import anyio
import pytest

from harness.testing import ScriptedModel, shell
from tests.watching import WAIT_S, texts

EMBED = Path(__file__).parents[2] / "examples" / "embed.py"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_second_message_steers_the_run():
    def work_until_steered(prompt):
        return "It is empty." if prompt.count("In one sentence") else shell("sleep 0.2")

    async with ScriptedModel(default=work_until_steered) as model:
        environment = os.environ | {"CODEX_HOME": str(model.home)}
        with anyio.fail_after(WAIT_S):
            done = await anyio.run_process([sys.executable, EMBED], cwd=model.cwd, env=environment)
    assert done.stdout == b"answered start It is empty.\nanswered steer It is empty.\n"
    assert texts(model.prompts[-1]) == ["Explain this folder", "In one sentence, please"]
