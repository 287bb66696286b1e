"""The short form of `python -m tests.trials.hosts`."""

import anyio
import pytest

from tests.trials import hosts


@pytest.mark.postgres
@pytest.mark.timeout(400)
def test_three_servers_keep_the_promise_through_each_blow():
    faults, tally = anyio.run(hosts.trial, 1, 80, 5, 1)
    assert faults == [] and tally["answered"] >= 40 and tally["frozen in mid-run"] == 1
