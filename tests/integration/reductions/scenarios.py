"""What each rank does in test_sharded.py. Every result is compared with one process's."""

import functools
import math
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.reductions import heads
from tests.reductions.checks import in_torch, tensors_of
from tests.reductions.examples import last_positive, top2, welford
from truefold import reductions
from truefold.compat import routes

NAMES = [
    "argmax",
    "min",
    "amax",
    "aminmax",
    "sum",
    "mean",
    "prod",
    "all",
    "var_mean",
    "std",
    "logsumexp",
    "vector_norm",
    "softmax",
]


def compare(ours, theirs, whole, mesh, placements, differentiable=True):
    """`ours` of the distributed tensor against `theirs` of the whole one, gradients too."""
    whole = whole.to(mesh.device_type).requires_grad_()
    x = distribute_tensor(whole.detach(), mesh, placements).requires_grad_()
    found, expected = tensors_of(ours(x)), tensors_of(theirs(whole))
    assert all(isinstance(each, DTensor) for each in found)
    found = [each.full_tensor() for each in found]
    torch.testing.assert_close(found, expected, equal_nan=True)
    pairs = [pair for pair in zip(found, expected, strict=True) if pair[1].requires_grad]
    if pairs and differentiable and not whole.isnan().any():
        seeds = [torch.randn_like(other) for _, other in pairs]
        mine, others = zip(*pairs, strict=True)
        (grad,) = torch.autograd.grad(mine, x, seeds)
        torch.testing.assert_close(grad.full_tensor(), *torch.autograd.grad(others, whole, seeds))


def everything(device, interpret):
    """Runs every comparison; returns the largest message's size and the kernels' names."""
    torch.manual_seed(0)
    if interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    ranks, sent, kernels = dist.get_world_size(), [0], set()
    gather, load = dist.all_gather, routes.load
    dist.all_gather = lambda parts, t, group: sent.append(t.numel()) or gather(parts, t, group)
    routes.load = lambda source, device: kernels.add(source.name) or load(source, device)
    line = init_device_mesh(device, (ranks,))
    # 5 columns leave the last of 4 ranks with none.
    layouts = [(line, [Shard(1)], 5 if ranks == 4 else 37)]
    if ranks == 4:
        grid = init_device_mesh(device, (2, 2))
        layouts += [(grid, [Shard(0), Shard(1)], 37), (grid, [Shard(1), Shard(1)], 37)]
    for mesh, placements, width in layouts:
        _operations(mesh, placements, width)
        _losses(mesh, placements, width)
    summed = DTensor.from_local(torch.ones(2, 3, device=device), line, [Partial()])
    assert reductions.amax(summed, 1).full_tensor().tolist() == [ranks] * 2
    return max(sent), kernels


def _operations(mesh, placements, width):
    tied = torch.randint(-1, 3, (3, width)).double()
    for name in NAMES:
        ours, theirs = getattr(reductions, name), in_torch(name)
        calls = [functools.partial(each, dim=1) for each in (ours, theirs)]
        # An older torch has no derivative for aminmax.
        compare(*calls, tied.clone(), mesh, placements, differentiable=name != "aminmax")
    tied[0], tied[1, width // 2 :] = -torch.inf, torch.nan
    for options in ({}, {"dim": 1, "keepdim": True}, {"dim": 0}):
        ours, theirs = (lambda x, m=m, o=options: m.argmax(x, **o) for m in (reductions, torch))
        compare(ours, theirs, tied.clone(), mesh, placements)
    for reduction in (top2, welford, last_positive):
        plain = functools.partial(reduction._definition.in_torch, dims=(1,), keepdim=False)
        compare(
            lambda x, r=reduction: r(x, 1), plain, torch.randn(3, width).double(), mesh, placements
        )


def _losses(mesh, placements, width):
    target = torch.tensor([width - 1, -100, 0], device=mesh.device_type)
    weight = torch.rand(width).double().to(mesh.device_type)
    for options in ({}, {"reduction": "none", "weight": weight, "label_smoothing": 0.1}):
        ours, theirs = (
            lambda x, f=f, o=options: f(x, target, **o)
            for f in (reductions.cross_entropy, F.cross_entropy)
        )
        compare(ours, theirs, torch.randn(3, width).double(), mesh, placements)


def traffic_of_the_loss():
    """The bytes that this rank sends for the loss of 4 x 4096 logits and its gradient."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x = distribute_tensor(torch.randn(4, 4096), mesh, [Shard(1)]).requires_grad_()
    with torch.profiler.profile(record_shapes=True) as profile:
        reductions.cross_entropy(x, torch.arange(4)).backward()
    sent = [event.input_shapes for event in profile.events() if event.name.startswith("gloo:")]
    assert x.grad.placements == (Shard(1),)
    return sum(4 * math.prod(shape) for shapes in sent for shape in shapes)


def sharded_heads(device, interpret):
    """Compares both heads with one process's; returns the collectives' sizes, and the kernels."""
    if interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    ranks, kernels, load = dist.get_world_size(), set(), routes.load
    routes.load = lambda source, device: kernels.add(source.name) or load(source, device)
    line = init_device_mesh(device, (ranks,))
    layouts = [(line, [Replicate()], [Shard(0)])]
    if ranks == 4:
        grid = init_device_mesh(device, (2, 2))
        layouts += [(grid, [Shard(0), Replicate()], [Replicate(), Shard(0)])]
    for layout in layouts:
        _compare_heads(*layout)
    x, w, target, *_ = heads.problem(device, (3,), 4096, 64)
    x, w = (
        distribute_tensor(t.detach(), line, p) for t, p in zip((x, w), layouts[0][1:], strict=True)
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        reductions.linear_cross_entropy(x, w.requires_grad_(), target).backward()
    assert w.grad.placements == (Shard(0),)
    sent = [event.input_shapes for event in profile.events() if event.name.startswith("gloo:")]
    return [math.prod(shape) for shapes in sent for shape in shapes], kernels


def _compare_heads(mesh, of_input, of_weight):
    x, w, target, bias, weight = heads.problem(mesh.device_type, (3, 3))
    pairs = zip((x, w, bias), (of_input, of_weight, of_weight), strict=True)
    parts = [distribute_tensor(t.detach(), mesh, p).requires_grad_() for t, p in pairs]
    loss = {"weight": weight, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 4.0}
    for ours, theirs, options in (
        (reductions.linear_cross_entropy, heads.cross_entropy, loss),
        (reductions.linear_log_probs, heads.log_probs, {"entropy": True, "temperature": 0.7}),
    ):
        results = ours(*parts[:2], target, linear_bias=parts[2], max_scratch_bytes=2000, **options)
        found = heads.gradients([each.full_tensor() for each in tensors_of(results)], parts)
        found[-3:] = [each.full_tensor() for each in found[-3:]]
        expected = theirs(x, w, target, linear_bias=bias, **options)
        torch.testing.assert_close(found, heads.gradients(expected, [x, w, bias]))
