"""The triton backend's CUDA graphs, threads and streams."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.backends.programs import BATCH, fused, handle, layouts
from truefold import backends
from truefold.backends.runtime.fusion import cuda_graphs as graph_cache

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _a_megabyte_is_large(monkeypatch):
    monkeypatch.setattr(graph_cache, "_LARGE_RESULT_BYTES", 1 << 20)


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = [nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)]
    return nn.Sequential(*layers).cuda().requires_grad_(False)


def lowered(model, cuda_graphs):
    example = torch.ones(2, 32, device="cuda")
    return fused(model, example, spec={"cuda_graphs": cuda_graphs}, dims=[{0: BATCH}])


def rows(count):
    return torch.randn(count, 32, device="cuda")


def test_a_replay_makes_no_call_and_overwrites_no_result(model):
    module, inputs = lowered(model, True), [rows(3), *layouts(rows(3)), rows(3)]
    with torch.inference_mode():
        results = [module(x) for x in inputs[:2]]
    handle(module).graphs._whole = lambda *args: pytest.fail("the program ran, and not its graph")
    results += [module(x) for x in inputs[2:]]
    torch.testing.assert_close(results, [model(x) for x in inputs], rtol=1e-4, atol=1e-4)


class Deep(nn.Module):
    """Long enough to have a tail. Two of its results are of the head, and one is large."""

    def __init__(self, inner=256):
        super().__init__()
        self.first, self.last = nn.Linear(32, inner), nn.Linear(32, 1 << 16)
        self.narrow, self.layers = nn.Linear(inner, 32), nn.ModuleList()
        self.layers += [nn.Linear(32, 32) for _ in range(12)]
        self.cuda().requires_grad_(False)

    def forward(self, x):
        x = early = self.narrow(self.first(x))
        for layer in self.layers:
            x = (layer(x) + x).tanh()
        return self.last(x), early, x[:, 1:]


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_large_result_is_made_outside_the_graph(own_stream):
    module = lowered(model := Deep(), True)
    inputs = [rows(count) for count in (8, 1) * 5]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        results = [module(x) for x in inputs]
        torch.testing.assert_close(results, [model(x) for x in inputs], rtol=1e-4, atol=1e-4)
    large, small = (handle(module).graphs.recordings[(count,)] for count in (8, 1))
    assert large.tail and not small.tail
    assert max(x.nbytes for x in large.outputs) < results[0][0].nbytes


def test_a_result_outlives_the_work_that_another_thread_queues_during_a_call():
    module = lowered(model := Deep(), True)
    x, y = rows(8), rows(8)
    held, sums = [module(x)[0] for _ in range(3)], []
    recordings = handle(module).graphs.recordings
    recording = recordings[(8,)]

    def interrupted(*args):
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)
            sums.extend(held.pop().sum(1) for _ in range(3))
        return recording.tail(*args)

    held[0].sum(1)  # Loading a kernel would make the host wait.
    recordings[(8,)] = recording._replace(tail=interrupted)
    module(y)
    torch.testing.assert_close(sums, [model(x)[0].sum(1)] * 3, rtol=1e-3, atol=0.1)


def test_calls_that_run_ahead_of_the_gpu_do_not_pile_up_memory():
    module, x = lowered(Deep(), True), rows(64)
    size = max(module(x)[0].nbytes for _ in range(3))
    before = torch.cuda.memory_reserved()
    for _ in range(30):
        torch.cuda._sleep(10_000_000)
        module(x)
    assert torch.cuda.memory_reserved() - before <= 4 * size


def test_a_graph_survives_torch_dropping_its_cublas_workspaces():
    # A long, narrow product is split along its depth, through the workspace.
    model, x = Deep(inner=1 << 16), rows(8)
    modules = [lowered(model, True) for _ in range(2)]
    torch._C._cuda_clearCublasWorkspaces()
    for module in modules * 2:
        module(x)
    torch._C._cuda_clearCublasWorkspaces()
    modules[0].release()
    torch.cuda.empty_cache()
    results = [modules[1](x) for _ in range(20)]
    torch.testing.assert_close(results, [model(x)] * 20, rtol=1e-3, atol=1e-3)


def test_the_cache_is_bounded_and_does_not_thrash(model, monkeypatch):
    module, recorded = lowered(model, 2), []
    cache = handle(module).graphs
    record = cache._record
    monkeypatch.setattr(cache, "_record", lambda *args: recorded.append(record(*args)))
    for index in range(200):
        x = rows(1 + index % 5)
        torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)
        assert len(cache.recordings) <= 2
    assert 2 < len(recorded) < 12


def test_updates_and_random_numbers_happen_once_a_call():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(32))

        def forward(self, x):
            self.calls += 1
            return x.add_(self.calls) * 2, torch.rand_like(x)

    module, x = lowered(Model().cuda(), True), torch.zeros(2, 32, device="cuda")
    results = [module(x) for _ in range(5)]
    assert [first[0, 0].item() for first, _ in results] == [2, 6, 12, 20, 30] and x[0, 0] == 15
    assert len({noise.sum().item() for _, noise in results}) == 5
    assert handle(module).graphs.recordings


@pytest.mark.parametrize("cuda_graphs", [False, 3])
def test_threads_on_their_own_streams_share_a_module(model, cuda_graphs):
    module, inputs = lowered(model, cuda_graphs), [rows(1 + index % 4) for index in range(240)]
    torch.cuda.synchronize()

    def work(share):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [module(x) for x in share]
        stream.synchronize()
        return results

    shares = [inputs[start : start + 40] for start in range(0, 240, 40)]
    with ThreadPoolExecutor(6) as pool:
        results = [result for results in pool.map(work, shares) for result in results]
    torch.testing.assert_close(results, [model(x) for x in inputs], rtol=1e-4, atol=1e-4)
    assert not cuda_graphs or len(handle(module).graphs.recordings) == 3


def test_threads_that_borrow_the_capture_stream_and_others_leave_memory_flat():
    module = lowered(model := Deep(), 3)
    inputs = [rows(4 + index % 4) for index in range(300)]
    expected = [model(x)[0][:, :64].clone() for x in inputs]
    streams = [None, None, torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()

    def work(stream):
        with torch.cuda.stream(stream):
            found = [module(x)[0][:, :64].clone() for x in inputs]
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    def allocated_after_a_round(pool):
        list(pool.map(work, streams))
        torch._C._cuda_clearCublasWorkspaces()  # A thread has one for each stream that it met.
        return torch.cuda.memory_allocated()

    with ThreadPoolExecutor(4) as pool:
        assert allocated_after_a_round(pool) + (1 << 20) > allocated_after_a_round(pool)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_inside_the_callers_own_graph(model, cuda_graphs):
    module, x, graph = lowered(model, cuda_graphs), rows(3), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        result = module(x)
    x.copy_(rows(3))
    graph.replay()
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)


def test_release_frees_the_graphs_and_a_call_makes_them_again(model):
    module, x = lowered(model, True), rows(64)

    def allocated_after_a_round():
        for _ in range(3):
            torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)
        assert handle(module).graphs.recordings
        module.release()
        return torch.cuda.memory_allocated()

    assert allocated_after_a_round() >= allocated_after_a_round()


def synchronize_from_another_thread():
    def synchronize():
        with pytest.raises(RuntimeError, match="captur"):
            torch.cuda.synchronize()

    thread = threading.Thread(target=synchronize)
    thread.start()
    thread.join()


def during_recordings(module, disturb, last=False):
    """Has `disturb` run inside each recording, before its work or after it."""
    cache = handle(module).graphs
    whole = cache._whole

    def disturbed(*args):
        results = whole(*args) if last else None
        if torch.cuda.is_current_stream_capturing():
            disturb()
        return results or whole(*args)

    cache._whole = disturbed
    return lambda: setattr(cache, "_whole", whole)


def assert_sound():
    torch.manual_seed(1)
    first = torch.randn(4, device="cuda")
    torch.manual_seed(1)
    assert torch.equal(first, torch.randn(4, device="cuda"))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before
    assert torch.ones(4).pin_memory().cuda().sum() == 4


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "disturb", [synchronize_from_another_thread, lambda: torch.ones(1, device="cuda").item()]
)
def test_after_a_failed_recording_all_works_and_it_is_tried_again(model, disturb, last):
    module, x = lowered(model, True), rows(3)
    leave_alone = during_recordings(module, disturb, last)
    with pytest.warns(UserWarning, match="recording a graph failed.*tried again"):
        results = [module(x) for _ in range(2)]
    assert not handle(module).graphs.recordings
    assert_sound()
    leave_alone()
    results += [module(x) for _ in range(3)]
    assert handle(module).graphs.recordings
    torch.testing.assert_close(results, [model(x)] * 5, rtol=1e-4, atol=1e-4)


def test_recordings_that_keep_failing_are_given_up(model):
    module, x = lowered(model, True), rows(3)
    during_recordings(module, synchronize_from_another_thread)
    with pytest.warns(UserWarning, match="recording a graph failed") as caught:
        results = [module(x) for _ in range(12)]
    ours = [text for each in caught if "recording a graph failed" in (text := str(each.message))]
    assert ["running without CUDA graphs" in text for text in ours] == [False, False, True]
    assert_sound()
    torch.testing.assert_close(results, [model(x)] * 12, rtol=1e-4, atol=1e-4)


def test_a_module_may_be_collected_while_another_records(model):
    owners, module, x = [{"module": lowered(model, True)}], lowered(model, True), rows(3)
    owners[0]["cycle"] = owners[0]
    for _ in range(3):
        owners[0]["module"](x)
    during_recordings(module, lambda: (owners.clear(), gc.collect()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = [module(x) for _ in range(3)]
    assert not owners and handle(module).graphs.recordings
    assert_sound()
    torch.testing.assert_close(results, [model(x)] * 3, rtol=1e-4, atol=1e-4)


def test_an_input_on_the_cpu_cannot_be_recorded():
    args = (torch.ones(2, device="cuda"), torch.tensor(2.0))
    with pytest.raises(backends.LoweringError, match="is on the CPU"):
        fused(torch.mul, *args, spec={"cuda_graphs": True})
    assert fused(lambda x, y: (x * y).sin() + 1, *args)(*args).is_cuda
