"""A quick slice of the simulation, and the proof that its checks can fail."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import State
from tests.simulation import test_scenarios
from tests.simulation.mutation import StaleMutation, mutated
from tests.simulation.safeguards import SAFEGUARDS, removed
from tests.simulation.scenario import BrokenPromise
from tests.simulation.weather import HAZARDS
from tests.simulation.world import simulate

pytestmark = pytest.mark.slow

SEARCHED_SEEDS = 300
"""A change to the product shifts every schedule, so a safeguard's first seed is only a hint."""


def command(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )


def test_the_promise_holds_through_every_hazard_and_outcome():
    wanted = {f"hazard {name}" for name in HAZARDS}
    wanted |= {f"outcome {state}" for state in State if state.final}
    counts = Counter()
    for seed in range(SEARCHED_SEEDS):
        result = simulate(seed)
        assert not result.check, result.describe()
        counts += result.counts
        if seed >= 30 and wanted <= set(counts):
            break
    assert wanted <= set(counts)


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_the_promise_breaks_without(name):
    safeguard = SAFEGUARDS[name]
    only = [hazard for hazard in safeguard.only.split(",") if hazard]
    seeds = range(safeguard.first_seed, safeguard.first_seed + SEARCHED_SEEDS)
    with removed(name):
        if safeguard.scenario:
            scenario, *arguments = safeguard.scenario
            with pytest.raises(BrokenPromise, match=f"^{safeguard.check}"):
                for seed in range(4):
                    getattr(test_scenarios, scenario)(seed, *arguments)
        else:
            assert any(simulate(seed, only).check == safeguard.check for seed in seeds)


def test_a_failure_prints_a_command_that_gives_the_same_trace_in_any_process():
    arguments = ("--without", "recover-after-a-restart", "--only=crash_in_echo,host_crash,stall")
    sweep = command("--messages", "600", "--workers", "2", *arguments)
    assert sweep.returncode == 1, sweep.stderr
    failure, advice = sweep.stdout.splitlines()[:2]
    again = advice.partition("python -m tests.simulation")[2].split()
    first, second = (command(*again, hash_seed=seed) for seed in "12")
    assert (first.returncode, first.stdout.splitlines()[-2]) == (1, failure)
    assert first.stdout == second.stdout


def test_a_mutation_that_no_longer_applies_says_so():
    with (
        pytest.raises(StaleMutation, match="0 times"),
        mutated("harness.sessions.lanes", "no such text", "pass"),
    ):
        pass
