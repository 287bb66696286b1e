"""Ways to reach an app-server. Each is an async context manager that yields a `Transport`."""
