"""What goes out: events for subscribers, and text that fits a chat product."""
