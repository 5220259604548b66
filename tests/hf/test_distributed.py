"""DDP and FSDP2 give one process's gradients, and send them while the backward pass goes on."""

import pytest
import torch

from tests.hf import sharded, training
from tests.hf.models import tiny
from tests.integration.optim import ranks


@pytest.mark.parametrize(
    ("backend", "device", "count"),
    [("gloo", "cpu", 2), pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu)],
)
def test_ddp_and_fsdp2(tmp_path, backend, device, count):
    model = tiny("llama").to(device)
    for rank in range(count):
        (model(**sharded.own_batch(rank, device)).loss / count).backward()
    for results in ranks.run(sharded.everything, count, device, tmp_path, backend=backend):
        for gradients, sent_early in results:
            torch.testing.assert_close(gradients, training.gradients(model), atol=1e-5, rtol=1e-4)
            assert sent_early > 1


@pytest.mark.gpu  # Accelerate shards only on GPUs.
def test_a_trainer_under_fsdp2(tmp_path):
    ((ours, reference),) = ranks.run(sharded.sharded_trainers, 1, tmp_path, backend="nccl")
    assert ours and ours == pytest.approx(reference, rel=1e-3)
