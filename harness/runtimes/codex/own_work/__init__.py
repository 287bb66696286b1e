"""Work that Codex starts by itself: other clients' turns, goals, subagents and their commands."""
