"""The typed calls and their errors, on the real binary."""

from contextlib import asynccontextmanager

import pytest

import protocol
from harness.testing import Gate, ScriptedModel, shell
from protocol.messages import MAX_INPUT_CHARS, parse_item
from tests.watching import eventually

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def opened(*script, **options):
    heard = []

    async def ended():
        await eventually(lambda: any(n.method == "turn/completed" for n in heard))
        heard.clear()

    async with (
        ScriptedModel(*script) as model,
        protocol.connect(protocol.stdio(home=model.home), on_notification=heard.append) as client,
    ):
        yield client, (await client.start_thread(cwd=model.cwd, **options)).id, model, ended


async def test_each_refusal_of_a_steer_has_its_type():
    gates = [Gate() for _ in range(3)]
    async with opened(*([gate, "Done."] for gate in gates)) as (client, thread, model, ended):

        async def refused(error, turn_id, text="B"):
            with pytest.raises(error) as raised:
                await client.steer_turn(thread, turn_id, text)
            return raised.value

        await refused(protocol.NoActiveTurn, "none")
        turn = await client.start_turn(thread, "A")
        await gates[0].reached()
        assert (await refused(protocol.WrongTurn, "other")).active_turn_id == turn.id
        await refused(protocol.InputTooLarge, turn.id, "x" * (MAX_INPUT_CHARS + 1))
        await refused(protocol.InvalidRequest, turn.id, "\ud800")
        gates[0].release()
        await ended()

        review = await client.start_review(thread, "Look.")
        await gates[1].reached()
        assert (await refused(protocol.NotSteerable, review.id)).kind == "review"
        gates[1].release()
        await ended()

        await client.compact_thread(thread)
        await gates[2].reached()
        compaction = (await refused(protocol.WrongTurn, "other")).active_turn_id
        assert (await refused(protocol.NotSteerable, compaction)).kind == "compact"
    assert not any("B" in prompt.user_texts for prompt in model.prompts)


async def test_a_thread_is_read_by_another_server():
    async with opened("Hello.") as (client, thread, model, ended):
        await client.start_turn(thread, "A", client_id="mine")
        await ended()
        async with protocol.connect(protocol.stdio(home=model.home)) as later:
            [turn], _ = await later.list_turns(thread)
            items = [(item.client_id, item.text) for item in map(parse_item, turn.items)]
            assert items == [("mine", ""), (None, "Hello.")]
            assert (await later.read_thread(thread)).id == thread
            with pytest.raises(protocol.ThreadNotLoaded):
                await later.start_turn(thread, "B")
            with pytest.raises(protocol.ThreadGone):
                await later.resume_thread("00000000-0000-7000-8000-000000000000")


async def test_by_default_an_approval_is_refused_and_the_turn_goes_on():
    policy = {"approvalPolicy": "untrusted", "sandbox": "workspace-write"}
    async with opened(shell("touch made"), **policy) as (client, thread, model, ended):
        await client.start_turn(thread, "A")
        await ended()
        assert not (model.cwd / "made").exists()
    assert "rejected" in model.prompts[1].tool_results[0]


def test_the_released_name_of_a_refusal_still_catches_it():
    assert protocol.SteerRefused is protocol.InputRefused
    assert issubclass(protocol.NoActiveTurn, protocol.SteerRefused)
