"""A quick slice of the simulation of several hosts, and the proof that its checks can fail."""

from collections import Counter

import pytest

from tests.simulation.hosts.safeguards import HOST_SAFEGUARDS
from tests.simulation.hosts.world import HAZARDS, CutOffAtWork, World, simulate
from tests.simulation.safeguards import removed

pytestmark = pytest.mark.postgres
SEARCHED_SEEDS = 40
SCRIPTS = {"stop-before-the-lease-ends": CutOffAtWork}


def test_the_promise_holds_through_every_hazard(postgres_server):
    wanted, counts = {f"hazard {name}" for name in HAZARDS}, Counter()
    for seed in range(SEARCHED_SEEDS):
        result = simulate(postgres_server.url(), seed)
        assert not result.check, f"{result.describe()} --hosts"
        counts += result.counts
        if seed >= 3 and wanted <= set(counts):
            break
    assert wanted <= set(counts)


@pytest.mark.parametrize("seed", range(2))
def test_a_host_that_is_cut_off_stops_work_before_another_takes_over(postgres_server, seed):
    result = simulate(postgres_server.url(), seed, [], make_world=CutOffAtWork)
    assert not result.check, result.failure


@pytest.mark.parametrize("name", HOST_SAFEGUARDS)
def test_the_promise_breaks_without(postgres_server, name):
    safeguard, url = HOST_SAFEGUARDS[name], postgres_server.url()
    seeds = range(safeguard.first_seed, safeguard.first_seed + SEARCHED_SEEDS)
    only, world = safeguard.only.split(","), SCRIPTS.get(name, World)
    with removed(name):
        results = (simulate(url, seed, only, name, world) for seed in seeds)
        assert any(result.check == safeguard.check for result in results)
