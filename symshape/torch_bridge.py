"""Our symbols in torch, and torch's in ours. The one part of symshape that imports torch."""

from truefold.symshape.torch_export import ExportedSizes, TracedSizes, from_exported, from_traced
from truefold.symshape.torch_fx import FxRecorder
from truefold.symshape.torch_meta import from_torch, meta_tensor, output_sizes, to_torch, tracing

__all__ = [
    "ExportedSizes",
    "FxRecorder",
    "TracedSizes",
    "from_exported",
    "from_torch",
    "from_traced",
    "meta_tensor",
    "output_sizes",
    "to_torch",
    "tracing",
]
