"""Settings from a file, the environment and the caller, and the `Harness` that they describe."""

from harness.config.layers import load_config
from harness.config.sections import Config

__all__ = ["Config", "load_config"]
