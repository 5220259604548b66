"""Compiles a model a layer at a time.

Layers that are alike share one graph, so the first step compiles one layer and not all of them.
Each layer's gradients are ready as soon as its own backward pass ends, so DDP and FSDP2 overlap
them with the next. And masks are made outside any graph, where transformers drops an idle one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers.modeling_layers
from torch import nn

from truefold.backends.compiler import dynamo
from truefold.compat.torch_internals.layers import compiling_one_layer
from truefold.hf.training import patching

# Dynamo counts graphs by code, which all the layers of all models may share. Each has a few: with
# and without a mask or a gradient for its input, and for one row, for fixed sizes and for any.
_MAX_GRAPHS = 64


def find(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost `ModuleList`s, and each norm beside such a list."""
    stacked = any(isinstance(child, nn.ModuleList) for child in module.children())
    for child in module.children():
        is_entry = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_entry or (stacked and _is_norm(child)) else find(child)


def compile_(layer: nn.Module, mode: str) -> None:
    """Evaluation and generation stay eager, as their sizes and caches keep changing."""
    eager, is_norm = patching.current_forward(layer), _is_norm(layer)
    compiled = _compiled(eager, mode)

    def run(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with compiling_one_layer(_MAX_GRAPHS):
            return compiled(self, *args, **kwargs)

    def unflagged(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.gradient_checkpointing = False
        try:
            return run(self, *args, **kwargs)
        finally:
            self.gradient_checkpointing = True

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Grad mode tells nothing of a layer: a reentrant checkpoint runs it with and without,
        # and both runs must draw the same dropout.
        generating = not torch.is_grad_enabled() if is_norm else has_cache(args, kwargs)
        if not self.training or generating or torch.compiler.is_compiling():
            return eager(self, *args, **kwargs)
        if checkpoint := _checkpoint_in_forward(self):
            return checkpoint(functools.partial(unflagged, self, **kwargs), *args)
        return run(self, *args, **kwargs)

    patching.set_forward(layer, forward)


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(each, transformers.Cache) for each in (*args, *kwargs.values()))


def _checkpoint_in_forward(layer: nn.Module) -> patching.Forward | None:
    """The checkpoint function that the layer's own `forward` would call.

    We call it around the graph instead. Inside, one side effect would leave the whole layer eager.
    """
    base = transformers.modeling_layers.GradientCheckpointingLayer
    if not isinstance(layer, base) or "__call__" in vars(base):  # There it is outside already.
        return None
    wanted = layer.gradient_checkpointing and torch.is_grad_enabled()
    return vars(layer)["_gradient_checkpointing_func"] if wanted else None


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")  # Each model has a class of its own.


@functools.lru_cache(maxsize=32)
def _compiled(forward: patching.Forward, mode: str) -> patching.Forward:
    return torch.compile(forward, backend=dynamo.backend, mode=mode)
