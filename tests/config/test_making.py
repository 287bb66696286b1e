import inspect
from unittest import mock

import anyio
import pytest
import respx

from harness import (
    ChatModel,
    CodexRuntime,
    ConfigError,
    Harness,
    Lane,
    LoopRuntime,
    Profile,
    QueueSettings,
    ResponsesModel,
    Role,
    Route,
    load_config,
)
from harness.config import sections
from harness.testing import Gate, ScriptedModel


@pytest.mark.parametrize(
    ("section", "takers", "ours"),
    [
        (sections.QueueSection, [QueueSettings], ()),
        (sections.ProfileSection, [Profile], ()),
        (sections.RoleSection, [Role], ()),
        (sections.LaneSection, [Lane], ()),
        (sections.LimitsSection, [Harness], ()),
        (sections.CodexSection, [CodexRuntime], ()),
        (sections.LoopSection, [LoopRuntime, ResponsesModel], ("api",)),
        (sections.LoopSection, [LoopRuntime, ChatModel], ("api",)),
    ],
)
def test_every_key_is_an_argument_of_the_class_that_takes_it(section, takers, ours):
    arguments = {name for taker in takers for name in inspect.signature(taker).parameters}
    assert set(section.__struct_fields__) - arguments == set(ours)


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("bot_name = 'my_bot'", "bot_name", "my_bot"),
        ("limits.keep_receipts_s = 60", "keep_receipts_s", 60),
        ("limits.keep_history_s = 0", "keep_history_s", 0),
        ("codex.background_s = 90", "background_s", 90),
    ],
)
def test_a_setting_is_passed_on_only_when_it_is_set(write, monkeypatch, text, key, value):
    passed = {}

    def take(*_, **arguments):
        passed.update(arguments)
        return mock.Mock()

    for taker in ("Harness", "CodexRuntime"):
        monkeypatch.setattr(sections, taker, take)
    load_config().make_harness()
    assert key not in passed
    load_config(write(text)).make_harness()
    assert passed[key] == value


@pytest.mark.anyio
@pytest.mark.parametrize("runtime", ["codex", "loop"])
async def test_one_file_sets_up_either_runtime_with_its_channels_and_lanes(write, runtime):
    gate = Gate()
    async with ScriptedModel([gate, "first"]) as model:
        path = write(f"""
            state_dir = "state"
            queue = {{ mode = "followup", debounce_ms = 0 }}
            channels.slack = {{ mode = "collect" }}
            lanes = {{ main = 1, cron = {{ limit = 2, timeout_s = 60 }} }}
            codex = {{ home = "{model.home}", cwd = "{model.cwd}", model = "named" }}
            loop = {{ base_url = "{model.base_url}", model = "named" }}
        """)
        async with load_config(path, runtime=runtime).make_harness() as agent:
            await agent.submit("a", "one")
            await gate.reached()
            plain = await agent.submit("a", "two")
            slack = await agent.submit("a", "three", route=Route(channel="slack"))
            other = await agent.submit("b", "four")
            assert (await agent.status("b")).waiting[0].why == "lane"
            gate.release()
            with anyio.fail_after(60):
                vias = [(await receipt.wait()).via for receipt in (plain, slack, other)]
    assert vias == ["followup", "collect", "start"]
    assert {prompt.body["model"] for prompt in model.prompts} == {"named"}
    assert list((path.parent / "state").iterdir())


@pytest.mark.anyio
async def test_one_file_sets_up_a_team_on_both_runtimes(write):
    async with ScriptedModel(default="OK") as model:
        path = write(f"""
            default_role = "guest"
            roles = {{ lead.steers = ["guest"], guest.commands = ["status"] }}
            profiles.web = {{ cwd = "web", instructions = "Use pnpm." }}
            profiles.talk = {{ runtime = "loop", model = "small" }}
            channels = {{ slack.profile = "web", irc.profile = "talk" }}
            codex = {{ home = "{model.home}", cwd = "{model.cwd}" }}
            loop = {{ base_url = "{model.base_url}", model = "named", instructions = "Loop." }}
        """)
        (path.parent / "web").mkdir()
        async with load_config(path).make_harness() as agent:
            web = await (await agent.submit("a", "one", route=Route(channel="slack"))).wait()
            await (await agent.submit("b", "two", route=Route(channel="irc"), role="lead")).wait()
    on_codex, on_loop = (prompt.body for prompt in model.prompts)
    assert web.role == "guest"
    assert "Use pnpm." in str(on_codex)
    assert str(path.parent / "web") in str(on_codex)
    assert (on_loop["model"], on_loop["instructions"]) == ("small", "Loop.")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("base_url", "variable", "sent"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY", "Bearer made-up"),
        ("https://models.example/v1", "OPENAI_API_KEY", None),
        ("https://models.example/v1", "MIDTURN_API_KEY", "Bearer made-up"),
    ],
)
async def test_openais_key_goes_to_openai_alone(monkeypatch, base_url, variable, sent):
    monkeypatch.setenv(variable, "made-up")
    config = load_config(runtime="loop", model="m", base_url=base_url, api="chat")
    assert "made-up" not in repr(config)
    with respx.mock() as mock:
        route = mock.post(f"{base_url}/chat/completions").respond(404)
        async with config.make_harness() as agent:
            await (await agent.submit("s", "hello")).wait()
    assert route.calls[0].request.headers.get("authorization") == sent


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "needs a model"),
        ({"model": "m"}, "needs a key"),
        ({"model": "m", "base_url": "http://["}, "base_url"),
    ],
)
def test_the_loop_says_what_it_lacks(settings, expected):
    with pytest.raises(ConfigError, match=expected):
        load_config(runtime="loop", **settings).make_runtime()
