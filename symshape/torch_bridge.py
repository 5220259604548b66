"""Our symbols in torch, and torch's in ours."""

from truefold.symshape.torch_export import ExportedSizes, from_exported

__all__ = ["ExportedSizes", "from_exported"]
