"""The verdict on every kind of delivered message, for every way in which its run can end."""

import copy
import functools
import itertools
from typing import NamedTuple

import msgspec

from harness.queue.entry import Entry
from harness.queue.message import SHUTDOWN, STOPPED, SUPERSEDED, Kind, Message, Outcome, Reason
from harness.queue.model import End, Ending, State, Via
from harness.queue.settings import Mode
from harness.queue.transitions import Stage
from harness.queue.verdicts import (
    MAX_TRIES,
    VERDICTS,
    Close,
    Standing,
    Verdict,
    outcome_of,
    verdict_on,
)

CAUSES = None, STOPPED, SHUTDOWN, SUPERSEDED, Reason("timeout", "too slow")


class Case(NamedTuple):
    entry: Entry
    end: End
    cause: Reason | None
    verdict: Verdict
    outcome: Outcome | None


def entries():
    choices = {
        "message": [Message("m", "", kind=kind) for kind in (Kind.CHAT, Kind.REVIEW, Kind.RESULT)],
        "stage": [Stage.SENDING, Stage.SENT, Stage.ENTERED, Stage.SEEN],
        "mode": [Mode.STEER, Mode.STEER_BACKLOG],
        "tries": [0, MAX_TRIES],
        "pauses": [0, 1],
        "withdrawn": [None, STOPPED],
    }
    for values in itertools.product(*choices.values()):
        fields = dict(zip(choices, values, strict=True))
        yield Entry(**fields, delivery="opening", via=Via.START)
        yield Entry(**fields, delivery="later", via=Via.STEER)


def judge(entry, end, cause):
    verdict = verdict_on(entry, "opening", Ending(end, "why"), cause)
    return Case(entry, end, cause, verdict, outcome_of(verdict, entry, Ending(end, "why"), cause))


@functools.cache
def cases():
    return [judge(*each) for each in itertools.product(entries(), End, CAUSES)]


def ending_as(state):
    found = [case for case in cases() if case.outcome and case.outcome.state is state]
    assert found
    return found


def test_the_table_has_every_cell_and_every_verdict_is_given():
    cells = {(standing, close) for standing, row in VERDICTS.items() for close in row}
    assert cells == set(itertools.product(Standing, Close))
    assert {case.verdict for case in cases()} == set(Verdict)


def test_judging_changes_nothing_and_repeats_itself():
    for entry in entries():
        before = copy.copy(entry)
        for end, cause in itertools.product(End, CAUSES):
            assert judge(entry, end, cause) == judge(entry, end, cause)
        assert msgspec.structs.astuple(entry) == msgspec.structs.astuple(before)


def test_only_what_was_seen_by_a_run_that_completed_is_answered():
    found = {(case.entry.stage, case.end) for case in ending_as(State.ANSWERED)}
    assert found == {(Stage.SEEN, End.COMPLETED)}


def test_only_what_was_stopped_unseen_is_cancelled():
    for case in ending_as(State.CANCELLED):
        assert case.entry.withdrawn and case.entry.stage is not Stage.SEEN
        assert case.end is not End.ABANDONED


def test_every_other_outcome_has_a_reason():
    outcomes = {case.outcome for case in cases()} - {None, Outcome(State.ANSWERED)}
    assert all(outcome.state.final and outcome.reason.text for outcome in outcomes)


def test_nothing_goes_on_that_was_stopped_or_may_have_been_read_unless_its_mode_asks_for_that():
    for case in cases():
        if case.outcome:
            continue
        assert not case.entry.withdrawn
        if case.entry.stage is Stage.SEEN or case.end is End.ABANDONED:
            assert (case.entry.mode, case.entry.via) == (Mode.STEER_BACKLOG, Via.STEER)
            assert case.verdict is Verdict.RERUN


def test_a_backlog_steer_is_owed_its_run_after_a_redelivery_and_not_after_a_continuation():
    fields = {"stage": Stage.SEEN, "mode": Mode.STEER_BACKLOG, "via": Via.STEER, "tries": 1}
    for redelivered, verdict in ((True, Verdict.RERUN), (False, Verdict.ANSWER)):
        entry = Entry(Message("m", ""), redelivered=redelivered, continued=True, **fields)
        assert judge(entry, End.COMPLETED, None).verdict is verdict
    never_left = Entry(Message("m", ""), **fields)  # A crash has cost it a try all the same.
    assert judge(never_left, End.COMPLETED, None).verdict is Verdict.RERUN


def test_tries_run_out():
    for case in cases():
        if case.verdict is Verdict.RETRY:
            assert (case.outcome is None) == (case.entry.tries < MAX_TRIES)
