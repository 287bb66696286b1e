"""Many sessions, each with an MCP server, under a limit on open files.

python -m tests.trials.descriptors --sessions 200 --soft 1024 --hard 1024
"""

import collections
import resource
import sys

import anyio

from harness import Lane
from tests.runtimes.codex.test_results import MCP_SERVER
from tests.trials.command_line import parser_of
from tests.watching import codex_on, scripted_harness, texts

SERVER = {"command": sys.executable, "args": ["-IS", "-c", MCP_SERVER], "required": True}


async def trial(sessions, at_once):
    def runtime(model):
        return codex_on(model, config={"mcp_servers.atlas": SERVER})

    async with scripted_harness(runtime, lanes={"main": Lane(at_once)}) as r:
        receipts = [await r.say(f"Hi from {number}.", f"s{number}") for number in range(sessions)]
        states = collections.Counter([str((await each.wait()).state) for each in receipts])
        await (await r.say("Again.", "s0")).wait()
        asked = {text for prompt in r.model.prompts for text in texts(prompt)}
        print(dict(states), f"in {len(asked) - 1} prompts; then", texts(r.model.prompts[-1]))
        return states["answered"] == len(asked) - 1 == sessions


if __name__ == "__main__":
    parser = parser_of(__doc__, sessions=200, at_once=8, soft=1024, hard=0)
    given = parser.parse_args()
    hard = given.hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (given.soft, hard))
    sys.exit(not anyio.run(trial, given.sessions, given.at_once))
