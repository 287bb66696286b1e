"""Judge a client of Codex, through a driver. docs/reference/clients.md is the specification."""
