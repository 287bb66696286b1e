"""How closely a client's frame must match the recorded one.

Each level lets more pass than the one before it. A field that is named nowhere here is compared at
every level: so are permissions, decisions on approvals, and the number and order of messages.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from protocol.cassettes.additions import ADDED_SINCE
from protocol.cassettes.compare import ABSENT, Difference, differences
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame, dig, text_at
from protocol.cassettes.methods import QUESTIONS
from protocol.cassettes.scrub import Scrubber
from protocol.cassettes.wording import Pair, Wording, pairs

Match: TypeAlias = Literal["exact", "prompt", "messages", "shape"]
LEVELS: tuple[Match, ...] = get_args(Match)

_UNSEEN = re.compile(
    r"(jsonrpc|trace|params\.(_meta|cwd|responsesapiClientMetadata|runtimeWorkspaceRoots"
    r"|serviceName|threadSource))\b"
)
_SETUP = re.compile(
    r"params\.(baseInstructions|config|developerInstructions|dynamicTools|effort|model"
    r"|modelProvider|outputSchema|personality|serviceTier|summary)\b"
)
_TOOL_RESULT = re.compile(r"result\.contentItems\[\d+\]\.text")
_TEST_FOLDER = re.compile(r"(?<=/<tmp>)(/popen-gw\d+)?/test\w*\d\b")
"""What pytest's `tmp_path` has of the test's name."""


class Matching:
    def __init__(self, match: Match, cassette: Cassette, scrubber: Scrubber) -> None:
        self.match = match
        self.optional: frozenset[str] = frozenset()
        """Requests that need not be sent, although they were recorded."""
        if match != "exact":
            self.optional = QUESTIONS
        self._additions = ADDED_SINCE[cassette.header.cassette]
        self.extra = self.optional | self._additions.methods
        """Requests that may be sent, although they were not recorded."""
        self._cassette = cassette
        self._scrubber = scrubber

    @cached_property
    def _wording(self) -> Wording:
        return Wording(self._cassette)

    def differences(
        self, match: Match, method: str, recorded: Frame, sent: Frame, earlier: Sequence[Pair]
    ) -> list[Difference]:
        """Those that count at this level. `earlier` has the thread's messages so far."""
        if match != "exact":
            recorded, sent = _plain(recorded), _plain(sent)
        found = differences(recorded, sent, self._scrubber.text)
        found_here = [one for one in found if not self._additions.excuses(method, one)]
        if match != "exact":
            found_here = [one for one in found_here if not _is_unseen(method, one)]
        if match in ("messages", "shape"):
            found_here = [one for one in found_here if not _is_setup(method, one)]
        if match != "shape" or not found_here:
            return found_here
        now = list(pairs(recorded, sent))
        texts = {pair.field for pair in now}
        rest = [one for one in found_here if one.field not in texts and not _is_tool_text(one)]
        return [*rest, *self._wording.misplaced(now, earlier)]


def _is_unseen(method: str, difference: Difference) -> bool:
    field, values = difference.field, (difference.expected, difference.actual)
    if _UNSEEN.match(field):
        return True
    if not field.startswith("params"):
        return False
    if field == "params.clientUserMessageId":
        return ABSENT in values or None in values  # One that is used again is a doubled message.
    is_unset = all(value in (ABSENT, None, [], {}) for value in values)
    return method == "initialize" or is_unset


def _is_setup(method: str, difference: Difference) -> bool:
    if method == "thread/inject_items":  # Midturn gives new instructions so.
        return difference.field.endswith(".text")
    return bool(_SETUP.match(difference.field))


def _is_tool_text(difference: Difference) -> bool:
    return bool(_TOOL_RESULT.fullmatch(difference.field))


def _plain(frame: Frame) -> Frame:
    """With its tools by name, and its temporary folders alike."""
    plain: Frame = _without_test_folders(frame)
    tools = dig(plain, "params", "dynamicTools")
    if isinstance(tools, list) and all(text_at(tool, "name") for tool in tools):
        plain["params"]["dynamicTools"] = {tool["name"]: tool for tool in tools}
    return plain


def _without_test_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_test_folders(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_test_folders(item) for item in value]
    if isinstance(value, str):
        return _TEST_FOLDER.sub("", value)
    return value
