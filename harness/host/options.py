"""The arguments of `Harness`, once they have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from harness.intake.permissions import Authorize
from harness.queue.settings import HostSettings
from harness.runtimes.tools import Tool
from harness.sessions.lanes import Lane
from harness.sessions.team import Team
from harness.store.records import Retention


@dataclass(frozen=True, kw_only=True)
class Options:
    team: Team
    settings: HostSettings
    tools: tuple[Tool, ...]
    lanes: Mapping[str, Lane]
    state_dir: Path | None
    store: str | None = field(repr=False)
    lease_s: float
    retention: Retention
    authorize: Authorize | None
    bot_name: str | None
    run_timeout_s: float
    approval_timeout_s: float
    ageing_s: float
    drain_s: float
