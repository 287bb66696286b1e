"""Brings a session's base branch into its worktree, and hands its work on as one commit.

The `publish` command acts on the world, so the record notes it before it starts. Whoever has the
session after a crash finds that note and tells the chat, and never runs the command unasked.
"""

from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from harness.errors import ConfigError, NotAllowed, check_type
from harness.events import Notice
from harness.queue.commands import Command
from harness.queue.text import encodable
from harness.queue.work import Origin
from harness.runtimes.contract import abilities_of
from harness.sessions.job import Job, Unfinished
from harness.sessions.journal import SessionJournal
from harness.sessions.session import Session
from harness.sessions.shell import CommandFailed
from harness.store.records import Publication, PublishState
from harness.team import Plan
from harness.wording import counted, section

PUBLISH_LIMIT_S = 600
MAX_TITLE_CHARS = 200


class SyncReport(Struct, frozen=True):
    """What a sync has brought in.

    Attributes:
        base: The branch that it came from, such as `origin/main`.
        commits: How many commits it brought in, with those that reviewers have put on the published
            branch. With 0, the worktree was up to date.
        conflicts: The files that it has left with a conflict, by their paths in the repository.
    """

    base: str
    commits: int
    conflicts: tuple[str, ...] = ()


class PublishReport(Struct, frozen=True):
    """What was published.

    Attributes:
        commit: The commit's id.
        branch: The local branch that has it.
        output: The end of what the profile's `publish` command printed.
    """

    commit: str
    branch: str
    output: str = ""


# Sync


def start_sync(session: Session, origin: Origin) -> Job[SyncReport]:
    """Call it under the session's lock. Raises `ConfigError` and `NotAllowed`."""
    source = session.workspace.require_source()
    _require_may_write(session, origin.role, Command.SYNC)
    session.require_quiet()
    return session.start_job(Job(Command.SYNC, origin, partial(_sync, session, source)))


async def _sync(session: Session, source: str) -> tuple[SyncReport, str]:
    async with session.workspace.opened(source) as worktree:
        synced = await worktree.sync()
    sources = {synced.base: synced.commits}
    if synced.review:
        sources = {synced.review.base: synced.review.commits} | sources
    report = SyncReport(synced.base, sum(sources.values()), synced.conflicts)
    if not report.commits:
        return report, f"The worktree is up to date with {report.base}."
    lines = [f"Brought in {counted(n, 'commit')} from {name}." for name, n in sources.items() if n]
    if report.conflicts:
        lines += section("Conflicts", report.conflicts)
        lines.append("Ask the agent to resolve them. Until then, nothing can be published.")
    if report.conflicts and not synced.commits:
        lines.append(f"Another /sync then brings in {report.base}.")
    return report, "\n".join(lines)


# Publish


def start_publish(
    session: Session, title: str, origin: Origin, message_id: str | None = None
) -> Job[PublishReport]:
    """Call it under the session's lock. Raises `ConfigError` and `NotAllowed`."""
    source = session.workspace.require_source()
    _require_may_write(session, origin.role, Command.PUBLISH)
    last = session.journal.record.publication
    if last and message_id and last.message_id == message_id:
        # A chat product sends a message again if the host died before it had stored the receipt.
        raise ConfigError(
            "this message has begun a publish already, before the host ended; "
            "to publish again, send a new one"
        )
    if not session.queue.idle:
        raise ConfigError("the session has work; wait for it, or stop it")
    command = session.team.profile(session.journal.record.choices.profile).publish
    work = partial(_publish, session, source, command, check_title(title), origin, message_id)
    return session.start_job(Job(Command.PUBLISH, origin, work))


def check_title(title: str) -> str:
    check_type("title", title, str, "a str")
    if len(title) > MAX_TITLE_CHARS:
        raise ConfigError(f"a title may have {MAX_TITLE_CHARS} characters, not {len(title):,}")
    if not title.strip():
        raise ConfigError("publishing needs a title, as in /publish Fix the login")
    has_controls = any(char < " " or "\x7f" <= char <= "\x9f" for char in title.strip())
    if has_controls or encodable(title) != title:
        raise ConfigError(f"a title must be one line of text, not {title!a:.60}")
    return title.strip()


async def _publish(
    session: Session,
    source: str,
    command: str | None,
    title: str,
    origin: Origin,
    message_id: str | None,
) -> tuple[PublishReport, str]:
    journal, workspace = session.journal, session.workspace
    if not await workspace.has_begun(source):
        raise ConfigError("the session has no change to publish")
    requesters = list(journal.record.requesters)
    if not requesters and origin.sender:
        requesters = [origin.sender]
    async with workspace.opened(source) as worktree:
        if command:
            await worktree.refuse_agents_programs()
        quiet = not workspace.has_writers
        made = await worktree.publish(title, requested_by=requesters, quiet=quiet)
    last = journal.record.publication
    if last and last.commit == made.commit and last.state is PublishState.DONE:
        raise ConfigError(f"all is published already, as {made.commit[:10]} on {made.branch}")
    if made.is_new:
        journal.update(requesters={})
    report = PublishReport(made.commit, made.branch)
    publication = Publication(made.commit, PublishState.DONE, message_id, origin.route)
    where = f"{made.commit[:10]} on the branch {made.branch}"
    if command is None:
        journal.update(publication=publication)
        return report, f"Committed {where}, in the server's repository."
    variables = {
        "MIDTURN_COMMIT": made.commit,
        "MIDTURN_BRANCH": made.branch,
        "MIDTURN_TITLE": title,
    }
    state = PublishState.FAILED
    try:
        journal.update(publication=replace(publication, state=PublishState.RUNNING))
        await journal.flush()
        run = workspace.shell.run
        output = await run("publish", command, Path(source), PUBLISH_LIMIT_S, variables)
        state = PublishState.DONE
    except CommandFailed as error:
        raise Unfinished(f"the commit is {where}, but {error}") from error
    finally:
        journal.update(publication=replace(publication, state=state))
    return replace(report, output=output), f"Published {where}.\n{output}".rstrip()


def report_cut_off_publish(journal: SessionJournal) -> None:
    """Tell the chat if the session's last host has died while the `publish` command ran."""
    last = journal.record.publication
    if last is None or last.state is not PublishState.RUNNING:
        return
    text = (
        f"The host ended while it was publishing {last.commit[:10]}, so that may or may not have "
        "gone through. Look first: /publish runs the command again."
    )
    routes = Origin(route=last.route).routes
    journal.emit(Notice(code="publish_unconfirmed", text=text, routes=routes))
    journal.update(publication=replace(last, state=PublishState.FAILED))


def only_reads(plan: Plan) -> bool:
    return (plan.setup.sandbox or abilities_of(plan.runtime).own_setup.sandbox) == "read-only"


def _require_may_write(session: Session, role: str | None, command: Command) -> None:
    """The host has no role, and may do anything."""
    if role is None:
        return
    if only_reads(session.team.plan(session.journal.record.choices, role)):
        raise NotAllowed(f"the role {role} may only read here, so it may not {command}")
