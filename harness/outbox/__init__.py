"""What goes out: events for subscribers, and durable posts for chats."""
