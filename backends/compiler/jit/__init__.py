"""What only torch.compile does: rewrites of both passes, what to save, and running the result."""
