"""A session's thread with its subagents, its goal and its commands. Start with `state.py`."""
