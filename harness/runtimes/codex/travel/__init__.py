"""Takes a local Codex's conversations from host to host, through the sessions' transcripts."""
