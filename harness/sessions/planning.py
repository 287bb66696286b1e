"""Chooses the plan for a run that is starting, and the conversation that it goes on in."""

from harness.errors import ConfigError
from harness.events import Notice
from harness.sessions.journal import SessionJournal
from harness.store.records import SessionRecord
from harness.team import Plan, Team


def plan_work_under_way(team: Team, record: SessionRecord, role: str | None) -> Plan:
    """It is in the old conversation, and must be followed or stopped whatever has changed."""
    try:
        return plan_continuation(team, record, role)
    except ConfigError:
        return team.least_plan(record, role)


def plan_continuation(team: Team, record: SessionRecord, role: str | None) -> Plan:
    """Its messages are in the history of the runtime that had the last run."""
    plan = team.plan(record.choices, role)
    if plan.runtime is not team.holder(record):
        raise ConfigError("the session has moved to another runtime, which never had this work")
    return plan


def plan_new_run(team: Team, journal: SessionJournal, role: str | None) -> Plan:
    plan = team.plan(journal.record.choices, role)
    record = journal.record
    if plan.runtime is not team.holder(record) and record.thread and not record.fresh:
        text = (
            "The profile has another runtime, so the session goes on without its earlier context."
        )
        journal.emit(Notice(code="context_lost", text=text, routes=record.work.origin.routes))
        start_conversation(journal)
    if record.checkpoints and not plan.worktree:
        journal.update(checkpoints=())  # No undo could take this run's files back.
    if record.held_by != holder_name(team, plan):
        journal.update(held_by=holder_name(team, plan))
    return plan


def holder_name(team: Team, plan: Plan) -> str | None:
    if plan.runtime is team.runtime:
        return None
    return plan.profile


def start_conversation(journal: SessionJournal) -> None:
    move_to_thread(journal, None)
    journal.update(fresh=False, checkpoints=())
    journal.transcript().replace([])


def move_to_thread(journal: SessionJournal, thread: str | None) -> None:
    journal.note_thread(journal.record.thread)  # An earlier release may have stored the record.
    journal.note_thread(thread)
    journal.update(thread=thread)
