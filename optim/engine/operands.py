"""Everything that one step reads and writes, in flat lists.

With a thousand small parameters, the host's time is the step's time. So each pass over the
parameters here is a call that loops in C, and nothing is built for each parameter until a plan
is made.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from operator import is_, itemgetter, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.optim import options
from truefold.optim.engine import quantization
from truefold.optim.options import Group, GroupConfig, GroupValues
from truefold.optim.rules.rule import Rule

# One parameter's tensors: "param", its state by key, and "grad" if it has one.
Entry = dict[str, Tensor]
# Where the parameter and its state lie in `Operands.written`.
Slots = dict[str, int]
# A key of the state, and the parameters that have it.
Column = tuple[str, Sequence[int]]


class Structure(NamedTuple):
    """What the tensors of a step are, as plain data.

    Attributes:
        configs: One for each group.
        counts: How many of each group's parameters take part.
        positions: Each parameter's number in the optimizer, which keys its random bits.
        columns: The state, in the order in which it follows the parameters.
    """

    configs: list[GroupConfig]
    counts: list[int]
    positions: Sequence[int]
    columns: list[Column]

    def groups(self) -> list[int]:
        """The group of each parameter."""
        return [group for group, count in enumerate(self.counts) for _ in range(count)]

    def owners(self) -> list[int]:
        """The parameter that each written tensor belongs to."""
        return [*range(len(self.positions)), *(i for _, owners in self.columns for i in owners)]

    def slots(self) -> list[Slots]:
        """The slots of each parameter."""
        slots = [{"param": index} for index in range(len(self.positions))]
        state = [(key, owner) for key, owners in self.columns for owner in owners]
        for slot, (key, owner) in enumerate(state, len(slots)):
            slots[owner][key] = slot
        return slots

    def name(self, index: int) -> str:
        """A parameter, as an error message calls it."""
        return f"parameter {self.positions[index]} (in group {self.groups()[index]})"


class Scaling(NamedTuple):
    """What decides whether a step is taken, and on which multiple of the gradients.

    Attributes:
        grad_scale: From GradScaler: the gradients are divided by it.
        found_inf: Unless it is 0, the step is skipped.
        skipped: If given, a step whose gradients are not all finite is skipped, and counted here.
    """

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    skipped: Tensor | None = None


class Operands(NamedTuple):
    """One step's inputs.

    Attributes:
        written: All parameters, then the structure's columns.
        grads: One for each parameter. A parameter with None is left as it is.
        values: One record for each group.
        private: Given if nobody but the optimizer has ever had the state. Two steps that have
            the same object here have the same state tensors, in the same memory.
    """

    structure: Structure
    written: list[Tensor]
    grads: list[Tensor | None]
    values: list[GroupValues]
    scaling: Scaling
    private: object = None

    def entry(self, slots: Slots) -> Entry:
        """The tensors of one parameter."""
        entry = {name: self.written[slot] for name, slot in slots.items()}
        grad = self.grads[slots["param"]]
        return entry if grad is None else {**entry, "grad": grad}


def needs_compensation(param: Tensor, config: GroupConfig) -> bool:
    """Whether `param` keeps the part of its value that its dtype cannot hold."""
    return config.rounding == "kahan" and param.dtype in options.NARROW_DTYPES


def is_quantized(param: Tensor, config: GroupConfig) -> bool:
    """Whether `param`'s moments have 8 bits."""
    return config.quantized and not param.dtype.is_complex


def columns_of(
    configs: list[GroupConfig], counts: Sequence[int], params: Sequence[Tensor]
) -> list[Column]:
    """The state that `params` need, of which each group in turn has the next `counts`."""
    columns: list[Column] = []
    start = 0
    for config, count in zip(configs, counts, strict=True):
        span = range(start, start + count)
        start += count
        if config.counts:
            columns.append(("step", span))
        columns += [(name, span) for name in config.moments]
        if config.quantized:
            owners = [i for i in span if is_quantized(params[i], config)]
            columns += [(quantization.scale_key(name), owners) for name in config.moments]
        if config.rounding == "kahan":
            owners = [i for i in span if needs_compensation(params[i], config)]
            columns.append(("compensation", owners))
    return columns


def gather(
    groups: list[Group], rules: list[Rule], state: Mapping[Tensor, Any], scaling: Scaling
) -> Operands | None:
    """The operands of every parameter that has state, or None if some state is still to be made.

    Parameters without a gradient are included, so that a plan outlives their coming and going.
    """
    configs = list(map(options.config_of, groups, rules))
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    counts = [len(group["params"]) for group in groups]
    positions: Sequence[int] = range(len(params))

    # Hashing a tensor runs Python code, and the state is usually in the parameters' order.
    states: list[Any] = [None] * len(params)
    if len(state) == len(params) and all(map(is_, state, params)):
        states = list(state.values())
    elif state:
        states = list(map(state.get, params))
    taking_part, start = list(states), 0
    for index, config in enumerate(configs):
        span = slice(start, start + counts[index])
        start = span.stop
        if not (config.counts or config.moments):
            taking_part[span] = [p.requires_grad or p.grad is not None for p in params[span]]
        if not all(taking_part[span]):
            counts[index] = sum(map(bool, taking_part[span]))
    if sum(counts) < len(params):
        if any(param.grad is not None for param in compress(params, map(not_, taking_part))):
            return None
        params, states = list(compress(params, taking_part)), list(compress(states, taking_part))
        positions = list(compress(positions, taking_part))

    columns = columns_of(configs, counts, params)
    grads = [param.grad for param in params]
    written = params
    try:
        for key, owners in columns:
            if isinstance(owners, range):
                written += map(itemgetter(key), states[owners.start : owners.stop])
            else:
                written += [states[owner][key] for owner in owners]
    except KeyError:
        return None
    values = list(map(options.values_of, groups, rules))
    return Operands(Structure(configs, counts, positions, columns), written, grads, values, scaling)


def gather_traceably(
    groups: list[Group], rules: list[Rule], state: Mapping[Tensor, Any], scaling: Scaling
) -> Operands:
    """`gather` in plain loops, for torch.compile, of the parameters that have a gradient."""
    pairs = list(zip(groups, rules, strict=True))
    configs = [options.config_of(group, rule) for group, rule in pairs]
    everyone = [param for group in groups for param in group["params"]]
    positions = [i for i, param in enumerate(everyone) if param.grad is not None]
    counts = [len([p for p in group["params"] if p.grad is not None]) for group in groups]
    params = [everyone[i] for i in positions]
    columns = columns_of(configs, counts, params)
    written = params + [state[params[i]][key] for key, owners in columns for i in owners]
    values = [options.values_of(group, rule) for group, rule in pairs]
    structure = Structure(configs, counts, positions, columns)
    return Operands(structure, written, [param.grad for param in params], values, scaling)


def densified(operands: Operands) -> Operands:
    """`operands` with a dense copy of each sparse gradient, if its rule takes one."""
    structure, grads = operands.structure, list(operands.grads)
    for number, (grad, group) in enumerate(zip(grads, structure.groups(), strict=True)):
        if grad is not None and grad.is_sparse and structure.configs[group].rule.takes_sparse:
            grads[number] = grad.to_dense()
    return operands._replace(grads=grads)


def check_gradient(grad: Tensor, rule: Rule) -> None:
    """Raises torch's errors for a gradient that `rule` cannot take."""
    if grad.layout != torch.strided:
        raise RuntimeError(f"{rule.name} does not support sparse gradients{rule.sparse_hint}")
    if rule.matrix is not None and grad.is_complex():
        raise RuntimeError(f"{rule.name} does not support complex parameters")


def problem_with(entry: Entry, config: GroupConfig) -> str | None:
    """Why no step can be taken on `entry`, if none can."""
    param = entry["param"]
    if not (param.is_floating_point() or param.is_complex()):
        return f"its dtype is {param.dtype}, which is neither floating point nor complex"
    if config.rule.matrix is not None and param.dim() < 2:
        return f"{config.rule.name} needs a matrix, and its shape is {list(param.shape)}"
    codes = config.moments if is_quantized(param, config) else ()
    scales = [quantization.scale_key(name) for name in codes]
    for name, tensor in entry.items():
        if name == "step":
            continue
        what = "it" if name == "param" else f"its {name}"
        if tensor.layout != torch.strided:
            return f"{what} has the layout {tensor.layout}"
        shape = [quantization.blocks(param.numel())] if name in scales else list(param.shape)
        if list(tensor.shape) != shape:
            return f"{what} has the shape {list(tensor.shape)}, not {shape}"
        if tensor.device != param.device:
            return f"{what} is on {tensor.device}, not on {param.device}"
        if name in scales:
            suits = tensor.dtype == quantization.SCALE_DTYPE
        elif name in codes:
            suits = tensor.dtype == torch.int8
        else:
            suits = tensor.is_complex() if param.is_complex() else tensor.is_floating_point()
        if not suits:
            return f"{what} has the dtype {tensor.dtype}, which does not go with {param.dtype}"
        if name in scales and not tensor.is_contiguous():
            return f"{what} is not contiguous"
        if name != "grad" and _repeats_elements(tensor):
            return f"several elements of {what} share one memory location"
    return None


def is_step_for(step: object, param: Tensor) -> bool:
    """Whether `step` is a count in the form that a plan takes: one fp32 beside `param`."""
    return (
        isinstance(step, Tensor)
        and step.dtype == torch.float32
        and step.device == param.device
        and step.dim() == 0
    )


def _repeats_elements(tensor: Tensor) -> bool:
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return False
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))
