"""The operations under vmap, torch.compile and DTensor."""
