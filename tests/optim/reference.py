"""References, above all torch's plain loop, in float64 on the CPU, with float options."""

import functools

import pytest
import torch

from truefold import optim

_TORCH_OPTIONS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize")

# For a few steps of size 0.01 on values near 1. Every step rounds the parameter once.
TOLERANCES = {
    torch.float64: 1e-13,
    torch.complex128: 1e-13,
    torch.float32: 1e-6,
    torch.complex64: 1e-6,
    torch.float16: 3e-3,
    torch.bfloat16: 2e-2,
}


def parameters(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def give_gradients(params):
    for param in params:
        param.grad = torch.randn(param.shape, dtype=param.dtype).to(param.device)


def twins(params):
    return [param.detach().clone().requires_grad_() for param in params]


def widened(tensor):
    """A contiguous, real float64 copy on the CPU."""
    tensor = tensor.detach().cpu().resolve_conj()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.to(torch.float64, copy=True).contiguous()


def as_floats(value):
    if isinstance(value, tuple | list):
        return tuple(map(as_floats, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def everything(optimizer):
    """Copies of the parameters and of all their state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state.get(param, {}) for param in params]
    tensors = params + [state[key] for state in states for key in sorted(state)]
    return [tensor.detach().clone() for tensor in tensors]


def assert_same_bits(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True, check_device=False)


class Shadow:
    """Steps one of our optimizers, and the reference beside it with whatever options it has."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.pairs = {}
        self.grad_norm = None

    def step(self, step=None):
        self.step_reference()
        (step or self.optimizer.step)()

    def step_reference(self, **overrides):
        stepping = []
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                if param not in self.pairs:
                    kind = (
                        torch.optim.AdamW if group["decoupled_weight_decay"] else torch.optim.Adam
                    )
                    twin = widened(param).requires_grad_()
                    self.pairs[param] = twin, kind([twin], foreach=False)
                twin, reference = self.pairs[param]
                reference.param_groups[0].update({k: as_floats(group[k]) for k in _TORCH_OPTIONS})
                reference.param_groups[0].update(overrides)
                twin.grad = None if param.grad is None else widened(param.grad)
                stepping.append((twin, reference, as_floats(group["max_grad_norm"])))
        if clipped := {twin: limit for twin, _, limit in stepping if limit is not None}:
            self.grad_norm = torch.nn.utils.clip_grad_norm_(list(clipped), max(clipped.values()))
        for _, reference, _ in stepping:
            reference.step()

    def check(self):
        for param, (twin, reference) in self.pairs.items():
            tolerance = TOLERANCES[param.dtype]
            close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
            torch.testing.assert_close(widened(param), twin.detach(), **close)
            ours = self.optimizer.state.get(param, {})
            assert set(ours) - {"compensation"} == set(reference.state[twin])
            for key, expected in reference.state[twin].items():
                loosest = max(tolerance, TOLERANCES[ours[key].dtype])
                # A moment may have cancelled to far less than the terms that were rounded.
                close.update(rtol=loosest, atol=loosest * (0.5 if key == "exp_avg" else 1e-3))
                if key == "step":
                    assert ours[key].item() == expected.item()
                else:
                    torch.testing.assert_close(widened(ours[key]), expected.double(), **close)


def follow(route, params, steps=3, kind=optim.AdamW, **options):
    """Takes steps on random gradients, and checks the result and the route."""
    optimizer = kind(params, **{"lr": 0.01, **options})
    shadow = Shadow(optimizer)
    for _ in range(steps):
        for group in optimizer.param_groups:
            give_gradients(group["params"])
        shadow.step()
    shadow.check()
    route.check(optimizer)
    return optimizer


class PlainLion(torch.optim.Optimizer):
    """Lion, line by line from its paper."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, maximize=False):
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (beta1, beta2), lr = group["betas"], group["lr"]
            for param in group["params"]:
                grad = -param.grad if group["maximize"] else param.grad
                m = self.state[param].get("exp_avg", torch.zeros_like(param))
                direction = (beta1 * m + (1 - beta1) * grad).sign()
                param -= lr * (direction + group["weight_decay"] * param)
                self.state[param]["exp_avg"] = beta2 * m + (1 - beta2) * grad


def step_beside(ours, theirs, steps=1, limit=None):
    """Steps two optimizers on the same random gradients. The second has `widened` parameters."""
    params, copies = (
        [param for group in each.param_groups for param in group["params"]]
        for each in (ours, theirs)
    )
    for _ in range(steps):
        give_gradients(params)
        for param, twin in zip(params, copies, strict=True):
            twin.grad = widened(param.grad).to(twin.dtype)
        if limit is not None:
            torch.nn.utils.clip_grad_norm_(copies, limit)
        ours.step()
        theirs.step()


def optim_info(name):
    pytest.importorskip("expecttest", reason="torch's test database imports it")
    from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.optim_cls.__name__ == name)


def kinds(**options):
    """Parametrizes `make` with each optimizer, set up so that it has state."""
    makers = {
        "AdamW": functools.partial(optim.AdamW, lr=0.1),
        "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
        "Lion": functools.partial(optim.Lion, lr=0.1),
        "Muon": functools.partial(optim.Muon, lr=0.1),
    }
    bound = [functools.partial(maker, **options) for maker in makers.values()]
    return pytest.mark.parametrize("make", bound, ids=list(makers))
