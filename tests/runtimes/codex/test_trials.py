"""Short forms of the trials on the real binary. Their timing is random; their verdicts are not."""

import anyio
import pytest

from tests.trials import chaos, guard, own_work, race, reads, roles, stop

pytestmark = pytest.mark.slow


def test_steers_aimed_at_the_end_of_a_turn_are_each_read_once():
    tally = anyio.run(race.trial, 20)
    assert (tally["once"], tally["wrong"]) == (20, 0)


def test_the_guard_prevents_writes_and_edits():
    tally, _ = anyio.run(guard.trial, 6)
    assert tally == {"prevented": 6}


def test_no_command_survives_a_stop_at_any_moment():
    tally = anyio.run(stop.trial, 12)
    assert sum(count for key, count in tally.items() if key.startswith("interrupted")) == 12
    assert not any("survivors" in key for key in tally)


def test_receipts_and_prompts_agree_while_codex_and_the_host_are_killed():
    faults, tally = anyio.run(chaos.trial, 1, 60, 4, 2)
    assert (faults, tally["answered"] > 0) == ([], True)


def test_no_goal_or_subagent_acts_after_a_stop():
    tally = anyio.run(own_work.trial, 8)
    assert (tally["sessions"], [key for key in tally if "FAULT" in key]) == (8, [])


def test_no_guest_writes_while_codex_and_the_host_are_killed():
    faults, tally = anyio.run(roles.trial, 1, 30, 3, 1, False, 0.5)
    assert (faults, tally["guest: refused"] > 0, tally["lead: written"] > 0) == ([], True, True)


def test_the_roles_trial_fails_once_a_guest_may_enter_a_leads_run():
    faults, _ = anyio.run(roles.trial, 1, 0, 1, 0, True, 0.5)
    assert any("a guest's write succeeded" in fault for fault in faults)


def test_no_run_reads_what_its_role_may_not_while_codex_and_the_host_are_killed():
    faults, tally = anyio.run(reads.trial, 1, 21, 1)
    assert faults == []
    assert all(tally[f"read as {role}"] for role in reads.ROLES)


def test_the_reads_trial_fails_without_the_limits():
    faults, _ = anyio.run(reads.trial, 1, 6, 0, True)
    leaks = " ".join(fault for fault in faults if ") read [" in fault)
    for marker in ("login", "conversation", "config", "tokens", "files-s0", "operators-denial"):
        assert repr(marker) in leaks
