"""Rewrites of a compiled graph. Each keeps every node's `meta["val"]` true."""
