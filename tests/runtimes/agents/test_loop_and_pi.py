"""Where the loop gives the model what the real Pi does, and each difference that we keep."""

import pytest

from tests.agents import pi_on
from tests.trials.loop_and_pi import FIRST, LAST, PI_FOR_MODE, Step, play, stage, trial
from tests.watching import loop_on

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


@pytest.mark.parametrize("mode", PI_FOR_MODE)
async def test_the_same_scripts_give_the_same_prompts_but_for_the_note_of_a_stop(mode):
    tally, differences = await trial(mode, 12)
    assert differences == {}
    assert all(tally[end] for end in ("whole", "stop in model", "stop in tools", "model fails"))


async def test_what_a_waiting_steer_does_to_calls_and_to_a_failure_differs():
    two_calls = [Step(calls=("works", "works"), while_working=("<note 1>",))]
    failure = [Step("Half an answer", while_thinking=("<note 1>",), cut="model fails")]
    for make, second_result, first_outcome in [
        (loop_on, "Skipped", "failed"),
        (pi_on, "done 1", "answered"),
    ]:
        async with stage(make, "steer") as r:
            prompts, _ = await play(r, two_calls, in_parallel=make is pi_on)
            results = ["result of 0: done 0", f"result of 1: {second_result}"]
            assert prompts[1] == [FIRST, "call 0", "call 1", *results, "<note 1>"]
            prompts, outcomes = await play(r, failure)
            assert prompts[-1] == [FIRST, "<note 1>", "OK", LAST]
            assert outcomes == [first_outcome, "answered"]
