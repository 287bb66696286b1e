"""The mode logic. It is pure: no I/O, no clock of its own, and no knowledge of any runtime."""
