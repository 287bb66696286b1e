"""A session's profile, model and effort: `configure`, `/profile` and `/model`.

Chat may choose no profile that gives its sender more than the one which the host gave the session.
"""

from msgspec.structs import replace

from harness.conversations import configure, set_choices
from harness.errors import ConfigError
from harness.intake.command_call import Call
from harness.runtimes.contract import abilities_of
from harness.runtimes.setup import SANDBOXES
from harness.sessions.status import status_of
from harness.store.records import Choices
from harness.team import Plan

_RESET = ("default", "reset")
_FROM_NEXT_RUN = "It is in force from the next run."


async def profile_command(call: Call) -> str:
    team, choices = call.session.team, call.session.journal.record.choices
    if not call.argument:
        known = ", ".join(team.profiles) or "none"
        return f"Profile: {choices.profile or 'none'}. Known: {known}."
    chosen = replace(choices, by_chat=call.argument)
    if call.argument not in team.profiles and call.argument.lower() in _RESET:
        chosen = replace(choices, by_chat=None)
    role = call.message.role
    granted = team.plan(Choices(by_host=choices.granted), role)
    wider = _what_is_wider(team.plan(chosen, role), granted)
    if wider:
        raise ConfigError(
            f"the profile {chosen.profile} would widen your {wider}, which only the host can do"
        )
    set_choices(call.session, chosen)
    return f"Profile: {chosen.profile or 'none'}. {_FROM_NEXT_RUN}"


def _what_is_wider(new: Plan, old: Plan) -> str | None:
    """What a runtime chooses by itself is unknown, and so is wider than anything else."""
    if new.runtime is not old.runtime:
        return "runtime"
    own = abilities_of(new.runtime).own_setup
    sandbox, had = new.setup.sandbox or own.sandbox, old.setup.sandbox or own.sandbox
    widest, strictest = SANDBOXES[-1], SANDBOXES[0]
    if sandbox != had and SANDBOXES.index(sandbox or widest) > SANDBOXES.index(had or strictest):
        return "sandbox"
    policy = new.setup.approval_policy or own.approval_policy
    had_policy = old.setup.approval_policy or own.approval_policy
    # Only `on-request` both runs commands unasked and lets a request out of the sandbox.
    narrows = had_policy in (None, "on-request") and policy in ("never", "untrusted")
    if policy != had_policy and not narrows:
        return "approval policy"
    tools, had_tools = new.setup.tools, old.setup.tools
    if had_tools is not None and (tools is None or not set(tools) <= set(had_tools)):
        return "tools"
    config, had_config = new.setup.config or {}, old.setup.config or {}
    for key in {*config, *had_config}:
        # Any other change could add a tool, or lift a restriction.
        drops_server = key.startswith("mcp_servers") and key not in config
        if config.get(key) != had_config.get(key) and not drops_server:
            return "access through Codex's configuration"
    return None


async def model_command(call: Call) -> str:
    words = call.argument.split()
    if len(words) > 2:
        raise ConfigError("/model takes a model, and then perhaps an effort")
    if len(words) == 1 and words[0].lower() in _RESET:
        configure(call.session, {"model": None, "effort": None})
    elif words:
        configure(call.session, dict(zip(("model", "effort"), words, strict=False)))
    status = status_of(call.session, call.settings)
    reply = f"Model: {status.model or 'the default'}. Effort: {status.effort or 'the default'}."
    if words:
        return f"{reply} {_FROM_NEXT_RUN}"
    return reply
