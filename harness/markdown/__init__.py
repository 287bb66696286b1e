"""Parses Markdown within bounds, and cuts it to the size of a chat message."""
