"""Loads a state dict in two steps, so that one that is refused changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim import options
from truefold.optim.engine.quantization import scale_key
from truefold.optim.options import Group
from truefold.optim.rules.rule import Rule
from truefold.optim.state import State, encoded, local, moment_dtype


class Loading:
    """A state dict on its way into an optimizer: checked and converted, with nothing written yet.

    Like a module's, the optimizer's existing tensors receive the values, so that a CUDA graph
    that holds them goes on working.

    Attributes:
        groups: The optimizer's groups after `write`.
        state: Its state after `write`.
    """

    def __init__(
        self,
        groups: list[Group],
        rule_of: Callable[[Group], Rule],
        state: Mapping[Any, State],
        saved: Mapping[str, Any],
    ) -> None:
        self._rule_of = rule_of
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
        moments = {moment.name for g in self.groups for moment in self._rule_of(g).moments}
        for param, old in state.items():
            for key in ("step", "compensation", *moments, *map(scale_key, moments)):
                if key in old and key not in self.state.setdefault(param, {}):
                    self.state[param][key] = old[key]
                    self._copies.append((old[key], 0.0))

    def write(self) -> None:
        """Copies the values into the tensors that are kept."""
        copies = [(target, source) for target, source in self._copies if not _same(target, source)]
        targets = {_memory(target) for target, _ in copies} - {None}
        with torch.no_grad():
            # A source may be another of the targets, as when a state dict's keys were permuted.
            sources = [
                source.clone()
                if isinstance(source, Tensor) and _memory(source) in targets
                else source
                for _, source in copies
            ]
            for (target, _), source in zip(copies, sources, strict=True):
                if isinstance(source, Tensor):
                    target.copy_(source)
                else:
                    target.fill_(source)

    def _group(self, group: Group, saved: Mapping[str, Any], where: str) -> Group:
        # An option that the writer did not know, as torch does not know ours, keeps its value.
        theirs = copy.deepcopy({key: value for key, value in saved.items() if key != "params"})
        loaded = {**group, **theirs}
        loaded["state_dtype"] = group["state_dtype"] or options.STATE_DTYPES.get(
            loaded["state_dtype"], loaded["state_dtype"]
        )
        if (rule := self._rule_of(group)) is not (other := self._rule_of(loaded)):
            raise ValueError(f"{where} is for {other.name}, but the optimizer's is for {rule.name}")
        options.check_group(loaded, rule, where)
        for scalar in rule.scalars:
            old, new = scalar.read(group), scalar.read(loaded)
            if isinstance(old, Tensor) and new is not None:
                self._copies.append((old, new.item() if isinstance(new, Tensor) else new))
                scalar.write(loaded, old)
        return loaded

    def _state(self, param: Tensor, key: object, group: Group, old: State, saved: State) -> State:
        rule = self._rule_of(group)
        moments = {moment.name: moment for moment in rule.moments}
        required = ["step"] * (rule.counts is True) + [m.name for m in rule.moments if not m.when]
        for name in required:
            if saved and name not in saved:
                raise ValueError(f"the loaded state of parameter {key} has no {name}")
        state = {}
        for name, value in saved.items():
            what = f"{name} of parameter {key}"
            if name == "step":
                if (value := torch.as_tensor(value)).numel() != 1:
                    raise ValueError(f"loaded {what} is {value}, not one number")
                value = value.reshape(())
                like, dtype = value, torch.float32
            elif name in moments and value is None and name not in required:
                continue  # So torch's SGD once wrote a momentum that it did not keep.
            elif name in (*moments, "compensation"):
                like, dtype = param, moment_dtype(param, group) if name in moments else param.dtype
                value = _checked(value, param, what)
            else:
                state[name] = copy.deepcopy(value)
                continue
            if group.get("differentiable"):
                state[name] = value.to(param.device, dtype, copy=True)
            elif dtype == torch.int8:
                _check_class(value, param.detach(), what)
                for part, new in encoded(param, moments[name], value).items():
                    state[part] = new
                    if _form(old.get(part)) == _form(new):
                        state[part] = old[part]
                        self._copies.append((local(old[part]), local(new)))
            else:
                target = old.get(name)
                if target is None or _form(target) != (like.shape, dtype, param.device):
                    target = torch.empty_like(like, dtype=dtype, device=param.device)
                _check_class(value, target, what)
                state[name] = target
                self._copies.append((target, value))
        return state


def _form(value: object) -> tuple[torch.Size, torch.dtype, torch.device] | None:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


def _checked(value: object, param: Tensor, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"loaded {what} is a {type(value).__name__}, not a tensor")
    # Another library's 8-bit codes would be taken for values.
    suits = value.is_complex() if param.is_complex() else value.is_floating_point()
    if value.shape != param.shape or not suits:
        raise ValueError(
            f"loaded {what} is {value.dtype} of shape {list(value.shape)}, "
            f"but the parameter is {param.dtype} of shape {list(param.shape)}"
        )
    return value.to_dense() if value.is_sparse else value


def _check_class(value: Tensor, target: Tensor, what: str) -> None:
    if type(value) is not type(target) and not all(
        internals.is_ordinary(tensor) or tensor.is_meta for tensor in (value, target)
    ):
        raise ValueError(
            f"loaded {what} is a {type(value).__name__}, "
            f"but the parameter needs a {type(target).__name__}"
        )


def _same(target: Tensor, source: Tensor | float) -> bool:
    """Whether `source` is `target`, or a view of it as a state dict has."""
    if not (isinstance(source, Tensor) and all(map(internals.is_ordinary, (target, source)))):
        return source is target
    first, second = ((x.data_ptr(), x.stride(), _form(x)) for x in (target, source))
    return first == second


def _memory(tensor: Tensor) -> int | None:
    if not internals.is_ordinary(tensor):
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or None
