"""Compares and merges commits. Nothing here writes a file of the worktree, or moves a ref."""

import itertools
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from harness.workspaces.git import TooMuchOutput, as_variables, readable, split
from harness.workspaces.private_git import CONFLICT_NOTE, PrivateGit
from harness.workspaces.repository import Repository

MAX_DIFF_BYTES = 20_000_000
UNDO_SUBJECT = "Undo"

_COMPARE = ("diff-tree", "-r", "--ignore-submodules=none")
# git writes these names on its conflict markers, which tells ours from those in a file about git.
_OURS, _THEIRS = "midturn/session", "midturn/incoming"
_MAX_ARRIVALS = 2000
_MAX_CHECKPOINTS = 20
_MAX_TRIAL_MERGES = 60
_NOTE = """\
{path} has a conflict that markers in the file cannot show.

{messages}

The session's side is the commit {ours}.
The incoming side is the commit {theirs}.
Make the file what it should be, or delete it. Then delete this note.
"""


class FileChange(Struct, frozen=True):
    path: str
    added: int | None
    """Lines, or `None` for a binary file."""
    removed: int | None
    old_path: str | None = None
    """Set if the file was renamed."""


class Entry(Struct, frozen=True):
    """A path that differs between two commits, as the second has it."""

    path: bytes
    mode: bytes
    blob: bytes

    def for_index(self) -> bytes:
        return b"%b %b\t%b" % (self.mode, self.blob, self.path)


class Merge(Struct, frozen=True):
    tree: str
    conflicts: dict[bytes, str] = {}
    """What git says of each path."""


class Take(Struct, frozen=True):
    """The base branch's commit `arrival` brought in the session's work as of `checkpoint`."""

    checkpoint: str
    arrival: str


class History:
    def __init__(self, private: PrivateGit, repository: Repository) -> None:
        self._private = private
        self._repository = repository

    # Comparing

    async def entries(self, since: str, until: str) -> list[Entry]:
        fields = split(await self._private.run(*_COMPARE, "-z", since, until, "--"))
        pairs = zip(map(bytes.split, fields[::2]), fields[1::2], strict=True)
        return [Entry(path, words[1], words[3]) for words, path in pairs]

    async def paths(self, since: str, until: str, *options: str) -> list[bytes]:
        arguments = *_COMPARE, "--name-only", "-z", *options, since, until, "--"
        return split(await self._private.run(*arguments))

    async def patch(self, since: str, until: str) -> bytes:
        arguments = *_COMPARE, "--patch", "--binary", "--find-renames", since, until, "--"
        try:
            return await self._private.run(*arguments, max_bytes=MAX_DIFF_BYTES)
        except TooMuchOutput as error:
            return error.beginning + f"\n[cut at {MAX_DIFF_BYTES:,} bytes]\n".encode()

    async def counts(self, since: str, until: str) -> tuple[FileChange, ...]:
        arguments = *_COMPARE, "--numstat", "-z", "--find-renames", since, until, "--"
        fields = map(readable, split(await self._private.run(*arguments)))
        changes = []
        for field in fields:
            added, removed, path = field.split("\t", 2)
            old_path = None
            if not path:
                old_path, path = next(fields), next(fields)
            if added == "-":
                changes.append(FileChange(path, None, None, old_path))
            else:
                changes.append(FileChange(path, int(added), int(removed), old_path))
        return tuple(changes)

    async def unresolved(self, since: str, until: str, *, by_hand: bool = False) -> list[bytes]:
        """The files that have gained a conflict's markers, or its note."""
        marker = f"^(<{{7,}} {_OURS}|>{{7,}} {_THEIRS})"
        if by_hand:
            marker += "|^<{7,} HEAD"
        # -G would also find a marker that has gone, so look at the lines that were added.
        found = []
        for path in await self.paths(since, until, f"-G{marker}", "--diff-filter=d"):
            search = "grep", "-c", "-E", marker, until, "--", f":(top,literal){os.fsdecode(path)}"
            if await self._private.run(*search, ok=(0, 1)):
                found.append(path)
        for path in await self.paths(since, until, "--diff-filter=A"):
            if path.endswith(CONFLICT_NOTE):
                found.append(path.removesuffix(CONFLICT_NOTE))
        return sorted(set(found))

    # Merging

    async def merge(self, ours: str, theirs: str, *, in_checkout: bool = False) -> Merge:
        """As `git merge` would in the worktree, or in a checkout of `ours`.

        The place decides whose `merge` attributes apply.
        """
        bases = await self._repository.merge_bases(ours, theirs)
        if bases == [theirs]:
            return Merge(await self._private.tree_of(ours))
        if bases == [ours]:
            return Merge(await self._private.tree_of(theirs))
        await self._repository.fetch_missing(ours, theirs, *bases)
        private = self._private
        if not in_checkout:
            cwd = private.files if private.files.is_dir() else None
            return await self._merge(ours, theirs, cwd=cwd)
        with tempfile.TemporaryDirectory(dir=private.folder) as folder:
            with private.scratch(files=Path(folder)) as scratch:
                await scratch.run("read-tree", ours)
                rules = await scratch.run("ls-files", "-z", "--", ":(top,glob)**/.gitattributes")
                await scratch.run("checkout-index", "-z", "--stdin", stdin=rules)
            return await self._merge(ours, theirs, cwd=Path(folder))

    async def apply(self, since: str, until: str, *, onto: str) -> Merge:
        """Make in `onto` the change that leads from one commit to another commit or tree."""
        private = self._private
        if since == onto:
            return Merge(await private.tree_of(until))
        await self._repository.fetch_missing(since, until, onto)
        # `git merge-tree` can be told the base only from 2.40 on, so give both sides that parent.
        ours = await private.commit(f"{onto}^{{tree}}", [since], "ours")
        theirs = await private.commit(f"{until}^{{tree}}", [since], "theirs")
        return await self._merge(ours, theirs, settings={"merge.directoryRenames": "false"})

    async def _merge(
        self, ours: str, theirs: str, *, cwd: Path | None = None, settings: Mapping[str, str] = {}
    ) -> Merge:
        """git reads the attributes from the files in `cwd`."""
        private = self._private
        private.write(f"refs/heads/{_OURS}", ours.encode())
        private.write(f"refs/heads/{_THEIRS}", theirs.encode())
        arguments = "merge-tree", "--write-tree", "-z", "--name-only", "--allow-unrelated-histories"
        output = await private.run(
            *arguments, _OURS, _THEIRS, cwd=cwd, variables=as_variables(settings), ok=(0, 1)
        )
        tree, *rest = split(output)
        fields = iter(rest)
        conflicts = dict.fromkeys(itertools.takewhile(bool, fields), "")
        for count in fields:
            if not count.isdigit():
                break  # Advice on submodules follows the messages.
            paths = list(itertools.islice(fields, int(count)))
            kind, message = next(fields), readable(next(fields))
            if kind.startswith(b"CONFLICT"):
                for path in [path for path in paths if path in conflicts] or paths[:1]:
                    conflicts[path] = conflicts.get(path, "") + message
        return Merge(tree.decode(), conflicts)

    async def with_conflicts_shown(self, merge: Merge, ours: str, theirs: str) -> str:
        """The merge's tree, with a note for each conflict that has left no markers."""
        if not merge.conflicts:
            return merge.tree
        private = self._private
        # Markers in a filter's output would garble the file, so it stays as we have it.
        filtered = (await private.filters_of(merge.conflicts, ours)).keys()
        entries = [
            e.for_index() for e in await self.entries(merge.tree, ours) if e.path in filtered
        ]
        marked = set(await self.unresolved(ours, merge.tree)) - filtered
        files = set(split(await private.run("ls-tree", "-r", "-z", "--name-only", merge.tree)))
        for path in merge.conflicts.keys() - marked:
            messages = merge.conflicts[path].strip()
            text = _NOTE.format(path=readable(path), messages=messages, ours=ours, theirs=theirs)
            blob = await private.name("hash-object", "-w", "--stdin", stdin=text.encode())
            place = path if path in files else path.replace(b"/", b"-")  # Its folder may be gone.
            entries.append(Entry(place + CONFLICT_NOTE, b"100644", blob.encode()).for_index())
        return await self.edited(merge.tree, entries)

    async def edited(self, tree: str, entries: Collection[bytes]) -> str:
        with self._private.scratch() as scratch:
            await scratch.run("read-tree", tree)
            await scratch.put(entries)
            return await scratch.name("write-tree")

    # Work that the base branch has taken

    async def find_take(
        self, tip: str, target: str, *, looked_at: str | None, published: Sequence[str]
    ) -> Take | None:
        """Find the newest of the session's work in the commits that `target` has gained.

        A squash or a rebase leaves no ancestry, so this goes by content: a commit has taken a
        checkpoint if merging that would change nothing in it, but would in its parent.
        """
        checkpoints = await self._takeable(tip, target, published)
        if not checkpoints:
            return None
        arrivals = await self._arrivals(tip, target)
        new = set(arrivals)
        if looked_at:
            arguments = "--ignore-missing", f"-{_MAX_ARRIVALS}", "--first-parent", target
            new = set((await self._repository.run("rev-list", *arguments, f"^{looked_at}")).split())
        touched = set().union(*(paths for commit, paths in arrivals.items() if commit in new))
        trials = 0
        for checkpoint in checkpoints if touched else ():
            bases = await self._repository.merge_bases(checkpoint, target)
            work = set(await self.paths(bases[0], checkpoint)) if bases else set()
            lacking = set(work)
            for arrival, paths in arrivals.items():
                lacking -= paths
                if lacking or arrival not in new or not work & paths:
                    continue
                trials += 1
                if trials > _MAX_TRIAL_MERGES:
                    return None
                if await self.has_all_of(arrival, checkpoint):
                    parent = await self._repository.commit_of(f"{arrival}^")
                    if not await self.has_all_of(parent, checkpoint):
                        return Take(checkpoint, arrival)
        return None

    async def merge_after(self, take: Take, ours: str, theirs: str) -> Merge:
        """Merge as if `theirs` had taken the work by a true merge."""
        parents = [theirs, take.checkpoint]
        return await self.merge(
            ours, await self._private.commit(f"{theirs}^{{tree}}", parents, "-")
        )

    async def has_all_of(self, commit: str, other: str) -> bool:
        merge = await self.merge(commit, other)
        return not merge.conflicts and merge.tree == await self._private.tree_of(commit)

    async def _takeable(self, tip: str, target: str, published: Sequence[str]) -> list[str]:
        """Newest first. Undone work that turns up there is a colleague's, unless published."""
        arguments = "--first-parent", "-1000", "--no-commit-header", "--format=%H %s"
        listed = await self._repository.run("rev-list", *arguments, tip, f"^{target}", "--")
        found, is_undone = [], False
        for number, line in enumerate(listed.split("\n")[:-1]):
            commit, _, subject = line.partition(" ")
            if commit in published or (number < _MAX_CHECKPOINTS and not is_undone):
                found.append(commit)
            is_undone |= subject.startswith((f"{UNDO_SUBJECT}:", f"{UNDO_SUBJECT},"))
        return found

    async def _arrivals(self, tip: str, target: str) -> dict[str, set[bytes]]:
        """The commits of `target` that `tip` lacks, oldest first, and the paths of each."""
        run = self._repository.run
        arguments = "--first-parent", "--parents", "--reverse", f"-{_MAX_ARRIVALS}"
        lines = (await run("rev-list", *arguments, target, f"^{tip}", "--")).splitlines()
        arrivals: dict[str, set[bytes]] = {line.split()[0]: set() for line in lines}
        pairs = "".join(" ".join(line.split()[:2]) + "\n" for line in lines)
        paths: set[bytes] = set()
        for field in (await run(*_COMPARE, "--name-only", "-z", "--stdin", stdin=pairs)).split(
            "\0"
        ):
            if field in arrivals:
                paths = arrivals[field]
            elif field:
                paths.add(os.fsencode(field))
        return arrivals
