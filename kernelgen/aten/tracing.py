"""Turns a user's torch function into lazy tensors, by running it once on stand-ins.

Autograd runs too, as it would on the real tensors. So an operand carries a gradient here exactly
when it would in eager torch, however the function came to detach it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefold.compat.torch_internals import tracing
from truefold.compat.torch_internals.pytree import flatten, tree_map, unflatten
from truefold.compat.torch_internals.tracing import StandIn, named_arguments, operator_name
from truefold.kernelgen.aten import autograd_checks, cutting, eager_strides, lowering
from truefold.kernelgen.aten.lazy import History, Lazy, Walk, marked, source
from truefold.kernelgen.errors import NoKernel, NotFusable, TorchRejects
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.ir.opcodes import Op

_local = threading.local()

# Operators that are taken as torch defines them in simpler ones.
_DECOMPOSED = (
    *("binary_cross_entropy_with_logits", "huber_loss", "mse_loss", "nll_loss_forward"),
    *("smooth_l1_loss", "glu", "mish", "tril", "triu"),
)


@dataclass
class _Value:
    """What a trace knows of a stand-in, which it keeps alive so that its id is not used again.

    Attributes:
        tracked: A gradient can flow from `lazy` to an input.
        aliased: Another tensor has the same memory, so writing to this one would change that.
        buffer: The input that this is a view of.
        in_gradient: The same view of that input's gradient, as a meta tensor, if there is one.
    """

    stand_in: StandIn
    lazy: Lazy
    tracked: bool = False
    aliased: bool = False
    buffer: int | None = None
    in_gradient: torch.Tensor | None = None


class Trace:
    """The lazy tensor behind each stand-in.

    Attributes:
        buffers: The inputs, and then the tensors in `stored`.
        stored: The tensors at which `cuts` has cut the function. Kernels of their own compute
            these, in order.
        tracked: For each buffer, whether a gradient flows from it to an input.
    """

    def __init__(self, device: torch.device, cuts: cutting.Policy = cutting.at_limits) -> None:
        self._device, self._cuts = device, cuts
        self._decomposing = 0
        self._values: dict[int, _Value] = {}
        self._detached: dict[Lazy, Lazy] = {}
        self._saved: set[int] = set()
        # The stand-ins made within a decomposition, which runs where autograd does not look.
        self._unseen: set[int] = set()
        self.buffers: list[TensorSpec] = []
        self.stored: list[Lazy] = []
        self.tracked: list[bool] = []

    def input(self, spec: TensorSpec, requires_grad: bool = False) -> StandIn:
        """A stand-in for the next input."""
        stand_in, gradient = self._stand_in(_meta(spec)), spec.densified()
        lazy = source(len(self.buffers), spec, gradient=Walk(gradient.strides))
        self._values[id(stand_in)] = _Value(
            stand_in, lazy, requires_grad, True, len(self.buffers), _meta(gradient)
        )
        self.buffers.append(spec)
        self.tracked.append(requires_grad)
        with tracing.unobserved():
            stand_in.requires_grad_(requires_grad)
        return stand_in

    def adopt(self, lazy: Lazy) -> StandIn:
        """A stand-in for `lazy`, through which no gradient flows."""
        stand_in = self._stand_in(_meta(TensorSpec.contiguous(lazy.sizes, lazy.dtype)))
        self._values[id(stand_in)] = _Value(stand_in, lazy)
        return stand_in

    def derive(self, lazy: Lazy, operand: torch.Tensor, opaque: bool = True) -> torch.Tensor:
        """A stand-in for `lazy`, which autograd takes for a function of `operand`.

        If `opaque`, its gradient is left to torch. Call it from the traced function.
        """
        spread = operand.sum().to(lazy.dtype).expand(lazy.sizes)
        carrier = spread.clone(memory_format=torch.contiguous_format)
        self._values[id(carrier)].lazy = marked(lazy, Op.OPAQUE) if opaque else lazy
        return carrier

    def views_an_input(self, tensor: torch.Tensor) -> bool:
        return self._value(tensor, "the result").buffer is not None

    def lazy(self, tensor: torch.Tensor, user: str = "the result") -> Lazy:
        """The lazy tensor for a stand-in, as an operation that reads it now would see it."""
        value = self._value(tensor, user)
        if value.tracked and not self._flows(value):
            if value.lazy not in self._detached:
                self._detached[value.lazy] = marked(value.lazy, Op.DETACH)
            return self._detached[value.lazy]
        return value.lazy

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` on stand-ins.

        Raises:
            NotFusable: It does what no kernel can.
            NoKernel: It does what only torch can, or what torch rejects.
        """
        outer, _local.trace = current(), self
        # Without these, the caller's hooks would be handed stand-ins to save.
        unsaved = torch.autograd.graph.saved_tensors_hooks(
            lambda x: self._saved.add(id(x)), _never_unpacked
        )
        try:
            with unsaved, tracing.Recorder(_accepts, self._record):
                return function(*args)
        except TorchRejects as error:
            raise NoKernel(str(error)) from None
        finally:
            _local.trace = outer

    def _value(self, tensor: torch.Tensor, user: str) -> _Value:
        if id(tensor) not in self._values:
            raise NotFusable(
                f"cannot fuse {user}: it uses a tensor from outside the function; "
                "pass that tensor as an argument"
            )
        return self._values[id(tensor)]

    def _flows(self, value: _Value) -> bool:
        follows = value.stand_in.requires_grad or id(value.stand_in) in self._unseen
        return value.tracked and follows and torch.is_grad_enabled()

    def _stand_in(self, meta: torch.Tensor) -> StandIn:
        made = StandIn(meta, self._device, autograd_checks.observe)
        if self._decomposing:
            self._unseen.add(id(made))
        return made

    def _record(self, operator: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        name = operator_name(operator)
        if name == "lift_fresh" and args[0].numel() == 1:  # As in `torch.tensor(2.0)`.
            return self._constant(args[0])
        tensors = [each for each in flatten((args, kwargs))[0] if isinstance(each, torch.Tensor)]
        operands = [self._value(each, name) for each in tensors]
        in_place, is_view = tracing.is_mutating(operator), tracing.is_view(operator)
        if in_place:
            name = self._out_of_place(name, operands[0])
        elif is_view and operands[0].buffer is not None and name != "detach":
            return self._input_views(operator, args, kwargs, _results(name, run))
        if kwargs.get("device") not in (None, self._device) and name == "_to_copy":
            raise NotFusable(f"cannot fuse a move to {kwargs['device']}")
        if name in _DECOMPOSED and not in_place:
            return self._decomposed(operator, args, kwargs, _results(name, run))
        chosen = self._cuts(name, [value.lazy for value in operands])
        for value in operands:
            if value.lazy in chosen:
                self._store(value)
        lazy_args, lazy_kwargs = tree_map(
            lambda each: self.lazy(each) if isinstance(each, StandIn) else each, (args, kwargs)
        )
        if lowering.kind_of(name) is None:
            # It raises, with the reason.
            lowering.lower(operator, lazy_args, lazy_kwargs, [], name=name)
        metas, structure = flatten(_results(name, run))
        results = [(tuple(each.shape), each.dtype) for each in metas]
        lazies = lowering.lower(operator, lazy_args, lazy_kwargs, results, name=name)
        tracked = name != "detach" and any(map(self._flows, operands))
        if tracked and _counts_nonzeros(operator, args, kwargs):
            raise NoKernel("a norm of order 0 leaves gradients undefined, where ours would be zero")
        if in_place:
            self._overwrite(operands[0], lazies[0], tracked)
            return args[0]
        if is_view:
            operands[0].aliased = True
        on_meta = [each.meta if isinstance(each, StandIn) else each for each in args]
        if eager_strides.may_differ(operator, on_meta):
            metas[0] = eager_strides.DECOMPOSITIONS[operator](*on_meta, **kwargs)
        made = [
            self._stand_in(meta if meta.shape == lazy.sizes else meta.reshape(lazy.sizes))
            for meta, lazy in zip(metas, lazies, strict=True)
        ]
        for stand_in, lazy in zip(made, lazies, strict=True):
            self._values[id(stand_in)] = _Value(stand_in, lazy, tracked, aliased=is_view)
        return unflatten(made, structure)

    def _decomposed(self, operator: Any, args: Any, kwargs: Any, results: Any) -> Any:
        """The values are the decomposition's, and the strides the operator's."""
        self._decomposing += 1
        try:
            with tracing.Recorder(_accepts, self._record):
                found = tracing.decomposition_of(operator)(*args, **kwargs)
        finally:
            self._decomposing -= 1
        metas, structure = flatten(results)
        made = [self._stand_in(meta) for meta in metas]
        for stand_in, each in zip(made, flatten(found)[0], strict=True):
            tracked = self._flows(self._values[id(each)])
            self._values[id(stand_in)] = _Value(stand_in, self.lazy(each), tracked)
        return unflatten(made, structure)

    def _overwrite(self, target: _Value, new: Lazy, tracked: bool) -> None:
        if target.tracked and target.stand_in.requires_grad and not torch.is_grad_enabled():
            target.lazy = marked(target.lazy, Op.OVERWRITE, new)
        else:
            target.lazy, target.tracked = new, tracked

    def _constant(self, tensor: torch.Tensor) -> StandIn:
        results = [(tuple(tensor.shape), tensor.dtype)]
        full = torch.ops.aten.full.default
        (lazy,) = lowering.lower(full, ((), tensor.item()), {"dtype": tensor.dtype}, results)
        return self.adopt(dataclasses.replace(lazy, on_host=tensor.is_cpu and not tensor.dim()))

    def _out_of_place(self, name: str, target: _Value) -> str:
        """The operator that gives what `name` writes to `target`."""
        plain = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
        if plain == name or target.aliased:
            raise NotFusable(f"cannot fuse {name}: it writes to an input or through a view")
        if lowering.kind_of(plain) == "view" and plain != "detach":
            raise NotFusable(f"cannot fuse {name}: it changes a tensor's shape in place")
        if id(target.stand_in) in self._saved and not torch.is_grad_enabled():
            raise NoKernel(f"{name} under no_grad writes to a tensor that autograd has saved")
        return plain

    def _input_views(self, operator: Any, args: Any, kwargs: Any, results: Any) -> Any:
        """Any view of an input is read through its strides."""
        name, base = operator_name(operator), self._values[id(args[0])]
        assert base.buffer is not None
        whole, (metas, structure) = self.buffers[base.buffer], flatten(results)
        if any(meta.dtype is not whole.dtype for meta in metas):
            raise NotFusable(f"cannot fuse {name}: it reads the bits as another type")
        if any(meta.is_neg() for meta in metas):
            raise NotFusable(f"cannot fuse {name}: it makes a negated view")
        gradients: Sequence[torch.Tensor | None] = [None] * len(metas)
        if name == "as_strided":
            offset = named_arguments(operator, args, kwargs)["storage_offset"]
            last = metas[0].storage_offset() + TensorSpec.of(metas[0]).last_offset
            if offset is not None or last > whole.last_offset:
                raise NoKernel("as_strided may reach outside the tensor that was passed")
        elif base.in_gradient is not None and self._flows(base):
            with contextlib.suppress(RuntimeError):  # As when it merges an expanded input's dims.
                gradients = flatten(operator(base.in_gradient, *args[1:], **kwargs))[0]
        made = [self._stand_in(meta) for meta in metas]
        for stand_in, meta, gradient in zip(made, metas, gradients, strict=True):
            walk = (
                None
                if gradient is None
                else Walk(gradient.stride(), int(gradient.storage_offset()))
            )
            lazy = source(base.buffer, TensorSpec.of(meta), meta.storage_offset(), walk)
            if base.tracked and not self._flows(base):
                lazy = marked(lazy, Op.DETACH)
            self._values[id(stand_in)] = _Value(
                stand_in, lazy, base.tracked, True, base.buffer, gradient
            )
        return unflatten(made, structure)

    def _store(self, value: _Value) -> None:
        """Ends a kernel at `value`, whose readers will load it."""
        lazy, spec = value.lazy, TensorSpec.contiguous(value.lazy.sizes, value.lazy.dtype)
        history = History(discontinuous=lazy.history.discontinuous)
        loaded = source(len(self.buffers), spec, gradient=Walk(spec.strides))
        value.lazy = dataclasses.replace(loaded, history=history)
        self.stored.append(lazy)
        self.buffers.append(spec)
        self.tracked.append(value.tracked and lazy.dtype.is_floating_point)


def current() -> Trace | None:
    """The trace that this thread is running, if any."""
    return getattr(_local, "trace", None)


def _results(name: str, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
        raise TorchRejects(f"torch rejects {name}: {error}") from None


def _counts_nonzeros(operator: Any, args: Any, kwargs: Any) -> bool:
    order = {"linalg_vector_norm": "ord", "norm": "p"}.get(operator_name(operator))
    return order is not None and named_arguments(operator, args, kwargs)[order] == 0


def _meta(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.sizes, spec.strides, dtype=spec.dtype, device="meta")


def _never_unpacked(packed: None) -> torch.Tensor:
    raise NoKernel("the function differentiates")


def _accepts(operator: Any) -> bool:
    # A composite view such as `reshape` may copy, so it is taken apart to see which it does.
    return lowering.kind_of(operator_name(operator)) == "reduction"
