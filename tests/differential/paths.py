"""The three ways into the kernel generator, and a watch on what they launch."""

import contextlib
import dataclasses
from unittest import mock

import torch

from truefold import backends, reductions
from truefold.backends.compiler import dynamo
from truefold.compat import launcher
from truefold.kernelgen.aten import functions
from truefold.kernelgen.errors import NoGradient
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.tiling import forcing

# The dynamic size's range, for export. A wider one would compile variants that no call takes.
_ROWS = torch.export.Dim("n", min=1, max=12)


class Untraceable(Exception):
    """torch.export cannot take the program, so truefold never sees it."""


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def through(path, function, examples, dynamic=None, ours=True):
    """`function` by way of `path`.

    Args:
        dynamic: For each example, the dims that have the dynamic size.
        ours: If False, the same graph is run by torch, to tell its tracing's faults from ours.
    """
    if path == "fuse":
        return reductions.fuse(function) if ours else function
    if path == "compile":
        torch.compiler.reset()
        backend = dynamo.backend if ours else "aot_eager"
        return torch.compile(function, backend=backend, dynamic=bool(dynamic))
    shapes = dynamic and (tuple(dict.fromkeys(dims, _ROWS) for dims in dynamic),)
    try:
        program = torch.export.export(_Module(function), tuple(examples), dynamic_shapes=shapes)
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}") from error
    return backends.lower(program, "triton") if ours else program.run_decompositions({}).module()


def leaves_backward_to_torch(function, inputs):
    """Whether `fuse` would, if it takes the function at all. Nothing is compiled."""
    specs, flags = list(map(TensorSpec.of, inputs)), [each.requires_grad for each in inputs]
    try:
        traced = functions.trace("program", function, specs, flags, inputs[0].device)
        outputs = zip(traced.last.computation.outputs, traced.reached, strict=True)
        traced.differentiate([spec if reached else None for spec, reached in outputs], atomics=True)
    except Exception as error:  # The call itself will raise any other again.
        return isinstance(error, NoGradient)
    return False


def scheduled(name):
    """A context in which reductions take that schedule, and a thread holds few elements.

    Small tensors then reach the loops and splits that only large ones do. A kernel also compiles
    several times as fast, since Triton writes out each thread's work element by element.
    """
    if name is None:
        return contextlib.nullcontext()
    with forcing.forced(name):
        forced = forcing._in_force[-1]

    def heuristic(layout, work, processors):
        tile, splits = forced(layout, work, processors)
        if layout.reduced or not layout.kept:
            return tile, splits
        return dataclasses.replace(tile, rows=32 * tile.warps, vector=1), splits

    return forcing.using(heuristic)


@contextlib.contextmanager
def launches(device):
    """A list that gets the arguments of each launch of a kernel that is bound meanwhile."""
    if torch.device(device).type == "cuda":
        kernel = launcher.CudaKernel
    else:
        from truefold.compat.interpreter import InterpretedKernel as kernel
    seen, bind = [], kernel.bind

    def watched(self, *fixed):
        launch = bind(self, *fixed)
        return lambda *addresses: (seen.append(addresses), launch(*addresses))[1]

    with mock.patch.object(kernel, "bind", watched):
        yield seen


def touched(seen, tensors):
    """Whether any of those launches was given an address inside one of `tensors`."""
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor._is_zerotensor()]
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
    return any(address in span for launch in seen for address in launch for span in spans)
