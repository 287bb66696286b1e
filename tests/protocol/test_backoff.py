import random

import pytest

from protocol.backoff import Backoff


def test_pauses_double_up_to_the_longest():
    assert [Backoff(0.5, 3).pause_s(n) for n in range(5)] == [0.5, 1, 2, 3, 3]


@pytest.mark.parametrize("tries", [1023, 1024, 10**9])
def test_no_number_of_tries_overflows(tries):
    assert Backoff(0.05, 5).pause_s(tries) == 5


def test_jitter_only_shortens_a_pause_and_by_no_more_than_its_share():
    pauses = {Backoff(1, 8, jitter=0.25).pause_s(9) for _ in range(100)}
    assert len(pauses) > 1
    assert 6 <= min(pauses) <= max(pauses) <= 8


def test_without_jitter_nothing_is_drawn():
    before = random.getstate()
    Backoff(1, 8).pause_s(1)
    assert random.getstate() == before
