"""torch.export, AOTAutograd and torch's symbolic sizes."""
