"""Exporting small functions, and comparing what they were lowered to with eager torch."""

import torch
from torch.export import Dim

from truefold import backends
from truefold.backends.runtime.fusion.backend import TritonBackend

BATCH = Dim("batch", min=1, max=64)
SEQ = Dim("seq", min=1, max=512)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(model, *args, dims=None, **kwargs):
    """`dims` has the dynamic dims of each positional argument."""
    if not isinstance(model, torch.nn.Module):
        model, dims = Function(model), dims and (tuple(dims),)
    # torch 2.11 cannot prove a condition of Llama's on the sequence, though it always holds.
    options = {"prefer_deferred_runtime_asserts_over_guards": "Llama" in type(model).__name__}
    return torch.export.export(model, args, kwargs, dynamic_shapes=dims, **options)


def lowered(model, *args, backend="reference", spec=None, dims=None, **kwargs):
    return backends.lower(export(model, *args, dims=dims, **kwargs), backend, spec)


def operations(module, method="forward"):
    return [step["op"] for step in module.processed_module["methods"][method]["steps"]]


def layouts(x):
    """Tensors equal to `x`: with its dims reversed in memory, strided, and unaligned."""
    reverse = list(reversed(range(x.dim())))
    yield x.permute(reverse).contiguous().permute(reverse)
    yield x.repeat_interleave(2, -1)[..., ::2]
    yield torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def fused(model, *args, spec=None, dims=None, **kwargs):
    """The model lowered to `triton`, such that a call which avoids its kernels fails."""
    module = lowered(model, *args, backend="triton", spec=spec, dims=dims, **kwargs)
    handle(module)._plain = None
    return module


def handle(module):
    return module._prepared().by_method["forward"]


def report(module):
    """What `truefold inspect` shows of a triton module's forward method."""
    return TritonBackend().describe(module.processed_module)["forward"]


def kernels(module):
    """The operations of each launch, in order."""
    method = module.processed_module["methods"]["forward"]
    launches = [step for step in method["block"]["steps"] if step["op"] == "truefold.launch"]
    return [method["slots"][each["args"][0]["slot"]]["group"]["operations"] for each in launches]
