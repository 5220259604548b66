"""The name under which released pickles of a `LoweredModule` find their header's class."""

from truefold.backends.runtime.format.tfold import Header

__all__ = ["Header"]
