"""The SQL of the outbox. `now` is always the store's own clock."""
