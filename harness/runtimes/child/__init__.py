"""What the runtimes for Pi and for ACP agents share: each session has a child process."""
