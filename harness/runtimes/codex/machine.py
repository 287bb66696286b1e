"""Looks at the machine that Codex runs on, for the facts that a thread's permissions depend on.

Everything is asked through Codex, so a remote server is treated like a local one. None of it goes
on a cassette, since it is about one machine and may hold its secrets.
"""

import glob
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, NamedTuple

import anyio
from msgspec.structs import replace

from harness.runtimes.codex import skills
from harness.runtimes.codex.launch import READ_CONFIG
from harness.runtimes.codex.permissions import PROTECTED, Facts
from harness.runtimes.codex.supervisor import Link, Unavailable
from harness.runtimes.setup import GIT_PASSWORD, Limits
from protocol import CodexClient, Overloaded, RpcError
from protocol.config import as_tables, merged
from protocol.redaction import secret_variables

_PRIVATE_FOLDERS = {
    *("sessions", "archived_sessions", "thread-writer-locks"),
    *("generated_images", "memories", "shell_snapshots"),
}
"""Codex makes these when it first needs them. A command that runs by then would see them."""
_PRIVATE_FILES = {"auth.json", "history.jsonl", "session_index.jsonl"}
"""These are denied even before they exist. So is all else that is there, but for the next."""
_OPEN_IN_HOME = (
    *("skills", "plugins", "packages", "worktrees", "tmp", ".tmp", "rules", "prompts"),
    *("AGENTS.md", "AGENTS.override.md", "installation_id", "version.json", "models_cache.json"),
    *(".sandbox_migration", *PROTECTED),  # A running sandbox keeps placeholders of those.
)
_DATABASES = "*_[0-9]*.sqlite*"
"""A glob, since their names have versions, and their logs come and go."""
_INSTRUCTIONS = ("AGENTS.md", "AGENTS.override.md")
_TIMED_OUT = 124
_SECRET_FILE = (
    r"(^|/)(\.env\.[^/]*|\.(envrc|npmrc|pypirc|netrc|dev\.vars)|(secrets?|credentials)\.[^/]*"
    r"|[^/]*\.(env|pem|key|p12|pfx|tfvars|tfstate)"
    r"|(\.?(secrets?|credentials)|\.ssh|\.gnupg)/[^/]*)$"
)
_SAMPLE_FILE = r"\.(example|sample|template)$"
"""These two are for `grep -E`."""

# The sandbox's first process is the real Codex, also when a wrapper script has started it.
DESCRIBE_SYSTEM = """
echo "$HOME"; echo "$TMPDIR"
[ -r /proc/self/stat ] && read -r _ _ _ parent _ </proc/self/stat && readlink "/proc/$parent/exe"
true
"""
# The system's folders include /etc, where only this user may have been meant to read a file.
# A dotfile such as .env need not be ignored to be a secret, since a run could edit `.gitignore`.
_DESCRIBE_SURROUNDINGS = """
find /etc/ ! -type l ! -perm -004 -prune -print 2>/dev/null | while IFS= read -r path; do
    [ -r "$path" ] && echo "deny $path"
done
for path in /etc/codex/*config.toml; do [ -e "$path" ] && echo "deny $path"; done
{
    git ls-files -z --others --ignored --exclude-standard --directory -- :/ || ls -Ap
    git ls-files -z --others --directory -- :/ | tr '\\0' '\\n' | grep -aE '(^|/)[.][^/]*$'
} | tr '\\0' '\\n' | grep -aE "$1" | grep -avE "$2" | while IFS= read -r path; do
    [ -e "$path" ] && [ ! -L "${path%/}" ] && echo "secret $path"
done
common=$(git rev-parse --path-format=absolute --git-common-dir) || exit 0
top=$(git rev-parse --show-toplevel); echo "top $top"; echo "read $common"
git count-objects -v | sed -n 's|^alternate: \\(/.*/objects\\)$|read \\1|p'
names="$top/.worktreeinclude"
[ -f "$names" ] && git ls-files -z --others --ignored --directory --exclude-from="$names" |
    git check-ignore -z --stdin | tr '\\0' '\\n' | sed 's|/$||; s|^|included |'
for keys in "$common"/git-crypt "$common"/worktrees/*/git-crypt; do
    [ -d "$keys" ] && [ ! -L "$keys" ] && echo "deny $keys"
done
cd "$top" && {
    git config --list -z --name-only --show-origin | tr '\\0' '\\n' | sed -n 's|^file:||p'
    printf '%s\\n' "$common"/config.worktree "$common"/worktrees/*/config.worktree
    [ -d "$common/modules" ] && find "$common/modules" -name objects -prune -o -name config -print
} | uniq | while IFS= read -r path; do
    [ -f "$path" ] && grep -qiE "$3" "$path" && echo "password $(realpath "$path")"
done; true
"""

log = logging.getLogger("midturn.codex")


class SandboxBroken(Unavailable):
    """Codex cannot start a sandboxed command here, as in a container without user namespaces."""


class _System(NamedTuple):
    user_home: str
    tmpdir: str
    programs: tuple[str, ...]
    """Codex's own, without which no command can start in an allow-list."""


class Machine:
    def __init__(self, *, is_replay: bool) -> None:
        self._is_replay = is_replay
        self._asking = anyio.Lock()
        self._known: tuple[Link, _System] | None = None

    def is_in_sight(self, link: Link) -> bool:
        return not self._is_replay and link.client.server.codex_home is not None

    async def check_sandbox(self, link: Link) -> None:
        """Raise `SandboxBroken` unless a sandboxed command can run."""
        if self.is_in_sight(link):
            await self._system(link)

    async def facts(
        self, link: Link, params: Mapping[str, Any], limits: Limits, known: Facts
    ) -> Facts:
        """Complete `known`, for a thread that is loaded with `params`."""
        client = link.client
        files = (await client.request(READ_CONFIG, {"cwd": known.cwd}))["config"]
        config = merged(files, as_tables(params.get("config") or {}))
        facts = replace(
            known,
            config=config,
            profile=known.profile or config.get("default_permissions"),
            secret_variables=secret_variables(),
        )
        try:
            system = await self._system(link)
        except SandboxBroken as error:
            if limits.reads == "folder" or self._known:
                raise  # One that has worked may fail for a moment, which must lift no limit.
            log.warning("no path is hidden from an approved command, since %s", error)
            facts, system = replace(facts, sandbox_works=False), _System("", "", ())
        in_home, exists = await _private_in_home(link, config, system)
        private, needed = [path for path in in_home if not _holds(path, system.programs)], []
        if limits.reads == "folder":
            readable, keys = await _surroundings(client, known.cwd, config, limits)
            needed = [*system.programs, *readable, *await skills.folders(client, known.cwd)]
            private += keys
        databases = {str(link.home), config.get("sqlite_home") or str(link.home)}
        may_lack = [*private, *limits.hidden, *limits.sealed]
        if limits.files:
            may_lack.append(os.path.dirname(limits.files))
        return replace(
            facts,
            user_home=system.user_home,
            tmpdir=system.tmpdir,
            private=tuple(private),
            private_globs=tuple(f"{glob.escape(each)}/{_DATABASES}" for each in sorted(databases)),
            needed=tuple(needed),
            missing=await _missing(client, may_lack, exists),
        )

    async def _system(self, link: Link) -> _System:
        async with self._asking:
            if self._known is None or self._known[0] is not link:
                user_home, tmpdir, *programs = await run_script(link.client, DESCRIBE_SYSTEM, "/")
                if programs:  # Codex puts these two folders on PATH, for `rg` and `apply_patch`.
                    package = PurePath(programs[0]).parent.parent
                    programs += [str(package / "codex-path"), str(link.home / "tmp")]
                self._known = link, _System(user_home, tmpdir, tuple(programs))
            return self._known[1]


async def run_script(client: CodexClient, script: str, cwd: str, *arguments: str) -> list[str]:
    """Run a shell script in a sandbox that can read everything, and return its lines."""
    params = {
        "command": ["/bin/sh", "-c", script, "sh", *arguments],
        "cwd": cwd,
        "sandboxPolicy": {"type": "readOnly"},
    }
    try:
        done = await client.request("command/exec", params)
    except Overloaded:
        raise
    except RpcError as error:
        raise SandboxBroken(f"its sandbox does not work: {error.message}") from error
    if done["exitCode"] == _TIMED_OUT:
        raise Unavailable("its sandbox took too long to run a command")
    if done["exitCode"]:
        raise SandboxBroken(f"its sandbox does not work: {done['stderr'].strip():.500}")
    return str(done["stdout"]).removesuffix("\n").split("\n")


async def _private_in_home(
    link: Link, config: Mapping[str, Any], system: _System
) -> tuple[list[str], dict[str, bool]]:
    """The paths to deny, and whether each exists, as far as the home's listing shows that.

    The home cannot be denied whole, since the skills in it must stay readable.
    """
    home = str(link.home)
    entries = await _entries_in(link.client, home)
    for name in _PRIVATE_FOLDERS - entries.keys():
        await link.client.request("fs/createDirectory", {"path": os.path.join(home, name)})
    names = {*entries, *_PRIVATE_FOLDERS, *_PRIVATE_FILES}.difference(_OPEN_IN_HOME)
    names = {name for name in names if not fnmatchcase(name, _DATABASES)}
    if home == system.user_home:
        # The user's own settings and caches are then among them.
        names = {name for name in names if name[0] != "." or name in (".env", ".credentials.json")}
    private, exists = [], {}
    for name in sorted(names):
        path, entry = os.path.join(home, name), entries.get(name)
        private.append(path)
        if entry is None and name in _PRIVATE_FILES:
            exists[path] = False
        elif entry and (entry["isFile"] or entry["isDirectory"]):  # Else it may be a broken link.
            exists[path] = True
    if config.get("log_dir"):
        private.append(config["log_dir"])
    return private, exists


async def _surroundings(
    client: CodexClient, cwd: str, config: Mapping[str, Any], limits: Limits
) -> tuple[list[str], list[str]]:
    """What git and Codex read outside `cwd`, and the secrets among that and in /etc."""
    kinds = "top", "read", "deny", "included", "secret", "password"
    found: dict[str, list[str]] = {kind: [] for kind in kinds}
    patterns = _SECRET_FILE, _SAMPLE_FILE, GIT_PASSWORD
    for line in await run_script(client, _DESCRIBE_SURROUNDINGS, cwd, *patterns):
        kind, _, path = line.partition(" ")
        if kind in found and path:
            found[kind].append(path)
    for file in found["password"]:
        # Git does not work without its config, so that cannot be hidden.
        if any(_holds(folder, [file]) for folder in (cwd, *found["read"])):
            log.error("%s holds a password; use a git credential helper instead", file)
            raise Unavailable("the git config holds a password, which this role could read")
    # `.worktreeinclude` names a project's secrets, also where its sessions share one folder.
    # A worktree is itself among `readable`, and its own are among `hidden`.
    found["deny"] += _not_within(limits.readable, found["included"], cwd)
    narrower = [each for each in limits.readable if not _holds(_absolute(each, cwd), [cwd])]
    found["deny"] += _not_within(narrower, found["secret"], cwd)
    names = {*_INSTRUCTIONS, *(config.get("project_doc_fallback_filenames") or ()), ".git"}
    for folder in PurePath(cwd).parents:
        if any(folder.is_relative_to(top) for top in found["top"]):
            for name in sorted(names.intersection(await _entries_in(client, str(folder)))):
                # A link could be pointed at anything by whoever may write in that folder.
                metadata = await client.request("fs/getMetadata", {"path": str(folder / name)})
                if not metadata["isSymlink"]:
                    found["read"].append(str(folder / name))
    return found["read"], found["deny"]


def _not_within(folders: Iterable[str], paths: Iterable[str], cwd: str) -> list[str]:
    """Both may be relative to `cwd`. The result is absolute."""
    opened = [_absolute(folder, cwd) for folder in folders]
    whole = (_absolute(path, cwd) for path in paths)
    return [path for path in whole if not any(_holds(folder, [path]) for folder in opened)]


def _absolute(path: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, path))


async def _missing(
    client: CodexClient, paths: Collection[str], exists: Mapping[str, bool]
) -> frozenset[str]:
    """Codex is asked only about the paths that `exists` does not have."""
    missing = {path for path in paths if exists.get(path) is False}
    for path in set(paths).difference(exists):
        try:
            await client.request("fs/getMetadata", {"path": path})
        except Overloaded:
            raise
        except RpcError:
            missing.add(path)
    return frozenset(missing)


async def _entries_in(client: CodexClient, folder: str) -> dict[str, Any]:
    listed = await client.request("fs/readDirectory", {"path": folder})
    return {entry["fileName"]: entry for entry in listed["entries"]}


def _holds(folder: str, paths: Iterable[str]) -> bool:
    start = folder.rstrip("/") + "/"
    return any(f"{path}/".startswith(start) for path in paths)
