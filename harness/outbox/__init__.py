"""What goes out: events for subscribers, durable posts, and text that fits a chat product."""
