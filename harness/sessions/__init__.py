"""One owner a session. It feeds the queue with facts, and carries out the effects."""
