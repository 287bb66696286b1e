"""Makes the commits that are handed on for review. They have none of the runs' history."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from msgspec import Struct

from harness.workspaces import filters, staging
from harness.workspaces.branch import Branch, Position, own_ref
from harness.workspaces.git import WorktreeError, one_line, some_of
from harness.workspaces.history import FileChange

_MAX_PUBLISHED = 10


class Published(Struct, frozen=True):
    commit: str
    branch: str
    base: str
    is_new: bool
    files: tuple[FileChange, ...]


async def publish(
    branch: Branch, at: Position, title: str, requested_by: Sequence[str]
) -> Published:
    """The files have been saved."""
    repository, history, state = branch.repository, branch.copy.history, branch.state
    published_ref = own_ref(branch.name, "published")
    await branch.refuse_unresolved(at)
    since, until, _ = await branch.taking(at.tip, at)
    files = await history.counts(since, until)
    await _refuse_clear_text(branch, at, await history.paths(since, until, "--diff-filter=d"))
    last = (await repository.refs(published_ref)).get(published_ref)
    if not files and (last is None or await history.has_all_of(at.target.commit, last)):
        raise WorktreeError(f"there is no change that {at.target.name} lacks")
    commit = await _commit_to_publish(branch, at, last, _message(title, requested_by))
    async with repository.git.repository_turn:
        name = state.published_branch = await _readable_branch(branch, title, last, commit)
        if at.tip not in state.published_from:
            state.published_from = [*state.published_from, at.tip][-_MAX_PUBLISHED:]
        await branch.stored.store()
        await repository.move({published_ref: commit, f"refs/heads/{name}": commit})
    await _warn_of_unpushed(branch, at)
    return Published(commit, name, at.target.name, commit != last, files)


async def _commit_to_publish(branch: Branch, at: Position, last: str | None, message: str) -> str:
    repository, target = branch.repository, at.target.commit
    bases = await repository.merge_bases(at.tip, target)
    parents = [last] if last else []
    for base in bases or [at.base]:
        if last is None or not await repository.contains(last, base):
            parents.append(base)
    tree = await branch.copy.private.tree_of(at.tip)
    if last and parents == [last] and tree == await branch.copy.private.tree_of(last):
        commit = last
    else:
        commit = await branch.copy.private.commit(tree, parents, message, _users_identity(branch))
    if await repository.merge_bases(commit, target) != bases:
        # Merging this would start elsewhere than the diff does, and could change other files.
        shown = await branch.copy.history.merge(target, at.tip)
        if shown.conflicts or shown != await branch.copy.history.merge(target, commit):
            raise WorktreeError(f"{at.target.name} has moved since the last publish; sync first")
    return commit


async def _readable_branch(branch: Branch, title: str, last: str | None, commit: str) -> str:
    """The last one, unless a person has checked it out or moved it."""
    repository, name = branch.repository, branch.state.published_branch
    if name:
        ref = f"refs/heads/{name}"
        found = (await repository.refs(ref)).get(ref)
        if found == commit:
            return name
        if found in (None, last) and not await repository.checked_out_in(ref):
            return name
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", title[:200]).lower())
    stem = await repository.branch_prefix() + ("-".join(words)[:48].strip("-") or "change")
    taken = await repository.refs(f"refs/heads/{stem}*", f"refs/remotes/*/{stem}*")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not any(ref.endswith(f"/{name}") for ref in taken))


def _users_identity(branch: Branch) -> dict[str, str]:
    name, email = map(branch.repository.settings.get, ("user.name", "user.email"))
    if not (name and email):
        return {}
    return {
        "GIT_AUTHOR_NAME": name,
        "GIT_AUTHOR_EMAIL": email,
        "GIT_COMMITTER_NAME": name,
        "GIT_COMMITTER_EMAIL": email,
    }


async def _refuse_clear_text(branch: Branch, at: Position, paths: list[bytes]) -> None:
    """The base branch may have begun to encrypt a file after the session saved it."""
    private = branch.copy.private
    if private.filters - {filters.LFS}:
        named = await private.filters_of(paths, at.tip)
        if bare := await staging.unprotected(private, paths, named, at.target.commit):
            raise WorktreeError(
                f"{some_of(bare)} would miss the filter that {at.target.name} names; sync first"
            )


async def _warn_of_unpushed(branch: Branch, at: Position) -> None:
    upstream = at.target.upstream
    if upstream and await branch.repository.has(upstream):
        count = await branch.repository.count(at.base, lacking_in=upstream)
        if count:
            branch.copy.notify(
                "worktree_base_not_pushed",
                f"The checkout's {at.target.name} is not fully pushed. A push of this branch "
                f"takes {count} of its commits along, which the diff does not show.",
            )


def _message(title: str, requested_by: Sequence[str]) -> str:
    names = dict.fromkeys(filter(None, map(one_line, requested_by)))
    trailers = "\n".join(f"Requested-by: {name}" for name in names)
    return f"{one_line(title)}\n\n{trailers}".strip()
