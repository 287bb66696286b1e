"""Gives every thread today's settings: those that a new thread would get, under its run's setup.

- Codex restores a thread's stored settings unless a resume names others. What is unset depends on
  its files, its version and the project's trust, so we never work that out: a throwaway thread
  shows it, and a resume names all that it showed.
- Settings are put on the thread, never on a turn, because Codex starts turns of its own.
- The throwaway thread shows the sandbox that Codex would give. The real one gets a permission
  profile in its place, which `permissions.py` makes from that and the run's limits.
- Codex may ignore a resume's settings without a word, so its reply is checked. A thread whose
  permissions are not today's gets no input.
"""

import hashlib
import logging
import os
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.events import Notice
from harness.queue.message import SENT
from harness.runtimes.codex import stored_turns
from harness.runtimes.codex.agents_md import SEARCH_SETTINGS, AgentsMd, inject_message
from harness.runtimes.codex.bounded import remember
from harness.runtimes.codex.config import Stamp, Unwatched, config_of_thread
from harness.runtimes.codex.guard import Guard
from harness.runtimes.codex.launch import READ_CONFIG
from harness.runtimes.codex.loading import Loader
from harness.runtimes.codex.machine import Machine
from harness.runtimes.codex.names import ONE_PROVIDER
from harness.runtimes.codex.notices import UsageCounter
from harness.runtimes.codex.permissions import Facts, Permissions, for_thread, is_ours
from harness.runtimes.codex.records import UNKNOWN, Briefing, Records
from harness.runtimes.codex.stored_turns import Resumed
from harness.runtimes.codex.supervisor import Link, Unavailable
from harness.runtimes.contract import Run
from harness.runtimes.setup import SANDBOXES, Limits, Model, Setup
from protocol import CodexClient, InvalidRequest, ProtocolViolation, RpcError
from protocol.config import as_tables, merged
from protocol.connection import off_record
from protocol.messages import Thread

_SANDBOXES = {
    "readOnly": "read-only",
    "workspaceWrite": "workspace-write",
    "dangerFullAccess": "danger-full-access",
}
_STANDARD_TIER = "default"
_INSTRUCTIONS = "developer_instructions"
_REPLACED = "These instructions replace those that were given earlier for this chat:\n\n"
_WITHDRAWN = "The instructions that were given earlier for this chat no longer apply."
_MAX_KNOWN = 4096
"""Sets of options whose settings are remembered, at about a kilobyte each."""

log = logging.getLogger("midturn.codex")


class ThreadOptions(Struct):
    """What the host asked for, under each run's setup. A setting of `None` is left to Codex."""

    settings: dict[str, Any]
    config: dict[str, Any]
    tools: list[dict[str, Any]]
    own_tools: list[dict[str, Any]] = []
    """Midturn's, which every thread gets beside the host's."""
    guard: Guard | None = None
    """Nothing is laid over its configuration."""

    def given(self, setup: Setup) -> dict[str, Any]:
        """A sandbox or a policy that is named here wins over any key in `config`."""
        of_run = {
            "cwd": setup.cwd,
            "model": setup.model,
            "sandbox": setup.sandbox,
            "approvalPolicy": setup.approval_policy,
            "developerInstructions": setup.instructions,
            "config": self._config_for(setup) or None,
        }
        return _without_unset(self.settings) | _without_unset(of_run)

    def tools_for(self, setup: Setup) -> list[dict[str, Any]]:
        if setup.session_tools is None:
            return self.tools
        return [tool for tool in self.tools if tool["name"] in setup.session_tools]

    def _config_for(self, setup: Setup) -> dict[str, Any]:
        if not (setup.config or setup.effort or setup.cwd or self.guard):
            return self.config
        of_run = as_tables(setup.config or {})
        if setup.role or setup.approval_policy:
            of_run.pop("approvals_reviewer", None)  # It would let a model settle the requests.
        if setup.effort:
            of_run["model_reasoning_effort"] = setup.effort
        config = merged(as_tables(self.config), of_run)
        if self.guard is None:
            return config
        if "hooks" in of_run:
            raise Unavailable(
                "with guard, set hooks in Codex's own files: a profile's config would replace ours"
            )
        return merged(config, self.guard.config)


def _without_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


class _Profile(msgspec.Struct):
    id: str


class _Effort(msgspec.Struct, rename="camel"):
    reasoning_effort: str


class _ListedModel(msgspec.Struct, rename="camel"):
    model: str
    hidden: bool = False
    supported_reasoning_efforts: list[_Effort] = []


class InForce(msgspec.Struct, rename="camel"):
    """The settings that Codex reports for a thread, when it starts, resumes or forks one."""

    model: str | None = None
    model_provider: str | None = None
    reasoning_effort: str | None = None
    service_tier: str | None = None
    cwd: str | None = None
    runtime_workspace_roots: list[str] | None = None
    sandbox: dict[str, Any] = {}
    active_permission_profile: _Profile | None = None
    approval_policy: Any = None
    approvals_reviewer: str | None = None

    @property
    def profile(self) -> str | None:
        if self.active_permission_profile is None:
            return None
        return self.active_permission_profile.id

    def under(self, permissions: Permissions) -> "InForce":
        """These settings, as Codex reports them once a thread has been given `permissions`."""
        if permissions.name is None:
            return self
        return replace(self, active_permission_profile=_Profile(permissions.name))

    def permissions(self) -> dict[str, Any]:
        sandbox: object = self.sandbox
        if is_ours(self.profile):
            sandbox = self.profile  # Its name stands for all that it allows.
        return {
            "sandbox": sandbox,
            "working folder": self.cwd,
            "approval policy": self.approval_policy,
            "approvals reviewer": self.approvals_reviewer,
        }

    def differences(self, today: "InForce") -> list[str]:
        """The names of the settings that are not today's."""
        wanted = today._compared()
        return [name for name, value in self._compared().items() if value != wanted[name]]

    def unmet(self, setup: Setup) -> str | None:
        """The permission that the setup names, and that these settings do not keep to."""
        sandbox = _SANDBOXES.get(self.sandbox.get("type", ""), SANDBOXES[-1])
        is_wider = setup.sandbox and SANDBOXES.index(sandbox) > SANDBOXES.index(setup.sandbox)
        if is_wider and not is_ours(self.profile):
            return f"the sandbox {setup.sandbox}"
        policy = setup.approval_policy
        if isinstance(policy, str) and policy != self.approval_policy:
            return f"the approval policy {policy}"
        return None

    def as_overrides(self) -> dict[str, Any]:
        """What a resume must name, to leave nothing to the thread's stored settings."""
        overrides = {
            "model": self.model,  # Naming one also drops the stored effort.
            "modelProvider": self.model_provider,
            "serviceTier": self.service_tier or _STANDARD_TIER,
            "cwd": self.cwd,
            "runtimeWorkspaceRoots": self.runtime_workspace_roots,
            "approvalPolicy": self.approval_policy,
            "approvalsReviewer": self.approvals_reviewer,
            "config": {},  # Any at all makes Codex read its files again for a loaded thread.
        }
        if self.profile:
            overrides["permissions"] = self.profile
        else:
            overrides["sandbox"] = _SANDBOXES.get(self.sandbox.get("type", ""))
        return {name: value for name, value in overrides.items() if value is not None}

    def _compared(self) -> dict[str, Any]:
        return self.permissions() | {"model": self.model, "effort": self.reasoning_effort}


def read_in_force(method: str, reply: Any) -> tuple[str, InForce]:
    """The thread's id and its settings."""
    try:
        return msgspec.convert(reply["thread"], Thread).id, msgspec.convert(reply, InForce)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise ProtocolViolation(f"Codex's reply to {method} is malformed: {error}") from error


class _Basis(NamedTuple):
    """All that decides a thread's settings, beside the runtime's own options."""

    stamp: Stamp
    setup: Setup


class _Today(NamedTuple):
    """What a thread must be loaded with now, and what Codex must then report."""

    basis: _Basis
    in_force: InForce
    permissions: Permissions
    doc_search: dict[str, Any]
    """What the configuration says about where Codex looks for AGENTS.md."""
    told: str = ""
    """What the model has been told about them since the thread was loaded."""


class ProviderChanged(Exception):
    """The thread belongs to another model provider than today's, and no resume can change that."""


class Settings:
    def __init__(
        self,
        options: ThreadOptions,
        config: Unwatched,
        usage: UsageCounter,
        loader: Loader,
        agents_md: AgentsMd,
        machine: Machine,
        *,
        on_cassette: bool,
        is_remote: bool,
    ) -> None:
        self.options = options
        self.loader = loader
        self.agents_md = agents_md
        self._config = config
        self._usage = usage
        self.machine = machine
        self._is_remote = is_remote
        self._checked: dict[str, _Today] = {}
        """The threads whose settings have been checked, and against what. A remote server outlives
        its connections, so this does too."""
        self._on_cassette = on_cassette
        self._asking = anyio.Lock()
        self._asked: Link | None = None
        self._known: OrderedDict[bytes, InForce] = OrderedDict()

    async def start(self, link: Link, run: Run) -> str:
        """Start a thread, and return its id."""
        setup = run.setup
        today, params = await self.for_start(link, setup)
        if tools := self.options.tools_for(setup) + self.options.own_tools:
            params["dynamicTools"] = tools
        reply = await self._load(link, run, today, "thread/start", params, can_stop=True)
        thread, found = read_in_force("thread/start", reply)
        await self._refuse_if_wider(link, thread, found, setup, today.permissions)
        await self._accept(link, thread, today, found)
        self.agents_md.started(thread)
        return thread

    async def for_start(self, link: Link, setup: Setup) -> tuple[_Today, dict[str, Any]]:
        """Today's settings, and the params of a `thread/start` that gets them."""
        basis, unlimited = await self._basis(link, setup), InForce()
        if self.machine.is_in_sight(link):
            with off_record():
                basis, unlimited = await self._unlimited(link, setup, afresh=self._on_cassette)
        today = await self._limited(link, basis, unlimited)
        return today, _with_permissions(self.options.given(setup), today.permissions)

    async def hold_for(self, link: Link, thread: str, setup: Setup) -> bool:
        """Whether the thread was loaded under this setup, and under today's configuration."""
        checked = self._checked.get(thread)
        return checked is not None and checked.basis == await self._basis(link, setup)

    def permissions_of(self, thread: str | None) -> Permissions | None:
        """`None` unless the thread's settings have been checked."""
        checked = self._checked.get(thread or "")
        return checked and checked.permissions

    async def resume(self, link: Link, run: Run, *, with_turn: bool) -> Resumed:
        """Codex takes the settings only if the thread is idle, and nobody is subscribed to it."""
        thread, setup = run.thread, run.setup
        assert thread
        today = await self._today(link, setup)
        given, checked = self.options.given(setup), self._checked.pop(thread, None)
        if checked is None or checked.basis != today.basis:
            options = self._in_full(today)
        elif self._is_remote and "config" not in given and await self._is_loaded(link, thread):
            # Naming more would make Codex load the thread afresh, which ends its commands.
            options = {key: value for key, value in given.items() if key != "sandbox"}
        else:
            options = _with_permissions(given, today.permissions)
        try:
            resumed, found = await self._resume(link, run, today, options, with_turn=with_turn)
        except RpcError as error:
            if _refuses_provider(error, today.in_force.model_provider):
                raise Unavailable(f"{error} {ONE_PROVIDER}") from error  # A copy would not help.
            if blames_provider(error):
                raise ProviderChanged from error
            raise
        self._usage.uses_model(thread, found.model)
        resumed.has_other_permissions = found.permissions() != today.in_force.permissions()
        still_loaded = resumed.thread.status.type in ("active", "systemError")
        is_up_to_date = not found.differences(today.in_force)
        if is_up_to_date and not (still_loaded and "modelProvider" in options):
            await self._accept(link, thread, today, found)
        return resumed

    async def unsubscribe(self, link: Link, thread: str) -> None:
        self.forget(thread)
        self.agents_md.unsubscribed(thread)
        with suppress(RpcError):  # If it mattered, the next resume's reply shows it.
            await link.client.request("thread/unsubscribe", {"threadId": thread})

    def forget(self, thread: str) -> None:
        """Its settings are checked again before its next run."""
        self._checked.pop(thread, None)

    async def enforce(self, link: Link, records: Records) -> bool:
        """Bring an idle thread up to date that a resume has left as it was, or raise.

        Return whether the session had to move to a copy for that.
        """
        run, thread = records.run, records.run.thread
        assert thread
        if thread in self._checked:
            return False
        today = await self._today(link, run.setup)
        await self.unsubscribe(link, thread)
        resumed, found = await self._resume(link, run, today, self._in_full(today), with_turn=False)
        kept = ", ".join(found.differences(today.in_force))
        if resumed.thread.status.type == "systemError":
            # Codex does not load a thread afresh while its last turn is a failed one.
            await self.move_to_copy(link, records)
            return True
        if found.permissions() != today.in_force.permissions():
            await self.unsubscribe(link, thread)
            raise Unavailable(
                f"it keeps its old {kept}, as it does while another client has the thread open. "
                "Close it there, or start afresh with /new"
            )
        if kept:
            ids = {"session": run.session, "run": run.id}
            log.warning(
                "session %r keeps its old %s in run %s", run.session, kept, run.id, extra=ids
            )
        await self._accept(link, thread, today, found)
        return False

    async def change_provider(self, link: Link, records: Records) -> None:
        """Move the session to a copy of its thread, on today's provider."""
        run, today = records.run, await self._fork(link, records)
        text = f"The model provider is now {today.model_provider}. The conversation goes on there."
        ids = {"session": run.session, "run": run.id}
        log.warning("session %r moved to a new provider in run %s", run.session, run.id, extra=ids)
        run.emit(Notice(code="provider_changed", text=text))

    async def move_to_copy(self, link: Link, records: Records) -> None:
        """For a thread that is loaded, and cannot be put right."""
        thread = records.run.thread
        assert thread
        await self._fork(link, records)
        await self.unsubscribe(link, thread)

    async def copy(self, link: Link, thread: str, before: str | None, setup: Setup) -> str:
        """A copy for another session, without the goal. Its first run checks its settings."""
        today = await self._today(link, setup)
        params = {"threadId": thread, "excludeTurns": True} | self._in_full(today)
        if before:
            params["beforeTurnId"] = before
        return read_in_force(
            "thread/fork", await self._load(link, None, today, "thread/fork", params)
        )[0]

    async def _fork(self, link: Link, records: Records) -> InForce:
        run = records.run
        today = await self._today(link, run.setup)
        params = {"threadId": run.thread, "excludeTurns": True, "deferGoalContinuation": True}
        reply = await self._load(link, run, today, "thread/fork", params | self._in_full(today))
        copy, found = read_in_force("thread/fork", reply)
        if found.permissions() != today.in_force.permissions():
            await self.unsubscribe(link, copy)
            raise Unavailable(f"it keeps its old {', '.join(found.differences(today.in_force))}")
        await self._accept(link, copy, today, found)
        await records.bind(copy)
        return today.in_force

    async def _resume(
        self, link: Link, run: Run, today: _Today, options: Mapping[str, Any], *, with_turn: bool
    ) -> tuple[Resumed, InForce]:
        assert run.thread
        # A run that looks for its turn must find it even after a stop, in order to end it.
        load = partial(self._load, link, run, today, can_stop=not with_turn)
        resumed, reply = await stored_turns.resume(
            link.client, run.thread, options, with_turn=with_turn, load=load
        )
        return resumed, read_in_force("thread/resume", reply)[1]

    async def _is_loaded(self, link: Link, thread: str) -> bool:
        if not self.machine.is_in_sight(link):
            return False
        with off_record(), suppress(RpcError):
            return (await link.client.read_thread(thread)).status.type != "notLoaded"
        return False

    async def _load(
        self,
        link: Link,
        run: Run | None,
        today: _Today,
        method: str,
        params: dict[str, Any],
        *,
        can_stop: bool = False,
    ) -> Any:
        files = await self.agents_md.look(link.client, params.get("cwd"))
        if is_ours(params.get("permissions")):
            cwd = params.get("cwd") or today.in_force.cwd
            search = await self.agents_md.search_under_profile(
                link.client, cwd, files, today.doc_search
            )
            params = params | {"config": params["config"] | search}
        reply = await self.loader.request(link, method, params, run, can_stop=can_stop)
        await self.agents_md.loaded(link.client, read_in_force(method, reply)[0], reply, files)
        return reply

    async def _start_throwaway(self, link: Link, setup: Setup) -> Any:
        """Return Codex's reply. The thread is not stored, and the caller unsubscribes from it."""
        params: dict[str, Any] = self.options.given(setup) | {"ephemeral": True}
        servers = None
        if not self._on_cassette:
            servers = (await config_of_thread(link.client, params)).get("mcp_servers")
        if servers:
            # It needs no tools, and a required MCP server would make the run wait twice.
            off = {"mcp_servers": {name: {"enabled": False} for name in servers}}
            params["config"] = merged(as_tables(params.get("config", {})), off)
        return await self.loader.request(link, "thread/start", params, None, can_stop=False)

    async def _accept(self, link: Link, thread: str, today: _Today, found: InForce) -> None:
        """Every thread passes here before it gets input."""
        guard = self.options.guard
        if guard and not await guard.is_installed(link.client, thread):
            await self.unsubscribe(link, thread)
            raise Unavailable("the tool guard cannot be installed: Codex would not run its hook")
        self._checked[thread] = today
        self._usage.uses_model(thread, found.model)

    async def _basis(self, link: Link, setup: Setup) -> _Basis:
        return _Basis(await self._config.stamp(link.client, setup.cwd), setup)

    async def _today(self, link: Link, setup: Setup) -> _Today:
        return await self._limited(link, *await self._unlimited(link, setup))

    async def _unlimited(
        self, link: Link, setup: Setup, *, afresh: bool = False
    ) -> tuple[_Basis, InForce]:
        """The settings before the limits. `afresh` is for a look that a replay will not repeat."""
        async with self._asking:
            basis = await self._basis(link, setup)
            known, key = self._known_on(link), self._key(basis)
            found = known.get(key)
            if found is None:
                reply = await self._start_throwaway(link, setup)
                throwaway, found = read_in_force("thread/start", reply)
                await self._refuse_if_wider(link, throwaway, found, setup, Permissions())
                await self.unsubscribe(link, throwaway)
                if afresh:
                    return basis, found
            remember(known, key, found, _MAX_KNOWN)
            return basis, found

    async def _limited(self, link: Link, basis: _Basis, unlimited: InForce) -> _Today:
        setup, given = basis.setup, self.options.given(basis.setup)
        limits, facts = setup.limits or Limits(), Facts(cwd=given.get("cwd", "/"))
        if self.machine.is_in_sight(link):
            facts = Facts(
                cwd=unlimited.cwd or facts.cwd,
                sandbox=unlimited.sandbox,
                profile=unlimited.profile,
                approval_policy=unlimited.approval_policy,
            )
            with off_record():
                facts = await self.machine.facts(link, given, limits, facts)
        permissions = for_thread(
            limits, facts, role=setup.role, sandbox=given.get("sandbox"), is_remote=self._is_remote
        )
        if permissions.must_exist and self.machine.is_in_sight(link):
            os.makedirs(permissions.must_exist, exist_ok=True)
        doc_search = {key: facts.config[key] for key in SEARCH_SETTINGS if key in facts.config}
        return _Today(basis, unlimited.under(permissions), permissions, doc_search)

    def _known_on(self, link: Link) -> OrderedDict[bytes, InForce]:
        if link is not self._asked:
            self._asked, self._known = link, OrderedDict()
        return self._known

    def _key(self, basis: _Basis) -> bytes:
        try:
            text = msgspec.json.encode([basis.stamp, self.options.given(basis.setup)])
        except (TypeError, UnicodeError) as error:
            raise InvalidRequest(f"the thread's settings cannot be sent: {error}") from error
        return hashlib.sha256(text).digest()

    def _in_full(self, today: _Today) -> dict[str, Any]:
        options = today.in_force.as_overrides() | self.options.given(today.basis.setup)
        if "sandbox" in options:
            options.pop("permissions", None)  # Codex takes only one of the two.
        return _with_permissions(options, today.permissions)

    async def _refuse_if_wider(
        self, link: Link, thread: str, found: InForce, setup: Setup, permissions: Permissions
    ) -> None:
        """An administrator's requirements can replace what was asked for."""
        unmet = found.unmet(setup)
        if permissions.name and found.profile != permissions.name:
            unmet = "a permission profile, which is what keeps its login from the agent"
        if unmet:
            await self.unsubscribe(link, thread)
            raise Unavailable(f"its configuration does not allow {unmet}")

    async def tell_limits(self, link: Link, thread: str) -> None:
        """Codex lists a profile's paths for the model, but does not say what they mean."""
        checked = self._checked.get(thread)
        if checked is None or not self.machine.is_in_sight(link):
            return
        permissions = checked.permissions
        note = permissions.note_for(has_files=_has_files(permissions.own_files))
        if note and note != checked.told:
            with off_record():
                await inject_message(link.client, thread, "developer", note)
            if thread in self._checked:
                self._checked[thread] = checked._replace(told=note)

    # Codex puts instructions into a thread's history when it begins and after a compaction, and
    # takes host tools only when it begins. So what a thread was given is stored as its `Briefing`.

    async def note_briefing(self, records: Records) -> None:
        """For a thread that has just begun."""
        setup = records.run.setup
        briefing = Briefing(_digest(setup), setup.session_tools)
        if briefing != Briefing():
            await records.save_briefing(briefing)

    async def update_briefing(self, link: Link, records: Records) -> None:
        """Tell a loaded, idle thread today's instructions, and the chat which tools it lacks."""
        run = records.run
        given, digest = await records.briefing() or Briefing(), _digest(run.setup)
        if given.instructions != digest:
            text = _instructions(run.setup) or await self._runtimes_instructions(link, run.setup)
            await records.save_briefing(replace(given, instructions=UNKNOWN))
            await _tell_model(link.client, run, text)
            await records.save_briefing(replace(given, instructions=digest))
        if given.tools is None:
            return
        names = [tool["name"] for tool in self.options.tools_for(run.setup)]
        if run.setup.tools is not None:
            names = [name for name in names if name in run.setup.tools]
        lacking = ", ".join(name for name in names if name not in given.tools)
        if lacking:
            text = f"Codex cannot add tools to a conversation. To use {lacking}, send /new."
            run.emit(Notice(code="tools_missing", text=text))

    async def update_mode(self, link: Link, records: Records) -> None:
        """Plan mode sticks to a thread, even over a restart, so every later load names the mode."""
        run, given = records.run, await records.briefing() or Briefing()
        if not (run.thread and (run.setup.plan or given.has_planned)):
            return
        await records.save_briefing(replace(given, has_planned=True))
        in_force = (await self._today(link, run.setup)).in_force
        settings = {"model": in_force.model, "reasoning_effort": in_force.reasoning_effort}
        mode = {"mode": "default", "settings": settings}
        if run.setup.plan:
            mode["mode"] = "plan"
        params = {"threadId": run.thread, "collaborationMode": mode}
        await link.client.request("thread/settings/update", params)

    async def list_models(self, link: Link, setup: Setup) -> list[Model]:
        """Codex lists OpenAI's models whatever the provider, unless it was given a catalogue."""
        if not self.machine.is_in_sight(link):
            return []
        with off_record():
            config = await config_of_thread(link.client, self.options.given(setup))
            is_openai = config.get("model_provider") in (None, "openai")
            if not (
                config.get("model_catalog_json")
                or (is_openai and not config.get("openai_base_url"))
            ):
                return []
            listed = await link.client.list_all("model/list", _ListedModel, includeHidden=True)
        models = [
            Model(
                m.model, tuple(e.reasoning_effort for e in m.supported_reasoning_efforts), m.hidden
            )
            for m in listed
        ]
        if models and config.get("model") and all(m.name != config["model"] for m in models):
            models.append(Model(config["model"]))
        return models

    async def update_agents_md(self, link: Link, records: Records) -> None:
        async def read_text() -> str | None:
            # Which files count depends on Codex's own rules, so a throwaway thread names them.
            reply = await self._start_throwaway(link, records.run.setup)
            await self.unsubscribe(link, read_in_force("thread/start", reply)[0])
            permissions = self.permissions_of(records.run.thread)
            if permissions is None:
                return None
            params = self.options.given(records.run.setup)
            return await self.agents_md.message_for(link.client, params, reply, permissions)

        await self.agents_md.update(link.client, records, read_text)

    async def _runtimes_instructions(self, link: Link, setup: Setup) -> str:
        if _INSTRUCTIONS in self.options.config:
            return str(self.options.config[_INSTRUCTIONS])
        reply = await link.client.request(
            READ_CONFIG, {"cwd": self.options.given(setup).get("cwd")}
        )
        return str(reply["config"].get(_INSTRUCTIONS) or "")


def _has_files(own: str | None) -> bool:
    if own is None:
        return False
    with suppress(OSError), os.scandir(os.path.join(own, SENT)) as entries:
        return any(entries)
    return False


def _with_permissions(params: Mapping[str, Any], permissions: Permissions) -> dict[str, Any]:
    """Codex takes a profile only in place of `sandbox`."""
    limited = dict(params)
    if permissions.config:
        limited["config"] = merged(as_tables(params.get("config", {})), permissions.config)
    if permissions.name:
        limited.pop("sandbox", None)
        limited["permissions"] = permissions.name
    return limited


async def _tell_model(client: CodexClient, run: Run, instructions: str) -> None:
    text = _WITHDRAWN
    if instructions:
        text = _REPLACED + instructions
    await inject_message(client, run.thread, "developer", text)


def _instructions(setup: Setup) -> str:
    return setup.instructions or str((setup.config or {}).get(_INSTRUCTIONS, ""))


def _digest(setup: Setup) -> str:
    text = _instructions(setup)
    if not text:
        return ""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _refuses_provider(error: RpcError, wanted: str | None) -> bool:
    if not isinstance(error.data, dict) or error.data.get("type") != "modelProviderMismatch":
        return False
    return bool(error.data.get("modelProvider") == wanted)


def blames_provider(error: RpcError) -> bool:
    """Only some of these refusals have a code."""
    signs = ("modelProviderNotConfigured", "modelProviderMismatch", "thread's model provider")
    return any(sign in f"{error.message} {error.data}" for sign in signs)
