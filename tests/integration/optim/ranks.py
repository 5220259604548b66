"""Runs a function on several ranks of this machine, which talk over the loopback address."""

import datetime
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

# Every rank is forked from one server that has paid for these imports.
_PRELOAD = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "triton",
]


def run(function, ranks, *args, backend="gloo"):
    """What `function(*args)` returns on each rank."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        work = (ranks, backend, Path(folder), function, args)
        torch.multiprocessing.start_processes(_rank, work, ranks, start_method="forkserver")
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(ranks)]


def _rank(rank, ranks, backend, folder, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        store=dist.FileStore(str(folder / "store"), ranks),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=120),
    )
    try:
        torch.save(function(*args), folder / str(rank))
        dist.barrier()
    finally:
        dist.destroy_process_group()
