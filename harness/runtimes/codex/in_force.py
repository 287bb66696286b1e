"""The settings that Codex reports for a thread, when it starts, resumes or forks one."""

from typing import Any

import msgspec

from harness.runtimes.setup import SANDBOXES, Setup
from protocol import ProtocolViolation
from protocol.messages import Thread

_SANDBOXES = {
    "readOnly": "read-only",
    "workspaceWrite": "workspace-write",
    "dangerFullAccess": "danger-full-access",
}
_STANDARD_TIER = "default"


class _Profile(msgspec.Struct):
    id: str


class InForce(msgspec.Struct, rename="camel"):
    """With no model, nothing is known: every Codex reports one."""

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

    def permissions(self) -> dict[str, Any]:
        return {
            "sandbox": self.sandbox,
            "working folder": self.cwd,
            "approval policy": self.approval_policy,
            "approvals reviewer": self.approvals_reviewer,
        }

    def differences(self, today: "InForce") -> list[str]:
        """The names of the settings that are not today's."""
        if today.model is None:
            return []
        wanted = today._compared()
        return [name for name, value in self._compared().items() if value != wanted[name]]

    def unmet(self, setup: Setup) -> str | None:
        """The permission that the setup names, and that these settings do not keep to."""
        sandbox = _SANDBOXES.get(self.sandbox.get("type", ""), SANDBOXES[-1])
        if setup.sandbox and SANDBOXES.index(sandbox) > SANDBOXES.index(setup.sandbox):
            return f"the sandbox {setup.sandbox}"
        policy = setup.approval_policy
        if isinstance(policy, str) and policy != self.approval_policy:
            return f"the approval policy {policy}"
        return None

    def as_overrides(self) -> dict[str, Any]:
        """What a resume must name, to leave nothing to the thread's stored settings."""
        if self.model is None:
            return {}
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
        if self.active_permission_profile:
            overrides["permissions"] = self.active_permission_profile.id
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
