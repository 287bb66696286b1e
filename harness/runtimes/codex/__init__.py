"""Runs on `codex app-server`. Every oddity of Codex's ends in this package or in `protocol`."""

from harness.runtimes.codex.runtime import CodexRuntime

__all__ = ["CodexRuntime"]
