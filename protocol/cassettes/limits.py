"""Keeps the limits on what a run can read out of cassettes, since they describe one machine.

Midturn loads a thread with a permission profile full of paths, under a name that ends in their
digest. A cassette keeps the rest of that name, which says the run's sandbox and whether it reads
only its folder. That is what a replay compares.
"""

import re
from typing import Any, NamedTuple

from protocol.cassettes.frames import Frame, dig, text_at
from protocol.config import as_tables

LOADS = ("thread/start", "thread/resume", "thread/fork")

_NAME = re.compile(r"(midturn(?:-(read-only|workspace-write))?(?:-folder)?)(?:-[0-9a-f]{12})?")
_ROOTS = "runtimeWorkspaceRoots"
_FEATURES = ("apps", "memories", "multi_agent_v2", "plugins", "shell_snapshot")


class Profile(NamedTuple):
    name: str
    """Without its digest."""
    sandbox: str | None
    """The one that was asked for by name."""


def profile_called(name: str | None) -> Profile | None:
    """Return `None` unless it is one of Midturn's."""
    found = _NAME.fullmatch(name or "")
    return found and Profile(found[1], found[2])


def profile_in(request: Frame) -> Profile | None:
    return profile_called(text_at(request, "params", "permissions"))


def without_limits(frame: Frame, method: str) -> Frame:
    """Return the frame as a cassette keeps it. For a reply, `method` is that of its request."""
    if not method.startswith("thread/"):
        return frame
    frame = dict(_without_further_roots(frame))
    if method not in LOADS:
        return frame
    if isinstance(frame.get("params"), dict):
        return frame | {"params": _request_without_limits(frame["params"])}
    if dig(frame, "result", "sandbox", "writableRoots"):
        frame["result"]["sandbox"]["writableRoots"] = []
    if profile := profile_called(text_at(frame, "result", "activePermissionProfile", "id")):
        return with_profile(frame, profile.name)
    return frame


def _without_further_roots(value: Any) -> Any:
    """Return a copy. The roots after the working folder come from the operator's Codex settings."""
    if isinstance(value, list):
        return [_without_further_roots(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _without_further_roots(member) for key, member in value.items()}
    if isinstance(copy.get(_ROOTS), list):
        del copy[_ROOTS][1:]
    return copy


def with_profile(reply: Frame, name: str) -> Frame:
    """Return the reply to a load, as Codex gives it for a thread with that profile."""
    profile = {"activePermissionProfile": {"id": name, "extends": None}}
    return reply | {"result": reply["result"] | profile}


def _request_without_limits(params: Frame) -> Frame:
    params = dict(params)
    if profile := profile_called(text_at(params, "permissions")):
        params["permissions"] = profile.name
    if params.get("config") and isinstance(params["config"], dict):
        params["config"] = _without_added(params["config"], ())
    return params


def _without_added(table: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    kept = {}
    for key, value in table.items():
        if _is_added((*path, key), value):
            continue
        if value and isinstance(value, dict):
            value = _without_added(value, (*path, key))
            if not value:
                continue
        kept[key] = value
    return kept


def _is_added(path: tuple[str, ...], value: object) -> bool:
    """Whether the limits may have put this key into a thread's `config`."""
    match path:
        case ("permissions", name):
            return profile_called(name) is not None
        case ("shell_environment_policy", "set" | "include_only") | ("project_root_markers",):
            return True
        case ("features", name):
            return name in _FEATURES
        case ("project_doc_max_bytes",):
            return value == 0
        case ("mcp_servers", _, "enabled") | ("agents", "enabled"):
            return value is False
    return False


def comparable(request: Frame) -> Frame:
    """Return a load in one spelling. Midturn turns dotted keys into tables when it adds its own."""
    params = _without_further_roots(request["params"])
    if isinstance(params.get("config"), dict):
        params["config"] = as_tables(params["config"])
    params = _request_without_limits(params)
    if params.get("config") == {}:
        del params["config"]
    return request | {"params": params}
