"""The recipe that opens a chat in Codex's own terminal client, run as the manual has it."""

import os
import re
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from harness.testing import ScriptedModel
from protocol import find_codex
from tests.cli.terminals import on_terminal
from tests.runtimes.remote.network import TOKEN, remote
from tests.watching import codex_on, watching

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]

RECIPES = Path(__file__).parents[3] / "docs" / "recipes.md"
REMOTE, LOCAL = re.findall(r"^codex (resume .*)", RECIPES.read_text(), re.M)


@asynccontextmanager
async def terminal(arguments, model, **variables):
    model.is_aside = lambda prompt: bool(prompt.count("task title"))
    variables |= {"CODEX": str(find_codex()), "CODEX_HOME": str(model.home), "TERM": "xterm"}
    command = ["sh", "-c", f'exec "$CODEX" {arguments}']
    async with on_terminal(command, env=os.environ | variables, cwd=model.cwd) as screen:
        await screen.shows("Greetings")
        yield screen


async def send(screen, word):
    """As a paste. Codex would take an Enter that follows fast typing for a part of one."""
    screen.type(f"\x1b[200~{word}\x1b[201~")
    await screen.shows(word)
    screen.type("\r")


async def test_on_a_remote_codex_each_side_sees_every_reply():
    async with remote("Greetings", "ForTheTerminal", "ForTheChat") as r:
        await r.settled(await r.say("Hi."))
        thread = (await r.agent.status("s")).thread
        variables = {"URL": r.server.url, "MIDTURN_CODEX_TOKEN": TOKEN, "THREAD": thread}
        async with terminal(REMOTE, r.model, **variables) as screen:
            await send(screen, "Typed")
            await r.event("reply", text="ForTheTerminal")
            await r.event("run.ended", 2)
            assert await r.settled(await r.say("Again.")) == ["answered"]
            await screen.shows("ForTheChat")
    assert r.model.prompts[-1].user_texts == ["Hi.", "Typed", "Again."]


async def test_on_a_local_codex_the_terminal_and_the_chat_take_turns(tmp_path):
    async with ScriptedModel("Greetings", "ForTheTerminal") as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            await r.settled(await r.say("Hi."))
            thread = (await r.agent.status("s")).thread
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            async with terminal(LOCAL, model, THREAD=thread) as screen:
                await send(screen, "Typed")
                await screen.shows("ForTheTerminal")
                early = await r.say("Too soon.")
                assert await r.settled(early) == ["failed"] and "active writer" in early.reason
            assert await r.settled(await r.say("Again.")) == ["answered"]
    assert model.prompts[-1].user_texts == ["Hi.", "Typed", "Again."]
