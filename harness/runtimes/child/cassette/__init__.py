"""Records an agent's processes into a cassette, and plays them back without the agent."""
