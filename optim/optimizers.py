"""The Adam and AdamW classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals import sharding
from truefold.optim import options, shared_values
from truefold.optim.aten_step import differentiable as autograd_route
from truefold.optim.engine import capture, stateless
from truefold.optim.engine.operands import Operands, Scaling, gather, gather_traceably
from truefold.optim.engine.plan import Part
from truefold.optim.engine.state_guard import States, Vault
from truefold.optim.engine.stepper import Stepper
from truefold.optim.options import Rounding, Scalar
from truefold.optim.state import Loading, State, completed_state

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
_Loss = TypeVar("_Loss")


class Adam(internals.OptimizerBase):
    """`torch.optim.Adam`, in one kernel launch for each device and dtype.

    `lr`, each of `betas`, `eps`, `weight_decay` and `max_grad_norm` may be a float or a tensor of
    one element, anywhere. A tensor that is changed in place takes effect at the next step.
    `foreach`, `fused` and `capturable` have no effect. Every option may be set for each group.

    Args:
        max_grad_norm: Scales the gradients so that their joint norm is at most this, as
            `clip_grad_norm_` would, but leaves `.grad` as it is. A group with None is neither
            measured nor scaled.
        rounding: How a 16-bit parameter takes its update. "nearest" loses one below half its
            last place, "stochastic" keeps it on average, and "kahan" carries it to later steps
            in one more 16-bit tensor.
        state_dtype: The dtype of a real parameter's moments, `torch.bfloat16` or `torch.float32`;
            by default the parameter's own.
        seed: Of the random bits for rounding. Replicas must have the same one.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = Adam([weight], lr=0.25, betas=(torch.tensor([[[0.9]]]), 0.999))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 0.7500])
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "max_grad_norm": max_grad_norm,
            "rounding": rounding,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        options.check_group(defaults, "the defaults of every parameter group")
        self._stepper = Stepper()
        self._shared: list[shared_values.SharedValue] = []
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shared": self._shared}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in pickled.items() if key != "state"})
        self.state = pickled["state"]
        vars(self).setdefault("_stepper", Stepper())

    @property
    def state(self) -> States:
        """Each parameter's step count and moments, as in torch."""
        return self._vault.open()

    @state.setter
    def state(self, states: States) -> None:
        self._vault = Vault(states)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm at the last step, before clipping. None without `max_grad_norm`."""
        return self._stepper.grad_norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, unless one of its options is invalid."""
        if isinstance(param_group, dict):
            group = {**self.defaults, **param_group}
            options.check_group(group, f"parameter group {len(self.param_groups)}")
            options.check_one_limit([*self.param_groups, group])
        super().add_param_group(param_group)
        shared_values.separate(self.param_groups, self._shared)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @internals.keep_unwrapped
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Updates each parameter that has a gradient. If it raises, nothing has changed.

        Args:
            closure: Computes the gradients, and returns the loss that `step` then returns.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not internals.is_compiling():
            self._eager_step()
        elif self._is_traceable():
            self._traced_step()
        else:
            _untraced_step(self)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, whose optimizers can load it. Its tensors are the live ones, not copies."""
        saved = super().state_dict()
        # Checkpoint libraries take strings and numbers, but not all of them take a dtype.
        names = {dtype: name for name, dtype in options.STATE_DTYPES.items()}
        for group in saved.get("param_groups", ()):
            if group.get("state_dtype") in names:
                group["state_dtype"] = names[group["state_dtype"]]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict of ours or torch's. If it is refused, nothing has changed.

        Values are copied into the tensors that the optimizer already has, hyperparameters too.
        A `state_dtype` that is set stays, as does any option that the state dict lacks.
        """
        saved = state_dict.copy()
        for hook in self._load_hooks("pre"):
            saved = hook(self, saved) or saved
        loading = Loading(self.param_groups, self.state, saved)
        if self._stepper.captured:
            loading.keep_as_zeros(self.state)
        self._follow_shared_values()
        loading.write()
        self.state = defaultdict(dict, loading.state)
        for group, loaded in zip(self.param_groups, loading.groups, strict=True):
            group.update(loaded)
            if isinstance(self, AdamW):
                group["decoupled_weight_decay"] = True
        for hook in self._load_hooks("post"):
            hook(self)

    def _eager_step(self) -> None:
        groups, stepper = self.param_groups, self._stepper
        self._tell_schedulers()
        self._follow_shared_values()
        completed: dict[Tensor, State] = {}

        def complete() -> Operands:
            completed.update(completed_state(groups, self.state))
            operands = gather(groups, completed, self._scaling())
            assert operands is not None
            return operands

        if any(recorded := self._differentiable()):
            stepper.grad_norm = autograd_route.step(complete(), recorded)
        else:
            stepper.step(self._vault.operands(groups, self._scaling()), complete)
        if completed:
            # New state joins the optimizer only once the step has succeeded.
            self._adopt(completed)
            if capture.in_progress():
                stepper.captured.append((completed, [dict(group) for group in groups]))

    def _traced_step(self) -> None:
        self._create_state_outside_graph()
        with torch.no_grad():
            for value in self._shared:
                value.follow_by_value()
            operands: Operands = gather_traceably(self.param_groups, self.state, self._scaling())
            self._stepper.grad_norm = stateless.traced_step(operands)

    def _is_traceable(self) -> bool:
        return (
            internals.STEP_IS_TRACEABLE
            and not any(self._differentiable())
            and not any(sharding.has_dtensor(group["params"]) for group in self.param_groups)
        )

    def _create_state(self) -> None:
        self._adopt(completed_state(self.param_groups, self.state))

    def _adopt(self, completed: dict[Tensor, State]) -> None:
        for param, entries in completed.items():
            self.state[param].update(entries)

    def _differentiable(self) -> list[bool]:
        # Loading another optimizer's state dict overwrites the groups' flags but not this one.
        always = self.defaults["differentiable"]
        return [always or group["differentiable"] for group in self.param_groups]

    def _scaling(self) -> Scaling:
        found_inf = getattr(self, "found_inf", None)
        # With no gradient to check, GradScaler hands over the int 0.
        found_inf = found_inf if isinstance(found_inf, Tensor) else None
        return Scaling(getattr(self, "grad_scale", None), found_inf)

    def _follow_shared_values(self) -> None:
        for value in self._shared:
            if value.original.is_cuda and capture.in_progress():
                value.follow_by_value()
            else:
                value.follow()


_untraced_step = internals.untraced(Adam._eager_step)


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` with decoupled weight decay, of 0.01 by default.

    >>> weight = torch.ones(1000, dtype=torch.bfloat16, requires_grad=True)
    >>> optimizer = AdamW([weight], lr=1e-3, weight_decay=0.1, rounding="kahan")
    >>> weight.grad = torch.zeros_like(weight)
    >>> for _ in range(100):
    ...     optimizer.step()  # Each step is too small for bf16 to see.
    >>> round(weight.float().mean().item(), 2)
    0.99
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
        )


def explain(optimizer: Adam) -> tuple[Part, ...]:
    """How `optimizer` divided its last eager step, and which route each part took.

    >>> weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    >>> optimizer = AdamW(weights)
    >>> sum(weights).sum().backward()
    >>> optimizer.step()
    >>> [(part.route, part.tensors) for part in explain(optimizer)]
    [('aten', 3)]
    """
    if not isinstance(optimizer, Adam):
        raise TypeError(f"expected truefold's Adam or AdamW, got {type(optimizer)}")
    return optimizer._stepper.parts
