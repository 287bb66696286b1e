"""A run has one role: that of the message which opened it.

- Text of another role enters the run, and another role ends it, only if that role steers it.
- A message that entered and was not seen stays with that role: its continuation has it too.
- Subagents keep their run's role, and no run of another role starts beside them. It could give
  them orders.
- A summary holds the text of one role, and only a run of that role reads it.

Without roles every role is `None`, and all of this holds by itself.
"""

from collections.abc import Collection, Mapping


class Reach:
    """Which roles steer which."""

    def __init__(self, steers: Mapping[str, Collection[str]]) -> None:
        self._steers = steers

    def may_enter(self, role: str | None, run_role: str | None) -> bool:
        if role == run_role:
            return True
        return role is not None and run_role in self._steers.get(role, ())

    def may_end(self, role: str | None, owner: str | None) -> bool:
        """The host has no role, and may end anything. Anyone may end what has none."""
        return role is None or owner is None or self.may_enter(role, owner)


NO_ROLES = Reach({})
