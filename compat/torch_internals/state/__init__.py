"""torch's global and per-thread state: how to read each part, and put it back."""
