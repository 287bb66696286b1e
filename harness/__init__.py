"""Midturn."""
