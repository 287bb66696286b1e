"""The Pi coding agent, in its RPC mode."""

from harness.runtimes.pi.runtime import PiRuntime

__all__ = ["PiRuntime"]
