"""Pytest fixtures for testing a gateway."""
