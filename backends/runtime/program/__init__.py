"""A stored program: its signature, its operators, and linking it into a function."""
