"""A host's tool reaches Pi and ACP agents through an MCP server, and behaves as elsewhere."""

import pytest

from harness import Route
from tests.agents import MAKERS
from tests.sessions.test_tools import WHOAMI
from tests.watching import scripted_harness

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


async def test_a_plain_tool_knows_its_caller_and_its_result_is_json(agent_name):
    script = [lambda prompt: prompt.call("whoami")]
    async with scripted_harness(MAKERS[agent_name], *script, tools=[WHOAMI]) as r:
        receipt = await r.say("who?", sender="ana", route=Route(to="#dev"))
        async with receipt.stream() as events:
            async for event in events:
                if event.type == "approval.requested":
                    await r.agent.approve("s", event.request_id)
    (result,) = r.model.prompts[-1].tool_results
    assert '{"who": ["s", "ana", "#dev"], "on_loop": false}' in result.replace('\\"', '"')
