"""transformers' models and Trainer: `apply` for training, and `lower` for generation.

This is the only library that knows transformers. It needs `pip install 'truefold[hf]'`.
"""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("truefold.hf needs transformers: pip install 'truefold[hf]'")

from truefold.hf.lowering.lower import lower
from truefold.hf.lowering.pretrained import load_pretrained
from truefold.hf.lowering.probe import UnsupportedModelError
from truefold.hf.training.apply import apply

__all__ = ["UnsupportedModelError", "apply", "load_pretrained", "lower"]
