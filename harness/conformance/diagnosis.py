"""Is this machine ready to run Midturn? Nothing here calls a real model."""

import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from harness.cluster.opening import needing_postgres
from harness.config import Config
from harness.conformance import reach
from harness.conformance.drift import find_drift
from harness.errors import ConfigError, MidturnError, StartupError, StoreError
from harness.runtimes.child.runtime import ChildRuntime
from harness.runtimes.codex.launch import OLDEST_SUPPORTED, version_numbers
from harness.store.sqlite import FILE_NAME, check_directory
from harness.team import PASSWORD_IN_GIT_CONFIG
from harness.workspaces.files import is_missing
from harness.workspaces.git import Git
from harness.workspaces.repository import Repository, find_checkout
from harness.workspaces.worktrees import Worktrees
from protocol import CodexClient, CodexError, RpcError, connect, find_codex, stdio
from protocol.strict import generate_schema

NEWEST_CHECKED = "0.177.4"

# A token often stands in the place of the user's name.
_INSTALL = "pip install --upgrade openai-codex-cli-bin, or give --codex PATH"
_SANDBOX = (
    "On Linux, install bubblewrap and allow unprivileged user namespaces. In a container that is "
    "itself the boundary, set the sandbox to danger-full-access."
)


class Finding(NamedTuple):
    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""
    table: Sequence[str] = ()


async def diagnose(binary: str | None, home: str | Path | None, state_dir: Path) -> list[Finding]:
    """One finding each for binary, version, login, sandbox, drift and state directory."""
    found: dict[str, Finding] = {}
    try:
        path = find_codex(binary)
    except CodexError as error:
        found["binary"] = Finding("binary", "problem", str(error).rpartition(": ")[0], _INSTALL)
    else:
        found["binary"] = Finding("binary", "ok", str(path))
        found["drift"] = await _drift(path)
        found |= {finding.topic: finding for finding in await _ask_server(path, home)}
    found["state"] = check_state(state_dir)
    return [
        found.get(topic, not_checked(topic))
        for topic in ("binary", "version", "login", "sandbox", "drift", "state")
    ]


def not_checked(topic: str) -> Finding:
    return Finding(topic, "note", "not checked", "Fix the problem above first.")


async def diagnose_agent(topic: str, make: Callable[[], object]) -> Finding:
    """Whether Pi or an ACP agent is there, starts and completes its handshake."""
    try:
        runtime = make()
        assert isinstance(runtime, ChildRuntime)
        async with runtime.open(()):
            return Finding(topic, "ok", f"{runtime.description}; its login is not tried")
    except (ConfigError, StartupError) as error:
        return Finding(topic, "problem", str(error), f"Fix that, or the settings under [{topic}].")


async def diagnose_reads(settings: Config, home: str | Path | None) -> Finding:
    """Whether any role's run can read what is private, with a table of what each can read."""
    if settings.codex.url:
        remedy = "Run doctor on the server's machine, with a config file that has no codex.url."
        return Finding("reads", "note", "not tried on a remote Codex", remedy)
    home = Path(home or os.environ.get("CODEX_HOME") or "~/.codex").expanduser()
    try:
        found = await reach.find_reach(settings, home)
    except (MidturnError, CodexError, OSError) as error:
        return Finding("reads", "problem", str(error), "Fix that, or the roles and profiles.")
    table, unlimited = reach.table(found), None
    for each in found:
        who = f"the role {each.role} in the profile {each.profile}"
        read = {place.column for place in each.places | each.if_approved}
        exposed = ", ".join(column for column in reach.PRIVATE if column in read)
        if not each.has_sandbox:
            unlimited = who
        elif exposed:
            remedy = "Keep working folders outside of those, and run `midturn conformance`."
            return Finding("reads", "problem", f"{who} can read: {exposed}", remedy, table)
    if unlimited:
        remedy = "Give it a sandbox, unless all who may use it may read this whole machine."
        return Finding("reads", "note", f"{unlimited} has no sandbox", remedy, table)
    return Finding("reads", "ok", "no run can read what is private", table=table)


def check_roles(settings: Config) -> list[Finding]:
    """Start-up refuses a role whose limits Pi or an ACP agent cannot enforce, so say that now."""
    try:
        settings.make_harness()
    except ConfigError as error:
        return [Finding("config", "problem", str(error), "Change that setting.")]
    return []


async def check_folders(settings: Config, state_dir: Path) -> list[Finding]:
    """Find a password in a repository's git config, and a `readable` path that does not exist."""
    if settings.codex.url:
        return []  # The folders are on the server's machine.
    findings = []
    default = settings.codex.cwd or "."
    folders = [default]
    for name, profile in settings.profiles.items():
        folders.append(profile.cwd or default)
        for path in profile.readable or ():
            if not os.path.exists(Path(folders[-1]).expanduser() / os.path.expanduser(path)):
                text = f"{path}, in readable of the profile {name}, does not exist"
                findings.append(Finding("readable", "problem", text, "Correct or remove it."))
    for folder in dict.fromkeys(folders):
        findings += await _check_remotes(Path(folder).expanduser(), Git(state_dir / "worktrees"))
    return list(dict.fromkeys(findings))


async def _check_remotes(folder: Path, git: Git) -> list[Finding]:
    try:
        git_dir = (await find_checkout(folder, git)).git_dir
        settings = await Repository(git_dir, git).list_settings("--local")
    except ConfigError:
        return []  # It need not be a repository.
    findings = []
    for name, value in settings.items():
        if PASSWORD_IN_GIT_CONFIG.search(name):  # As in url.ADDRESS.insteadOf.
            name = f"a [{name.partition('.')[0]}] section"
        elif not PASSWORD_IN_GIT_CONFIG.search(f"{name}={value}"):
            continue
        text = f"{name} in {git_dir / 'config'} holds a password, which every role can read"
        remedy = "Take it out, replace it, and use a git credential helper."
        findings.append(Finding("remotes", "problem", text, remedy))
    return findings


async def _ask_server(path: Path, home: str | Path | None) -> list[Finding]:
    findings = []
    try:
        async with connect(stdio(path, home=home)) as client:
            findings.append(judge_version(client.server.version))
            findings.append(await _login(client, path))
            findings.append(await _sandbox(client))
    except CodexError as error:
        topic = ("version", "login", "sandbox")[len(findings)]
        remedy = "Check that the binary is Codex, and that its home and config.toml are valid."
        findings.append(Finding(topic, "problem", str(error), remedy))
    return findings


def judge_version(version: str) -> Finding:
    if version_numbers(version) < version_numbers(OLDEST_SUPPORTED):
        text = f"{version} is not supported: Midturn needs {OLDEST_SUPPORTED} or later"
        return Finding("version", "problem", text, _INSTALL)
    if version_numbers(version) > version_numbers(NEWEST_CHECKED):
        text = f"{version} is newer than any that Midturn was checked on ({NEWEST_CHECKED})"
        return Finding("version", "note", text, "Run `midturn conformance`.")
    return Finding("version", "ok", version)


async def _login(client: CodexClient, path: Path) -> Finding:
    reply = await client.request("account/read", {"refreshToken": False})
    account = reply.get("account")
    if account:
        return Finding("login", "ok", f"credentials are stored ({account.get('type')}), not tried")
    if not reply.get("requiresOpenaiAuth"):
        return await _provider_key(client)
    home = client.server.codex_home
    text, ours, theirs = "not logged in", "midturn login", f"{shlex.quote(str(path))} login"
    if home:
        ours += f" --home {shlex.quote(home)}"
        theirs = f"CODEX_HOME={shlex.quote(home)} {theirs}"
        if os.path.exists(f"{home}/auth.json"):
            text += f": Codex finds no login that it can use in {home}/auth.json"
    return Finding("login", "problem", text, f"Run `{ours}`, or `{theirs}`.")


async def _provider_key(client: CodexClient) -> Finding:
    """A provider of one's own takes its key from a variable, which Codex inherits from us."""
    config = (await client.request("config/read", {}))["config"]
    providers = config.get("model_providers") or {}
    variable = providers.get(config.get("model_provider"), {}).get("env_key")
    if variable and not os.environ.get(variable):
        text = f"the provider reads its key from {variable}, which is not set"
        return Finding("login", "problem", text, f"Set {variable} where Midturn runs.")
    return Finding("login", "ok", "the configured provider needs no OpenAI login")


async def _sandbox(client: CodexClient) -> Finding:
    """A sandbox works if a command can write inside its workspace, and cannot write outside."""
    with tempfile.TemporaryDirectory(prefix="midturn-") as folder:
        work = Path(folder, "work")
        work.mkdir()
        policy = {
            "type": "workspaceWrite",
            "writableRoots": [str(work)],
            "excludeSlashTmp": True,
            "excludeTmpdirEnvVar": True,
        }
        command = ["/bin/sh", "-c", "touch inside; touch ../outside"]
        params = {"command": command, "cwd": str(work), "sandboxPolicy": policy}
        try:
            said = (await client.request("command/exec", params)).get("stderr")
        except RpcError as error:
            said = error.message
        if not (work / "inside").exists():
            return Finding("sandbox", "problem", f"it cannot run a command: {said}", _SANDBOX)
        if (work.parent / "outside").exists():
            return Finding("sandbox", "problem", "a command wrote outside its workspace", _SANDBOX)
    return Finding("sandbox", "ok", "a command can write in its workspace, and not outside")


async def _drift(path: Path) -> Finding:
    try:
        lines = find_drift(await generate_schema(path))
    except CodexError as error:
        return Finding("drift", "problem", str(error), _INSTALL)
    if lines:
        remedy = f"Upgrade Midturn, or pip install 'openai-codex-cli-bin<={NEWEST_CHECKED}'"
        return Finding("drift", "problem", "; ".join(lines), remedy)
    return Finding("drift", "ok", "its schemas hold all that Midturn relies on")


def check_store(url: str, state_dir: Path) -> Finding:
    """Check the PostgreSQL store. This blocks, and creates nothing."""
    try:
        with needing_postgres():
            from harness.store.postgres.checking import describe
        text, risks, with_worktrees, files = describe(url)
    except (ConfigError, StartupError, StoreError) as error:
        remedy = "Fix that, or the setting `store`."
        if "To upgrade" in str(error):
            remedy = "Take those steps."
        return Finding("store", "problem", str(error), remedy)
    worktrees = Worktrees(state_dir / "worktrees")
    missing = [
        f"the worktree of {key!r:.60}" for key in with_worktrees if not worktrees.has_any(key)
    ]
    missing += [f"the file {file.path}" for file in files if is_missing(file)]
    if missing:
        remedy = f"Give all hosts one state_dir, shared and at the same path. This is {state_dir}."
        return Finding("store", "problem", f"{text}; this host cannot see {missing[0]}", remedy)
    if risks:
        return Finding("store", "note", text, " ".join(risks))
    return Finding("store", "ok", text)


def check_state(folder: Path) -> Finding:
    """This creates nothing: a directory with no database yet need only be writable."""
    folder = folder.expanduser().absolute()
    if not os.path.exists(folder / FILE_NAME):
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
            return Finding("state", "ok", f"{folder} holds nothing yet, and can be written")
        text = f"{nearest} is not a directory that you can write"
        return Finding("state", "problem", text, "Fix its permissions, or use another directory.")
    try:
        check_directory(folder)
    except StoreError as error:
        text, _, remedy = str(error).rpartition("; ")
        if text.endswith("in use by another Midturn"):
            return Finding("state", "note", text, remedy)
        return Finding("state", "problem", text, remedy)
    return Finding("state", "ok", f"{folder} holds a sound database")
