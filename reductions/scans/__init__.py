"""Scans: torch's five, and a user's own."""
