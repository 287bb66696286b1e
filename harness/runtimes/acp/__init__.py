"""Any agent that speaks version 1 of the Agent Client Protocol."""

from harness.runtimes.acp.runtime import AcpRuntime

__all__ = ["AcpRuntime"]
