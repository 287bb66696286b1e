"""The drivers that `--client` knows by name. Each is a program of its own."""
