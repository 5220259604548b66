"""An eager call's way to a cached plan, and its autograd."""
