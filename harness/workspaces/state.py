"""What Midturn remembers about one worktree, beside its refs.

A worktree without this file, such as one from 0.2.0, starts from the defaults.
"""

import os
from pathlib import Path

import anyio
import msgspec
from msgspec import Struct

from harness.workspaces.git import WorktreeError

_VERSION = 1


class Period(Struct, frozen=True, array_like=True):
    """In nanoseconds, by the clock that dates the worktree's files."""

    began: int
    ended: int

    def covers(self, moment: int) -> bool:
        return self.began <= moment <= self.ended


class EndedRun(Struct, frozen=True):
    after: str
    base: str
    """The newest commit of the base branch that it had. The run may have merged that in."""
    period: Period


class State(Struct):
    version: int = _VERSION
    session: bytes = b""
    base_branch: str | None = None
    """Its ref, which is empty if the checkout was on none."""
    base: str | None = None
    """Where to begin again if the repository is cloned afresh."""
    looked_at: str | None = None
    """Up to this commit, the base branch has been searched for the session's work."""
    published_branch: str | None = None
    """The next publish adds to it. `None` before the first, and once its review is over."""
    published_from: list[str] = []
    runs: list[EndedRun] = []
    undone: dict[str, Period] = {}
    """For the commit of the last undo that was planned, the time of its run."""
    run_may_write: bool = False
    """From a run's start until a save finds all quiet. Its subagents may outlast it."""
    has_had_conflict: bool = False
    has_merge_by_hand: bool = False
    """Its conflict markers are not labelled as ours are."""

    # Work that a crash may have cut short.
    is_being_created: bool = False
    switching_to: str | None = None
    to_convert: set[bytes] = set()
    """Files that were written under settings that have changed since."""
    attributes_changed: bool = False

    # Files that are in no commit. The name of a folder ends in a slash.
    ignored: set[bytes] = set()
    """What has been seen ignored. It stays so even if its rule goes."""
    once_ignored: set[bytes] = set()
    """What a `!` rule has since taken in. No undo deletes it."""
    included: list[bytes] = []
    from_setup: set[bytes] = set()
    """The new files of the setup that no rule ignores. Each stays out while it is unchanged."""
    from_people: set[bytes] = set()
    reported: set[bytes] = set()
    """What a notice has named as left out."""
    busy: list[Period] = []
    """When the setup or a run could write. A file from any other time is a person's."""
    busy_since: int | None = None

    submodules: dict[bytes, tuple[str, bytes]] = {}
    """For each path, the commit that is checked out and the git folder that stores it."""
    has_opaque_files: bool = False
    """Whether any file has a filter that cannot work in a sandbox."""

    def run_ending_in(self, commit: str | None) -> EndedRun | None:
        return next((run for run in self.runs if run.after == commit), None)

    def was_busy_at(self, moment: int) -> bool:
        if self.busy_since and self.busy_since <= moment:
            return True
        return any(period.covers(moment) for period in self.busy)

    def for_fork(self) -> "State":
        return State(
            base_branch=self.base_branch,
            runs=self.runs,
            has_had_conflict=self.has_had_conflict,
            has_merge_by_hand=self.has_merge_by_hand,
        )


class StateFile:
    def __init__(self, home: Path) -> None:
        self.now = State()
        self._path = home / "state"
        self._stored = b""

    def load(self) -> State:
        try:
            self._stored = self._path.read_bytes()
            self.now = msgspec.msgpack.decode(self._stored, type=State)
        except FileNotFoundError:
            self._stored, self.now = b"", State()
        except (OSError, msgspec.DecodeError) as error:
            raise WorktreeError(f"cannot read {self._path}: {error}") from error
        if self.now.version > _VERSION:
            raise WorktreeError(f"{self._path} is from a newer Midturn")
        return self.now

    async def store(self) -> None:
        """Also for a caller that is cancelled."""
        encoded = msgspec.msgpack.encode(self.now)
        if encoded != self._stored:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._write, encoded)

    def _write(self, encoded: bytes) -> None:
        with self._path.with_suffix(".new").open("wb") as draft:
            draft.write(encoded)
            draft.flush()
            os.fsync(draft.fileno())
        self._path.with_suffix(".new").replace(self._path)
        self._stored = encoded
