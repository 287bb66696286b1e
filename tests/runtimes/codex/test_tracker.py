"""The turn tracker, from frames alone: no server, no harness and no event loop."""

import ast
import itertools
from pathlib import Path

import msgspec
import pytest

import protocol
from harness import events
from harness.events import TextDelta
from harness.queue.facts import Entered, Marked, Missing, Replied, Seen, Steerable
from harness.queue.model import Delivery, End, Ending, Part, RunKind
from harness.runtimes.codex.family import items as item_reading
from harness.runtimes.codex.family import state, step
from harness.runtimes.codex.family import turn as turn_tracking
from harness.runtimes.codex.family.items import Deliveries
from harness.runtimes.codex.family.turn import (
    SIGN_TRANSITIONS,
    TRANSITIONS,
    IllegalStep,
    TurnState,
    TurnTracker,
)
from harness.runtimes.codex.stored_turns import History, StoredItem
from protocol import Notification, messages

A = Delivery("a", (Part("first"),))
B = Delivery("b", (Part("second"),))
COMPLETED = Ending(End.COMPLETED)
CLOSED = protocol.ConnectionClosed("gone")


def frame(method, **params):
    raw = msgspec.Raw(msgspec.json.encode({"threadId": "thread", **params}))
    return Notification(method, raw).typed()


def turn_started(turn="t"):
    return frame("turn/started", turn={"id": turn})


def turn_completed(turn="t", status="completed"):
    return frame("turn/completed", turn={"id": turn, "status": status})


def started(item, turn="t"):
    return frame("item/started", turnId=turn, item=item)


def completed(item, turn="t"):
    return frame("item/completed", turnId=turn, item=item)


def whole(item, turn="t"):
    return started(item, turn), completed(item, turn)


def delta(text, turn="t"):
    return frame("item/agentMessage/delta", turnId=turn, itemId="m", delta=text)


def user(client_id):
    return {"type": "userMessage", "id": f"user-{client_id}", "clientId": client_id}


def said(text):
    return {"type": "agentMessage", "id": f"said-{text}", "text": text}


def command(status="inProgress"):
    fields = {"command": "make", "processId": "7", "status": status}
    return {"type": "commandExecution", "id": "call", **fields}


def hear(tracker, *frames):
    for event in frames:
        tracker.hear(event)
    return [fact for fact in tracker.items.take_facts() if not isinstance(fact, Marked)]


def starting(kind=RunKind.TURN, opening=A):
    tracker = TurnTracker(kind, opening)
    tracker.attach()
    tracker.want()
    tracker.start()
    return tracker


def running():
    tracker = starting()
    tracker.start_accepted("t")
    hear(tracker, turn_started(), *whole(user("a")))
    return tracker


def reconnect(tracker):
    tracker.doubt(CLOSED)
    tracker.detach()
    tracker.attach()


def stored(*items, status="inProgress"):
    turn = messages.Turn("t", status)
    return turn, History([StoredItem(turn, messages.parse_item(item)) for item in items])


def find_ended(tracker, items, *pending):
    tracker.find_ended(items, Deliveries(pending), None, "it died")
    return hear(tracker)


def test_a_plain_turn_goes_through_its_states():
    tracker = starting()
    tracker.start_accepted("t")
    assert (tracker.state, tracker.items.take_facts()) == (TurnState.NAMED, [Marked("t")])
    assert (hear(tracker, turn_started()), tracker.state) == ([Steerable()], TurnState.BEGUN)
    assert (hear(tracker, started(user("a"))), tracker.is_safe_to_interrupt) == ([], False)
    assert hear(tracker, completed(user("a"))) == [Entered("a")]
    assert (tracker.state, tracker.is_safe_to_interrupt) == (TurnState.RUNNING, True)
    assert hear(tracker, *whole(said("Hi")), turn_completed()) == [Seen(), Replied("Hi")]
    assert (tracker.state, tracker.outcome) == (TurnState.ENDED, COMPLETED)
    assert not tracker.was_stopped


@pytest.mark.parametrize("place", range(8))
def test_the_reply_to_the_start_may_come_anywhere_among_the_events(place):
    answer = started(said("Hi")), delta("Hi"), completed(said("Hi"))
    frames = [turn_started(), *whole(user("a")), *answer, turn_completed()]
    tracker = starting()
    facts = hear(tracker, *frames[:place])
    tracker.start_accepted("t")
    facts += hear(tracker, *frames[place:])
    facts.remove(Steerable())
    assert facts == [Entered("a"), Seen(), TextDelta(text="Hi"), Replied("Hi")]
    assert tracker.outcome == COMPLETED


def test_a_lost_reply_leaves_the_turn_in_doubt_unless_its_echo_has_named_it():
    unnamed, named = starting(), starting()
    hear(named, *whole(user("a")))
    for tracker in (unnamed, named):
        tracker.start_failed(protocol.RequestTimeout("no reply"))
    assert (unnamed.state, named.state, named.id) == (TurnState.IN_DOUBT, TurnState.RUNNING, "t")


def test_a_strangers_turn_is_not_taken_for_ours():
    tracker = starting()
    theirs = [*whole(user("z"), "other"), *whole(said("No"), "other"), turn_completed("other")]
    assert hear(tracker, turn_started("other"), *theirs, turn_started()) == []
    tracker.start_accepted("t")
    assert (hear(tracker), tracker.outcome) == ([Steerable()], None)


def test_a_compaction_is_named_by_its_start_and_seen_at_its_end():
    tracker = starting(RunKind.COMPACT)
    assert hear(tracker, turn_started(), turn_completed()) == [Entered("a"), Steerable(), Seen()]


def test_a_review_is_followed_under_one_id_and_interrupted_under_the_other():
    tracker = starting(RunKind.REVIEW)
    tracker.start_accepted("t")
    hear(tracker, turn_started("inner"))
    assert (tracker.id, tracker.started_id) == ("t", "inner")
    assert (hear(tracker, turn_completed("inner")), tracker.outcome) == ([], None)
    verdict = {"type": "exitedReviewMode", "id": "x", "review": "Fine."}
    facts = hear(tracker, *whole(verdict), completed(said("raw")), turn_completed())
    assert facts == [Seen(), Replied("Fine.")]


def test_an_earlier_turns_command_and_text_are_not_ours():
    tracker = running()
    hear(tracker, started(command()))
    assert hear(tracker, completed(command("completed"), "old"), delta("x", "old")) == []
    assert not tracker.takes_text(delta("x", "old"))
    assert list(tracker.items.open_tools) == ["call"]


def test_a_message_before_a_tool_is_commentary():
    facts = hear(running(), *whole(said("Looking")), started(command()))
    assert events.Commentary(text="Looking") in facts
    assert Replied("Looking") not in facts


def test_an_answer_that_a_steer_cuts_off_is_superseded():
    tracker = running()
    hear(tracker, started(said("")))
    assert tracker.takes_text(delta("Hal")) and tracker.takes_text(delta("f"))
    tracker.queue_steer(B)
    tracker.send_steer(B)
    assert hear(tracker, *whole(user("b"))) == [events.ReplySuperseded(text="Half"), Entered("b")]


def test_a_scripts_tool_does_not_show_that_a_steer_was_seen():
    tracker = running()
    tracker.queue_steer(B)
    facts = hear(tracker, *whole(user("b")), started(command() | {"id": "exec-1"}))
    assert facts[:2] == [Entered("b"), Seen(frozenset("a"))]


def test_another_clients_message_is_never_reported():
    tracker = running()
    assert hear(tracker, *whole(user("z"))) == []
    reconnect(tracker)
    _, items = stored(user("earlier"), user("a"), user("z"), status="interrupted")
    assert find_ended(tracker, items, "a") == [Entered("a")]


def test_a_steer_after_the_end_is_not_sent():
    tracker = running()
    hear(tracker, turn_completed())
    tracker.queue_steer(B)
    tracker.send_steer(B)
    assert not tracker.items.unechoed


def test_a_stop_ends_commands_and_hears_of_it_after_the_turn():
    tracker = running()
    hear(tracker, started(command()))
    tracker.items.stopping = True
    hear(tracker, turn_completed(status="interrupted"))
    assert tracker.was_stopped
    [ended] = hear(tracker, completed(command("failed")))
    assert (ended.status, tracker.items.open_tools) == ("cancelled", {})


def test_the_first_outcome_stands():
    ended, doubted = running(), running()
    hear(ended, turn_completed())
    ended.doubt(CLOSED)
    doubted.doubt(CLOSED)
    hear(doubted, turn_completed())
    assert (ended.state, ended.outcome) == (TurnState.ENDED, COMPLETED)
    assert (doubted.state, doubted.outcome) == (TurnState.IN_DOUBT, CLOSED)


def test_a_turn_is_picked_up_and_what_was_both_stored_and_heard_is_told_once():
    tracker = running()
    reconnect(tracker)
    assert hear(tracker, *whole(command("completed")), started(said("Done"))) == []
    tracker.find_running(*stored(user("a"), command("completed")), Deliveries(["a"]))
    assert tracker.state is TurnState.PICKED_UP
    facts = hear(tracker, completed(said("Done")), turn_completed())
    told = [Entered, Seen, events.ToolStarted, events.ToolEnded, Seen, Replied]
    assert ([type(fact) for fact in facts], tracker.outcome) == (told, COMPLETED)


@pytest.mark.parametrize(("output", "end"), [((), End.LOST), (whole(said("Hi")), End.COMPLETED)])
def test_a_turn_picked_up_in_silence_must_speak_to_count_as_completed(output, end):
    tracker = running()
    reconnect(tracker)
    tracker.find_running(*stored(user("a")), Deliveries(["a"]))
    assert tracker.state is TurnState.PICKED_UP_SILENT
    hear(tracker, *output, turn_completed())
    assert tracker.outcome.status is end


@pytest.mark.parametrize(("answered", "replies"), [((), [Replied("Hi")]), (["a"], [])])
def test_a_recovery_gives_a_stored_answer_unless_it_was_given(answered, replies):
    tracker = TurnTracker(RunKind.RECOVER, None, ["a"])
    tracker.attach()
    turn, items = stored(user("a"), said("Hi"), status="completed")
    tracker.find_ended(items, Deliveries(["a"], answered), turn.id, "")
    assert hear(tracker) == [Entered("a"), Seen(frozenset("a")), *replies]
    assert tracker.outcome == COMPLETED


def test_a_recovery_does_not_take_the_ending_of_another_clients_later_turn():
    tracker = TurnTracker(RunKind.RECOVER, None, ["a"])
    tracker.attach()
    _, items = stored(user("a"), status="interrupted")
    theirs = messages.Turn("theirs", "completed")
    items.items.extend(
        StoredItem(theirs, messages.parse_item(it)) for it in (user("z"), said("Hi"))
    )
    tracker.find_ended(items, Deliveries(["a"]), theirs.id, "it died")
    assert tracker.outcome == Ending(End.LOST, "it died")


def test_a_recovery_does_not_take_the_ending_of_a_goals_later_turn():
    tracker = TurnTracker(RunKind.RECOVER, None, ["a"])
    tracker.attach()
    _, history = stored(user("a"), said("So far"), status="interrupted")
    later = messages.Turn("later", "completed")
    history.items.append(StoredItem(later, messages.parse_item(said("Done"))))
    tracker.find_ended(history, Deliveries(["a"], ["a"]), later.id, "it died")
    assert tracker.outcome == Ending(End.LOST, "it died")


def test_a_turn_that_shows_none_of_the_deliveries_answers_no_message():
    tracker = TurnTracker(RunKind.RECOVER, None, ["a"])
    tracker.attach()
    tracker.find_running(*stored(command("completed")), Deliveries(["a"]))
    facts = hear(tracker, *whole(said("Hi")), turn_completed())
    assert (facts[-1], tracker.outcome.status) == (events.Reply(text="Hi"), End.LOST)


def test_a_turn_that_was_found_running_takes_no_steer_before_the_opening_message():
    tracker = starting()
    reconnect(tracker)
    tracker.find_running(*stored(user("z"), said("Hi")), Deliveries(["a"]))
    assert Steerable() not in hear(tracker, *whole(command("completed")))
    assert Steerable() in hear(tracker, *whole(user("a")))


def test_commentary_that_was_heard_is_no_answer_although_its_command_is_stored_late():
    tracker = running()
    tracker.queue_steer(B)
    hear(tracker, *whole(said("Looking")), started(command()))
    reconnect(tracker)
    items = user("a"), said("Looking"), user("b"), command("completed"), said("Done")
    _, history = stored(*items, status="completed")
    assert answers_of(find_ended(tracker, history, "a", "b")) == ["Done"]


def answers_of(facts):
    return [fact.text for fact in facts if isinstance(fact, Replied)]


@pytest.mark.slow
@pytest.mark.parametrize("successor", ["the same host", "another host"])
def test_a_gap_at_any_place_changes_no_answer(successor):
    kinds = [
        said("Hi"),
        said("Hi") | {"phase": "final_answer"},
        said("Hi") | {"phase": "commentary"},
        {"type": "plan", "text": "Plan"},
        {"type": "fileChange", "status": "completed"},
        user("z"),
    ]
    for chosen in itertools.product(kinds, repeat=4):
        items = [item | {"id": str(place)} for place, item in enumerate(chosen)]
        items.append(said("Hi"))
        frames = [event for item in items for event in whole(item)]
        wanted = answers_of(hear(running(), *frames, turn_completed()))
        _, history = stored(user("a"), *items, status="completed")
        for place in range(len(frames) + 1):
            tracker = running()
            tracker.items.keeps_bookmark = True
            tracker.items.enter_turn("t")
            given = hear(tracker, *frames[:place])
            if successor == "another host":
                bookmark, tracker = tracker.items.bookmark, TurnTracker(RunKind.RECOVER, None, "a")
                tracker.items.keeps_bookmark, tracker.items.bookmark = True, bookmark
                tracker.last_id = "t"
                tracker.attach()
            else:
                reconnect(tracker)
            given += find_ended(tracker, History(history.items, {"t"}), "a")
            assert answers_of(given) == wanted, (items, place)


@pytest.mark.parametrize(("sent", "missing"), [(True, [Missing("b")]), (False, [])])
def test_a_steer_is_missing_after_a_crash_only_if_it_had_left_us(sent, missing):
    tracker = running()
    tracker.queue_steer(B)
    if sent:
        tracker.send_steer(B)
    reconnect(tracker)
    _, items = stored(user("a"), status="interrupted")
    assert find_ended(tracker, items, "a", "b") == [Entered("a"), *missing]
    assert tracker.outcome == Ending(End.LOST, "it died")


@pytest.mark.parametrize(
    ("text", "error", "reason"),
    [
        ('a "b"\nc', r'bad string "a \"b\"\nc"', "bad string [message]"),
        ("my private words", "cannot take my private words", "cannot take [message]"),
        ("a", "a bad value `a`", "a bad value [message]"),
    ],
)
def test_a_refusal_does_not_quote_the_message(text, error, reason):
    tracker = starting(opening=Delivery("a", (Part(text),)))
    tracker.start_failed(protocol.RpcError(-32600, error))
    assert tracker.outcome == Ending(End.FAILED, f"Codex did not start the run: {reason}")


def test_a_step_out_of_order_raises_and_changes_nothing():
    with pytest.raises(IllegalStep, match="DETACHED cannot START"):
        TurnTracker(RunKind.TURN, A).start()
    tracker = running()
    with pytest.raises(IllegalStep, match="RUNNING cannot START"):
        tracker.start()
    with pytest.raises(IllegalStep, match="RUNNING cannot FIND_RUNNING"):
        tracker.find_running(*stored(user("a"), said("Hi")), Deliveries(["a"]))
    assert (tracker.state, hear(tracker)) == (TurnState.RUNNING, [])


@pytest.mark.parametrize("kind", [RunKind.TURN, RunKind.REVIEW, RunKind.COMPACT])
def test_no_order_of_frames_is_illegal_or_gives_an_answer_twice(kind):
    frames = [turn_started(), completed(user("a")), completed(said("Hi"))]
    frames += [turn_completed(), turn_completed(status="failed")]
    for order in itertools.permutations(frames):
        tracker = starting(kind)
        facts = hear(tracker, *order)
        tracker.start_accepted("t")
        facts += hear(tracker)
        assert tracker.state is TurnState.ENDED
        assert facts.count(Replied("Hi")) <= 1


def test_every_state_has_a_row_and_a_way_in():
    targets = {state for row in TRANSITIONS.values() for state in row.values()}
    assert set(TRANSITIONS) == targets | set(SIGN_TRANSITIONS.values()) == set(TurnState)


def test_the_pure_modules_import_nothing_that_waits_sends_or_reads_a_clock():
    names = set()
    for module in (state, step, turn_tracking, item_reading):
        path = Path(module.__file__)
        for node in ast.walk(ast.parse(path.read_text())):
            assert not isinstance(node, ast.AsyncFunctionDef), path
            if isinstance(node, ast.Import | ast.ImportFrom):
                names |= {getattr(node, "module", None), *(alias.name for alias in node.names)}
    assert "deque" in names
    assert names.isdisjoint({"anyio", "time", "os", "logging", "Run", "CodexClient", "Link"})
