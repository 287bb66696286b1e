"""What survives the process: messages, receipts, sessions, transcripts and events."""
