"""What every backend needs of an FX graph."""
