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


class Review(Struct, frozen=True):
    """The published branch as the remote has it, perhaps with reviewers' commits."""

    name: str
    commit: str
    last: str
    """The last commit that was published. Its push may have failed."""


async def fetch_review(branch: Branch, at: Position) -> None:
    """A branch that the remote had, and has deleted, is not used again."""
    repository, ref = branch.repository, _tracking_ref(branch, at)
    remote = repository.push_remote(at.target)
    if ref and remote:
        was_there = ref in await repository.refs(ref)
        # With a pattern, a missing branch is no error.
        refspec = f"+refs/heads/{branch.state.published_branch}*:{ref}*"
        await repository.fetch(remote, refspec, options=["--prune"])
        if was_there and ref not in await repository.refs(ref):
            await branch.end_review()


async def open_review(branch: Branch, at: Position) -> Review | None:
    """As last fetched. This ends a review whose branch has been merged or rewritten."""
    repository, ref = branch.repository, _tracking_ref(branch, at)
    last = await _last_published(branch)
    if last is None:
        return None
    commit = (await repository.refs(ref)).get(ref) if ref else None
    is_over = await _is_taken(branch, at, last)
    if commit and commit != last and not is_over:
        shared = await repository.merge_bases(last, commit)
        is_ours = not all([await repository.contains(at.target.commit, c) for c in shared])
        is_over = not is_ours or await _is_taken(branch, at, commit)
    if is_over:
        await branch.end_review()
    elif ref and commit:
        return Review(ref.removeprefix("refs/remotes/"), commit, last)
    return None


async def reviewers_commits(branch: Branch, at: Position, review: Review) -> int:
    """How many the session has yet to bring in."""
    known = f"^{at.tip}", f"^{review.last}"
    return int(await branch.repository.run("rev-list", "--count", review.commit, *known, "--"))


def _tracking_ref(branch: Branch, at: Position) -> str | None:
    remote, name = branch.repository.push_remote(at.target), branch.state.published_branch
    return f"refs/remotes/{remote}/{name}" if remote and name else None


async def _last_published(branch: Branch) -> str | None:
    ref = own_ref(branch.name, "published")
    found = await branch.repository.refs(ref)
    if branch.state.published_branch is None:
        await branch.repository.delete(found)
        return None
    return found.get(ref)


async def _is_taken(branch: Branch, at: Position, commit: str) -> bool:
    """A commit that changes nothing, as after an undo, only looks as if it had been squashed."""
    history, base = branch.copy.history, await branch.base_of(commit, at.target)
    if base is None or base == commit:
        return base == commit
    return await history.has_all_of(at.target.commit, commit) and bool(
        await history.paths(base, commit)
    )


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
    review = await open_review(branch, at)
    if review and await reviewers_commits(branch, at, review):
        raise WorktreeError(f"{review.name} has commits that this session lacks; sync first")
    last = await _last_published(branch)
    if not files and (last is None or await history.has_all_of(at.target.commit, last)):
        raise WorktreeError(f"there is no change that {at.target.name} lacks")
    earlier = [commit for commit in (last, review and review.commit) if commit]
    commit = await _commit_to_publish(branch, at, earlier, _message(title, requested_by))
    async with repository.git.repository_turn:
        name = state.published_branch = await _readable_branch(branch, title, last, commit)
        if at.tip not in state.published_from:
            state.published_from = [*state.published_from, at.tip][-_MAX_PUBLISHED:]
        await branch.stored.store()
        await repository.move({published_ref: commit, f"refs/heads/{name}": commit})
    await _warn_of_unpushed(branch, at)
    return Published(commit, name, at.target.name, commit != last, files)


async def _commit_to_publish(branch: Branch, at: Position, earlier: list[str], message: str) -> str:
    """It follows the `earlier` commits, so that a push fast-forwards."""
    repository, target = branch.repository, at.target.commit
    bases = await repository.merge_bases(at.tip, target)
    parents: list[str] = []
    for parent in [*earlier, *(bases or [at.base])]:
        if not any([await repository.contains(other, parent) for other in parents]):
            parents = [other for other in parents if not await repository.contains(parent, other)]
            parents.append(parent)
    tree = await branch.copy.private.tree_of(at.tip)
    is_next = len(parents) == 1 and parents[0] in earlier
    if is_next and tree == await branch.copy.private.tree_of(parents[0]):
        commit = parents[0]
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
