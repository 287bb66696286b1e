"""Turns a run's sandbox and `Limits` into a permission profile for its Codex thread. No I/O.

The profile only narrows what Codex would give the thread, and keeps all that the operator's own
profile denies. Its shape follows from how Codex builds a sandbox, which the conformance checks of
the area `permissions` measure:

- A profile without `:root` is an allow-list, but an approved escalation obeys only `deny` entries.
  So what is private is denied also where no entry allows it.
- Inside a denied folder only a `write` entry works. A `read` inside that makes it read-only again.
- A denied folder that holds the working folder would make an escalation run somewhere else.
- A denied path is a mount. It moves with a parent that is renamed. It must exist wherever a
  command can write, which for an escalation is everywhere.
"""

import fnmatch
import glob
import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Struct

from harness.queue.message import SENT
from harness.runtimes.commands import MARK
from harness.runtimes.setup import Limits
from harness.runtimes.supervision import Unavailable
from protocol.config import merged

Access: TypeAlias = Literal["read", "write", "deny"]
Table: TypeAlias = dict[str, dict[str, Access]]
"""A profile's `filesystem`: by a path or one of Codex's special names, and then by subpath."""

_ROOT, _WORKSPACE, _SLASH_TMP, _TMPDIR = ":root", ":workspace_roots", ":slash_tmp", ":tmpdir"
_BUILT_IN: dict[str, dict[str, Any]] = {
    ":read-only": {_ROOT: "read"},
    ":workspace": {
        _ROOT: "read",
        _WORKSPACE: {".": "write"},
        _SLASH_TMP: "write",
        _TMPDIR: "write",
    },
}
_ACCESS: dict[str, Access] = {"read": "read", "write": "write", "deny": "deny", "none": "deny"}
_OUR_NAME = re.compile(r"midturn-[a-z-]*[0-9a-f]{12}")
PROTECTED = {".git", ".codex", ".agents", ".aws"}
"""Codex keeps these read-only at the top of each writable folder, which an entry would undo."""
_CORE_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LANGUAGE", "LC_*"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", MARK),
)
_LOGIN_VARIABLES = ("CODEX_API_KEY", "CODEX_ACCESS_TOKEN")
_APPS = "codex_apps"
"""Codex's own MCP server, for the apps that are connected to its account."""

_ONLY_FOLDER = (
    "Runs for the role {role} can read only the working folder with its repository's history, the "
    "files sent to this chat, the system's programs, and the other paths that the environment "
    "context lists. Every other path looks missing even if it exists, and most environment "
    "variables are unset. If you need one, say that this role has no access to it."
)
_STILL_READ_ONLY = (
    "While the environment context lists no write access to the working folder, the sandbox is "
    "read-only, whatever `sandbox_mode` says. Write nothing beside the files sent to this chat."
)
_OWN_FILES = (
    "The files sent to this chat are under {folder}, also those that an earlier message names "
    "under another chat's folder. Ordinary commands can read them, even if the folder above is "
    "denied. An escalated command cannot, so give it a copy."
)


class Facts(Struct, frozen=True, kw_only=True):
    """What Codex's machine has shown for one thread. A replay has no machine, and so shows none."""

    cwd: str = "/"
    sandbox: Mapping[str, Any] = {}
    """The sandbox that Codex would give the thread without us, as it reports one."""
    config: Mapping[str, Any] = {}
    """Codex's configuration for the thread."""
    profile: str | None = None
    """The permission profile that this configuration chooses."""
    approval_policy: object = None
    user_home: str = ""
    tmpdir: str = ""
    private: tuple[str, ...] = ()
    """Paths to deny, beside those of the `Limits`."""
    private_globs: tuple[str, ...] = ()
    needed: tuple[str, ...] = ()
    """What ordinary work needs outside the working folder, for a role that reads only that."""
    missing: frozenset[str] = frozenset()
    """Those of the private paths that do not exist."""
    secret_variables: tuple[str, ...] = ()
    sandbox_works: bool = True


class Rule(NamedTuple):
    path: str
    """Absolute, and perhaps a glob."""
    access: Access


class Permissions(Struct, frozen=True, kw_only=True):
    """What one thread is loaded with."""

    name: str | None = None
    """The profile's name, which differs if its reach does. `None` if there is no sandbox."""
    config: dict[str, Any] = {}
    rules: tuple[Rule, ...] = (Rule("/", "read"),)
    note: str = ""
    """What the model must be told, beyond the entries that Codex itself lists for it."""
    own_files: str | None = None
    must_exist: str | None = None
    """A folder to make before the thread is loaded."""

    def note_for(self, *, has_files: bool) -> str:
        if not (has_files and self.own_files):
            return self.note
        return f"{self.note}\n\n{_OWN_FILES.format(folder=self.own_files)}".lstrip()

    def may_read(self, path: str, resolve: Callable[[str], str] = str) -> bool:
        """`path` has no link in it, and `resolve` takes the links out of the rules' paths."""
        if _is_within(path, ("/proc", "/dev")):
            return False  # A sandbox has its own, and the host's show its environment.
        deepest = {"read": 0, "write": 0, "deny": 0}
        for rule in self.rules:
            if glob.has_magic(rule.path) and rule.access == "deny" and _matches(path, rule.path):
                return False
            place = PurePath(resolve(rule.path))
            if PurePath(path).is_relative_to(place):
                deepest[rule.access] = max(deepest[rule.access], len(place.parts))
        if deepest["deny"]:
            return deepest["write"] > deepest["deny"]
        return bool(deepest["read"] or deepest["write"])


def for_thread(
    limits: Limits, facts: Facts, *, role: str | None, sandbox: str | None, is_remote: bool
) -> Permissions:
    """`sandbox` is the one that was asked for by name. Raises `Unavailable`."""
    base = _base_profile(facts, sandbox)
    only_folder = base is not None and limits.reads == "folder"
    config = merged(_environment(limits, facts, only_folder), _without_tools(limits, facts))
    if base is None:
        return Permissions(config=config)

    profile = _Profile(base.pop("filesystem"), facts)
    if only_folder:
        # A relative path lies in the working folder, where the agent could make it a link.
        outside = [path for path in limits.readable if path.startswith(("/", "~"))]
        profile.keep_to_folder([*facts.needed, *outside])
    profile.seal(limits.sealed)
    hidden = [path for path in limits.hidden if path != os.path.dirname(limits.files or "")]
    has_own_globs = bool(profile.globs())
    profile.hide([*hidden, *facts.private], facts.private_globs)
    notes, must_exist = [], None
    if own := limits.files:
        has_no_tmp = only_folder and profile.writes_cwd
        if has_no_tmp:
            config = merged(config, {"shell_environment_policy": {"set": {"TMPDIR": own}}})
        if has_no_tmp or profile.is_writable(own):
            must_exist = os.path.join(own, SENT)
        profile.open_files(own, only_folder=only_folder)
        if profile.is_writable(own) and not profile.writes_cwd:
            # With any `write` entry, Codex tells the model that the sandbox is `workspace-write`.
            notes.append(_STILL_READ_ONLY)
    if not has_own_globs:
        profile.limit_search()
    if not facts.sandbox_works:
        # With a denied path, even an approved command would need the sandbox.
        return Permissions(config=config, rules=tuple(profile.rules()))

    # A shell's snapshot is stored in Codex's home, with every variable in it.
    features: dict[str, Any] = {"shell_snapshot": False}
    if only_folder:
        notes.append(_ONLY_FOLDER.format(role=role or "(none)"))
        features["memories"] = False  # They come from other conversations.
    config = merged(config, _subagents(limits, facts))
    name = _name(limits, base, profile.given, sandbox, is_remote)
    tables = {"permissions": {name: base | {"filesystem": profile.as_config()}}}
    return Permissions(
        name=name,
        config=merged(config, tables | {"features": features}),
        rules=tuple(profile.rules()),
        note="\n\n".join(notes),
        own_files=limits.files,
        must_exist=must_exist,
    )


def is_ours(profile: str | None) -> bool:
    return bool(profile and _OUR_NAME.fullmatch(profile))


def _name(limits: Limits, base: object, given: object, sandbox: str | None, is_remote: bool) -> str:
    """Codex reports only a profile's name, so the name shows whether a resume has changed it."""
    if is_remote:
        # Hosts that share a server have paths of their own, and must follow each other's turns.
        limits = msgspec.structs.replace(limits, hidden=(), sealed=())
    reach = msgspec.json.encode((limits, base, given), order="sorted")
    digest = hashlib.sha256(reach).hexdigest()[:12]
    words = ["midturn", sandbox, limits.reads == "folder" and "folder", digest]
    return "-".join(word for word in words if word)


# What Codex would give the thread


def _base_profile(facts: Facts, named: str | None) -> dict[str, Any] | None:
    """As one profile that extends nothing, or `None` for a thread with no sandbox."""
    kind = facts.sandbox.get("type")
    has_own = bool(facts.profile and not facts.profile.startswith(":"))
    if kind is None:  # A replay knows only what was asked for.
        kind = {None: "readOnly", "read-only": "readOnly", "workspace-write": "workspaceWrite"}.get(
            named
        )
    if kind not in ("readOnly", "workspaceWrite") and (named or not has_own):
        return None
    if has_own:
        profile = _flattened(facts.profile, facts.config.get("permissions") or {})
        if named is None:
            return profile
    else:
        profile = {"filesystem": {_ROOT: "read"}}

    # A sandbox that is asked for by name says what may be written, and lifts no denial.
    table = _Profile(profile["filesystem"], facts)
    network = {"enabled": bool(facts.sandbox.get("networkAccess"))}
    if kind == "readOnly":
        table.forbid_writes()
        return profile | {"filesystem": table.as_config(), "network": network}
    roots = [_WORKSPACE, *facts.sandbox.get("writableRoots", ())]
    if not (has_own or facts.sandbox.get("excludeSlashTmp")):
        roots.append(_SLASH_TMP)
    if not (has_own or facts.sandbox.get("excludeTmpdirEnvVar")):
        roots.append(_TMPDIR)
    for root in roots:
        table.allow(root, "write")
    network |= profile.get("network", {})
    return profile | {"filesystem": table.as_config(), "network": network}


def _flattened(name: str | None, profiles: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's profile with all that it extends. Codex has refused any cycle already."""
    if name is None:
        return {"filesystem": {}}
    if name in _BUILT_IN:
        return {"filesystem": _BUILT_IN[name]}
    if name not in profiles:
        raise Unavailable(f"its permission profile {name} is not in its configuration files")
    own = _without_nulls(profiles[name])
    return merged(_flattened(own.pop("extends", None), profiles), own)


def _without_nulls(table: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            kept[key] = _without_nulls(value)
        elif value is not None:
            kept[key] = value
    return kept


# Narrowing it


class _Profile:
    """The `filesystem` of a profile, while it is being narrowed."""

    def __init__(self, filesystem: Mapping[str, Any], facts: Facts) -> None:
        self.given = filesystem
        self._facts = facts
        self._options = {key: value for key, value in filesystem.items() if isinstance(value, int)}
        self._table: Table = {}
        self._rules: dict[str, list[Rule]] = {}
        """The same entries with their paths spelled out. Only `_put` changes either."""
        for key, value in filesystem.items():
            if isinstance(value, str):
                value = {".": value}
            if key not in self._options:
                self._put(key, {sub: _ACCESS[access] for sub, access in value.items()})

    def as_config(self) -> dict[str, Any]:
        config: dict[str, Any] = dict(self._options)
        for key, entries in self._table.items():
            if key != _WORKSPACE and list(entries) == ["."]:
                config[key] = entries["."]
            elif entries:
                config[key] = entries
        return config

    def rules(self) -> list[Rule]:
        return [rule for rules in self._rules.values() for rule in rules]

    def globs(self) -> list[str]:
        return [rule.path for rule in self.rules() if glob.has_magic(rule.path)]

    @property
    def writes_cwd(self) -> bool:
        return self.is_writable(self._facts.cwd)

    def is_writable(self, path: str) -> bool:
        return _is_within(path, self._paths("write"))

    def allow(self, key: str, access: Access) -> None:
        """Nothing is opened that is denied already, and nothing writable becomes read-only."""
        place = self._place(key) or key
        if _is_within(place, self._denied()) or self._table.get(key, {}).get(".") == "write":
            return
        if access == "write" or not _is_within(place, self._paths("read") + self._paths("write")):
            self._set(key, access)

    def forbid_writes(self) -> None:
        for key, entries in self._table.items():
            written = [sub for sub, access in entries.items() if access == "write"]
            self._put(key, entries | dict.fromkeys(written, "read"))

    def keep_to_folder(self, readable: Iterable[str]) -> None:
        """Make it an allow-list. The temporary folders go too, since all sessions share them."""
        for key in (_ROOT, _SLASH_TMP, _TMPDIR):
            self._put(key, {})
        for key, entries in self._table.items():
            place, kept = self._place(key), dict(entries)
            for subpath in [sub for sub, access in entries.items() if access == "read"]:
                if not (place and self.is_writable(os.path.join(place, subpath))):
                    del kept[subpath]
            self._put(key, kept)
        for key in (":minimal", _WORKSPACE, *readable):
            self.allow(key, "read")

    def hide(self, paths: Iterable[str], globs: Iterable[str]) -> None:
        pinned = set()
        for path in paths:
            if _is_within(self._facts.cwd, [path]) or _is_within(path, self._denied()):
                continue
            if path in self._facts.missing:
                # Codex would put an empty file in its place, or fail. A glob hides it once it
                # exists, and costs a search of its folder, which Codex's home gets anyway.
                if path in self._facts.private:
                    self._set(f"{glob.escape(path[:-1])}[{path[-1]}]", "deny")
                continue
            if (folder := PurePath(path).parent) not in pinned:
                pinned.add(folder)
                self._pin_parents(path)
            if glob.has_magic(path):
                self._set(glob.escape(path), "deny")
                self._set(f"{glob.escape(path)}/**/*", "deny")
            else:
                self._set(path, "deny")
        for pattern in globs:
            self._set(pattern, "deny")

    def open_files(self, own: str, *, only_folder: bool) -> None:
        """Open the session's folder of files, and no other session's, which lie beside it."""
        everyones = os.path.dirname(own)
        if _is_within(everyones, self._denied()):
            return  # The operator has denied it.
        is_allowed = _is_within(everyones, self._paths("read") + self._paths("write"))
        can_escalate = self._facts.approval_policy != "never"
        if only_folder and not (is_allowed or can_escalate or self.writes_cwd):
            self._set(own, "read")
            return
        self.hide([everyones], ())
        self._set(own, "write")
        self._set(os.path.join(own, SENT), "read")

    def seal(self, folders: Iterable[str]) -> None:
        for folder in folders:
            if folder not in self._facts.missing and self._is_plainly_writable(folder):
                self._pin_parents(folder)
                self._set(folder, "read")

    def limit_search(self) -> None:
        """Codex searches below a glob's folder before each command, and its home keeps growing."""
        folders = [os.path.dirname(pattern) for pattern in self.globs()]
        if folders and not any(map(glob.has_magic, folders)):
            self._options["glob_scan_max_depth"] = 1

    def _pin_parents(self, path: str) -> None:
        """A folder with an entry of its own is a mount point, and so cannot be renamed."""
        for parent in map(str, PurePath(path).parents):
            if self._is_plainly_writable(parent):
                self._set(parent, "write")

    def _is_plainly_writable(self, folder: str) -> bool:
        """Whether the nearest entry is a `write` on a folder above it."""
        above = [rule for rule in self.rules() if _is_within(folder, [rule.path])]
        nearest = max(above, key=lambda rule: len(rule.path), default=None)
        if nearest is None or nearest.access != "write" or nearest.path == folder:
            return False
        return PurePath(folder).relative_to(nearest.path).parts[0] not in PROTECTED

    def _set(self, key: str, access: Access) -> None:
        self._put(key, self._table.get(key, {}) | {".": access})

    def _put(self, key: str, entries: dict[str, Access]) -> None:
        self._table[key] = entries
        if place := self._place(key):
            self._rules[key] = [
                Rule(os.path.normpath(os.path.join(place, subpath)), access)
                for subpath, access in entries.items()
            ]

    def _paths(self, access: Access) -> list[str]:
        return [rule.path for rule in self.rules() if rule.access == access]

    def _denied(self) -> list[str]:
        """To deny `:root` only makes an allow-list."""
        return [path for path in self._paths("deny") if path != "/"]

    def _place(self, key: str) -> str | None:
        facts = self._facts
        if key.startswith("~") and facts.user_home:
            return facts.user_home + key[1:]
        if key.startswith("/"):
            return key
        return {_ROOT: "/", _WORKSPACE: facts.cwd, _SLASH_TMP: "/tmp", _TMPDIR: facts.tmpdir}.get(
            key
        )


def _is_within(path: str, folders: Collection[str]) -> bool:
    return f"{path}/".startswith(tuple([folder.rstrip("/") + "/" for folder in folders]))


def _matches(path: str, pattern: str) -> bool:
    """Here `*` also crosses folders, as it does on Codex 0.167, so this errs on the safe side."""
    forms = (pattern, pattern.replace("**/", ""))
    return any(fnmatch.fnmatchcase(path, form + rest) for form in forms for rest in ("", "/*"))


# What lies outside the file system


def _environment(limits: Limits, facts: Facts, only_folder: bool) -> dict[str, Any]:
    given = facts.config.get("shell_environment_policy") or {}
    policy: dict[str, Any] = {}
    provider = (facts.config.get("model_providers") or {}).get(facts.config.get("model_provider"))
    login = [*_LOGIN_VARIABLES, (provider or {}).get("env_key")]
    blank = [*facts.secret_variables, *(name for name in login if name and name not in limits.env)]
    values = dict.fromkeys(blank, "")
    if only_folder:
        # Each allowed path is a mount of its own, and git stops looking upwards at the first.
        ours = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"} | dict(limits.variables)
        values |= ours
        names = [*_CORE_VARIABLES, *limits.env]
        if theirs := given.get("include_only"):
            names = [name for name in names if any(_covers(each, name) for each in theirs)]
        policy["include_only"] = [*names, *ours]
    if values:
        policy["set"] = values
    if not policy:
        return {}
    return {"shell_environment_policy": policy}


def _covers(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name.upper(), pattern.upper())


def _subagents(limits: Limits, facts: Facts) -> dict[str, Any]:
    """Avoid the first generation, whose tools reach any image and thread, outside the sandbox."""
    features = facts.config.get("features") or {}
    second = features.get("multi_agent_v2")
    if isinstance(second, Mapping):
        second = second.get("enabled")
    turned_off = (facts.config.get("agents") or {}).get("enabled"), features.get("multi_agent")
    if False in turned_off and not second:
        # To choose the second generation would turn them on again.
        return {"agents": {"enabled": False}}
    if second is False and limits.is_trusted and limits.reads == "host":
        return {}
    return {"features": {"multi_agent_v2": {"enabled": True}}}


def _without_tools(limits: Limits, facts: Facts) -> dict[str, Any]:
    """MCP servers run outside the sandbox. Plugins bring some, and cannot be chosen among here."""
    if limits.mcp_servers is None:
        return {}
    features = {"plugins": False}
    if _APPS not in limits.mcp_servers:
        features["apps"] = False
    others = set(facts.config.get("mcp_servers") or ()) - set(limits.mcp_servers)
    config: dict[str, Any] = {"features": features}
    if others:
        config["mcp_servers"] = {name: {"enabled": False} for name in sorted(others)}
    return config
