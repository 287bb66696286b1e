"""What a thread is started or loaded with: a run's setup, laid over the runtime's own options."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from harness.runtimes.codex.server import Unavailable
from harness.runtimes.setup import Setup

NO_SETUP = Setup()


class ThreadOptions(Struct):
    """What the host asked for. A setting that is `None` is left to Codex."""

    settings: dict[str, Any]
    config: dict[str, Any]
    tools: list[dict[str, Any]]
    guard_config: dict[str, Any] = field(default_factory=dict)
    """What makes the guard's hook run. Nothing is laid over this."""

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
        if not (setup.config or setup.effort or setup.cwd):
            return self.config | self.guard_config
        of_run = as_tables(setup.config or {})
        if setup.role or setup.approval_policy:
            of_run.pop("approvals_reviewer", None)  # It would let a model settle the requests.
        if setup.effort:
            of_run["model_reasoning_effort"] = setup.effort
        config = _merged(as_tables(self.config), of_run)
        if not self.guard_config:
            return config
        if "hooks" in of_run:
            raise Unavailable(
                "with guard, set hooks in Codex's own files: a profile's config would replace ours"
            )
        # Only the runtime's own folder was checked for a file that turns hooks off.
        config = _merged(config, as_tables(self.guard_config | {"features.hooks": True}))
        # As a table, `hooks` would replace the one on Codex's command line, which has the guard.
        hooks = config.pop("hooks")
        return config | {f"hooks.{name}": value for name, value in hooks.items()}


def as_tables(config: Mapping[str, Any]) -> dict[str, Any]:
    """Codex applies dotted keys in any order, so one could replace a table that another fills."""
    tables: dict[str, Any] = {}
    for key, value in config.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        tables = _merged(tables, value)
    return tables


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for name, value in above.items():
        if isinstance(value, Mapping):
            under = merged.get(name)
            if not isinstance(under, Mapping):
                under = {}
            value = _merged(under, value)
        merged[name] = value
    return merged


def _without_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
