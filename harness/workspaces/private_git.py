"""A git folder of Midturn's own, through which it reads and writes a worktree's files.

The agent can write anything in its worktree, and these calls run outside its sandbox. So they
share only the objects with the user's repository:

- They read no settings but those written here, so no attribute can name a filter or a driver.
- They are told where the repository is, so the worktree's `.git` is never read.
- They are plumbing that does not enter submodules, as `git add` does.

`HEAD` names the commit that the index holds, or nothing while it holds something else.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from harness.workspaces.git import MAX_OUTPUT_BYTES, Git

_NO_COMMIT = "ref: refs/heads/none"
# Files are kept byte for byte, and no attribute hides a change from a diff.
_ATTRIBUTES = "* -text -ident -filter !working-tree-encoding !diff\n"
_SETTINGS = {
    "core.repositoryformatversion": "1",
    "core.quotepath": "false",
    "core.logallrefupdates": "false",
    # `git status` then lists only the folders that have changed. It needs both.
    "core.untrackedcache": "true",
    "status.showuntrackedfiles": "all",
}


class PrivateGit:
    def __init__(self, folder: Path, files: Path, users_git_dir: Path, git: Git) -> None:
        self.files = files
        self._folder = folder
        self._users_git_dir = users_git_dir
        self._git = git

    def exists(self) -> bool:
        return (self._folder / "config").exists()

    def create(self, users_settings: Mapping[str, str]) -> None:
        for name in ("refs", "info"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        (self._folder / "info/attributes").write_text(_ATTRIBUTES)
        with suppress(FileExistsError):
            (self._folder / "info/exclude").symlink_to(self._users_git_dir / "info/exclude")
        self.holds(None)
        settings = {**users_settings, **_SETTINGS}
        text = "".join(_setting(name, value) for name, value in settings.items())
        self._write("config", text)

    def held(self) -> str | None:
        head = (self._folder / "HEAD").read_text()
        if head == _NO_COMMIT or not (self._folder / "index").exists():
            return None
        return head

    def holds(self, commit: str | None) -> None:
        self._write("HEAD", commit or _NO_COMMIT)

    def drop_stale_lock(self) -> None:
        """Only a git that was killed leaves one, since calls come one at a time."""
        (self._folder / "index.lock").unlink(missing_ok=True)

    def copy_index(self, git_dir: Path) -> None:
        """With its time, by which git tells whose cached size and time it may not trust."""
        shutil.copy2(self._folder / "index", git_dir / "index.midturn")
        (git_dir / "index.midturn").replace(git_dir / "index")

    async def load(self, commit: str) -> None:
        """Make the index hold this commit. It keeps what it knows of files that are the same."""
        if self.held() != commit:
            self.holds(None)
            await self.run("read-tree", "--reset", commit)
            self.holds(commit)

    async def check_out(self, commit: str, *, into: Path | None = None) -> None:
        """Make the files those of this commit. Any that the index does not list are left."""
        self.holds(None)
        await self.run("read-tree", "--reset", "-u", commit, files=into)
        self.holds(commit)

    async def commit(self, tree: str, parent: str | None, message: str) -> str:
        arguments = ["commit-tree", "-m", message, tree]
        if parent:
            arguments += ["-p", parent]
        return await self.name(*arguments)

    async def name(self, *arguments: str) -> str:
        """The id that this command prints."""
        return (await self.run(*arguments)).decode().strip()

    async def run(
        self,
        *arguments: str,
        stdin: bytes = b"",
        files: Path | None = None,
        max_bytes: int = MAX_OUTPUT_BYTES,
    ) -> bytes:
        variables = {
            "GIT_DIR": str(self._folder),
            "GIT_WORK_TREE": str(files or self.files),
            "GIT_OBJECT_DIRECTORY": str(self._users_git_dir / "objects"),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        return await self._git.run(
            *arguments, cwd=self._folder, variables=variables, stdin=stdin, max_bytes=max_bytes
        )

    def _write(self, name: str, text: str) -> None:
        draft = self._folder / f"{name}.new"
        draft.write_bytes(os.fsencode(text))
        draft.replace(self._folder / name)


def _setting(name: str, value: str) -> str:
    section, _, key = name.partition(".")
    quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{section}]\n{key} = "{quoted}"\n'
