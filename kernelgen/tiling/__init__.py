"""How the work is cut: merged axes, the choice of tile, and the size-free kernel spec."""
