"""A harness that can be started again on the same state, with other profiles and roles."""

import json
from contextlib import asynccontextmanager

import pytest

from harness.testing import ScriptedModel, shell
from tests.watching import codex_on, watching

on_asyncio = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@asynccontextmanager
async def host(model, codex=None, **options):
    """`codex` holds options for the runtime."""
    runtime = codex_on(model, **codex or {})
    async with watching(runtime, state_dir=model.home.parent / "state", **options) as watch:
        watch.model = model
        yield watch


@asynccontextmanager
async def one_host(codex=None, **options):
    async with ScriptedModel() as model, host(model, codex, **options) as watch:
        yield watch


async def answered(r, text, session="s", **options):
    receipt = await r.say(text, session, **options)
    assert await r.settled(receipt) == ["answered"], receipt.reason
    return receipt


async def writes(r, path, session="s", **options):
    r.model.add(shell(f"touch {path}"))
    await answered(r, "write", session, **options)
    return (r.model.cwd / path).exists()


def notices(r, code):
    return [notice.text for notice in r.all("notice", code=code)]


def offered(prompt):
    return {tool.get("name") for tool in prompt.body["tools"]}


def told(prompt):
    """All that the model has been told by others than people, as one text, oldest first."""
    return json.dumps([item for item in prompt.input if item.get("role") == "developer"])
