"""Training runs that give one answer, whether on one process or spread over several ranks.

Each runs unsharded when there is no process group, and returns whole tensors.
"""

import contextlib
import math
import os
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from truefold import optim

STOCHASTIC = {"rounding": "stochastic", "seed": 3}


class Outcome(NamedTuple):
    tensors: list
    norms: list
    parts: list
    local_sizes: list


@contextlib.contextmanager
def on_route(route):
    """Yields the device on which a step takes `route`."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(route == "interpreter"))):
        yield "cuda" if route == "gpu" else "cpu"


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def placed_like(tensor, param):
    tensor = tensor.to(param.device, param.dtype)
    if not isinstance(param, DTensor):
        return tensor
    replicated = DTensor.from_local(tensor, param.device_mesh)
    return replicated.redistribute(placements=param.placements)


def outcome(optimizer, norms):
    params = optimizer.param_groups[0]["params"]
    states = optimizer.state_dict()["state"].values()
    tensors = params + [state[key] for state in states for key in sorted(state)]
    return Outcome(
        [whole(tensor) for tensor in tensors],
        [norm if norm is None else norm.cpu() for norm in norms],
        [(part.route, part.tensors) for part in optim.explain(optimizer)],
        [(p.to_local() if isinstance(p, DTensor) else p).numel() for p in params],
    )


def step_on_drawn_gradients(optimizer, steps):
    """Gradients that depend on the step alone, so that no sum across ranks rounds differently."""
    norms = []
    for step in steps:
        torch.manual_seed(step)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = placed_like(torch.randn(param.shape), param)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    optimizer.zero_grad()
    return norms


def grid(device):
    ranks = dist.get_world_size()
    shape = (2, ranks // 2) if ranks > 1 else (1, 1)
    return init_device_mesh(device, shape, mesh_dim_names=("data", "model"))


def every_placement(route, dtype, options):
    """Uneven, empty, replicated and two-dimensional shards, on three meshes, and a plain tensor."""
    with on_route(route) as device:
        torch.manual_seed(0)
        shapes = [(5, 9), (1, 7), (6, 5), (11,), (5, 3), (3, 7), (9, 2), (4,)]
        params = [torch.randn(shape).to(device, dtype) for shape in shapes]
        if dist.is_initialized():
            line, square = init_device_mesh(device, (dist.get_world_size(),)), grid(device)
            places = [
                (line, [Shard(0)]),
                (line, [Shard(0)]),
                (line, [Shard(1)]),
                (line, [Replicate()]),
                (square, [Replicate(), Shard(0)]),
                (square, [Shard(0), Shard(1)]),
                (square["data"], [Shard(0)]),
            ]
            params[:-1] = [distribute_tensor(p, *at) for p, at in zip(params, places, strict=False)]
        optimizer = optim.AdamW(params, lr=0.01, **options)
        return outcome(optimizer, step_on_drawn_gradients(optimizer, range(3)))


def unreduced_gradient(route):
    """Sequence parallelism leaves a replicated parameter's gradient as a sum still to be taken."""
    with on_route(route) as device:
        param, total = torch.ones(6, device=device), torch.arange(6.0, device=device)
        grad = total
        if dist.is_initialized():
            mesh = init_device_mesh(device, (dist.get_world_size(),))
            param = distribute_tensor(param, mesh, [Replicate()])
            own = total * (total % mesh.size() == dist.get_rank())
            grad = DTensor.from_local(own, mesh, [Partial()])
        param.grad = grad
        optimizer = optim.AdamW([param], lr=0.1, max_grad_norm=1.0)
        optimizer.step()
        version = param._version
        if dist.is_initialized() and dist.get_rank() == 1:
            # This rank alone must make a new plan, and must not sum the gradient twice for it.
            optimizer.param_groups[0]["seed"] = 1
        optimizer.step()
        assert param._version > version
        return outcome(optimizer, [optimizer.grad_norm])


def build(parallelism, device, dtype):
    torch.manual_seed(0)
    layers = [nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 1)]
    model = nn.Sequential(*layers).to(device, dtype)
    if not dist.is_initialized():
        return model
    if parallelism == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    line = init_device_mesh(device, (dist.get_world_size(),))
    split = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if parallelism == "tp":
        return parallelize_module(model, line, split)
    if parallelism == "fsdp+tp":
        square = grid(device)
        return fully_shard(parallelize_module(model, square["model"], split), mesh=square["data"])
    return fully_shard(model, mesh=grid(device) if parallelism == "hsdp" else line)


def own_rows(batch, parallelism):
    if not dist.is_initialized() or parallelism == "tp":
        return batch
    ranks, rank = dist.get_world_size(), dist.get_rank()
    if parallelism == "fsdp+tp" and ranks > 1:
        return batch.chunk(2)[rank // (ranks // 2)]
    return batch.chunk(ranks)[rank]


def train(route, parallelism, dtype, options):
    with on_route(route) as device:
        model = build(parallelism, device, dtype)
        batches = torch.randn(4, 8, 7).to(device, dtype)
        # The random bits must not come from torch's generator, which ranks often seed apart.
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        optimizer, norms = optim.AdamW(model.parameters(), lr=0.01, **options), []
        for batch in batches:
            optimizer.zero_grad()
            rows = own_rows(batch, parallelism)
            (model(rows) - rows[:, :1]).square().mean().backward()
            optimizer.step()
            norms.append(optimizer.grad_norm)
        return outcome(optimizer, norms)


def checkpointed(route, parallelism, steps, load_from=None, save_to=None, dtype=torch.bfloat16):
    with on_route(route) as device:
        model = build(parallelism, device, torch.bfloat16)
        options = {"lr": torch.tensor(0.5), "rounding": "kahan", "state_dtype": dtype}
        optimizer = optim.AdamW(model.parameters(), **options)
        if not load_from:
            optimizer.param_groups[0].update(seed=5)
            optimizer.param_groups[0]["lr"].fill_(0.01)
        else:
            weights, moments = checkpoint.get_state_dict(model, optimizer)
            dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=load_from)
            checkpoint.set_state_dict(
                model, optimizer, model_state_dict=weights, optim_state_dict=moments
            )
        norms = step_on_drawn_gradients(optimizer, steps)
        if save_to:
            offloaded = checkpoint.StateDictOptions(cpu_offload=True)
            weights, moments = checkpoint.get_state_dict(model, optimizer, options=offloaded)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=save_to)
        return outcome(optimizer, norms)


def muon(route):
    """Muon on every placement. Also returns how many matrices of 5 by 9 this rank transformed."""
    with on_route(route) as device:
        torch.manual_seed(0)
        shapes = [(5, 9)] * 3 + [(1, 7), (9, 4), (6, 5), (7, 6), (3, 4, 6), (3, 6, 4), (5, 2, 2, 2)]
        params = [torch.zeros(shape, device=device) for shape in shapes]
        model = build("fsdp+tp", device, torch.float32)
        if dist.is_initialized():
            line, square = init_device_mesh(device, (dist.get_world_size(),)), grid(device)
            places = [(line, [Shard(0)])] * 4 + [
                (line, [Shard(1)]),
                (square, [Replicate(), Shard(0)]),
                (square, [Shard(0), Shard(1)]),
                (line, [Shard(0)]),
                (line, [Shard(1)]),
                (line, [Shard(0)]),
            ]
            params = [distribute_tensor(p, *at) for p, at in zip(params, places, strict=True)]
        params += [param for param in model.parameters() if param.dim() == 2]
        optimizer = optim.Muon(params, lr=0.1, max_grad_norm=math.inf)
        stage = optim.Muon.rule.matrix
        with mock.patch.object(stage, "transform", wraps=stage.transform) as spy:
            norms = step_on_drawn_gradients(optimizer, range(2))
        batches = [call.args[0].shape for call in spy.call_args_list]
        return outcome(optimizer, norms), sum(n for n, *shape in batches if shape == [5, 9])


def nan_in_one_shard(route):
    """Each optimizer's outcome and count, after three steps, of which the second has one NaN."""
    results = []
    for kind in (optim.AdamW, optim.Muon):
        with on_route(route) as device:
            model = build("fsdp", device, torch.float32)
            params = [model[0].weight, model[2].weight]
            optimizer = kind(params, lr=0.1, skip_nonfinite=True)
            step_on_drawn_gradients(optimizer, [0])
            for param in params:
                grad = torch.ones(param.shape)
                grad[-1, -1] = math.nan if param is params[0] else 1
                param.grad = placed_like(grad, param)
            optimizer.step()
            norms = step_on_drawn_gradients(optimizer, [1])
            results.append((outcome(optimizer, norms).tensors, optimizer.skipped_steps.item()))
    return results


def eight_bit_checkpoint(route, steps, load_from, save_to):
    """The outcomes just after loading, and after `steps`."""
    return [
        checkpointed(route, "fsdp", each, load_from, to, torch.int8).tensors
        for each, to in [*[((), None)] * bool(load_from), (steps, save_to)]
    ]
