"""What every optimizer shares: torch's interface, over the engine."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals import sharding
from truefold.optim import options, shared_values
from truefold.optim.aten_step import differentiable as autograd_route
from truefold.optim.engine import capture, stateless
from truefold.optim.engine.operands import Operands, Scaling, densified, gather, gather_traceably
from truefold.optim.engine.passes import Part
from truefold.optim.engine.state_guard import StateGuard, States
from truefold.optim.engine.stepper import Stepper
from truefold.optim.loading import Loading
from truefold.optim.options import Group, Rounding
from truefold.optim.rules.rule import Rule, Scalar
from truefold.optim.state import State, completed_state, portable

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
_Loss = TypeVar("_Loss")


class Optimizer(internals.OptimizerBase):
    """Steps parameters by the `rule` that a subclass sets, in one launch for each device and dtype.

    Each hyperparameter, and `max_grad_norm`, may be a float or a tensor of one element, anywhere.
    A tensor that is changed in place takes effect at the next step. Every option but
    `skip_nonfinite` may be set for each group.

    Args:
        defaults: The rule's hyperparameters and flags, and perhaps `maximize` or `differentiable`.
        max_grad_norm: Scales the gradients so that their joint norm is at most this, as
            `clip_grad_norm_` would, but leaves `.grad` as it is. A group with None is neither
            measured nor scaled.
        rounding: How a 16-bit parameter takes its update. "nearest" loses one below half its
            last place, "stochastic" keeps it on average, and "kahan" carries it to later steps
            in one more 16-bit tensor.
        state_dtype: The dtype of a real parameter's moments: `torch.int8`, `torch.bfloat16` or
            `torch.float32`. By default it is the parameter's own.
        seed: Of the random bits for rounding. Replicas must have the same one.
        skip_nonfinite: A step whose gradients hold a NaN or an infinity changes nothing, and is
            counted in `skipped_steps`.
    """

    rule: ClassVar[Rule]

    def __init__(
        self,
        params: Params,
        defaults: Mapping[str, Any],
        *,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        skip_nonfinite: bool = False,
    ) -> None:
        defaults = {
            **defaults,
            "max_grad_norm": max_grad_norm,
            "rounding": rounding,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        options.check_group(defaults, self.rule, "the defaults of every parameter group")
        self._stepper = Stepper()
        self._shared: list[shared_values.SharedValue] = []
        self._skipped: Tensor | None = None
        if skip_nonfinite:
            with torch.inference_mode(False):
                self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        super().__init__(params, defaults)
        self._guard = StateGuard()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shared": self._shared, "_skipped": self._skipped}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in pickled.items() if key != "state"})
        self.state = pickled["state"]
        vars(self).setdefault("_stepper", Stepper())
        vars(self).setdefault("_skipped", None)

    @property
    def state(self) -> States:
        """Each parameter's step count and moments, as in torch."""
        return self._guard.show()

    @state.setter
    def state(self, states: States) -> None:
        self._guard = StateGuard(states)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm at the last step, before clipping. None without `max_grad_norm`."""
        return self._stepper.grad_norm

    @property
    def skipped_steps(self) -> Tensor | None:
        """How many steps `skip_nonfinite` has skipped so far. None without that option."""
        return None if self._skipped is None else self._skipped.clone()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, unless one of its options is invalid."""
        if isinstance(param_group, dict):
            group = {**self.defaults, **param_group}
            where = f"parameter group {len(self.param_groups)}"
            options.check_group(group, self._rule_of(group), where)
            options.check_one_limit([*self.param_groups, group])
        super().add_param_group(param_group)
        try:
            self._check_params(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise
        shared_values.separate(self.param_groups, self._rules(), self._shared)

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
        """As torch's, whose optimizers can load it.

        As in a module's, its tensors share memory with the live ones. But 8-bit moments are copied
        exactly, into bf16.
        """
        guard = self._guard
        # A hook may change the state.
        live = guard.expose() if self._has_saving_hooks() else guard.lend()
        copied = {
            param: shown
            for group in self.param_groups
            for param in group["params"]
            if param in live
            and (shown := portable(live[param], self._rule_of(group))) is not live[param]
        }
        # torch's method reads `self.state`.
        if stands_in := bool(copied) or guard.private:
            self.state = defaultdict(dict, {**live, **copied})
        try:
            saved = super().state_dict()
        finally:
            if stands_in:
                self._guard = guard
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
        live = self._guard.borrow()
        loading = Loading(self.param_groups, self._rule_of, live, saved)
        if self._stepper.captured:
            loading.keep_as_zeros(live)
        self._follow_shared_values()
        loading.write()
        self._guard.replace(defaultdict(dict, loading.state))
        for group, loaded in zip(self.param_groups, loading.groups, strict=True):
            group.update(loaded)
            self._after_loading(group)
        for hook in self._load_hooks("post"):
            hook(self)

    def _rule_of(self, group: Group) -> Rule:
        return self.rule

    def _check_params(self, group: Group) -> None:
        """Raises ValueError if a new group has parameters that its rule cannot take."""

    def _after_loading(self, group: Group) -> None:
        """Restores any option that no state dict may change."""

    def _rules(self) -> list[Rule]:
        return [self._rule_of(group) for group in self.param_groups]

    def _eager_step(self) -> None:
        groups, rules, stepper = self.param_groups, self._rules(), self._stepper
        self._guard.reclaim()
        self._tell_schedulers()
        self._follow_shared_values()
        completed: dict[Tensor, State] = {}

        def complete() -> Operands:
            self._place_skipped()
            completed.update(completed_state(groups, rules, self._guard.borrow()))
            operands = gather(groups, rules, completed, self._scaling())
            assert operands is not None
            return operands

        if any(recorded := self._differentiable()):
            # The state joins a graph, which leads back to it.
            self._guard.expose()
            stepper.grad_norm = autograd_route.step(densified(complete()), recorded)
        else:
            stepper.step(self._guard.operands(groups, rules, self._scaling()), complete)
            self._guard.note_step()
        # New state joins the optimizer only once the step has succeeded.
        self._adopt(completed)
        if stepper.captured and capture.in_progress():
            stepper.captured.append((completed, [dict(group) for group in groups], self._skipped))

    def _traced_step(self) -> None:
        self._create_state_outside_graph()
        with torch.no_grad():
            for value in self._shared:
                value.follow_by_value()
            operands = gather_traceably(
                self.param_groups, self._rules(), self.state, self._scaling()
            )
            self._stepper.grad_norm = stateless.traced_step(operands)

    def _is_traceable(self) -> bool:
        return (
            internals.STEP_IS_TRACEABLE
            and not any(self._differentiable())
            and not any(sharding.has_dtensor(group["params"]) for group in self.param_groups)
        )

    def _create_state(self) -> None:
        self._place_skipped()
        self._guard.reclaim()
        self._adopt(completed_state(self.param_groups, self._rules(), self._guard.expose()))

    def _adopt(self, completed: dict[Tensor, State]) -> None:
        for param, entries in completed.items():
            state = self._guard.borrow()[param]
            state.clear()
            state.update(entries)

    def _place_skipped(self) -> None:
        """Moves the count of skipped steps to where the verdict on a step is reached."""
        if self._skipped is None:
            return
        devices = [param.device for group in self.param_groups for param in group["params"]]
        home = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        if self._skipped.device != home:
            with capture.suspended(home), torch.inference_mode(False):
                self._skipped = capture.moved(self._skipped, home, torch.int64)

    def _differentiable(self) -> list[bool]:
        # Loading another optimizer's state dict overwrites the groups' flags but not this one.
        always = self.defaults.get("differentiable", False)
        return [always or group.get("differentiable", False) for group in self.param_groups]

    def _scaling(self) -> Scaling:
        found_inf = getattr(self, "found_inf", None)
        # With no gradient to check, GradScaler hands over the int 0.
        found_inf = found_inf if isinstance(found_inf, Tensor) else None
        return Scaling(getattr(self, "grad_scale", None), found_inf, self._skipped)

    def _follow_shared_values(self) -> None:
        for value in self._shared:
            if value.original.is_cuda and capture.in_progress():
                value.follow_by_value()
            else:
                value.follow()


_untraced_step = internals.untraced(Optimizer._eager_step)


def explain(optimizer: Optimizer) -> tuple[Part, ...]:
    """How `optimizer` divided its last eager step, and which route each part took.

    >>> from truefold.optim import AdamW
    >>> weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    >>> optimizer = AdamW(weights)
    >>> sum(weights).sum().backward()
    >>> optimizer.step()
    >>> [(part.route, part.tensors) for part in explain(optimizer)]
    [('aten', 3)]
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected one of truefold's optimizers, got {type(optimizer)}")
    return optimizer._stepper.parts
