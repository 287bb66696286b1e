"""A message comes in: limits, duplicates and chat commands."""
