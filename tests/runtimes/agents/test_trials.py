"""Short forms of the trials. Their timing is random; their verdicts are not."""

import pytest

from tests.agents import codex_acp_on, pi_on
from tests.trials import agents, race

pytestmark = [
    pytest.mark.agents,
    pytest.mark.anyio,
    pytest.mark.parametrize("make", [pi_on, codex_acp_on]),
]


async def test_steers_aimed_at_the_end_of_a_turn_are_each_read_once(make):
    tally = await race.trial(10, make_runtime=make)
    assert (tally["once"], tally["wrong"]) == (10, 0)


async def test_steers_aimed_at_a_stop_have_true_outcomes_and_no_command_survives(make):
    tally = await agents.stop_trial(make, 10)
    assert (tally.total(), tally["wrong"], tally["survivors"]) == (10, 0, 0), tally
