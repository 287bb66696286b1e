"""An interrupt cuts a turn off after a message has entered, and before its echo is out.

Codex cannot be made to do that on demand, so the echo is taken from its frames here.
`tests/trials/overtaken.py` brings the real thing about.
"""

import pytest

from harness.runtimes.codex.family import step
from harness.runtimes.codex.router import Router
from harness.testing import Pause, ScriptedModel
from tests.runtimes.remote.network import Server, codex_at
from tests.watching import codex_on, scripted_harness, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

WHOLE_ECHO = ("item/started", "item/completed")
ITS_END = ("item/completed",)


@pytest.fixture
def lose(monkeypatch):
    """Gives a function that loses these frames of the first echo of the message `unheard`."""
    hear, to_lose = Router.hear, []

    def hear_the_rest(self, notification):
        if notification.method in to_lose and b"unheard" in bytes(notification.raw):
            to_lose.remove(notification.method)
        else:
            hear(self, notification)

    monkeypatch.setattr(Router, "hear", hear_the_rest)
    return to_lose.extend


async def steer_into_the_history(r, model):
    await r.say("start")
    await model.prompt(0)
    steer = await r.say("unheard")
    assert texts(await model.prompt(1)) == ["start", "unheard"]
    return steer


def talking():
    return ["Working.", Pause()]


@pytest.mark.parametrize("frames", [WHOLE_ECHO, ITS_END])
async def test_an_overtaken_steer_that_stands_in_the_history_is_not_cancelled(lose, frames):
    lose(frames)
    async with scripted_harness(codex_on, talking(), Pause()) as r:
        steer = await steer_into_the_history(r, r.model)
        newer = await r.say("newer", mode="interrupt")
        assert await r.settled(steer, newer) == ["interrupted", "answered"]
        assert steer.code == "superseded"
        assert r.model.prompts[-1].count("unheard") == 1


async def test_nor_is_a_message_that_opened_the_run(lose, monkeypatch):
    lose(WHOLE_ECHO)
    monkeypatch.setattr(step, "ECHO_WAIT_S", 0)
    async with scripted_harness(codex_on, Pause()) as r:
        opener = await r.say("unheard")
        await r.model.prompt(0)
        await r.agent.stop("s")
        assert await r.settled(opener) == ["interrupted"]


async def test_nor_is_one_on_a_remote_codex(lose):
    lose(WHOLE_ECHO)
    async with (
        ScriptedModel(talking(), Pause()) as model,
        Server(model) as server,
        watching(codex_at(server.url, model)) as r,
    ):
        steer = await steer_into_the_history(r, model)
        await r.agent.stop("s")
        assert await r.settled(steer) == ["interrupted"]
        assert "may stand in the history" in steer.reason


@pytest.mark.parametrize(("frames", "copies"), [(WHOLE_ECHO, 2), (ITS_END, 1)])
async def test_after_a_shutdown_a_second_copy_is_marked(lose, tmp_path, frames, copies):
    lose(frames)
    async with ScriptedModel(talking(), Pause()) as model:
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            steer = await steer_into_the_history(r, model)
        async with watching(codex_on(model), state_dir=tmp_path) as r:
            steer = await r.agent.receipt("s", steer.id)
            assert await r.settled(steer) == ["answered"]
        assert (model.prompts[-1].count("unheard"), steer.redelivered) == (copies, copies == 2)
