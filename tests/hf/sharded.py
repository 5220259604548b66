"""What each rank runs in test_distributed.py."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from tests.hf import training
from tests.hf.models import tiny
from truefold import hf, optim


def own_batch(rank, device):
    return training.batch(2, 6, seed=rank, device=device)


def ddp(device):
    """The gradients, and in order, when a bucket was sent and when the first layer's ended."""
    model, events = hf.apply(tiny("llama").to(device)), []
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)

    def send(state, bucket):
        events.append("bucket")
        work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def watch(module, args, output):
        output.register_hook(lambda gradient: events.append("first layer"))

    wrapped.register_comm_hook(None, send)
    model.model.layers[0].register_forward_hook(watch)
    for _ in range(2):  # DDP sorts its buckets after the first step.
        events.clear()
        model.zero_grad()
        outputs = wrapped(**own_batch(dist.get_rank(), device))
        outputs.loss.backward()
    assert outputs.logits is None
    return training.gradients(model), events.index("first layer")


def fsdp2(device, head):
    """The gradients, and how many of them were reduced before the first layer's backward pass."""
    model, reduced = hf.apply(tiny("llama").to(device)), []
    options = {"mesh": init_device_mesh(device, (dist.get_world_size(),))}
    for layer in model.model.layers:
        fully_shard(layer, **options)
    if head == "with the norm":  # As Accelerate has it, but resharded after its forward pass.
        fully_shard([model.model.norm, model.lm_head], **options)
    elif head == "rounded":
        policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
        fully_shard(model.lm_head, mp_policy=policy, **options)
    fully_shard(model, **options)
    last = list(model.model.layers[-1].parameters())

    def watch(module, args, output):
        output.register_hook(lambda _: reduced.extend(p for p in last if p.grad is not None))

    model.model.embed_tokens.register_forward_hook(watch)
    outputs = model(**own_batch(dist.get_rank(), device))
    outputs.loss.backward()
    assert outputs.logits is None and outputs.loss.dtype == torch.float32
    return {name: g.full_tensor() for name, g in training.gradients(model).items()}, len(reduced)


def as_under_torchrun():
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def sharded_trainers(folder):
    """What a Trainer logs under FSDP2, with `hf.apply` and without."""
    as_under_torchrun()
    ours, reference = (training.trainer(tiny("llama"), folder, fsdp=True) for _ in range(2))
    hf.apply(ours).train()
    reference.train()
    assert isinstance(ours.model, FSDPModule) and isinstance(ours.optimizer.optimizer, optim.AdamW)
    return training.logged(ours), training.logged(reference)


def trainers(folder):
    """Runs a Trainer on every rank, with `hf.apply` and without."""
    as_under_torchrun()
    ours, reference = (training.trainer(tiny("llama"), folder, use_cpu=True) for _ in range(2))
    hf.apply(ours, compile_layers=False).train()
    reference.train()
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    training.assert_same_run(ours, reference)


def everything(device, folder):
    results = [ddp(device), *(fsdp2(device, head) for head in ("root", "with the norm", "rounded"))]
    if device == "cpu":
        trainers(folder)
    return results
