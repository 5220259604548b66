"""The front end: from ATen operators to the representation."""
