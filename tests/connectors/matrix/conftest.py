from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from harness import QueueSettings
from harness.connectors import ChatConnector
from harness.connectors.matrix import Matrix
from harness.testing import ScriptedModel
from tests.connectors.matrix.synapse import Synapse, register
from tests.watching import codex_on, texts, watching

FOLLOWUP = QueueSettings(mode="followup", debounce_ms=0)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def synapse(tmp_path_factory):
    with Synapse(tmp_path_factory.mktemp("synapse")).running() as running:
        yield running


def echo(prompt):
    return f"Re: {texts(prompt)[-1]}"


@pytest.fixture
async def w(synapse, tmp_path):
    """Ann and Ben are let in, and Eve is not. `dm` is Ann's direct chat with the bot."""

    @asynccontextmanager
    async def serving(runtime=None, users=None, progress_s=3600, rooms=None, **options):
        platform = Matrix(synapse.url, bot.token)
        users = users or [ann.id, ben.id]
        connector = ChatConnector(platform, users=users, rooms=rooms, progress_s=progress_s)
        runtime = runtime or codex_on(model)
        async with (
            watching(runtime, queue=FOLLOWUP, state_dir=tmp_path, **options) as watch,
            connector.open(watch.agent),
        ):
            yield watch

    async with synapse.client() as http, ScriptedModel(default=echo) as model:
        bot, ann, ben, eve = [await register(http, name) for name in ("bot", "ann", "ben", "eve")]
        people = {"bot": bot, "ann": ann, "ben": ben, "eve": eve}
        yield SimpleNamespace(**people, dm=await ann.room(bot), model=model, serving=serving)
