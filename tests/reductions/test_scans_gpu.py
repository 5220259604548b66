"""What only a GPU can show of scans: the rule's own tiles, repeatable bits, memory and size."""

import pytest
import torch

from tests.reductions import scans
from tests.reductions.checks import assert_equal, on_kernel
from truefold import compat, reductions

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("specimen", scans.every_specimen(), ids=str)
def test_specimen(specimen):
    specimen.check(scans.REGIMES[specimen.regime][0] if compat.features().tl_scan else None)


@pytest.mark.parametrize("shape", [(3,), (1, 2), (3, 2), (2, 300), (33, 1), (5, 1030), (40, 2, 9)])
def test_tensors_smaller_than_a_tile(shape):
    x = scans.data("cummax", shape, torch.float32, "cuda")
    for dim in range(len(shape)):
        scans.check("cummax", x, dim)
        ours = scans.gradient(lambda x, dim=dim: reductions.cumsum(x, dim), x, x)
        assert_equal(ours, x.flip(dim).cumsum(dim).flip(dim))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_transposed_and_unaligned_input_is_not_copied(dim):
    x = scans.data("cummax", (3001, 5001), torch.float32, "cuda")[1:, 1:].t()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = on_kernel(reductions.cumsum, x, dim)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * x.numel() * 4
    assert_equal(found, x.cumsum(dim))


def test_split_columns_give_the_same_bits_in_a_cuda_graph_too():
    x = torch.randn(1 << 18, 48, device="cuda")
    first = on_kernel(reductions.cumsum, x, 0, schedule="split_scan")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = reductions.cumsum(x, 0)
    for _ in range(5):
        replayed.zero_()
        graph.replay()
        assert_equal((replayed, reductions.cumsum(x, 0)), (first, first))


def test_more_than_2_31_elements():
    x = torch.zeros(2**31 + 2**20, dtype=torch.int8, device="cuda")
    x[5] = x[-3] = 1
    found = on_kernel(reductions.cumsum, x, 0, dtype=torch.int8)
    assert found[[4, 5, 2**31, -4, -3, -1]].tolist() == [0, 1, 1, 1, 2, 2]
    columns = on_kernel(reductions.cumsum, x.view(-1, 1024), 0, dtype=torch.int8)
    assert columns[-1].nonzero().flatten().tolist() == [5, 1021] and columns[-2, 1021] == 0


@pytest.mark.parametrize("name", scans.NAMES)
def test_autocast_gives_the_types_of_torch(name):
    x = scans.data(name, (4, 50), torch.bfloat16, "cuda")
    with torch.autocast("cuda", torch.bfloat16):
        ours, theirs = on_kernel(getattr(reductions, name), x, 1), getattr(torch, name)(x, 1)
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.05)
