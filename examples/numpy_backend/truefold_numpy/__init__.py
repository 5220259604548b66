"""A truefold backend that runs perceptrons in NumPy."""
