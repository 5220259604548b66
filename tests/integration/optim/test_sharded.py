"""Two and four ranks give what one process gives."""

import math

import pytest
import torch

from tests.integration.optim import ranks, scenarios
from tests.optim.reference import assert_same_bits
from truefold import compat

CLIPPED = {"max_grad_norm": 0.1}


@pytest.fixture(params=["interpreter", "aten"])
def route(request):
    if request.param == "interpreter" and not compat.features().interpreter:
        pytest.skip("this Triton has no usable interpreter")
    import triton  # noqa: F401  Imported before TRITON_INTERPRET is set, it stays a compiler.

    return request.param


def compare(scenario, count, *args, exact=False, backend="gloo"):
    """Every rank's outcome, once they agree with each other to the bit, and with one process."""
    alone = scenario(*args)
    outcomes = ranks.run(scenario, count, *args, backend=backend)
    for outcome in outcomes:
        assert_same_bits(outcome[:2], outcomes[0][:2])
        assert {route for route, _ in outcome.parts} == {args[0]}
        if args[0] != "aten":
            assert outcome.parts == [(args[0], len(outcome.local_sizes))]
    (assert_same_bits if exact else torch.testing.assert_close)(outcomes[0].tensors, alone.tensors)
    torch.testing.assert_close(outcomes[0].norms, alone.norms)
    return outcomes


@pytest.mark.parametrize("count", [2, 4])
def test_every_placement_clips_by_the_global_norm(route, count):
    outcomes = compare(scenarios.every_placement, count, route, torch.float32, CLIPPED)
    assert [outcome.local_sizes[0] for outcome in outcomes] in ([27, 18], [18, 18, 9, 0])
    assert outcomes[-1].local_sizes[1] == 0


def test_sharding_does_not_change_the_random_bits(route):
    options = {**scenarios.STOCHASTIC, "max_grad_norm": math.inf}
    compare(scenarios.every_placement, 4, route, torch.bfloat16, options, exact=True)


def test_a_gradient_that_is_still_to_be_summed(route):
    compare(scenarios.unreduced_gradient, 2, route)


@pytest.mark.parametrize(
    ("parallelism", "count"),
    [("ddp", 2), ("fsdp", 2), ("fsdp", 4), ("hsdp", 4), ("tp", 2), ("fsdp+tp", 4)],
)
def test_training(route, parallelism, count):
    outcomes = compare(scenarios.train, count, route, parallelism, torch.float32, CLIPPED)
    assert min(outcomes[0].norms) > CLIPPED["max_grad_norm"]


@pytest.mark.parametrize("parallelism", ["ddp", "hsdp"])
def test_replicas_stay_identical_under_stochastic_rounding(route, parallelism):
    options = {**scenarios.STOCHASTIC, **CLIPPED}
    first, *others = ranks.run(scenarios.train, 4, route, parallelism, torch.bfloat16, options)
    assert {name for name, _ in first.parts} == {route}
    for other in others:
        assert_same_bits(other.tensors, first.tensors)


def test_a_checkpoint_resumes_bit_for_bit_on_other_ranks(route, tmp_path):
    two, four = tmp_path / "two", tmp_path / "four"
    ranks.run(scenarios.checkpointed, 2, route, "fsdp", range(2), None, two)
    ranks.run(scenarios.checkpointed, 4, route, "fsdp+tp", range(2, 4), two, four)
    with pytest.warns(UserWarning, match="single process"):
        resumed = scenarios.checkpointed(route, None, range(4, 6), four)
    assert_same_bits(resumed.tensors, scenarios.checkpointed(route, None, range(6)).tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp", "fsdp+tp"])
def test_nccl_on_one_card(parallelism):
    compare(scenarios.train, 1, "gpu", parallelism, torch.float32, CLIPPED, backend="nccl")
