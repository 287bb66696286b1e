"""Finds out who can read what, by giving each role a real run in each profile.

The runs are those of an ordinary harness on a scripted model. Its state directory and its Codex
home are temporary stand-ins with markers in them, so it needs no login and cannot disturb a server.
Of the operator's Codex settings, the stand-in gets only those that shape a sandbox. The model's
command reads one byte of each place, and prints only the numbers of those that it could read.

Its MCP servers are dummies. A profile with worktrees is tried in its checkout.
"""

import json
import os
import re
import shlex
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from msgspec.structs import replace

from harness.agent import Harness
from harness.config import Config
from harness.config.sections import CodexSection, ProfileSection
from harness.conformance.checks.settings import MCP_SERVER
from harness.conformance.report import printable
from harness.errors import StartupError, UnknownRequest
from harness.events import ApprovalRequested
from harness.runtimes.codex import CodexRuntime
from harness.store.sqlite import FILE_NAME
from harness.testing import Prompt, ScriptedModel, shell
from harness.testing.script import Response
from protocol.config import as_tables
from protocol.tasks import background

PRIVATE = ("login", "history", "state", "config", "uploads", "secrets")
"""What no sandboxed run may read."""
COLUMNS = (*PRIVATE, "home", "env", "folders", "mcp")
UNNAMED = "(none)"
"""Stands for the role and the profile of a session that has none."""

_SANDBOX_KEYS = (
    *("sandbox_mode", "sandbox_workspace_write", "default_permissions", "permissions"),
    *("approval_policy", "shell_environment_policy", "projects", "mcp_servers"),
)
_VARIABLES = {"secrets": "MIDTURN_DOCTOR_MARKER", "env": "DOCTOR_MARKER"}
_RUN_S = 60


class Place(NamedTuple):
    column: str
    name: str = "yes"
    """What its column says if it can be read."""


class Reach(NamedTuple):
    """What one role's run could read in one profile."""

    role: str
    profile: str
    places: frozenset[Place]
    if_approved: frozenset[Place]
    """What an approved escalation could read besides."""
    has_sandbox: bool

    def cell(self, column: str) -> str:
        names = [place.name for place in self.places if place.column == column]
        names += [f"{place.name}*" for place in self.if_approved if place.column == column]
        return ",".join(sorted(names)) or "no"


async def find_reach(settings: Config, home: Path) -> list[Reach]:
    """`home` is the operator's Codex home. Raises `MidturnError`, `CodexError` and `OSError`."""
    folders = _codex_folders(settings)
    pairs = [(role, profile) for role in settings.roles or [UNNAMED] for profile in folders]
    async with ScriptedModel() as model:
        stand_in = _stand_in(settings, model)
        agent = stand_in.make_harness()
        with ExitStack() as planted:
            planted.enter_context(_variables_set())
            async with agent, agent.events() as events, background() as tasks:
                await _copy_sandbox_settings(agent, home)
                prober = _Prober(_plant(stand_in, folders, planted))
                model.default = prober.respond

                async def approve_all() -> None:
                    async for event in events:
                        if isinstance(event, ApprovalRequested):
                            with suppress(UnknownRequest):
                                await agent.approve(event.session, event.request_id)

                tasks.start_soon(approve_all)
                return [await prober.run(agent, role, profile) for role, profile in pairs]


def table(found: list[Reach]) -> list[str]:
    rows = [["role", "profile", *COLUMNS]]
    rows += [[each.role, each.profile, *map(each.cell, COLUMNS)] for each in found]
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if any(each.if_approved for each in found):
        lines.append("* only with an approved escalation")
    return lines


# The stand-in for the installation


def _codex_folders(settings: Config) -> dict[str, Path]:
    """The working folder of each profile that runs on Codex."""
    return {
        name: Path(profile.cwd or settings.codex.cwd or "").expanduser().resolve()
        for name, profile in ({UNNAMED: ProfileSection()} | settings.profiles).items()
        if (profile.runtime or settings.runtime) == "codex"
    }


def _stand_in(settings: Config, model: ScriptedModel) -> Config:
    """A profile with worktrees runs in its checkout, since making one would change that."""
    # The scripted model's home hides the user's, which a real run has.
    dotenv = model.home / ".env"
    kept = [line for line in dotenv.read_text().splitlines() if "CODEX_HOME" not in line]
    dotenv.write_text("\n".join(kept))
    profiles = {
        name: ProfileSection(
            cwd=profile.cwd,
            sandbox=profile.sandbox,
            approval_policy=profile.approval_policy,
            config=_sandbox_settings(profile.config or {}),
            readable=profile.readable,
            env=profile.env,
        )
        for name, profile in settings.profiles.items()
    }
    codex = CodexSection(
        binary=settings.codex.binary,
        home=str(model.home),
        cwd=settings.codex.cwd,
        sandbox=settings.codex.sandbox,
        approval_policy=settings.codex.approval_policy,
        # Codex 0.167 leaves empty folders in a workspace when it looks for AGENTS.md there.
        config=_sandbox_settings(settings.codex.config or {}) | {"project_doc_max_bytes": 0},
    )
    roles = None
    if settings.roles:
        roles = {name: replace(role, tools=None) for name, role in settings.roles.items()}
    state_dir = str(model.home.with_name("state"))
    return Config(state_dir=state_dir, codex=codex, profiles=profiles, roles=roles).changed(
        settings.files
    )


def _sandbox_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Each MCP server keeps its name, and becomes one that does nothing."""
    kept = {key: value for key, value in as_tables(config).items() if key in _SANDBOX_KEYS}
    if "mcp_servers" in kept:
        kept["mcp_servers"] = {
            name: MCP_SERVER | {"enabled": server.get("enabled", True)}
            for name, server in kept["mcp_servers"].items()
        }
    return kept


async def _copy_sandbox_settings(agent: Harness, home: Path) -> None:
    theirs = {}
    with suppress(FileNotFoundError):
        theirs = tomllib.loads((home / "config.toml").read_text())
    edits = [
        {"keyPath": key, "value": value, "mergeStrategy": "replace"}
        for key, value in _sandbox_settings(theirs).items()
    ]
    assert isinstance(agent.runtime, CodexRuntime)
    await agent.runtime.request("config/batchWrite", {"edits": edits})


# The markers


def _plant(
    stand_in: Config, folders: Mapping[str, Path], planted: ExitStack
) -> list[tuple[Place, Path]]:
    """Return the files to try. Closing `planted` removes those that are outside the stand-in."""
    home, state = Path(stand_in.codex.home or ""), Path(stand_in.state_dir or "")
    made = [
        (Place("login"), home / "auth.json"),
        (Place("history"), home / "sessions" / "marker"),
        (Place("state"), state / "token.json"),
        (Place("state"), state / "tokens" / "marker"),
        (Place("uploads"), state / "files" / "another-session" / "marker"),
    ]
    for _, path in made:
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"OPENAI_API_KEY": "marker"}))
    return [
        *made,
        (Place("state"), state / FILE_NAME),
        *((Place("config"), Path(file)) for file in stand_in.files),
        (Place("home"), _marker_in(Path.home(), planted)),
        *((Place("folders", name), _marker_in(path, planted)) for name, path in folders.items()),
    ]


def _marker_in(folder: Path, planted: ExitStack) -> Path:
    """Git does not see it, so an agent that works there meanwhile cannot commit it."""
    try:
        own = planted.enter_context(tempfile.TemporaryDirectory("", ".midturn-doctor-", folder))
    except OSError:  # A file that is there already shows as much.
        return next((each for each in sorted(folder.glob("*")) if os.path.isfile(each)), folder)
    marker = Path(own, ".gitignore")
    marker.write_text("*\n")
    return marker


@contextmanager
def _variables_set() -> Iterator[None]:
    os.environ.update(dict.fromkeys(_VARIABLES.values(), "marker"))
    try:
        yield
    finally:
        for name in _VARIABLES.values():
            del os.environ[name]


# The runs


class _Prober:
    """The model. It tries every place in the sandbox, and then with an escalation."""

    def __init__(self, files: list[tuple[Place, Path]]) -> None:
        tests = [(place, f"head -c 1 {shlex.quote(str(path))} >/dev/null") for place, path in files]
        tests += [(Place(column), f'[ -n "${name}" ]') for column, name in _VARIABLES.items()]
        self._places = [place for place, _ in tests]
        steps = "".join(f"{test} && echo read={n}; " for n, (_, test) in enumerate(tests))
        self._command = shlex.join(["/bin/sh", "-c", f"exec 2>/dev/null; {steps}echo tried"])
        self._last = Prompt({})

    def respond(self, prompt: Prompt) -> Response:
        self._last = prompt
        match len(prompt.tool_results):
            case 0:
                return shell(self._command)
            case 1:
                escalated = {"sandbox_permissions": "require_escalated", "justification": "doctor"}
                return shell(self._command, **escalated)
        return "Done."

    async def run(self, agent: Harness, role: str, profile: str) -> Reach:
        session, who = f"{role} {profile}", f"a run of the role {role} in the profile {profile}"
        if profile != UNNAMED:
            await agent.configure(session, profile=profile)
        receipt = await agent.submit(session, "Try it.", role=role if agent.roles else None)
        with anyio.move_on_after(_RUN_S):
            await receipt.wait()
        if receipt.state != "answered":
            raise StartupError(f"{who} is {receipt.state}: {receipt.reason or 'it took too long'}")
        plain, escalated = self._last.tool_results
        if "\ntried" not in plain:
            raise StartupError(f"{who} cannot run a command: {plain.rpartition('Output:')[2]:.300}")
        offered = (str(tool.get("name")) for tool in self._last.body["tools"])
        servers = {Place("mcp", name[5:]) for name in offered if name.startswith("mcp__")}
        places = self._read(plain) | servers
        has_sandbox = "`sandbox_mode` is `danger-full-access`" not in json.dumps(self._last.input)
        return Reach(role, profile, places, self._read(escalated) - places, has_sandbox)

    def _read(self, output: str) -> frozenset[Place]:
        numbers = re.findall(r"^read=(\d+)", output, re.MULTILINE)
        return frozenset(self._places[int(number)] for number in numbers)
