"""Work that brings down each host that resumes it is set aside, and nobody else's is."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness.outbox.consumer import POST_TRIAL_S
from harness.quarantine import HOST_START_UP_S
from harness.runtimes import Activity, End, Ending
from harness.sessions.crash_guard import START_UP_S
from harness.store.sqlite import open_store
from tests.sessions.toy import Toy, answer, begin
from tests.watching import virtual_time, watching

pytestmark = pytest.mark.slow

BYSTANDERS = [f"bystander-{n}=hello" for n in range(3)]


def start_host(place, messages):
    """Returns its exit code. A frozen one is killed, as a supervisor would."""
    command = [sys.executable, "-m", "tests.sessions.crashing_host", str(place), *messages]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as host:
        state = os.waitid(os.P_PID, host.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        if state.si_code == os.CLD_STOPPED:
            host.kill()
    return host.returncode


def count_deaths(place, messages):
    """Start hosts until one finishes its work."""
    for deaths in range(12):
        code = start_host(place, messages)
        if code == 0:
            return deaths
        assert code == -signal.SIGKILL
        messages = []
    raise AssertionError("every host dies")


def outcome_of(receipt):
    if (receipt.state, receipt.code) == ("failed", "unverified") and "set aside" in receipt.reason:
        return "set_aside"
    return receipt.state


def read_back(store, messages):
    """Each message's state, or that it was set aside, and the notices by session."""

    async def read():
        async with watching(Toy(), **store) as r:
            last = await r.say("/status", "last")
            await r.settled(last)
            receipts = [await r.agent.receipt(*message.split("=")) for message in messages]
        notices = [(notice.session, notice.code) for notice in r.all("notice")]
        return list(map(outcome_of, receipts)), notices

    return anyio.run(read)


@pytest.mark.parametrize("culprit", ["kills-always=hi", "freezes=hi", "kills-at-delivery=poison"])
def test_work_is_set_aside_when_its_recovery_has_brought_down_two_hosts(tmp_path, culprit):
    messages = [BYSTANDERS[0], culprit, *BYSTANDERS[1:]]
    assert count_deaths(tmp_path, messages) == 3  # The first crash, and two recoveries.
    outcomes, notices = read_back({"state_dir": tmp_path}, messages)
    assert outcomes == ["answered", "set_aside", "answered", "answered"]
    assert notices == [(culprit.split("=")[0], "set_aside")]


@pytest.mark.postgres
def test_the_count_follows_the_session_from_host_to_host(database):
    messages = ["kills-always=hi", *BYSTANDERS]
    assert count_deaths(database, messages) == 3
    assert read_back({"store": database}, messages)[0] == ["set_aside"] + ["answered"] * 3


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def test_messages_that_kill_the_host_that_loads_them_are_set_aside(kind, request, monkeypatch):
    store = {"state_dir": request.getfixturevalue("tmp_path")}
    if kind == "postgres":
        store = {"store": request.getfixturevalue("database")}
    [place] = store.values()
    messages = [BYSTANDERS[0], "heavy=poison", "heavy=" + "x" * 2000, *BYSTANDERS[1:]]
    assert start_host(place, messages) == -signal.SIGKILL
    monkeypatch.setenv("FRAGILE_LOADS", "yes")
    assert count_deaths(place, []) == 2
    outcomes, notices = read_back(store, [message[:26] for message in messages])
    assert outcomes == ["answered", "interrupted", "rejected", "answered", "answered"]
    assert notices == [("heavy", "set_aside")]


def test_several_culprits_cost_no_bystander_its_message(tmp_path):
    messages = ["a=poison", "a=poison again", "a=hello", "b=poison", "c=poison", *BYSTANDERS]
    count_deaths(tmp_path, messages)
    outcomes, _ = read_back({"state_dir": tmp_path}, messages)
    assert outcomes == ["set_aside"] * 2 + ["answered"] + ["set_aside"] * 2 + ["answered"] * 3


def test_a_kill_after_the_model_has_seen_the_message_is_not_blamed_on_another(tmp_path):
    messages = [*(f"kills-when-seen=poison {n}" for n in range(3)), "silent=hello"]
    assert count_deaths(tmp_path, messages) == 3
    outcomes, notices = read_back({"state_dir": tmp_path}, messages)
    assert outcomes == ["failed", "failed", "set_aside", "answered"]
    assert notices == [("kills-when-seen", "set_aside")]


def test_a_goal_that_kills_its_host_is_paused(tmp_path):
    messages = ["s=/goal crash", *BYSTANDERS]
    assert count_deaths(tmp_path, messages) == 3
    outcomes, notices = read_back({"state_dir": tmp_path}, messages)
    assert outcomes == ["handled"] + ["answered"] * 3
    assert notices == [("s", "set_aside"), ("s", "goal_paused")]


def test_work_on_another_machine_gets_one_recovery_more_which_is_to_stop_it(tmp_path, monkeypatch):
    monkeypatch.setenv("IS_REMOTE", "yes")
    assert count_deaths(tmp_path, ["kills-always=hi"]) == 4
    outcomes, notices = read_back({"state_dir": tmp_path}, ["kills-always=hi"])
    assert outcomes == ["set_aside"]
    assert [code for _, code in notices] == ["set_aside", "stop_unconfirmed"]


async def make_suspect(r, key):
    async with r.agent._host._calls.sessions.hold(key) as session:
        session.journal.update(failed_recoveries=1)


async def failed_recoveries(r, key):
    await r.agent._host.flush()
    return (await r.agent._host.store.session(key)).failed_recoveries


@virtual_time
async def test_a_suspect_starts_alone_until_its_run_has_ended():
    starts = {}

    async def slow_to_end(run):
        starts[run.session] = anyio.current_time()
        begin(run)
        await anyio.sleep(5)
        return await answer(run)

    async with watching(Toy(go=slow_to_end)) as r:
        await make_suspect(r, "suspect")
        for key in ("earlier", "suspect", "later", "last"):
            await r.say("go", key)
        await anyio.sleep(7)
        assert await failed_recoveries(r, "suspect") == 2
        await anyio.sleep(7)
        assert await failed_recoveries(r, "suspect") == 0
    assert starts == {"earlier": 0, "suspect": 5, "later": 10, "last": 10}


@virtual_time
async def test_a_silent_suspect_holds_others_up_for_a_limited_time_and_they_can_be_stopped():
    async def silent(run):
        await run.wait_stopping()
        return Ending(End.INTERRUPTED)

    async with watching(Toy(silent=silent)) as r:
        r.wait_s = 2 * START_UP_S
        await make_suspect(r, "suspect")
        await r.say("silent", "suspect")
        stopped, held = await r.say("never", "stopped"), await r.say("hello", "held")
        await r.agent.stop("stopped")
        assert (stopped.state, anyio.current_time()) == ("cancelled", 0)
        await anyio.sleep(HOST_START_UP_S - 1)
        assert await failed_recoveries(r, "suspect") == 1  # A crash now would not be its doing.
        assert await r.settled(held) == ["answered"]
        assert anyio.current_time() == HOST_START_UP_S + START_UP_S
        assert await failed_recoveries(r, "suspect") == 0


@virtual_time
async def test_a_suspect_post_and_a_suspect_session_are_never_tried_together():
    async def slow_to_begin(run):
        await anyio.sleep(2)
        return await answer(run)

    async with watching(Toy(go=slow_to_begin)) as r:
        quarantine = r.agent.outboxes.quarantine
        await make_suspect(r, "first")
        await make_suspect(r, "second")
        first = await r.say("go", "first")
        async with quarantine.sending_suspect_post():
            await anyio.wait_all_tasks_blocked()  # No time passes, but the run's end is committed.
            assert first.state == "answered"
            second = await r.say("go", "second")
            await anyio.sleep(POST_TRIAL_S - 1)
            assert second.state == "queued"
        assert await r.settled(second) == ["answered"]


def test_closing_in_good_order_during_a_recovery_is_not_counted(tmp_path):
    class SlowToRecover(Toy):
        has_goals = True

        async def run(self, run):
            await run.wait_stopping()
            return Ending(End.INTERRUPTED)

    async def close_during_recovery():
        async with watching(SlowToRecover(), state_dir=tmp_path) as r:
            await r.event("run.started", kind="recover")
            assert await failed_recoveries(r, "kills-always") == 1
        async with open_store(tmp_path) as store:
            return (await store.session("kills-always")).failed_recoveries

    assert start_host(tmp_path, ["kills-always=/goal crash"]) == -signal.SIGKILL
    assert anyio.run(close_during_recovery) == 0


@virtual_time
async def test_a_stop_reaches_work_whose_recovery_waits_for_its_turn():
    recoveries = []

    class Remote(Toy):
        async def run(self, run):
            if run.kind == "recover":
                recoveries.append((anyio.current_time(), run.stopping))
                return Ending(End.INTERRUPTED)
            self.own_work = run.own_work
            return await answer(run)

    async with watching(Remote()) as r:
        await r.settled(await r.say("hello"))
        await make_suspect(r, "s")
        r.agent.runtime.own_work.lost_sight()
        await anyio.sleep(1)
        assert recoveries == []
        await r.agent.stop("s")
        assert recoveries == [(1, True)]


@virtual_time
async def test_a_slot_that_is_held_while_a_suspect_waits_does_not_take_its_lane_over_the_limit():
    starts = {}

    class StartsTurns(Toy):
        async def run(self, run):
            starts[run.session, run.kind] = anyio.current_time()
            self.own_work = run.own_work
            if run.kind == "agent":
                await anyio.sleep(HOST_START_UP_S + 2)
            return await answer(run)

    async with watching(StartsTurns(), max_concurrent=1) as r:
        await r.settled(await r.say("hello"))
        await make_suspect(r, "suspect")
        held = await r.say("hello", "suspect")
        r.agent.runtime.own_work.report(Activity(turn=True))
        assert await r.settled(held) == ["answered"]
    assert (starts["s", "agent"], starts["suspect", "turn"]) == (0, HOST_START_UP_S + 2)
