"""Reductions of DTensors, on several processes, against one."""

import pytest

from tests.integration.optim import ranks
from tests.integration.reductions import scenarios
from truefold import compat


@pytest.mark.parametrize(("count", "interpret"), [(2, True), (4, False)])
def test_uneven_and_empty_shards_agree_with_one_process(count, interpret):
    if interpret and not compat.features().interpreter:
        pytest.skip("this Triton has no usable interpreter")
    for largest_message, kernels in ranks.run(scenarios.everything, count, "cpu", interpret):
        assert 0 < largest_message <= (37 if count == 4 else 3)  # One value for each row.
        assert any(name.startswith("top2") for name in kernels) == interpret


def test_the_loss_never_gathers_the_logits():
    assert all(0 < sent < 400 for sent in ranks.run(scenarios.traffic_of_the_loss, 2))


@pytest.mark.parametrize(("count", "interpret"), [(2, True), (4, False)])
def test_the_head_sends_only_each_tokens_statistics(count, interpret):
    if interpret and not compat.features().interpreter:
        pytest.skip("this Triton has no usable interpreter")
    for messages, kernels in ranks.run(scenarios.sharded_heads, count, "cpu", interpret):
        assert messages and max(messages) <= 3 * 3  # Three numbers for each of three tokens.
        assert any(name.startswith("head_statistics") for name in kernels) == interpret


@pytest.mark.gpu
def test_the_head_with_nccl_on_one_card():
    ((_, kernels),) = ranks.run(scenarios.sharded_heads, 1, "cuda", False, backend="nccl")
    assert any(name.startswith("head_statistics") for name in kernels)


@pytest.mark.gpu
def test_nccl_on_one_card():
    ((_, kernels),) = ranks.run(scenarios.everything, 1, "cuda", False, backend="nccl")
    assert any(name.startswith("cross_entropy") for name in kernels)
