"""Runtimes, models and transports declare abilities in one way, and a typo is an error."""

from contextlib import nullcontext

import pytest

from harness import (
    AcpRuntime,
    CodexRuntime,
    ConfigError,
    Harness,
    LoopRuntime,
    PiRuntime,
    Profile,
    ResponsesModel,
)
from harness.runtimes import Setup
from harness.runtimes.contract import Abilities, abilities_of, check_abilities
from protocol import RequestTimeout, memory_pair
from protocol.connection import open_connection
from tests.watching import virtual_time


async def nothing(*arguments):
    pass


def runtime_with(**attributes):
    required = {"max_input_chars": 1000, "open": lambda *_: nullcontext(), "run": nothing}
    return type("Mine", (), required | attributes)()


def model_with(**attributes):
    return type("Mine", (), {"respond": nothing} | attributes)()


def test_a_runtime_may_leave_out_any_ability():
    assert abilities_of(runtime_with()) == Abilities()
    assert abilities_of(runtime_with(has_goals=True)) == Abilities(has_goals=True)


@pytest.mark.parametrize(
    ("typo", "value", "meant"),
    [
        ("has_goal", True, "has_goals"),
        ("hasGoals", True, "has_goals"),
        ("has_gaols", True, "has_goals"),
        ("has_backgroud", True, "has_background"),
        ("has_local_file", True, "has_local_files"),
        ("take", {"cwd"}, "takes"),
        ("own_set_up", Setup(), "own_setup"),
    ],
)
def test_a_misspelt_ability_of_a_runtime_is_refused(typo, value, meant):
    with pytest.raises(ConfigError, match=f"Mine has `{typo}`.* did you mean `{meant}`"):
        Harness(runtime_with(**{typo: value}))
    with pytest.raises(ConfigError, match=f"did you mean `{meant}`"):
        Harness(runtime_with(), profiles={"other": Profile(runtime=runtime_with(**{typo: value}))})
    check_abilities(runtime_with(**{typo: value, meant: value}))


@pytest.mark.parametrize(
    ("name", "meant"), [("delete_thread", "delete_threads"), ("letgo", "let_go")]
)
def test_a_method_with_nearly_an_optional_ones_name_gets_a_warning(name, meant, caplog):
    Harness(runtime_with(**{name: nothing}))
    assert f"has `{name}`, which Midturn does not read: did you mean `{meant}`" in caplog.text


def test_a_runtime_may_have_attributes_of_its_own():
    own = {"tasks": [], "take": nothing, "provider": "mine", "has_tools": True, "stakes": [1]}
    LoopRuntime(model_with(fname="model.bin", names=None))
    for runtime in (runtime_with(**own), CodexRuntime(), PiRuntime(), AcpRuntime(["agent"])):
        check_abilities(runtime)


@pytest.mark.parametrize(
    ("takes", "complaint"), [({"cwd", "modle"}, "unknown name 'modle'"), ("model", "not str")]
)
def test_takes_must_list_known_settings(takes, complaint):
    with pytest.raises(ConfigError, match=complaint):
        check_abilities(runtime_with(takes=takes))
    with pytest.raises(ConfigError, match=complaint):
        LoopRuntime(model_with(takes=takes))


def test_a_model_declares_abilities_in_the_same_way():
    assert "model" not in LoopRuntime(model_with()).takes
    assert "model" in LoopRuntime(ResponsesModel("m", base_url="http://127.0.0.1")).takes
    with pytest.raises(ConfigError, match="did you mean `takes`"):
        LoopRuntime(model_with(take=["model"]))


@virtual_time
async def test_a_transport_declares_abilities_in_the_same_way():
    transport, _ = memory_pair()
    transport.diagnostic = lambda: "; it is stuck"
    with pytest.raises(TypeError, match="did you mean `diagnostics`"):
        async with open_connection(transport):
            pass
    transport.diagnostics, transport.pid = transport.diagnostic, 7
    async with open_connection(transport) as connection:
        assert connection.pid == 7
        with pytest.raises(RequestTimeout, match="in 30 s; it is stuck"):
            await connection.request("ping")
