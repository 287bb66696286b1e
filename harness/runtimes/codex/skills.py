"""Loads the skills that a steer names with `$name`. Codex does that only for a turn's first input.

Their text goes in the steer's own request. So no model call falls between the two, and a steer that
is refused or discarded leaves nothing behind. If we cannot tell what Codex would load, the steer is
refused, and Codex loads it for the followup.

That is so if the lookup fails, if the skill is too large, or if the runtime's `config` sets
`skills` or `plugins`.
"""

import base64
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import anyio
from msgspec import Struct

from harness.queue.model import Delivery, Fallback
from harness.runtimes.contract import SteerRefused
from protocol import CodexClient, CodexError, Overloaded, RpcError
from protocol.config import as_tables
from protocol.messages import MAX_INPUT_CHARS, TextInput

_MAX_ENCODED_CHARS = 6 * MAX_INPUT_CHARS
"""A character takes at most four bytes of UTF-8, which is under six of base64."""
LOOKUP_S = 5
"""It usually takes some milliseconds. A guarded tool waits for a steer for twice this time."""

_MENTION = re.compile(r"\[\$([\w:-]+)\]\(([^()]*)\)|\$([\w:-]+)", re.ASCII)
"""A link, `[$name](path)`, or a plain `$name`."""


class _Skill(Struct):
    name: str
    path: str
    enabled: bool


class _Folder(Struct):
    skills: list[_Skill]


def may_name_one(delivery: Delivery) -> bool:
    return any(_MENTION.search(part.text) for part in delivery.parts)


async def load(
    client: CodexClient, delivery: Delivery, thread_options: Mapping[str, Any]
) -> list[TextInput]:
    """Return the input to add to the steer. Raises `SteerRefused`."""
    texts = [part.text for part in delivery.parts]
    try:
        with anyio.fail_after(LOOKUP_S):
            listed = await _list(client, thread_options.get("cwd"))
            if _has_own_rules(thread_options) and _named(listed, texts):
                raise SteerRefused(Fallback.REFUSED)
            enabled = [skill for skill in listed if skill.enabled]
            loaded = [await _read(client, skill) for skill in _named(enabled, texts)]
    except (CodexError, TimeoutError) as error:
        raise SteerRefused(Fallback.REFUSED) from error
    if sum(map(len, texts + loaded)) > MAX_INPUT_CHARS:
        raise SteerRefused(Fallback.REFUSED)
    return [TextInput(text) for text in loaded]


async def folders(client: CodexClient, cwd: str) -> list[str]:
    """The folder of each skill that the model may be told to read."""
    return [os.path.dirname(skill.path) for skill in await _list(client, cwd) if skill.enabled]


async def _list(client: CodexClient, cwd: str | None) -> list[_Skill]:
    try:
        folders = await client.list_all("skills/list", _Folder, cwds=cwd and [cwd])
    except Overloaded:
        raise
    except RpcError:
        return []  # A followup would get no skills either.
    return [skill for folder in folders for skill in folder.skills]


def _has_own_rules(thread_options: Mapping[str, Any]) -> bool:
    """A thread's `config` can turn skills on and off, and Codex lists them without regard to it."""
    tables = as_tables(thread_options.get("config") or {})
    return "skills" in tables or "plugins" in tables


def _named(skills: Sequence[_Skill], texts: Sequence[str]) -> list[_Skill]:
    """As in Codex, a link goes by its path, and a name that several skills share names none."""
    mentions = [found for text in texts for found in _MENTION.findall(text)]
    paths = {path for _, path, _ in mentions}
    counts = Counter(skill.name for skill in skills)
    names = {name for _, _, name in mentions if counts[name] == 1}
    return [skill for skill in skills if skill.path in paths or skill.name in names]


async def _read(client: CodexClient, skill: _Skill) -> str:
    reply = await client.request("fs/readFile", {"path": skill.path})
    if len(reply["dataBase64"]) > _MAX_ENCODED_CHARS:
        raise SteerRefused(Fallback.REFUSED)
    body = base64.b64decode(reply["dataBase64"]).decode(errors="replace")
    # Codex takes a message with a bare <skill> for its own, and leaves it out of a compaction.
    return (
        "The message above names this skill:\n"
        f"<skill>\n<name>{skill.name}</name>\n<path>{skill.path}</path>\n{body}\n</skill>"
    )
