"""The user's repository: its refs, its remotes, and its list of worktrees.

These calls read the user's git settings, so none of them is given a session's files or index.
With those, a filter or a monitor in the settings could be a script that the agent has rewritten.
"""

import os
import re
import shutil
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.to_thread import run_sync
from msgspec import Struct

from harness.workspaces import filters
from harness.workspaces.git import Git, WorktreeError, find_git, split, users_settings

_OLDEST_GIT = (2, 38)  # It brought `git merge-tree --write-tree`.
_STALE_LOCK_S = 5.0
_POLL_S = 0.02
_HOOK_BYTES = 64 * 1024
_FETCH = (
    *("fetch", "--quiet", "--no-tags", "--no-write-fetch-head"),
    *("--no-recurse-submodules", "--no-auto-maintenance"),
)


class Checkout(Struct, frozen=True):
    """Where a folder lies in the user's checkout."""

    top: Path
    subfolder: Path
    git_dir: Path
    """The one that all of the repository's worktrees share."""

    async def head(self, git: Git) -> str | None:
        """Its commit, or `None` before the first."""
        found = await self.run(git, "rev-list", "-1", "--ignore-missing", "HEAD", "--")
        return found.decode().strip() or None

    async def branch(self, git: Git) -> str:
        """The ref of its branch. It is empty if the checkout is on none."""
        return os.fsdecode(await self.run(git, "symbolic-ref", "--quiet", "HEAD")).strip()

    async def run(self, git: Git, *arguments: str, stdin: bytes = b"") -> bytes:
        """For a question, to which an exit status of 1 means "none"."""
        variables = users_settings()
        return await git.run(*arguments, cwd=self.top, variables=variables, stdin=stdin, ok=(0, 1))


async def find_checkout(folder: Path, git: Git) -> Checkout:
    """Raises unless Midturn can make worktrees of it."""
    find_git()
    folder = folder.resolve()
    try:
        if not folder.is_dir():
            raise WorktreeError("there is no such folder")
        version = (await git.run("version", cwd=folder, variables={})).decode().strip()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_GIT:
            raise WorktreeError(
                "that takes git {}.{} or newer, not {}".format(*_OLDEST_GIT, version)
            )
        arguments = "rev-parse", "--git-common-dir", "--show-cdup", "--is-inside-work-tree"
        answer = await git.run(*arguments, cwd=folder, variables=users_settings())
        if not answer.endswith(b"\ntrue\n"):
            raise WorktreeError("it is not in a git checkout")
        git_dir, way_up, _, _ = os.fsdecode(answer).rsplit("\n", 3)
        top = (folder / way_up).resolve()
        checkout = Checkout(top, folder.relative_to(top), (folder / git_dir).resolve())
        settings = await Repository(checkout.git_dir, git).read_settings()
        filters.refuse_programs_in_worktree(settings, top, git.root)
    except WorktreeError as error:
        raise WorktreeError(f"cannot make a worktree of {folder}: {error}") from error
    return checkout


class BaseBranch(Struct, frozen=True):
    """The branch that a session's work is meant for."""

    name: str
    """As people write it, such as `origin/main`."""
    commit: str
    upstream: str = ""
    """The ref that tracks it on the remote, if there is one."""
    remote: str = ""
    remote_ref: str = ""


class Repository:
    def __init__(self, git_dir: Path, git: Git) -> None:
        self.git_dir = git_dir
        self.git = git
        self.settings: dict[str, str] = {}
        """As `read_settings` last found them."""
        self._includes_agents_file = False
        self._merge_bases: dict[tuple[str, str], list[str]] = {}

    async def read_settings(self) -> dict[str, str]:
        """If they include a file in a session's worktree, no included file counts."""
        fields = split(os.fsencode(await self.run("config", "--list", "-z", "--show-origin")))
        origins = (os.fsdecode(origin).removeprefix("file:") for origin in set(fields[::2]))
        files = ((self.git_dir / origin).resolve() for origin in origins)
        self._includes_agents_file = any(file.is_relative_to(self.git.root) for file in files)
        if self._includes_agents_file:
            self.settings = await self.list_settings("--no-includes")
        else:
            self.settings = _settings_in(map(os.fsdecode, fields[1::2]))
        return self.settings

    async def list_settings(self, *options: str) -> dict[str, str]:
        return _settings_in((await self.run("config", *options, "--list", "-z")).split("\0")[:-1])

    # A setup such as `pre-commit install` points the repository's hooks or settings at programs in
    # its worktree. The agent can rewrite those, and git would run them outside the sandbox.

    async def refuse_agents_programs(self) -> None:
        """Raises unless it is safe to run any git command in the user's checkout."""
        if names := await self._agents_settings():
            raise _agents_program(f"the git setting {names[0]}")
        hooks = self.git_dir / os.path.expanduser(self.settings.get("core.hookspath", "hooks"))
        if hook := await run_sync(_hook_that_names, self.git.root, hooks):
            raise _agents_program(f"the git hook {hook}")

    async def _agents_settings(self) -> list[str]:
        settings = await self.read_settings()
        if self._includes_agents_file:
            return ["include.path"]
        return filters.naming_a_worktree(settings, self.git.root)

    # Commits

    async def has(self, commit: str) -> bool:
        return bool(await self.run("rev-list", "-1", "--ignore-missing", commit, "--"))

    async def commit_of(self, name: str) -> str:
        found = await self.run("rev-list", "-1", "--ignore-missing", name, "--")
        if not found:
            raise WorktreeError(f"{self.git_dir} no longer has the commit {name}")
        return found.strip()

    async def merge_bases(self, one: str, other: str) -> list[str]:
        """Both must be ids, since the answer is kept. One call asks the same many times."""
        if (one, other) not in self._merge_bases:
            found = await self.run("merge-base", "--all", one, other, ok=(0, 1))
            self._merge_bases[one, other] = self._merge_bases[other, one] = found.split()
        return self._merge_bases[one, other]

    async def count(self, commit: str, *, lacking_in: str) -> int:
        return int(await self.run("rev-list", "--count", commit, f"^{lacking_in}", "--"))

    async def contains(self, commit: str, ancestor: str) -> bool:
        return commit == ancestor or await self.merge_bases(commit, ancestor) == [ancestor]

    # Remotes

    async def base_branch(self, ref: str) -> BaseBranch | None:
        return (await self.base_branch_and_refs(ref))[0]

    async def base_branch_and_refs(
        self, ref: str, *others: str
    ) -> tuple[BaseBranch | None, dict[str, str]]:
        """A branch stands for its upstream, unless it has all of that and more.

        The same git call gives the commits of those `others` that exist.
        """
        if not ref:
            return None, await self.refs(*others) if others else {}
        fields = "refname objectname upstream upstream:remotename upstream:remoteref"
        layout = " ".join(f"%({field})" for field in [*fields.split(), "upstream:trackshort"])
        lines = await self.run("for-each-ref", f"--format={layout}", ref, *others)
        found = {name: rest for name, *rest in (line.split(" ") for line in lines.split("\n")[:-1])}
        refs = {name: found[name][0] for name in others if name in found}
        if ref not in found:
            return None, refs
        commit, upstream, remote, remote_ref, standing = found[ref]
        if not upstream.startswith("refs/remotes/"):
            return BaseBranch(ref.removeprefix("refs/heads/"), commit), refs
        if standing in ("<", "<>"):
            commit = await self.commit_of(upstream)
        name = upstream if standing in ("=", "<", "<>") else ref
        return BaseBranch(name.split("/", 2)[2], commit, upstream, remote, remote_ref), refs

    async def fetch_upstream(self, branch: BaseBranch) -> None:
        if branch.upstream:
            refspec = f"+{branch.remote_ref}:{branch.upstream}"
            try:
                await self.fetch(branch.remote, refspec)
            except WorktreeError as error:
                if "cannot lock ref" not in str(error):
                    raise
                await self.fetch(branch.remote, refspec)  # Another fetch has moved it meanwhile.

    def push_remote(self, base: BaseBranch) -> str | None:
        """Where a `publish` command is taken to push."""
        names = self.settings.get("remote.pushdefault"), base.remote, "origin"
        return next((name for name in names if f"remote.{name}.url" in self.settings), None)

    async def fetch_missing(self, *commits: str) -> None:
        """Get what a partial clone lacks of these commits' files. The private git has no remote."""
        remote = self._promisor()
        if remote is None:
            return
        arguments = "rev-list", "--objects", "--no-object-names", "--no-walk", "--missing=print"
        for _ in range(2):  # A clone without trees learns of its blobs only in the second round.
            listed = await self.run(*arguments, *commits, "--")
            missing = "\n".join(line[1:] for line in listed.split() if line.startswith("?"))
            if not missing:
                return
            await self.fetch(remote, options=["--filter=blob:none", "--stdin"], stdin=missing)

    def _promisor(self) -> str | None:
        for name, value in self.settings.items():
            if name.startswith("remote.") and name.endswith(".promisor") and value == "true":
                return name.removeprefix("remote.").removesuffix(".promisor")
        return self.settings.get("extensions.partialclone")

    async def fetch(
        self,
        remote: str,
        *refspecs: str,
        options: Iterable[str] = (),
        stdin: str = "",
        variables: Mapping[str, str] = {},
    ) -> None:
        for name in await self._agents_settings():
            if filters.may_name_a_helper(name):
                raise _agents_program(f"the git setting {name}")
        if stdin:
            # Asked for single objects, the remote must not be told that we have their commits.
            variables = {"GIT_CONFIG_PARAMETERS": "'fetch.negotiationAlgorithm=noop'"}
        await self.run(*_FETCH, *options, "--", remote, *refspecs, stdin=stdin, variables=variables)

    # Refs

    async def refs(self, *patterns: str) -> dict[str, str]:
        """The commit of each ref that matches."""
        lines = await self.run("for-each-ref", "--format=%(refname) %(objectname)", *patterns)
        return dict(line.split(" ") for line in lines.split("\n")[:-1])

    async def move(self, commits: Mapping[str, str], *, expected: Mapping[str, str] = {}) -> None:
        """Move all of these refs, or none if one is not as `expected`, where "" means a new ref."""
        orders = []
        for ref, commit in commits.items():
            await self._drop_stale_lock(ref)
            if expected.get(ref) == "":
                orders.append(f"create {ref} {commit}\n")
            else:
                orders.append(f"update {ref} {commit} {expected.get(ref, '')}".rstrip(" ") + "\n")
        await self.run(
            "update-ref", "--no-deref", "-m", "midturn", "--stdin", stdin="".join(orders)
        )

    async def delete(self, refs: Mapping[str, str]) -> None:
        """Delete all of these refs, or none if one has left its commit."""
        for ref in refs:
            await self._drop_stale_lock(ref)
        orders = "".join(f"delete {ref} {commit}\n" for ref, commit in refs.items())
        if orders:
            await self.run("update-ref", "--no-deref", "--stdin", stdin=orders)

    async def branch_prefix(self) -> str:
        """git cannot have `midturn/x` beside a branch that is called `midturn`."""
        if "refs/heads/midturn" in await self.refs("refs/heads/[m]idturn"):
            return "midturn-"
        return "midturn/"

    async def checked_out_in(self, ref: str) -> str:
        """The folder of the worktree that is on this branch, if any."""
        return (await self.run("for-each-ref", "--format=%(worktreepath)", ref)).strip()

    async def _drop_stale_lock(self, ref: str) -> None:
        """A git that is killed leaves its lock for good, while a live one holds it for a moment.

        The ref is a session's own, and a session's calls come one at a time.
        """
        lock = self.git_dir / f"{ref}.lock"
        with suppress(OSError):
            found = lock.stat()
            with anyio.move_on_after(_STALE_LOCK_S) as waiting:
                while lock.stat().st_mtime_ns == found.st_mtime_ns:
                    await anyio.sleep(_POLL_S)
            if waiting.cancelled_caught:
                lock.unlink()

    # `git worktree add` takes only an empty folder, and fails when it meets another one that is
    # half done. `git worktree remove` and `repair` trust the worktree's `.git`. So we write the
    # three files of gitrepository-layout(5) ourselves, the one that makes them count last.

    def entry(self, name: str) -> Path:
        return self.git_dir / "worktrees" / name

    def lists(self, name: str, folder: Path) -> bool:
        with suppress(OSError):
            return (self.entry(name) / "gitdir").read_bytes() == _line(folder / ".git")
        return False

    async def list_worktree(self, name: str, folder: Path, branch_ref: str) -> None:
        self.unlist_worktree(name)
        holder = await self.checked_out_in(branch_ref)
        if holder:
            branch = branch_ref.removeprefix("refs/heads/")
            raise WorktreeError(
                f"the branch {branch} is checked out in {holder}; switch to another there"
            )
        entry = self.entry(name)
        (entry / "logs").mkdir(parents=True)
        (entry / "logs/HEAD").touch()  # With it, git keeps the log whatever the settings say.
        (entry / "commondir").write_text("../..\n")
        (entry / "HEAD").write_text(f"ref: {branch_ref}\n")
        if self._has_reftable():
            (entry / "reftable").mkdir()
            await self.set_head(name, branch_ref)
        (entry / "gitdir").write_bytes(_line(folder / ".git"))

    async def set_head(self, name: str, ref_or_commit: str) -> None:
        command = ["update-ref", "--no-deref"]
        if ref_or_commit.startswith("refs/"):
            command = ["symbolic-ref"]
        (self.entry(name) / "HEAD.lock").unlink(missing_ok=True)
        variables = {"GIT_DIR": str(self.entry(name))}
        await self.run(*command, "-m", "midturn", "HEAD", ref_or_commit, variables=variables)

    async def last_head(self, name: str) -> str | None:
        """The commit to which a git command inside that worktree last moved it."""
        entry = self.entry(name)
        if self._has_reftable():
            arguments = "rev-list", "--walk-reflogs", "-1", "HEAD", "--"
            return (await self.run(*arguments, variables={"GIT_DIR": str(entry)})).strip() or None
        # Asked for an empty log, git would give the branch's, which has the moves from elsewhere.
        with suppress(OSError, IndexError):
            line = (entry / "logs/HEAD").read_bytes().splitlines()[-1]
            if not line.endswith(b"\tmidturn"):
                return line.split()[1].decode()
        return None

    async def left_branch_at(self, name: str, branch_ref: str) -> int | None:
        """If a git command has taken that worktree off this branch: when, in nanoseconds."""
        entry = self.entry(name)
        if self._has_reftable():
            file, variables = entry / "reftable/tables.list", {"GIT_DIR": str(entry)}
            head = await self.run("symbolic-ref", "-q", "HEAD", variables=variables, ok=(0, 1))
        else:
            file = entry / "HEAD"
            head = os.fsdecode(file.read_bytes()).removeprefix("ref: ")
        return None if head.strip() == branch_ref else file.stat().st_ctime_ns

    def _has_reftable(self) -> bool:
        return (self.git_dir / "reftable").is_dir()

    def unlist_worktree(self, name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.entry(name))

    async def run(
        self,
        *arguments: str,
        stdin: str = "",
        variables: Mapping[str, str] = {},
        ok: Container[int] = (0,),
    ) -> str:
        variables = {**users_settings(), "GIT_DIR": str(self.git_dir), **variables}
        output = await self.git.run(
            *arguments, cwd=self.git_dir, variables=variables, stdin=os.fsencode(stdin), ok=ok
        )
        return os.fsdecode(output)


def point_to(git_dir: Path, folder: Path) -> None:
    """Give a worktree its `.git` file. A repository that took its place may hold work."""
    pointer, wanted = folder / ".git", b"gitdir: " + _line(git_dir)
    if not pointer.is_symlink():
        if pointer.is_dir():
            return
        has_its_size = pointer.is_file() and pointer.stat().st_size == len(wanted)
        if has_its_size and pointer.read_bytes() == wanted:
            return
    pointer.unlink(missing_ok=True)
    with pointer.open("xb") as file:  # This mode follows no link.
        file.write(wanted)


def _hook_that_names(root: Path, hooks: Path) -> Path | None:
    for hook in sorted(hooks.glob("*")):
        if Path(os.path.realpath(hook)).is_relative_to(root):
            return hook
        if hook.is_file() and os.access(hook, os.R_OK | os.X_OK):
            with hook.open("rb") as file:
                if os.fsencode(f"{root}/") in file.read(_HOOK_BYTES):
                    return hook
    return None


def _agents_program(what: str) -> WorktreeError:
    return WorktreeError(
        f"{what} names a file in a worktree, which the agent could rewrite; remove that, and keep "
        "the profile's setup from installing it"
    )


def _settings_in(entries: Iterable[str]) -> dict[str, str]:
    """A name with no value is how git writes "true"."""
    parts = (entry.partition("\n") for entry in entries)
    return {name: value if has_value else "true" for name, has_value, value in parts}


def _line(path: Path) -> bytes:
    return os.fsencode(path) + b"\n"
