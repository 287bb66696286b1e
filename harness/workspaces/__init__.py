"""The files that the agent works on."""
