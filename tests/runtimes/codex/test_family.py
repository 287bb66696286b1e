"""The family's step, from observations alone: no server, no harness and no event loop."""

import pytest

import protocol
from harness.queue.model import End, Ending, RunKind
from harness.queue.work import Activity, BackgroundCommand, Goal
from harness.runtimes.codex.family import state
from harness.runtimes.codex.family.items import Deliveries
from harness.runtimes.codex.family.state import (
    STOP,
    Answered,
    EndCommands,
    Failed,
    Family,
    Interrupt,
    PauseGoal,
    Scope,
    StartTurn,
    TakeSnapshot,
    ThreadSnapshot,
    WantQuiet,
    WatchGoal,
)
from harness.runtimes.codex.family.step import LISTED_WITHIN_S, TURN_WAIT_S, step, turn_is_over
from tests.runtimes.codex.test_tracker import CLOSED, A, command, frame, said, stored, user, whole

NOTHING = frozenset()
NO_REPLY = protocol.RequestTimeout("no reply")


class Story:
    """A family whose thread is loaded. Calling it takes steps, and gives their requests."""

    def __init__(self, *, is_remote=False):
        self.family = Family(is_remote=is_remote, interrupt_timeout_s=10)
        self.now, self.reports = 0, []
        self(state.UseThread("thread"), state.Subscribed(missed_work=False), state.ThreadIdle())

    def __call__(self, *observations):
        asked = []
        for observation in observations:
            reports, requests = step(self.family, observation, self.now)
            self.reports += reports
            asked += [each for each in requests if not isinstance(each, state.Wait)]
        return asked

    def after(self, seconds):
        self.now += seconds
        return self(Answered(state.Wait(self.now)))

    def begin_turn(self):
        begin = state.RunBegan(RunKind.TURN, A, ["a"]), state.Attach(), state.BeginTurn(None)
        assert self(*begin) == [StartTurn()]
        self(Answered(StartTurn(), "t"), turn_starts("thread", "t"), *whole(user("a")))

    def spawn(self, child, *, is_subscribed=True):
        return self(state.SubagentFound(child, "thread", "help", None, is_subscribed))

    def snapshot(self, **threads):
        taken = state.Snapshot(threads, self.now, self.family.tick, is_between_runs=False)
        return self(taken, Answered(TakeSnapshot()))


def turn_starts(thread, turn):
    return frame("turn/started", threadId=thread, turn={"id": turn})


def turn_ends(thread, turn, status="interrupted"):
    return frame("turn/completed", threadId=thread, turn={"id": turn, "status": status})


def command_starts(thread, turn):
    return frame("item/started", threadId=thread, turnId=turn, item=command())


def goal_is(status, objective="Win"):
    return frame("thread/goal/updated", goal={"objective": objective, "status": status})


def test_a_stop_is_done_only_when_a_snapshot_from_after_the_last_work_shows_nothing():
    story = Story()
    story.spawn("child")
    assert story(turn_starts("child", "c"), WantQuiet(STOP)) == [Interrupt("child", "c")]
    too_early = state.Snapshot({}, 0, story.family.tick, is_between_runs=False)
    assert story(turn_ends("child", "c")) == [EndCommands("child", NOTHING)]
    assert story(too_early, Answered(EndCommands("child", NOTHING))) == [TakeSnapshot()]
    story.spawn("late")
    assert story.snapshot(late=ThreadSnapshot("active", {})) == [Interrupt("late", "")]
    story(turn_ends("late", "l"), Answered(EndCommands("late", NOTHING)))
    assert not story.family.stop.is_done
    story.snapshot()
    assert (story.family.stop.is_done, story.family.stop.subagents) == (True, {"child", "late"})


@pytest.mark.parametrize(
    ("error", "is_repeated"),
    [(None, False), (NO_REPLY, False), (protocol.NoActiveTurn(-32600, "no active turn"), True)],
)
def test_an_interrupt_is_repeated_only_if_codex_did_not_take_it(error, is_repeated):
    story = Story()
    story.begin_turn()
    [interrupt] = story(state.RunStopping())
    story(Failed(interrupt, error) if error else Answered(interrupt))
    assert story.after(1) == [interrupt] * is_repeated
    assert story.family.stop.failure is None
    story.after(9)
    assert isinstance(story.family.stop.failure, state.StopIgnored)


def test_input_is_not_repeated_on_a_new_connection():
    story = Story(is_remote=True)
    story(state.RunBegan(RunKind.TURN, A, ["a"]), state.Attach(), state.BeginTurn(None))
    assert story(state.ConnectionLost(CLOSED), state.Connected()) + story.after(60) == []


def test_a_pause_is_asked_for_until_codex_shows_it_and_is_no_news():
    story = Story()
    story.begin_turn()
    assert story(goal_is("active")) == [WatchGoal("Win")]
    assert story(Answered(WatchGoal("Win"))) == [PauseGoal("thread")]
    assert story(Failed(PauseGoal("thread"), NO_REPLY)) + story.after(1) == [PauseGoal("thread")]
    assert story(goal_is("paused")) + story.after(60) == []
    assert [each for each in story.reports if isinstance(each, Goal)] == [Goal("Win")]
    [probe] = story(turn_ends("thread", "t", "completed"))
    assert not turn_is_over(story.family)
    story(Answered(probe))
    assert turn_is_over(story.family)


def test_a_goal_that_replaces_a_held_one_is_not_paused_for_it():
    story = Story()
    story.begin_turn()
    story(goal_is("active", "First"), goal_is("active", "Second"))
    assert story(Answered(WatchGoal("First"))) == []
    assert story(Answered(WatchGoal("Second"))) == [PauseGoal("thread")]


@pytest.mark.parametrize(("end", "is_kept"), [(End.COMPLETED, True), (End.ABANDONED, False)])
def test_only_a_command_that_a_finished_run_left_is_spared_by_the_next_stop(end, is_kept):
    story = Story()
    story.begin_turn()
    story(command_starts("thread", "t"), turn_ends("thread", "t", "completed"))
    story(state.RunEnded(Ending(end)))
    assert (
        story.reports[-1] == Activity(background=(BackgroundCommand("call", "make"),))
    ) == is_kept
    spared = frozenset(["call"] * is_kept)
    assert story(WantQuiet(Scope(other_turn=True))) == [EndCommands("thread", spared)]


def test_a_subagent_that_wakes_unheard_is_looked_at_now_and_once_its_commands_are_listed():
    story = Story(is_remote=True)
    story.spawn("child", is_subscribed=False)
    wakes = frame("thread/status/changed", threadId="child", status={"type": "active"})
    assert story(wakes) == [TakeSnapshot()]
    assert story.snapshot(child=ThreadSnapshot("active", {})) == []
    assert story.after(LISTED_WITHIN_S) == [TakeSnapshot()]
    story.snapshot(child=ThreadSnapshot("active", {"call": "make"}))
    story(turn_ends("child", "c", "completed"))
    assert story.reports[-1] == Activity(background=(BackgroundCommand("call", "make", "child"),))


def test_a_snapshot_does_not_undo_the_frames_that_overtook_it():
    story = Story()
    story.spawn("child")
    story(turn_starts("child", "c"), command_starts("child", "c"))
    found = {"child": ThreadSnapshot("active", {"call": "make"})}
    stale = state.Snapshot(found, 0, story.family.tick, is_between_runs=False)
    command_ends = frame("item/completed", threadId="child", turnId="c", item=command("completed"))
    story(command_ends, turn_ends("child", "c", "completed"), stale)
    assert story.family.activity() == Activity()


def test_a_goals_run_ends_if_its_goal_is_paused_before_its_turn_comes():
    story = Story()
    begin = state.RunBegan(RunKind.AGENT, None, []), state.Attach(), state.BeginTurn(Goal("Win"))
    [activate] = story(*begin)
    story(goal_is("active"), Answered(activate), goal_is("paused"))
    story.after(TURN_WAIT_S)
    assert story.family.turn.ending.status is End.FAILED


def test_a_stop_waits_for_the_pause_of_a_subagent_whose_turn_has_ended():
    story = Story()
    story.spawn("child")
    goal = frame(
        "thread/goal/updated", threadId="child", goal={"objective": "x", "status": "active"}
    )
    pause, _ = story(turn_starts("child", "c"), goal, WantQuiet(STOP))
    story(turn_ends("child", "c"), Failed(pause, NO_REPLY))
    assert pause in story.after(1)
    story.snapshot()
    assert not story.family.stop.is_done


def test_a_turn_that_begins_while_the_history_is_read_waits_behind_the_one_found_running():
    story = Story(is_remote=True)
    story.begin_turn()
    story(state.ConnectionLost(CLOSED), state.Detach(), state.Connected(), state.Attach())
    story(turn_ends("thread", "second", "completed"), turn_starts("thread", "third"))
    _, history = stored(user("a"), said("Hi"), status="completed")
    running = protocol.messages.Turn("second")
    story(state.HistoryRead(history, Deliveries(["a"]), running, "t", "lost"))
    unclaimed = story.family.unclaimed
    assert (unclaimed.oldest_id(), unclaimed.has("third")) == ("second", True)
    assert story.family.turn.ending == Ending(End.COMPLETED)


def test_a_repeated_status_does_not_repeat_an_interrupt():
    story = Story(is_remote=True)
    story.spawn("child", is_subscribed=False)
    active = frame("thread/status/changed", threadId="child", status={"type": "active"})
    assert story(active, WantQuiet(STOP), active).count(Interrupt("child", "")) == 1


def test_a_command_is_listed_if_its_id_was_used_before_or_a_stop_came_too_late_for_it():
    story = Story()
    story.begin_turn()
    story(*whole(command("completed")), command_starts("thread", "t"))
    story(turn_ends("thread", "t", "completed"), state.RunStopping())
    story(state.RunEnded(Ending(End.COMPLETED)))
    assert story.family.activity().background == (BackgroundCommand("call", "make"),)


def test_a_probe_that_finds_a_turn_after_one_that_has_come_and_gone_is_waited_for():
    story = Story()
    story.begin_turn()
    story(goal_is("active"), turn_ends("thread", "t", "completed"))
    story(turn_starts("thread", "second"), turn_ends("thread", "second", "completed"))
    assert story(Answered(WatchGoal("Win"))) == [PauseGoal("thread")]
    [probe] = story(goal_is("paused"))
    story(Answered(probe, "third"))
    assert not turn_is_over(story.family)
    story(turn_starts("thread", "third"))
    assert turn_is_over(story.family)


def names_child(method, **item):
    return frame(method, threadId="thread", turnId="t", item={"id": "call", **item})


SPAWNS = {
    "first": names_child(
        "item/completed", type="collabAgentToolCall", tool="spawnAgent", receiverThreadIds=["child"]
    ),
    "second": names_child(
        "item/started", type="subAgentActivity", kind="started", agentThreadId="child"
    ),
}
WAKES = {
    "first": names_child(
        "item/started", type="collabAgentToolCall", tool="sendInput", receiverThreadIds=["child"]
    ),
    "second": names_child(
        "item/started", type="subAgentActivity", kind="interacted", agentThreadId="child"
    ),
}


def first_turn_of_child():
    return turn_starts("child", "old"), turn_ends("child", "old", "completed")


@pytest.mark.parametrize(
    "frames",
    [
        [SPAWNS["first"]],
        [SPAWNS["second"]],
        [SPAWNS["first"], *first_turn_of_child(), WAKES["first"]],
        [SPAWNS["second"], *first_turn_of_child(), WAKES["second"]],
        [WAKES["second"]],
        [SPAWNS["second"], turn_starts("child", "old"), WAKES["second"], turn_ends("child", "old")],
    ],
    ids=["spawned 1", "spawned 2", "woken 1", "woken 2", "loaded again", "task in its mailbox"],
)
def test_a_stop_waits_for_the_turn_of_a_subagent_that_has_been_given_a_task(frames):
    story = Story()
    story(*frames, WantQuiet(STOP))
    story.after(TURN_WAIT_S - 1)
    story.snapshot(child=ThreadSnapshot("idle", {}))
    assert not story.family.stop.is_done
    assert story(turn_starts("child", "c")) == [Interrupt("child", "c")]
    story(turn_ends("child", "c"), Answered(EndCommands("child", NOTHING)))
    story.snapshot()
    assert story.family.stop.is_done


def test_a_message_that_starts_no_turn_is_waited_for_only_so_long():
    story = Story()
    story(SPAWNS["second"], *first_turn_of_child(), WAKES["second"])
    assert len(story.family.activity().subagents) == 1
    story.after(TURN_WAIT_S)
    assert story.family.activity() == Activity()


def test_no_turn_is_expected_of_a_subagent_that_was_faster_than_its_parents_item():
    story = Story()
    story.spawn("child")
    story(*first_turn_of_child(), SPAWNS["first"])
    assert story.family.activity() == Activity()
