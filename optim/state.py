"""A parameter's state: made when it is first needed, and loaded from a state dict."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim import options
from truefold.optim.engine import capture, operands
from truefold.optim.options import Group

State = dict[str, Any]

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def completed_state(groups: list[Group], state: Mapping[Tensor, State]) -> dict[Tensor, State]:
    """The state that a step needs, sharing the tensors that exist. `state` is not changed."""
    result = {}
    for index, group in enumerate(groups):
        rule = options.rule_of(group)
        options.check_rule(rule, f"parameter group {index}")
        for param in group["params"]:
            if param.grad is not None:
                operands.check_gradient(param.grad)
            if param.grad is not None or state.get(param):
                result[param] = _complete(param, dict(state.get(param, ())), group, rule)
    return result


def _complete(param: Tensor, state: State, group: Group, rule: options.Rule) -> State:
    keys = [*_MOMENTS[: 3 if rule.amsgrad else 2]]
    keys += ["compensation"] * operands.needs_compensation(param, rule)
    step = state.get("step", 0.0)
    has_step = is_step_for(step, param) or (group["differentiable"] and isinstance(step, Tensor))
    if has_step and all(key in state for key in keys):
        return state
    # Zeroing that a CUDA graph recorded would happen again at every replay.
    with capture.suspended(param.device), torch.inference_mode(False):
        if not has_step:
            state["step"] = torch.full((), float(step), dtype=torch.float32, device=param.device)
        for key in keys:
            if key not in state:
                state[key] = torch.zeros_like(param, dtype=_dtype(param, key, group))
    return state


def is_step_for(step: object, param: Tensor) -> bool:
    """Whether `step` is a count in the form that a plan takes: one fp32 beside `param`."""
    return (
        isinstance(step, Tensor)
        and step.dtype == torch.float32
        and step.device == param.device
        and step.dim() == 0
    )


def _dtype(param: Tensor, key: str, group: Group) -> torch.dtype:
    # There is no complex bf16.
    if key in _MOMENTS and group["state_dtype"] is not None and not param.is_complex():
        dtype: torch.dtype = group["state_dtype"]
        return dtype
    return param.dtype


class Loading:
    """A state dict on its way into an optimizer: checked and converted, with nothing written yet.

    Like a module's, the optimizer's existing tensors receive the values, so that a CUDA graph
    that holds them goes on working.

    Attributes:
        groups: The optimizer's groups after `write`.
        state: Its state after `write`.
    """

    def __init__(
        self, groups: list[Group], state: Mapping[Any, State], saved: Mapping[str, Any]
    ) -> None:
        saved_groups = saved["param_groups"]
        if len(groups) != len(saved_groups):
            raise ValueError("loaded state dict has a different number of parameter groups")
        self._copies: list[tuple[Tensor, Tensor | float]] = []
        self.groups: list[Group] = []
        self.state: dict[Any, State] = {}
        unclaimed = dict(saved["state"])
        for index, (group, saved_group) in enumerate(zip(groups, saved_groups, strict=True)):
            if len(group["params"]) != len(saved_group["params"]):
                raise ValueError(
                    "loaded state dict contains a parameter group "
                    "that doesn't match the size of optimizer's group"
                )
            loaded = self._group(group, saved_group, f"loaded parameter group {index}")
            self.groups.append(loaded)
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if key in unclaimed:
                    values, old = unclaimed.pop(key), state.get(param, {})
                    self.state[param] = self._state(param, key, loaded, old, values)
        self.state.update(unclaimed)

    def keep_as_zeros(self, state: Mapping[Any, State]) -> None:
        """Keeps the tensors of `state` that the state dict lacks, as they are before any step."""
        for param, old in state.items():
            for key in ("step", *_MOMENTS, "compensation"):
                if key in old and key not in self.state.setdefault(param, {}):
                    self.state[param][key] = old[key]
                    self._copies.append((old[key], 0.0))

    def write(self) -> None:
        """Copies the values into the tensors that are kept."""
        targets = {_memory(target) for target, _ in self._copies} - {None}
        with torch.no_grad():
            # A source may be another of the targets, as when a state dict's keys were permuted.
            sources = [
                source.clone()
                if isinstance(source, Tensor)
                and source is not target
                and _memory(source) in targets
                else source
                for target, source in self._copies
            ]
            for (target, _), source in zip(self._copies, sources, strict=True):
                if not isinstance(source, Tensor):
                    target.fill_(source)
                elif source is not target:
                    target.copy_(source)

    def _group(self, group: Group, saved: Mapping[str, Any], where: str) -> Group:
        # An option that the writer did not know, as torch does not know ours, keeps its value.
        theirs = copy.deepcopy({key: value for key, value in saved.items() if key != "params"})
        loaded = {**group, **theirs}
        loaded["state_dtype"] = group["state_dtype"] or options.STATE_DTYPES.get(
            loaded["state_dtype"], loaded["state_dtype"]
        )
        options.check_group(loaded, where)
        for name in options.SCALARS:
            old, new = options.get_scalar(group, name), options.get_scalar(loaded, name)
            if isinstance(old, Tensor) and new is not None:
                self._copies.append((old, new.item() if isinstance(new, Tensor) else new))
                options.set_scalar(loaded, name, old)
        return loaded

    def _state(self, param: Tensor, key: object, group: Group, old: State, saved: State) -> State:
        for name in ("step", "exp_avg", "exp_avg_sq"):
            if saved and name not in saved:
                raise ValueError(f"the loaded state of parameter {key} has no {name}")
        state = {}
        for name, value in saved.items():
            if name == "step":
                if (value := torch.as_tensor(value)).numel() != 1:
                    raise ValueError(f"loaded step of parameter {key} is {value}, not one number")
                value = value.reshape(())
                like, dtype = value, torch.float32
            elif name in (*_MOMENTS, "compensation"):
                like, dtype = param, _dtype(param, name, group)
                _check_saved(value, param, f"{name} of parameter {key}")
            else:
                state[name] = copy.deepcopy(value)
                continue
            target = old.get(name)
            wanted = (like.shape, dtype, param.device)
            if group["differentiable"]:
                state[name] = value.to(param.device, dtype, copy=True)
                continue
            if not isinstance(target, Tensor) or wanted != _form(target):
                target = torch.empty_like(like, dtype=dtype, device=param.device)
            if type(value) is not type(target) and not all(
                internals.is_ordinary(tensor) or tensor.is_meta for tensor in (value, target)
            ):
                raise ValueError(
                    f"loaded {name} of parameter {key} is a {type(value).__name__}, "
                    f"but the parameter needs a {type(target).__name__}"
                )
            state[name] = target
            self._copies.append((target, value))
        return state


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _check_saved(value: object, param: Tensor, what: str) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"loaded {what} is a {type(value).__name__}, not a tensor")
    if value.shape != param.shape or value.is_complex() != param.is_complex():
        raise ValueError(
            f"loaded {what} is {value.dtype} of shape {list(value.shape)}, "
            f"but the parameter is {param.dtype} of shape {list(param.shape)}"
        )


def _memory(tensor: Tensor) -> int | None:
    if not internals.is_ordinary(tensor):
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or None
