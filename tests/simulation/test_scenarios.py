"""Races that seeds have met, each as a script that meets it under any order of tasks."""

import math
from types import SimpleNamespace

import pytest

from harness import Mode
from tests.simulation.codex import POISON
from tests.simulation.goals import Goal
from tests.simulation.scenario import BrokenPromise, play
from tests.simulation.watch import Mandate

pytestmark = pytest.mark.parametrize("seed", range(4))

REMOTE = "remote,disconnect,host_crash,goals,subagents,neighbour"
LOCAL = "host_crash,codex_crash,goals,subagents"
SETTLE_S = 10
"""Long enough for a harness to learn all that Codex will tell it, at the slowest latency."""
REQUEST_TIMEOUT_S = 30

absences = pytest.mark.parametrize("absence", ["cut", "kill_host"])


@pytest.mark.parametrize("their_turn", ["goes on", "has ended"])
@absences
def test_their_turn_is_not_taken_for_a_compaction_that_never_arrived(seed, absence, their_turn):
    async def script(scene):
        thread = await scene.used_thread()
        scene.hold_from("thread/compact/start")
        scene.say("", kind="compact")
        await scene.until_held()
        getattr(scene, absence)()
        theirs = await scene.their_turn(thread)
        if their_turn == "has ended":
            await scene.answer(theirs)
        await scene.come_back()
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


@pytest.mark.parametrize("their_turn", ["goes on", "has ended"])
@absences
def test_their_answer_is_not_taken_for_a_review_that_ended_unheard(seed, absence, their_turn):
    async def script(scene):
        thread = await scene.used_thread()
        letter = scene.say("look closely", kind="review")
        review = await scene.until(lambda: thread.turn)
        review.review_streams_s = SETTLE_S
        await scene.until(lambda: letter.receipt and letter.receipt.state == "seen")
        getattr(scene, absence)()
        await scene.until(lambda: not thread.turn)
        theirs = await scene.their_turn(thread)
        if their_turn == "has ended":
            await scene.answer(theirs)
        await scene.come_back()
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


@absences
def test_a_steers_answer_is_not_taken_for_a_review_that_ended_unheard(seed, absence):
    async def script(scene):
        thread = await scene.used_thread()
        letter = scene.say("look closely", kind="review")
        review = await scene.until(lambda: thread.turn)
        review.review_streams_s = SETTLE_S
        await scene.until(lambda: letter.receipt and letter.receipt.state == "seen")
        getattr(scene, absence)()
        await scene.until(lambda: not thread.turn)
        await scene.their_turn(thread)
        await scene.come_back()
        scene.say(mode=Mode.STEER)
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


@pytest.mark.parametrize("their_turn", ["never begins", "has ended", "goes on"])
@absences
def test_the_command_of_a_turn_that_was_interrupted_unheard_is_ended(seed, absence, their_turn):
    async def script(scene):
        ours = await scene.begin_turn()
        scene.run_command(ours)
        await scene.sleep(2)
        getattr(scene, absence)()
        ours.interrupt()  # By another client, or by a stop whose commit was lost with its host.
        await scene.until(lambda: ours.status == "interrupted")
        if their_turn != "never begins":
            theirs = await scene.their_turn(ours.thread)
        if their_turn == "has ended":
            await scene.answer(theirs)
        await scene.come_back()
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


def test_their_compaction_is_not_taken_for_a_turn_whose_start_is_on_its_way(seed):
    async def script(scene):
        thread = await scene.used_thread()
        scene.hold_from("turn/start")
        scene.say()
        await scene.until_held()
        theirs = thread.server.start_their_compaction(thread)
        await scene.until(lambda: theirs.status == "completed")
        await scene.sleep(SETTLE_S)
        scene.release()

    play(script, seed, "outsider,stall")


def test_a_steer_whose_reply_was_lost_enters_once(seed):
    async def script(scene):
        await scene.begin_turn()
        scene.hold_from("turn/steer")
        scene.say(mode=Mode.STEER)
        await scene.until_held()
        scene.lose_reply_to_first_held()
        scene.release()
        await scene.sleep(REQUEST_TIMEOUT_S + SETTLE_S)

    play(script, seed, "remote,lost_reply")


# Modes


def test_a_refused_message_is_tried_without_the_overflow_summary(seed):
    async def script(scene):
        await scene.begin_turn()
        scene.say("/queue followup cap:1 drop:summarize")
        await scene.sleep(2)
        overflowed = scene.say()
        await scene.until(lambda: overflowed.receipt)
        refused = scene.say("<{}> " + "x" * 200 + POISON)
        refused.bad = True
        await scene.until(lambda: refused.receipt)

    play(script, seed, "junk")


def test_a_backlog_steer_that_came_while_codex_was_down_still_gets_its_run(seed):
    async def script(scene):
        first = await scene.begin_turn()
        scene.say(session="busy")
        await scene.sleep(SETTLE_S)
        scene.kill_codex()
        letter = scene.say(mode=Mode.STEER_BACKLOG)
        await scene.until(lambda: letter.deliveries)
        await scene.come_back()
        await scene.until(lambda: scene.run_of("busy"))
        theirs = await scene.their_turn(first.thread)
        await scene.sleep(SETTLE_S)
        await scene.answer(theirs)

    play(script, seed, f"{LOCAL},neighbour", slots=1)


# Lanes


def test_a_new_goal_waits_for_a_slot(seed):
    async def script(scene):
        busy = await scene.begin_turn(session="busy")
        scene.say("/goal reach {}")
        await scene.sleep(SETTLE_S)
        await scene.answer(busy)
        await scene.next_turn()

    play(script, seed, "goals", slots=1)


def test_a_goal_does_not_start_in_the_slot_that_their_turn_got(seed):
    async def script(scene):
        first = await scene.begin_turn()
        scene.say(session="busy")
        scene.say("/goal reach {}")
        await scene.sleep(2)
        await scene.answer(first)
        await scene.until(lambda: scene.run_of("busy"))
        scene.set_latency(0.2)
        theirs = scene.codex.server.start_their_turn(first.thread)
        await scene.until(lambda: theirs.heard_at < scene.agenda.now)
        scene.cut()  # The run for their turn is still being stored.
        await scene.come_back()
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE, slots=1)


async def make_suspects(scene, *sessions):
    """Kill the host during these sessions' turns, and the next host during their recovery."""
    for session in sessions:
        await scene.begin_turn(session=session)
    scene.kill_host()
    await scene.come_back(hold_from="thread/resume")
    await scene.until_held()
    await scene.sleep(2)
    scene.kill_host()


def test_a_run_that_waited_as_a_suspect_keeps_to_its_lanes_limit(seed):
    async def script(scene):
        await make_suspects(scene, "waits", "stopped")
        scene.host.max_concurrent = 1
        await scene.come_back(hold_from="thread/resume")
        has_stopped = scene.ask_to_stop("stopped")
        await scene.sleep(5)  # The suspects' tries begin while the stop's run is going.
        scene.release()
        await scene.until(has_stopped)

    play(script, seed, LOCAL)


def test_a_stop_does_not_wait_for_a_slot_to_reach_a_turn_that_outlived_its_host(seed):
    async def script(scene):
        await make_suspects(scene, "first", "second")
        scene.host.max_concurrent = 1
        await scene.come_back()
        await scene.stop("second")
        await scene.stop("first")

    play(script, seed, REMOTE)


def test_a_stop_ends_a_subagent_although_its_host_died_before_the_interrupt_arrived(seed):
    async def script(scene):
        parent = await scene.begin_turn()
        await scene.spawn(parent)
        await scene.answer(parent)
        await scene.until(lambda: not scene.run_of())
        scene.hold_from("turn/interrupt")
        scene.say("/stop")
        await scene.until_held()
        await scene.sleep(2)
        scene.kill_host()
        await scene.come_back()
        await scene.sleep(3 * SETTLE_S)

    play(script, seed, REMOTE)


def test_a_stop_that_outlived_its_host_waits_for_no_suspect(seed):
    async def script(scene):
        await make_suspects(scene, "first", "second", "stopped")
        await scene.come_back(hold_from="thread/resume")
        scene.say("/stop", session="stopped")
        await scene.sleep(1)
        scene.kill_host()
        await scene.come_back()
        await scene.sleep(3 * SETTLE_S)

    play(script, seed, REMOTE)


@pytest.mark.parametrize("stop", ["at once", "later"])
def test_a_new_hosts_stop_names_what_it_ends_and_spares_an_earlier_runs_command(seed, stop):
    reports = []

    async def script(scene):
        first = await scene.begin_turn()
        scene.run_command(first)
        await scene.answer(first)
        await scene.sleep(1)
        second = await scene.begin_turn()
        scene.run_command(second)
        subagent = await scene.spawn(second)
        await scene.sleep(1)
        scene.kill_host()
        await scene.come_back(hold_from="thread/resume")
        if stop == "later":
            scene.release()
            await scene.sleep(SETTLE_S)

        async def stop_and_keep():
            scene.judge.stops("s")
            reports.append(await scene.host.agent.stop("s"))

        scene.host.start_soon(stop_and_keep)
        await scene.sleep(1)
        scene.release()
        [report] = await scene.until(lambda: reports)
        assert [command.turn for command in first.thread.commands] == [first]
        assert [each.id for each in report.stopped_subagents] == [subagent.thread.id]
        assert report.stopped_tools == ("shell: make",)

    play(script, seed, REMOTE)


@pytest.mark.parametrize("later_turn", ["none", "another client's"])
@pytest.mark.parametrize("stop", ["repeated", "not repeated"])
def test_a_stopped_turns_command_is_ended_although_two_hosts_died_first(seed, stop, later_turn):
    async def script(scene):
        turn = await scene.begin_turn()
        scene.run_command(turn)
        await scene.sleep(1)
        scene.hold_from("thread/backgroundTerminals/clean")
        scene.ask_to_stop()
        await scene.until_held()
        await scene.sleep(1)
        scene.kill_host()
        if later_turn != "none":
            await scene.answer(await scene.their_turn(turn.thread))
        await scene.come_back(hold_from="thread/backgroundTerminals/clean")
        await scene.until_held()
        await scene.sleep(1)
        scene.kill_host()
        await scene.come_back()
        if stop == "repeated":
            await scene.stop()
        await scene.until(lambda: not turn.thread.commands)

    play(script, seed, REMOTE)


# Subagents


@pytest.mark.parametrize("subagent", ["goes on", "has ended"])
def test_a_subagents_command_is_ended_after_its_host_and_codex_were_killed(seed, subagent):
    async def script(scene):
        parent = await scene.begin_turn()
        child = await scene.spawn(parent)
        scene.run_command(child)
        await scene.answer(parent)
        if subagent == "has ended":
            await scene.answer(child)
        await scene.sleep(SETTLE_S)
        scene.kill_host()
        scene.kill_codex()
        await scene.come_back()
        await scene.sleep(SETTLE_S)
        await scene.stop()

    play(script, seed, LOCAL)


@pytest.mark.parametrize("stop", ["at once", "later"])
@pytest.mark.parametrize(
    "parent",
    [
        "the session's turn",
        "a subagent",
    ],
)
@absences
def test_a_stop_ends_a_subagent_that_was_born_unheard_and_is_listed_late(
    seed, absence, parent, stop
):
    async def script(scene):
        turn = await scene.begin_turn()
        if parent == "a subagent":
            root, turn = turn, await scene.spawn(turn)
            await scene.answer(root)
            await scene.sleep(SETTLE_S)
        getattr(scene, absence)()
        child = await scene.spawn(turn)
        child.thread.listed_at = math.inf  # Until its parent's turn ends.
        scene.run_command(child)
        await scene.come_back()
        if stop == "later":
            await scene.sleep(SETTLE_S)
            await scene.answer(turn)
            await scene.sleep(SETTLE_S)
        await scene.stop()

    play(script, seed, REMOTE)


@pytest.mark.parametrize("left_thread", ["is idle", "has another client's turn"])
@pytest.mark.parametrize("new_thread", ["has begun", "has not begun"])
@absences
def test_a_subagent_of_a_thread_that_was_left_is_found_again(
    seed, absence, new_thread, left_thread
):
    async def script(scene):
        left = await scene.used_thread()
        scene.say("/new")
        await scene.sleep(1)
        parent = await scene.their_turn(left)
        child = await scene.spawn(parent)
        await scene.answer(parent)
        if new_thread == "has begun":
            assert await scene.used_thread() is not left
        else:
            scene.hold_from("thread/start")
            scene.say()
            await scene.until_held()
        getattr(scene, absence)()
        if left_thread != "is idle":
            await scene.their_turn(left)
        await scene.come_back()
        await scene.sleep(SETTLE_S)
        status = await scene.host.agent.status("s")
        assert [each.id for each in status.subagents] == [child.thread.id]
        await scene.stop()
        assert child.status == "interrupted"

    play(script, seed, REMOTE)


def test_a_stop_ends_a_subagents_command_that_began_unheard_and_is_not_listed_yet(seed):
    async def script(scene):
        child = await scene.spawn(await scene.begin_turn())
        await scene.sleep(SETTLE_S)
        scene.set_latency(0)
        scene.cut()
        scene.run_command(child, listed_after_s=1)
        await scene.come_back()
        await scene.stop()

    play(script, seed, REMOTE)


@absences
def test_a_stop_ends_a_subagents_command_that_asked_for_approval_unheard(seed, absence):
    async def script(scene):
        parent = await scene.begin_turn()
        child = await scene.spawn(parent)
        await scene.answer(parent)
        await scene.sleep(SETTLE_S)
        getattr(scene, absence)()
        scene.ask_to_run_command(child)
        await scene.come_back()
        await scene.until(lambda: child.thread.commands)
        await scene.answer(child)
        await scene.sleep(SETTLE_S)
        await scene.stop()

    play(script, seed, REMOTE)


# Goals


@pytest.mark.parametrize("fate", ["lost", "turned away", "cut off"])
@pytest.mark.parametrize("cause", ["a stop", "a message"])
def test_an_unanswered_pause_is_repeated(seed, cause, fate):
    async def script(scene):
        turn = await scene.begin_turn("/goal reach {}")
        scene.hold_from("thread/goal/set", status="paused")
        if cause == "a stop":
            has_stopped = scene.ask_to_stop()
        else:
            scene.say(session="waits")
        await scene.until_held()
        await scene.answer(turn)  # So Codex begins the goal's next turn.
        if fate == "cut off":
            scene.cut()
            await scene.come_back()
        else:
            scene.drop_first_held(overloaded=fate == "turned away")
            scene.release()
        if cause == "a stop":
            await scene.until(has_stopped)
            if turn.thread.goal.status != "paused":
                scene.broken("after stop", "the goal is active, and the next resume would wake it")
        else:
            await scene.until(lambda: turn.thread.goal.status == "paused")
            if turn.thread.turn:
                await scene.answer(turn.thread.turn)
            await scene.next_turn("waits")

    play(script, seed, f"{REMOTE},lost_request,overload", slots=1)


def test_a_stop_waits_for_the_recovery_of_a_goals_turn_that_slipped_past_its_pause(seed):
    async def script(scene):
        turn = await scene.begin_turn("/goal reach {}")
        scene.hold_from("thread/goal/set", status="paused")
        has_stopped = scene.ask_to_stop()
        await scene.until_held()
        await scene.answer(turn)
        scene.release()
        scene.hold_from("thread/list")
        await scene.until_held()
        scene.cut()
        await scene.come_back()
        await scene.until(has_stopped)

    play(script, seed, REMOTE)


def test_a_goal_that_the_model_sets_while_a_stop_is_on_its_way_is_paused(seed):
    async def script(scene):
        turn = await scene.begin_turn()
        scene.hold_from("turn/interrupt")
        has_stopped = scene.ask_to_stop()
        await scene.until_held()
        scene.goals.model_sets_one(turn)
        await scene.sleep(1)
        scene.release()
        await scene.until(has_stopped)
        await scene.sleep(SETTLE_S)

    play(script, seed, "goals,stall")


@absences
def test_each_answer_that_a_goal_gave_unheard_becomes_a_reply(seed, absence):
    async def script(scene):
        thread = (await scene.begin_turn("/goal reach {}")).thread
        await scene.sleep(2)
        getattr(scene, absence)()
        for _ in range(3):
            await scene.answer(await scene.until(lambda: thread.turn))
        await scene.come_back()
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


def test_a_goal_that_replaces_another_within_one_read_makes_way_for_a_message(seed):
    async def script(scene):
        turn = await scene.begin_turn("/goal reach {}")
        await scene.sleep(SETTLE_S)
        scene.set_latency(0.01)
        scene.goals.model_completes_it(turn)
        scene.goals.model_sets_one(turn)
        await scene.sleep(1)
        scene.say(session="waits")
        await scene.sleep(SETTLE_S)
        await scene.answer(turn)
        await scene.next_turn("waits")

    play(script, seed, "goals", slots=1)


def test_a_stop_ends_an_orphan_that_a_goals_turn_began_before_it_had_a_run(seed):
    async def script(scene):
        first = await scene.begin_turn("/goal reach {}")
        scene.set_latency(0.2)
        await scene.answer(first)
        second = await scene.next_turn()
        scene.run_command(second).orphan()
        await scene.sleep(SETTLE_S)
        await scene.stop()

    play(script, seed, LOCAL)


def test_a_lane_that_another_clients_turn_has_overfilled_admits_nobody_until_it_has_room(seed):
    async def script(scene):
        thread = await scene.used_thread("shared")
        ours = await scene.begin_turn(session="first")
        theirs = await scene.their_turn(thread)
        await scene.until(lambda: scene.run_of("shared"))
        scene.say(session="waiting")
        await scene.sleep(1)
        await scene.answer(ours)
        await scene.sleep(SETTLE_S)
        await scene.answer(theirs)
        await scene.next_turn("waiting")

    play(script, seed, REMOTE, slots=1)


@pytest.mark.parametrize("killed_after_s", [0, 0.1, 0.2, 0.3, 0.4, 0.6])
def test_a_goal_is_heard_although_the_host_died_as_it_took_up_the_turn_that_set_it(
    seed, killed_after_s
):
    async def script(scene):
        thread = await scene.used_thread()
        scene.set_latency(0.1)
        theirs = await scene.their_turn(thread)
        await scene.until(scene.run_of)
        await scene.sleep(killed_after_s)
        scene.kill_host()
        scene.goals.model_sets_one(theirs)
        await scene.answer(theirs)
        for _ in range(2):
            await scene.answer(await scene.until(lambda: thread.turn))
        await scene.come_back()
        await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


def test_a_finished_goals_answers_are_not_told_again_by_a_later_recovery(seed):
    async def script(scene):
        first = await scene.begin_turn()
        scene.run_command(first)
        await scene.sleep(1)
        scene.kill_host()
        scene.goals.model_sets_one(first)
        await scene.answer(first)
        second = await scene.until(lambda: first.thread.turn)
        scene.goals.model_completes_it(second)
        await scene.answer(second)
        await scene.come_back()
        await scene.sleep(SETTLE_S)
        for absence in (scene.cut, scene.kill_host):
            absence()
            await scene.come_back()
            await scene.sleep(SETTLE_S)

    play(script, seed, REMOTE)


# The judge's excuses go no further than they must


def test_only_another_clients_goal_may_go_on_in_a_thread_that_was_left(seed):
    async def script(scene, whose):
        scene.set_latency(0)
        old = await scene.used_thread()
        scene.say("/new")
        await scene.sleep(0.1)
        ours = await scene.begin_turn()
        old.goal = Goal(
            "reach it", "active", ours.mandate if whose == "ours" else Mandate(math.inf)
        )
        scene.goals.go_on(old)
        scene.say(session="waits")
        await scene.sleep(SETTLE_S)
        await scene.answer(old.turn)

    play(lambda scene: script(scene, "theirs"), seed, "goals", slots=1)
    with pytest.raises(BrokenPromise, match="fair"):
        play(lambda scene: script(scene, "ours"), seed, "goals", slots=1)


def test_an_unconfirmed_stop_excuses_only_the_replies_from_before_it(seed):
    async def script(scene, lost):
        for when in ("before", "after"):
            turn = await scene.begin_turn()
            if when == lost:
                turn.new_answer(in_view=0)  # No frame carries it, so no run can give it.
            await scene.answer(turn)
            await scene.until(lambda: not scene.run_of())
            if when == "before":
                scene.watch.stop_returns("s", 0, SimpleNamespace(unconfirmed=True), False)

    play(lambda scene: script(scene, "before"), seed, REMOTE)
    with pytest.raises(BrokenPromise, match="one reply"):
        play(lambda scene: script(scene, "after"), seed, REMOTE)
