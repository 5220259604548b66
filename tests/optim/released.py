"""Short runs of Adam whose bits a release recorded in `data/`, with what its users would store.

To record them, run this file with that release on the path, and `data/` as its argument.
"""

import copy
import hashlib
import json
import os
import pickle
import sys
from pathlib import Path

import torch

from truefold import optim

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
RUNS = {
    "fp32": (FP32, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "fp32, l2": (FP32, {"weight_decay": 0.1, "maximize": True, "betas": (0.3, 0.9)}),
    "fp32, bf16 moments": (FP32, {"state_dtype": BF16, "max_grad_norm": 1.0}),
    "fp64": (FP64, {"amsgrad": True, "max_grad_norm": 1.0}),
    "bf16, stochastic": (BF16, {"rounding": "stochastic", "seed": 5}),
    "fp16, kahan": (FP16, {"rounding": "kahan", "amsgrad": True, "eps": 1e-3}),
    "differentiable": (FP64, {"differentiable": True, "weight_decay": 0.1, "amsgrad": True}),
}
KERNEL_RUNS = [name for name in RUNS if name != "differentiable"]


def values(shape, dtype, salt):
    """Numbers in [-1, 1] that depend on no generator."""
    index = torch.arange(torch.Size(shape).numel()).reshape(shape) + 31 * salt
    return ((index * index * 7919 % 2039).double() / 1019 - 1).float().to(dtype)


def advance(optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = values(param.shape, param.dtype, step + 1)
        optimizer.step()
    return optimizer


def run(name):
    dtype, options = RUNS[name]
    params = [values((43,), dtype, 0), values((5, 6), dtype, 0).t()]
    return advance(optim.Adam(params, lr=0.01, **options), range(3))


def digest(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state[param] for param in params]
    tensors = params + [state[key] for state in states for key in sorted(state)]
    return hashlib.sha256(repr([tensor.tolist() for tensor in tensors]).encode()).hexdigest()[:16]


def platform():
    """Names the last bits of torch's own operations, which vary with its build and with the CPU."""
    results = []
    for dtype in (FP32, FP64):
        for options in ({"foreach": False}, {"fused": True}):
            theirs = torch.optim.Adam([values((4099,), dtype, 0)], lr=0.01, **options)
            results.append(digest(advance(theirs, range(3)))[:4])
    return f"torch {torch.__version__}, {''.join(results)}"


def stored():
    groups = [{"params": [values((9,), BF16, 0)]}, {"params": [values((2, 3), FP32, 0)]}]
    options = {"rounding": "kahan", "state_dtype": BF16, "amsgrad": True, "max_grad_norm": 1.0}
    return advance(optim.AdamW(groups, lr=torch.tensor(0.01), **options), range(2))


if __name__ == "__main__":
    import triton  # noqa: F401  Imported before TRITON_INTERPRET is set, it stays a compiler.

    folder, bits = Path(sys.argv[1]), {}
    (folder / "adamw.pickle").write_bytes(pickle.dumps(stored()))
    torch.save(copy.deepcopy(stored().state_dict()), folder / "adamw_state.pt")
    for route in (platform(), "interpreter"):
        os.environ["TRITON_INTERPRET"] = str(int(route == "interpreter"))
        names = KERNEL_RUNS if route == "interpreter" else RUNS
        bits[route] = {name: digest(run(name)) for name in names}
    (folder / "adam_bits.json").write_text(json.dumps(bits, indent=2) + "\n")
