"""A parameter's state: made when it is first needed, and shown to a state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import sharding
from truefold.optim import options
from truefold.optim.engine import capture, operands, quantization
from truefold.optim.engine.quantization import scale_key
from truefold.optim.options import Group, GroupConfig
from truefold.optim.rules.rule import Moment, Rule

State = dict[str, Any]


def completed_state(
    groups: list[Group], rules: list[Rule], state: Mapping[Tensor, State]
) -> dict[Tensor, State]:
    """The state that a step needs, sharing the tensors that exist. `state` is not changed."""
    result = {}
    for index, (group, rule) in enumerate(zip(groups, rules, strict=True)):
        config = options.config_of(group, rule)
        options.check_config(config, f"parameter group {index}")
        for param in group["params"]:
            if param.grad is not None and not (rule.takes_sparse and param.grad.is_sparse):
                operands.check_gradient(param.grad, rule)
            if param.grad is not None or state.get(param):
                result[param] = _complete(param, dict(state.get(param, ())), group, config)
    return {param: entries for param, entries in result.items() if entries}


def _complete(param: Tensor, state: State, group: Group, config: GroupConfig) -> State:
    quantized = operands.is_quantized(param, config)
    moments = [moment for moment in config.rule.moments if moment.name in config.moments]
    stale = [m for m in moments if m.name not in state or _is_coded(state, m) != quantized]
    # torch's SGD keeps no count, but has a momentum only once it has taken a step.
    step = state.get("step", float(config.rule.counts is not True and len(stale) < len(moments)))
    has_step = operands.is_step_for(step, param) or (
        group.get("differentiable") and isinstance(step, Tensor)
    )
    lacks_step = config.counts and not has_step
    lacks_compensation = operands.needs_compensation(param, config) and "compensation" not in state
    if not (stale or lacks_step or lacks_compensation):
        return state
    # Zeroing that a CUDA graph recorded would happen again at every replay.
    with capture.suspended(param.device), torch.inference_mode(False), torch.no_grad():
        if lacks_step:
            state["step"] = torch.full((), float(step), dtype=torch.float32, device=param.device)
        for moment in stale:
            if quantized:
                state |= encoded(param, moment, state.get(moment.name))
            elif moment.name in state:
                state[moment.name] = _decoded(state, moment, moment_dtype(param, group))
                del state[scale_key(moment.name)]
            else:
                state[moment.name] = torch.zeros_like(param, dtype=moment_dtype(param, group))
        if lacks_compensation:
            state["compensation"] = torch.zeros_like(param)
    return state


def moment_dtype(param: Tensor, group: Group) -> torch.dtype:
    """The dtype in which `group` keeps the moments of `param`."""
    # There is no complex bf16.
    dtype: torch.dtype | None = None if param.is_complex() else group["state_dtype"]
    return dtype or param.dtype


def encoded(param: Tensor, moment: Moment, values: Tensor | None) -> State:
    """A moment in 8 bits, which is zero unless `values` are given. Its scales are this rank's."""
    codes = torch.zeros_like(param, dtype=torch.int8, memory_format=torch.contiguous_format)
    own = local(codes)
    scales = own.new_zeros(quantization.blocks(own.numel()), dtype=quantization.SCALE_DTYPE)
    if values is not None:
        if isinstance(values, sharding.dtensor_classes()):
            values = sharding.placed_like(values, param)
        assert values is not None
        if local(values).shape != own.shape:
            raise ValueError(
                f"{moment.name} has the shape {list(local(values).shape)}, not {list(own.shape)}"
            )
        quantization.encode_into(own, scales, local(values).detach(), moment.squared)
    return {moment.name: codes, scale_key(moment.name): scales}


def portable(state: State, rule: Rule) -> State:
    """`state` with its 8-bit moments as bf16, which holds them exactly and needs no blocks."""
    coded = [moment for moment in rule.moments if _is_coded(state, moment)]
    if not coded:
        return state
    scales = [scale_key(moment.name) for moment in coded]
    result = {key: value for key, value in state.items() if key not in scales}
    return result | {moment.name: _decoded(state, moment, torch.bfloat16) for moment in coded}


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, which is all of it unless it is a DTensor."""
    return sharding.local_part(tensor) if isinstance(tensor, sharding.dtensor_classes()) else tensor


def _is_coded(state: State, moment: Moment) -> bool:
    is_int8 = getattr(state.get(moment.name), "dtype", None) == torch.int8
    return is_int8 and scale_key(moment.name) in state


def _decoded(state: State, moment: Moment, dtype: torch.dtype) -> Tensor:
    codes, scales = state[moment.name], state[scale_key(moment.name)]
    values = torch.empty_like(codes, dtype=dtype)
    quantization.decode_into(local(values), local(codes), scales, moment.squared)
    return values
