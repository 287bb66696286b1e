"""Takes secrets, and whatever names this machine, out of frames.

A secret becomes `<secret>`, which matches any text on replay. A folder becomes `/<name>`, which is
still an absolute path, and on replay stands for the folder that has that name there.
"""

import base64
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from protocol.cassettes.frames import Frame, dig, text_at
from protocol.cassettes.limits import without_limits

Filter: TypeAlias = re.Pattern[str] | Callable[[Frame], Frame]
Paths: TypeAlias = Mapping[str, str | os.PathLike[str] | None]

SECRET = "<secret>"
MIN_SECRET_CHARS = 8
"""A shorter value, such as `1` or `steer`, is too likely to stand in ordinary text."""

_SECRET_NAME = re.compile(
    r"((api|access|private|secret)[_-]?key|token|secret|passw(or)?d|authorization|cookie"
    r"|email|(account|installation|organization|user|workspace)_?id"
    r"|(auth|verification|origin)Url|userCode)$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_TOKENS = re.compile(
    r"(?<![\w-])(?:sk-[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|gh[pousr]_\w{20,}"
    r"|github_pat_\w{20,}|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?<!\d)\d{8,12}:AA[\w-]{30,}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{16,}"
    r"|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
)
_ASSIGNED = re.compile(
    r"""((?:KEY|TOKEN|SECRET|PASSWORD)=["']?|(?i:api_?key|token|secret|password)": ?")"""
    rf"""[^\s"'$<][^\s"']{{{MIN_SECRET_CHARS - 1},}}"""
)
"""A secret that a command prints, from a `.env` or a JSON file."""
# Details of the account and the machine, by the start of the method. Each stays valid for its type.
_BLANKS: dict[str, dict[str, Any]] = {
    "account/": {"planType": "unknown", "credits": None, "individualLimit": None, "usedPercent": 0},
    "config/read": {"origins": {}, "projects": {}},
    "remoteControl/": {"serverName": SECRET, "environmentId": SECRET},
}
_RANDOM_FOLDER = re.compile(r"(?<=/<tmp>)/(pytest-of-[^/\s]+/pytest-\d+|tmp[a-z0-9_]{8}\b)")
_FILES_SUFFIX = re.compile(r"/[0-9a-f]{20}(?:/sent)?/[0-9a-f]{12}(?=/)")
_FILES_FOLDER = re.compile(
    rf"""((?<="path":")/[^"\n]{{0,512}}?|(?<![\w/])/[^\s"']{{0,512}}?){_FILES_SUFFIX.pattern}"""
)
"""Where Midturn has put a message's files."""
_PI_FOLDER = re.compile(r"(?<=/sessions/)--[^/\n]{0,512}--(?=/)")
"""Pi names the folder of a conversation after the whole path that it works in."""
_PLACEHOLDER = re.compile(r"/<([^<>/]+)>")
_DATA_URL = re.compile(r"data:[\w/+.-]+;base64,[A-Za-z0-9_+/=]*+")


class Scrubber:
    """Learns as it goes: a working folder or a token that one frame names is known in the rest."""

    def __init__(self, filters: Iterable[Filter] = (), paths: Paths | None = None) -> None:
        filters = list(filters)
        for given in filters:
            if not isinstance(given, re.Pattern) and not callable(given):
                raise TypeError(f"a filter is a compiled pattern or a function, not {given!r}")
        self._patterns = [_TOKENS, *(f for f in filters if isinstance(f, re.Pattern))]
        self._functions = [f for f in filters if not isinstance(f, re.Pattern)]
        self._secrets: list[str] = []
        for name, value in os.environ.items():
            if _SECRET_VARIABLE.search(name):
                self._learn_secret(value)
        host = socket.gethostname()
        for name in (host, host.partition(".")[0]):
            # A host called `build` or `ubuntu` gives nothing away, and is a word like any other.
            is_plain_word = name.isalpha() and len(name) < 10
            if len(name) >= 4 and not is_plain_word:
                self._patterns.append(re.compile(rf"\b{re.escape(name)}\b"))

        given_paths = {name: _absolute(path) for name, path in (paths or {}).items() if path}
        usual = {"work": os.getcwd(), "home": _absolute("~"), "tmp": tempfile.gettempdir()}
        if sys.prefix != sys.base_prefix:  # An MCP server's command often lies there.
            usual["venv"] = sys.prefix
        self._folders = usual | given_paths
        self._names: dict[str, str] = {}
        for name, folder in [*usual.items(), ("tmp", "/tmp"), *given_paths.items()]:
            self._learn_folder(name, folder)
        self._given = set(given_paths.values())

    def frame(self, frame: Frame, method: str) -> Frame:
        """A scrubbed copy. For a reply, `method` is that of its request."""
        frame = _without_guard_hook(without_limits(frame, method))
        self._learn_folders(frame)
        blanks = next((v for start, v in _BLANKS.items() if method.startswith(start)), {})
        clean = dict(frame)
        for key, value in frame.items():
            if key not in ("id", "method"):
                clean[key] = self._value(key, value, blanks)
        agent = text_at(clean, "result", "userAgent")
        if method == "initialize" and agent:
            clean["result"]["userAgent"] = re.sub(r" \(.*", " (<platform>)", agent)
        for function in self._functions:
            clean = function(clean)
            if not isinstance(clean, dict):
                raise TypeError(f"the filter {function!r} must return the frame, not {clean!r:.60}")
        return clean

    def text(self, text: str) -> str:
        if _DATA_URL.fullmatch(text):
            return text
        for secret in self._secrets:
            text = text.replace(secret, SECRET)
        if "/" in text:
            if _FILES_SUFFIX.search(text):
                text = _FILES_FOLDER.sub("/<files>", text)
            text = self._any_folder.sub(lambda found: f"/<{self._names[found[0]]}>", text)
            text = _PI_FOLDER.sub("--work--", _RANDOM_FOLDER.sub("", text))
        for pattern in self._patterns:
            text = pattern.sub(SECRET, text)
        return _ASSIGNED.sub(rf"\1{SECRET}", text)

    def restore(self, text: str, work: str | None) -> str:
        """Put this machine's folders in the place of their names."""
        if "/<" not in text:
            return text
        folders = self._folders
        if work:
            folders = folders | {"work": work}
        return _PLACEHOLDER.sub(lambda found: folders.get(found[1], found[0]), text)

    def _value(self, key: str, value: Any, blanks: dict[str, Any]) -> Any:
        if key in blanks and value is not None:
            return blanks[key]
        if isinstance(value, dict):
            return {self.text(k): self._value(k, v, blanks) for k, v in value.items()}
        if isinstance(value, list):
            return [self._value(key, item, blanks) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if _SECRET_NAME.search(key):
            self._learn_secret(value)
            return SECRET
        if key == "dataBase64":  # A file, such as a skill, that Codex has read for us.
            with suppress(ValueError):
                text = base64.b64decode(value, validate=True).decode(errors="surrogateescape")
                return base64.b64encode(self.text(text).encode(errors="surrogateescape")).decode()
        return self.text(value)

    def _learn_secret(self, value: str) -> None:
        if len(value) >= MIN_SECRET_CHARS and value not in self._secrets:
            self._secrets = sorted([*self._secrets, value], key=len, reverse=True)

    def _learn_folders(self, frame: Frame) -> None:
        asked = text_at(frame, "params", "cwd")
        # A request about an item, such as an approval, names the folder of one command.
        about_item = frame.get("method", "").startswith("item/")
        if asked and "id" in frame and not about_item and asked not in self._given:
            self._learn_folder("work", asked)
        for name, key in (("work", "cwd"), ("codex_home", "codexHome")):
            told = text_at(frame, "result", key)
            if told and told not in self._names:
                self._learn_folder(name, told)

    def _learn_folder(self, name: str, folder: str) -> None:
        if self._names.get(folder) == name or not os.path.isabs(folder) or "\0" in folder:
            return
        for spelling in {folder.rstrip("/"), os.path.realpath(folder).rstrip("/")} - {""}:
            self._names[spelling] = name
        choices = map(_folder_pattern, sorted(self._names, key=len, reverse=True))
        self._any_folder = re.compile(rf"(?:{'|'.join(choices)})(?![\w-]|\.\w)")


def _without_guard_hook(frame: Frame) -> Frame:
    """The tool guard's hook names this machine's bash, so a cassette says only that it is there."""
    config = dig(frame, "params", "config")
    if "MIDTURN_HOOK_PORT" not in str(dig(config, "hooks")):
        return frame
    return frame | {"params": frame["params"] | {"config": config | {"hooks": "midturn-guard"}}}


def _folder_pattern(folder: str) -> str:
    if folder.count("/") > 1:
        return re.escape(folder)
    # A short one, such as /tmp, must start its path: /var/tmp is another folder.
    return rf"(?<![\w.~-]){re.escape(folder)}"


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))
