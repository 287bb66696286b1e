import importlib
import os
import subprocess
import sys

import pytest

from harness import ConfigError, Role, StartupError, load_config
from harness.connectors import ChatConnector, make_connectors, running
from tests.connectors.paper import Paper, bot, harness
from tests.sessions.toy import Toy, taking

MATRIX = '[connectors.matrix]\nhomeserver = "http://127.0.0.1:1"\n'


@pytest.fixture
def config(tmp_path):
    def load(text):
        (tmp_path / "midturn.toml").write_text(text)
        return load_config(tmp_path / "midturn.toml")

    return load


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"users": {"ann": "lead"}}, "ann has the unknown role 'lead'; known: none"),
        ({"roles": {"lead": Role()}}, "give the user ann a role, or set default_role"),
        ({"connector": {"rooms": {"dm": "web"}}}, "room dm has the unknown profile 'web'"),
        ({"users": "ann"}, "users must be a list"),
    ],
)
async def test_a_table_that_does_not_fit_the_harness_is_an_error_at_the_start(options, error):
    with pytest.raises(ConfigError, match=error):
        async with bot(Paper(), **options):
            pass


@pytest.mark.anyio
async def test_a_bad_token_is_an_error_at_the_start():
    def faults(*call):
        raise StartupError("the token lacks chat:write")

    with pytest.raises(StartupError, match="paper: the token lacks chat:write"):
        async with bot(Paper(faults)):
            pass


@pytest.mark.anyio
async def test_a_reply_that_comes_during_the_drain_still_goes_out():
    paper = Paper()
    agent = harness(Toy(slow=taking(0.2)), drain_s=20)
    async with agent, running(agent, [ChatConnector(paper, users=["ann"])]):
        await paper.write("slow")
    assert paper.texts() == ["Done."]


def test_a_secret_comes_from_a_variable_alone_and_is_not_left_to_inherit(config, monkeypatch):
    with pytest.raises(ConfigError, match="set the variable that token_env names"):
        config(MATRIX + 'token = "secret"')
    with pytest.raises(ConfigError, match="set the variable MIDTURN_MATRIX_TOKEN"):
        make_connectors(config(MATRIX))
    monkeypatch.setenv("BOT_KEY", "secret")
    [matrix] = make_connectors(config(MATRIX + 'token_env = "BOT_KEY"\nusers = ["@a:b"]'))
    assert matrix.name == "matrix"
    assert "BOT_KEY" not in os.environ
    assert b"BOT_KEY" not in subprocess.check_output("env")


@pytest.mark.parametrize(
    ("extra", "sdk", "text"),
    [
        ("matrix", "nio", MATRIX),
        ("slack", "slack_sdk", "[connectors.slack]"),
        ("telegram", "aiogram", "[connectors.telegram]"),
    ],
)
def test_a_missing_extra_is_named(config, monkeypatch, extra, sdk, text):
    for name in list(sys.modules):
        if name.startswith((f"harness.connectors.{extra}", f"{sdk}.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, sdk, None)
    with pytest.raises(StartupError, match=f"install Midturn's `{extra}` extra"):
        make_connectors(config(text))
    with pytest.raises(ImportError, match=f"install Midturn's `{extra}` extra"):
        importlib.import_module(f"harness.connectors.{extra}")
