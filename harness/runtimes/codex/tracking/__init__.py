"""What Codex's frames mean for one run. Pure: no I/O, no clock, and no call to the harness."""
