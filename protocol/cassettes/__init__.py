"""Record what passes between a client and `codex app-server`, and play it back without Codex."""

from protocol.cassettes.errors import CassetteError, ReplayMismatch
from protocol.cassettes.player import Player
from protocol.cassettes.recorder import Recorder

__all__ = ["CassetteError", "Player", "Recorder", "ReplayMismatch"]
