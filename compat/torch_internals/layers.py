"""What it takes to treat a model's layers one by one."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook of the module's own sees, and may replace, its output."""
    return bool(module._forward_hooks)


def compiling_one_layer(max_graphs: int) -> contextlib.AbstractContextManager[Any]:
    """Dynamo's settings for a call of a compiled layer.

    Under DDP, Dynamo would cut a graph at each bucket of gradients, so that they can be sent
    early. A layer's graph ends early enough.
    """
    patch: contextlib.AbstractContextManager[Any]
    patch = torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=max_graphs)
    return patch
