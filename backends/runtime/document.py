"""The name under which released pickles of a `LoweredModule` find their program's class."""

from truefold.backends.runtime.format.document import Document

__all__ = ["Document"]
