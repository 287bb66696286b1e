"""What an agent's stored history proves."""

from harness.events import ReplySuperseded
from harness.queue.facts import Entered, Missing, Replied, Seen
from harness.runtimes.child.deliveries import Author, HistoryEntry, facts_from_history, label_of


def user(delivery_id):
    return HistoryEntry(Author.USER, f"{label_of(delivery_id)}\nyes")


def model(text=""):
    return HistoryEntry(Author.MODEL, text)


def seen(*deliveries):
    return Seen(frozenset(deliveries))


def test_only_output_after_a_delivery_shows_that_it_was_seen():
    history = [user("old"), model("OK"), user("a"), model(), user("b")]
    assert facts_from_history(history, "abc") == [
        Entered("a"),
        seen("a"),
        Entered("b"),
        Missing("c"),
    ]


def test_a_label_that_the_model_repeats_proves_nothing():
    assert facts_from_history([model(label_of("a"))], "a") == [Missing("a")]


def test_each_reply_answers_what_stands_before_it():
    history = [user("old"), model("OK"), user("a"), model("OK"), user("b"), model("OK")]
    assert facts_from_history(history, "ab", ["OK", "OK"]) == [
        *(Entered("a"), seen("a"), Replied("OK")),
        *(Entered("b"), seen("a", "b"), Replied("OK")),
    ]


def test_a_reply_that_the_history_lacks_was_cut_off_unless_it_is_the_last():
    facts = facts_from_history(
        [user("a"), user("b"), model("Other words")], "ab", ["Half an", "The answer"]
    )
    assert facts == [
        ReplySuperseded(text="Half an"),
        *(Entered("a"), Entered("b"), seen("a", "b"), Replied("The answer")),
    ]
