import json

import pytest

from harness import CodexRuntime, Harness
from harness.errors import ConfigError
from harness.testing import Gate, ScriptedModel
from protocol import ProtocolViolation, connect, stdio, validated
from protocol.strict import FrameChecker
from tests.conformance.broken import Sub, layer
from tests.conformance.cli import filtered

pytestmark = pytest.mark.anyio


async def test_good_frames_pass_and_a_bad_request_is_never_sent():
    async with ScriptedModel() as model, connect(validated(stdio(home=model.home))) as client:
        thread = await client.start_thread(cwd=str(model.cwd))
        await client.start_turn(thread.id, "hello")
        assert (await model.prompt(0)).user_texts == ["hello"]
        with pytest.raises(
            ProtocolViolation, match=r"client sent a malformed turn/steer.*expected"
        ):
            await client.request("turn/steer", {"threadId": thread.id, "input": []})


async def test_a_bad_reply_ends_the_connection_and_names_the_field():
    fault = layer(Sub('"ephemeral":false', '"ephemeral":"no"'))
    async with (
        ScriptedModel() as model,
        connect(validated(fault(stdio(home=model.home)))) as client,
    ):
        with pytest.raises(ProtocolViolation, match=r"reply to thread/start: \$.thread.ephemeral"):
            await client.start_thread(cwd=str(model.cwd))


async def test_a_strict_runtime_answers_until_a_frame_breaks_the_schema(target, tmp_path):
    codex = filtered(tmp_path / "codex", target.binary, 's/"delta":"broken"/"delta":7/')
    async with ScriptedModel("fine", ["broken", Gate()]) as model:
        runtime = CodexRuntime(binary=codex, home=model.home, cwd=model.cwd, strict=True)
        async with Harness(runtime) as agent:
            good = await agent.submit("chat", "first")
            await good.wait()
            bad = await agent.submit("chat", "second")
            await bad.wait()
    assert (good.state, good.reply, bad.state) == ("answered", "fine", "failed")
    assert "malformed item/agentMessage/delta: $.params.delta" in bad.reason
    assert runtime.restarts == 0


def test_strict_mode_needs_a_binary():
    with pytest.raises(ConfigError, match="strict"):
        CodexRuntime(replay="a.jsonl", strict=True)


ASKED = {"id": 0, "method": "thread/compact/start", "params": {"threadId": "t"}}
APPROVAL = {
    "id": 0,
    "method": "item/fileChange/requestApproval",
    "params": {"threadId": "t", "turnId": "u", "itemId": "i", "startedAtMs": 0},
}


@pytest.mark.parametrize(
    ("sender", "frame", "says"),
    [
        ("Server", {"id": 0, "result": {}}, None),
        ("Client", {"id": 0, "result": {"decision": "accept"}}, None),
        ("Client", {"id": 0, "result": {"decision": "yes"}}, "$.decision"),
        ("Server", {"id": 0, "error": {"code": "bad", "message": ""}}, "$.error.code"),
        ("Server", {"id": 0}, "exactly one of result and error"),
        ("Server", {"id": "0", "result": {}}, "no open request"),
        ("Server", [], "no JSON object"),
        ("Client", {"method": "turn/steer"}, "no ClientNotification"),
    ],
)
def test_each_side_has_its_own_ids_and_every_kind_of_frame_is_judged(sender, frame, says, target):
    checker = FrameChecker(target.schema)
    assert checker.problem("Client", json.dumps(ASKED).encode()) is None
    assert checker.problem("Server", json.dumps(APPROVAL).encode()) is None
    problem = checker.problem(sender, json.dumps(frame).encode())
    assert says in problem if says else problem is None
