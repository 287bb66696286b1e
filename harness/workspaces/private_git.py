"""A git folder of Midturn's own, through which it reads and writes a worktree's files.

The agent can write anything in its worktree, and these calls run outside its sandbox. So they
share only the objects with the user's repository:

- They read no settings but those written here. The only programs among them are the user's
  filters, which `filters.py` keeps away from the worktree.
- They are told where the repository is, so the worktree's `.git` is never read.
- They are plumbing that does not enter submodules, as `git add` does.

`HEAD` names the commit that the index holds, or nothing while it holds something else.
"""

import os
import shutil
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path

from harness.workspaces import filters
from harness.workspaces.git import (
    MAX_OUTPUT_BYTES,
    Git,
    as_variables,
    joined,
    split,
    users_settings,
)

CONFLICT_NOTE = b".midturn-conflict"
SUBMODULE, ABSENT = b"160000", b"000000"

_NO_COMMIT = "ref: refs/heads/none"
# No attribute hides a change from a diff.
_ATTRIBUTES = b"\n* !diff\n*%b -filter\n" % CONFLICT_NOTE
_USERS_SETTINGS = (
    *("core.excludesfile", "core.attributesfile", "core.autocrlf", "core.eol"),
    *("core.sharedrepository", "extensions.objectformat"),
)
_SETTINGS = {
    "core.repositoryformatversion": "1",
    "core.quotepath": "false",
    "core.logallrefupdates": "false",
    # That cache can miss a file: one in a nested repository, or one whose ignore rule has gone.
    "core.untrackedcache": "false",
}


class PrivateGit:
    def __init__(self, folder: Path, files: Path, users_git_dir: Path, git: Git) -> None:
        self.files = files
        self.folder = folder
        self.filters: set[str] = set()
        """The user's filters that apply here. `is_configured` and `configure` fill it in."""
        self.new_filters: set[str] = set()
        """Those that will apply after the next `configure`."""
        self._index = folder / "index"
        self._users_git_dir = users_git_dir
        self._git = git

    def exists(self) -> bool:
        return (self.folder / "config").exists()

    def is_configured(self, settings: Mapping[str, str]) -> bool:
        """Whether it already follows these settings of the user's."""
        with suppress(FileNotFoundError):
            defined = filters.defined_in(settings)
            config = os.fsdecode((self.folder / "config").read_bytes())
            self.filters = {name for name in defined if f"[filter {_quoted(name)}]" in config}
            self.new_filters = defined - self.filters
            wanted = self._configuration(settings)
            return all((self.folder / name).read_bytes() == text for name, text in wanted.items())
        return False

    def configure(self, settings: Mapping[str, str]) -> None:
        self.filters, self.new_filters = filters.defined_in(settings), set()
        for name in ("refs", "info", "empty"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name in ("info/exclude", "shallow"):
            with suppress(FileExistsError):
                (self.folder / name).symlink_to(self._users_git_dir / name)
        if not self.exists():
            self.holds(None)
        for name, text in self._configuration(settings).items():
            self.write(name, text)

    def _configuration(self, settings: Mapping[str, str]) -> dict[str, bytes]:
        kept = {name: settings[name] for name in _USERS_SETTINGS if settings.get(name)}
        empty = self.folder / "empty"
        kept |= filters.confined(settings, self._users_git_dir, empty, self._git.root)
        config = "".join(_setting(name, value) for name, value in (kept | _SETTINGS).items())
        attributes = b""
        with suppress(FileNotFoundError):
            attributes = (self._users_git_dir / "info/attributes").read_bytes()
        return {"info/attributes": attributes + _ATTRIBUTES, "config": os.fsencode(config)}

    # The index

    def held(self) -> str | None:
        head = (self.folder / "HEAD").read_text().strip()
        if head.startswith("ref:") or not self._index.exists():
            return None
        return head

    def holds(self, commit: str | None) -> None:
        self.write("HEAD", (commit or _NO_COMMIT).encode())

    def drop_stale_lock(self) -> None:
        """Only a git that was killed leaves one, since calls come one at a time."""
        self._index.with_suffix(".lock").unlink(missing_ok=True)

    def drop_index(self) -> None:
        self._index.unlink(missing_ok=True)

    @contextmanager
    def scratch(self, *, copied: bool = False, files: Path | None = None) -> Iterator["PrivateGit"]:
        """The same folder with another index, which is empty or a copy, and perhaps other files."""
        other = copy(self)
        other.files = files or self.files
        other._index = self.folder / "scratch"
        other.drop_stale_lock()
        other.drop_index()
        if copied:
            self.copy_index(other._index)
        try:
            yield other
        finally:
            other.drop_index()

    def copy_index(self, target: Path) -> None:
        """With its time, by which git tells whose cached size and time it may not trust."""
        draft = target.with_suffix(".midturn")
        shutil.copy2(self._index, draft)
        draft.replace(target)

    async def load(self, commit: str) -> None:
        """Make the index hold this commit. It keeps what it knows of files that are the same."""
        if self.held() != commit:
            self.holds(None)
            await self.run("read-tree", "--reset", commit)
            self.holds(commit)

    async def check_out(self, commit: str, *, since: str | None = None) -> None:
        """Write this commit's files, or only those that differ from the loaded commit `since`."""
        self.holds(None)
        await self.run("read-tree", "--reset", "-u", *filter(None, [since, commit]))
        self.holds(commit)

    async def add(self, paths: Collection[bytes], *options: str) -> None:
        if paths:
            # git would store the clear text if a filter failed that is not marked as required.
            arguments = "update-index", "--add", "--remove", "--replace", *options, "-z", "--stdin"
            await self.run(*arguments, stdin=joined(paths), variables=self.requiring("true"))

    def requiring(self, value: str) -> dict[str, str]:
        """The variables that say whether git dies when a filter fails."""
        return as_variables({f"filter.{name}.required": value for name in self.filters})

    async def remove(self, paths: Collection[bytes]) -> None:
        if paths:
            await self.run("update-index", "--force-remove", "-z", "--stdin", stdin=joined(paths))

    async def put(self, entries: Iterable[bytes]) -> None:
        """Each entry is `MODE ID<tab>PATH`. A mode of zero removes the path."""
        arguments = "update-index", "--replace", "-z", "--index-info"
        await self.run(*arguments, stdin=joined(entries))

    async def distrust(self, paths: Container[bytes]) -> None:
        """Drop the cached size and time by which git would pass over these files."""
        records = split(await self.run("ls-files", "-z", "--stage"))
        await self.put(record for record in records if record.partition(b"\t")[2] in paths)

    async def changed_in_index(self, commit: str, kinds: str, *options: str) -> set[bytes]:
        """`kinds` is a value for `--diff-filter`."""
        options = "--cached", "--name-only", "-z", f"--diff-filter={kinds}", *options
        return set(split(await self.run("diff-index", *options, commit, "--")))

    async def filters_of(
        self, paths: Collection[bytes], commit: str | None = None
    ) -> dict[bytes, str]:
        """The filter of each path that has one, by the attributes of the files or of a commit."""
        if not paths:
            return {}
        arguments = "check-attr", "-z", "--stdin", "filter"
        if commit is None:
            fields = split(await self.run(*arguments, stdin=joined(paths)))
        else:
            with self.scratch() as scratch:
                await scratch.run("read-tree", commit)
                fields = split(await scratch.run(*arguments, "--cached", stdin=joined(paths)))
        pairs = zip(fields[::3], map(os.fsdecode, fields[2::3]), strict=True)
        return {path: name for path, name in pairs if name not in ("unspecified", "unset", "set")}

    # Commits

    async def commit(
        self, tree: str, parents: Iterable[str], message: str, author: Mapping[str, str] = {}
    ) -> str:
        options = (word for parent in parents for word in ("-p", parent))
        text = f"{message}\n".replace("\0", "").encode(errors="replace")
        made = await self.run("commit-tree", tree, *options, stdin=text, variables=author)
        return made.decode().strip()

    async def tree_of(self, commit: str) -> str:
        return await self.name("rev-parse", f"{commit}^{{tree}}")

    async def name(self, *arguments: str, stdin: bytes = b"") -> str:
        """The id that this command prints."""
        return (await self.run(*arguments, stdin=stdin)).decode().strip()

    async def run(
        self,
        *arguments: str,
        stdin: bytes = b"",
        cwd: Path | None = None,
        variables: Mapping[str, str] = {},
        max_bytes: int = MAX_OUTPUT_BYTES,
        ok: Container[int] = (0,),
    ) -> bytes:
        for_filters = {k: v for k, v in users_settings().items() if not k.startswith("GIT_CONFIG_")}
        variables = {
            **for_filters,
            **variables,
            "GIT_DIR": str(self.folder),
            "GIT_WORK_TREE": str(self.files),
            "GIT_INDEX_FILE": str(self._index),
            "GIT_OBJECT_DIRECTORY": str(self._users_git_dir / "objects"),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            # A merge looks into a submodule, whose settings could have it fetch through a program.
            "GIT_ALLOW_PROTOCOL": "none",
        }
        cwd = cwd or self.folder
        return await self._git.run(
            *arguments, cwd=cwd, variables=variables, stdin=stdin, max_bytes=max_bytes, ok=ok
        )

    def write(self, name: str, content: bytes) -> None:
        draft = self.folder / f"{name}.new"
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(self.folder / name)


def _setting(name: str, value: str) -> str:
    section, _, rest = name.partition(".")
    subsection, _, key = rest.rpartition(".")
    if subsection:
        section += f" {_quoted(subsection)}"
    return f"[{section}]\n{key} = {_quoted(value)}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
