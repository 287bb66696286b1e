"""What survives the process: messages, receipts, sessions, transcripts and events."""

from harness.store.sqlite import default_state_dir

__all__ = ["default_state_dir"]
