"""What Midturn sends today and did not send when it wrote cassettes of an earlier format.

A replay of such a cassette lets these pass where they were not recorded. What was recorded must
still be sent, unchanged. So nothing that carries a message may ever be listed here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from protocol.cassettes.compare import ABSENT, Difference


@dataclass(frozen=True)
class Additions:
    params: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By method. A dotted name, such as `config.some_key`, is a member of a recorded param."""
    methods: frozenset[str] = frozenset()
    """A replay refuses these as a Codex that lacks them does, so Midturn must do without each."""

    def excuses(self, method: str, difference: Difference) -> bool:
        added = {f"params.{name}" for name in self.params.get(method, ())}
        return difference.expected is ABSENT and difference.field in added


_SETTINGS = frozenset(
    {
        "approvalPolicy",
        "approvalsReviewer",
        "config",
        "cwd",
        "effort",
        "model",
        "modelProvider",
        "sandbox",
        "sandboxPolicy",
    }
)

ADDED_SINCE = {
    1: Additions(
        params={"thread/start": _SETTINGS, "thread/resume": _SETTINGS, "turn/start": _SETTINGS},
        methods=frozenset(
            {
                "account/read",
                "config/read",
                "thread/backgroundTerminals/list",
                "thread/goal/get",
                "thread/goal/set",
                "thread/items/list",
                "thread/list",
                "thread/revert",
                "thread/turns/list",
                "thread/unsubscribe",
            }
        ),
    ),
    # Refused this, Midturn asks for whole turns, with the very requests that were recorded.
    2: Additions(methods=frozenset({"thread/items/list"})),
    3: Additions(),
}
"""By the format's version."""
