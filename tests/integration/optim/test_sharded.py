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


@pytest.mark.parametrize(("route", "count"), [("interpreter", 2), ("aten", 4)], indirect=["route"])
def test_muon_orthogonalizes_each_matrix_on_one_rank(route, count):
    alone, matrices = scenarios.muon(route)
    outcomes, shares = zip(*ranks.run(scenarios.muon, count, route), strict=True)
    assert (matrices, shares) == (6, (4, 2) if count == 2 else (2, 2, 2, 0))
    for outcome in outcomes:
        assert {name for name, _ in outcome.parts} == {route}
        assert_same_bits(outcome.tensors, alone.tensors)


def test_a_nan_on_one_rank_skips_the_step_on_all(route):
    alone = scenarios.nan_in_one_shard(route)
    assert all(count == 1 and tensors[0].isfinite().all() for tensors, count in alone)
    for results in ranks.run(scenarios.nan_in_one_shard, 2, route):
        torch.testing.assert_close(results, alone)


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("route", ["aten"], indirect=True)
def test_eight_bit_state_resumes_on_other_ranks(route, tmp_path):
    two, three, run = tmp_path / "two", tmp_path / "three", scenarios.eight_bit_checkpoint
    (saved,) = ranks.run(run, 2, route, range(2), None, two)[0]
    loaded, saved_again = ranks.run(run, 3, route, range(2, 3), two, three)[0]
    loaded_again, resumed = run(route, range(3, 4), three, None)
    # Other shards make other blocks. That matters only to what is tiny beside its neighbours.
    torch.testing.assert_close([loaded, loaded_again], [saved, saved_again], rtol=0, atol=1e-5)
    torch.testing.assert_close([resumed], run(route, range(4), None, None), rtol=0, atol=1e-5)


@pytest.mark.gpu
def test_muon_over_nccl_on_one_card():
    ((outcome, _),) = ranks.run(scenarios.muon, 1, "gpu", backend="nccl")
    torch.testing.assert_close(outcome.tensors, scenarios.muon("gpu")[0].tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp", "fsdp+tp"])
def test_nccl_on_one_card(parallelism):
    compare(scenarios.train, 1, "gpu", parallelism, torch.float32, CLIPPED, backend="nccl")
