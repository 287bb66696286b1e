"""Test a gateway against the real Codex, with no account and no network."""

from harness.testing.model import ScriptedModel
from harness.testing.script import Call, Fail, Gate, Pause, Prompt, Say, shell

__all__ = ["Call", "Fail", "Gate", "Pause", "Prompt", "Say", "ScriptedModel", "shell"]
