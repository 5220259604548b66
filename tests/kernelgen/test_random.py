"""The counter-based generator: uniform, independent across seeds, and the same in a kernel."""

import pytest
import torch

from truefold.kernelgen.ir import random
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.reductions.eager import plan_cache

COUNT = 1 << 16


def draws(seed):
    return random.uniform(torch.tensor(seed), [COUNT]).double()


def test_pairs_of_neighbours_and_of_seeds_fill_the_square_evenly():
    x = draws(0)
    for y in (x.roll(1), x.roll(2), x.roll(4096), draws(1), draws(1 << 32), draws(-1)):
        cells = torch.bincount((x * 16).long() * 16 + (y * 16).long(), minlength=256)
        chi_squared = ((cells - COUNT / 256) ** 2).sum() / (COUNT / 256)
        assert len(cells) == 256 and 170 < chi_squared < 350  # Four deviations about 255.


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_runs_of_neighbours_are_dropped_independently(p):
    """Two neighbours share a hash, so each pattern of four must be as common as chance has it."""
    dropped = random.uniform(torch.tensor(7), [1 << 19, 4]) < p
    cells = torch.bincount((dropped * torch.tensor([1, 2, 4, 8])).sum(1), minlength=16)
    chances = torch.tensor([p ** n.bit_count() * (1 - p) ** (4 - n.bit_count()) for n in range(16)])
    expected = chances * len(dropped)
    assert ((cells - expected).abs() < 4 * expected.sqrt() + 1).all()


def test_a_kernel_draws_what_torch_does(kernel_device):
    seed = torch.tensor(-123456789012345, device=kernel_device)
    space = Computation("draw", (5, 301), (), [TensorSpec.of(seed)])
    value = random.uniform_at(space.load(0, (0, 0)), space.iota((301, 1)))
    space.store_elements(value, torch.float32)
    (runner,) = plan_cache.prepare([space], kernel_device)
    assert torch.equal(runner(seed.data_ptr())[0], random.uniform(seed, (5, 301)))
