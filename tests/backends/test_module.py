"""`LoweredModule` as an nn.Module, and the checks on every call."""

import collections
import copy
import dataclasses
import gc
import pickle
import threading
import uuid

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.backends.programs import BATCH, SEQ, export, lowered
from truefold import backends

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor | None = None


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.linear(x), self.calls.clone()


@pytest.fixture(scope="module")
def counter_program():
    return export(Counter(), torch.ones(2, 3), dims=[{0: BATCH}])


@pytest.fixture
def counter(counter_program):
    return backends.lower(counter_program, "reference")


@pytest.fixture(scope="module")
def checked():
    class Model(nn.Module):
        def forward(self, x, extra, count, *, mode):
            return x.sum() + extra["mask"].sum() + extra["odd"].sum() + count

    args = (torch.ones(2, 5, 3), {"mask": torch.ones(2, 5).bool(), "odd": torch.ones(7)}, 4)
    extra = {"mask": {0: BATCH, 1: SEQ}, "odd": {0: 2 * Dim("half", min=1, max=9) + 1}}
    return lowered(Model(), *args, mode="sum", dims=({0: BATCH, 1: SEQ}, extra, Dim.DYNAMIC, None))


def call(module, x=(3, 4, 3), mask=(3, 4), odd=5, count=9, mode="sum", **more):
    x = torch.ones(x) if isinstance(x, tuple) else x
    extra = {"odd": torch.ones(odd), "mask": torch.ones(mask).bool(), **more}
    return module(x, extra, count, mode=mode)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (3, 4)}, r"input 'x': has rank 2, \[3, 4\], expected 3: float32\[batch, seq, 3\]"),
        ({"x": (3, 513, 3)}, r"input 'x': dim 1 is 513, but seq <= 512 \(lowered with max=512\)"),
        ({"x": (0, 4, 3)}, r"input 'x': dim 0 is 0, but batch >= 1"),
        ({"x": (3, 4, 2)}, r"input 'x': dim 2 is 2, but it was lowered for 3"),
        (
            {"mask": (3, 1)},
            r"'mask'\]\": dim 1 is 1, but it must be seq, which is 4 .*dim 1 of 'x'",
        ),
        ({"odd": 6}, r"dim 0 is 6, but it must be 2\*half \+ 1"),
        ({"odd": 21}, r"dim 0 is 21, but half <= 9"),
        ({"x": torch.ones(3, 4, 3).double()}, "has dtype torch.float64, expected torch.float32"),
        ({"x": torch.ones(3, 4, 3, device="meta")}, "is on meta, expected cpu"),
        ({"x": torch.ones(3, 4, 3).to_sparse()}, "is torch.sparse_coo, expected a dense tensor"),
        ({"x": [1.0]}, "input 'x': got list, expected a plain tensor"),
        ({"count": 9.0}, "input 'count': got float, expected an int"),
        ({"mode": "mean"}, "input 'mode': got 'mean', but export fixed it at 'sum'"),
        ({"other": 1}, r"input 'extra': has the keys \['odd', 'mask', 'other'\]"),
    ],
)
def test_a_wrong_input_is_named_with_what_was_expected(checked, change, message):
    assert call(checked) == 36 + 12 + 5 + 9
    for _ in range(2):
        with pytest.raises(backends.InputError, match=message):
            call(checked, **change)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1, 2, 3, 4), {}, "takes 3 positional arguments, but got 4"),
        ((1, 2, 3), {}, "needs 'mode'"),
        ((1, 2, 3), {"x": 1, "mode": 1}, "got 'x' twice"),
        ((1, 2, 3), {"mode": 1, "y": 1}, "was exported without the argument 'y'"),
    ],
)
def test_wrong_arguments(checked, args, kwargs, message):
    with pytest.raises(TypeError, match=rf"forward\(x, extra, count, \*, mode\) {message}"):
        checked(*args, **kwargs)


def test_size_one_outside_the_recorded_range_says_how_to_export():
    module = lowered(torch.sin, torch.ones(4), dims=[{0: Dim.DYNAMIC}])
    with pytest.raises(backends.InputError, match=r"min=2.*Dim\(name, min=1\)"):
        module(torch.ones(1))


def test_constants_are_compared_by_type_and_sign():
    module = lowered(lambda x, a, b: x / a + b, torch.ones(1), 0.0, 1)
    assert module(torch.ones(1), 0.0, 1).item() == torch.inf
    for a, b in [(-0.0, 1), (0, 1), (0.0, True), (torch.zeros(()), 1)]:
        with pytest.raises(backends.InputError, match="export fixed it"):
            module(torch.ones(1), a, b)


def test_an_updated_input_may_not_overlap_another():
    module = lowered(lambda x, y: x.add_(1) * y, torch.ones(2), torch.ones(2))
    memory = torch.ones(4)
    assert module(memory[:2], memory[2:]).tolist() == [2, 2]
    with pytest.raises(backends.InputError, match="must not share memory with 'args_1'"):
        module(memory[:2], memory[1:3])
    assert memory.tolist() == [2, 2, 1, 1]


def test_named_tuples_and_dataclasses_go_in_and_out(tmp_path):
    class Model(nn.Module):
        def forward(self, batch, pair):
            return Pair(Batch(batch.ids + pair.left), {0: pair.right, "top": batch.ids.max(0)})

    x = torch.arange(3)
    lowered(Model(), Batch(x), Pair(x + 1, x + 2)).save(tmp_path / "m.tfold")
    module = backends.load(tmp_path / "m.tfold")
    result = pickle.loads(pickle.dumps(module(pair=Pair(x, -x), batch=Batch(x))))
    left, right = result
    assert result.left is left and left.ids.tolist() == left["ids"].tolist() == [0, 2, 4]
    assert right[0].tolist() == [0, -1, -2] and right["top"].indices == 2
    assert module({"ids": x}, (x, x)).left.ids.tolist() == [0, 2, 4]
    with pytest.raises(backends.InputError, match="mask is set, but was None"):
        module(Batch(x, x), Pair(x, x))


def test_methods_share_a_buffer(tmp_path):
    class Peek(nn.Module):
        def __init__(self, counter):
            super().__init__()
            self.counter, self.linear = counter, nn.Linear(3, 3)

        def forward(self, x):
            return self.linear(x), self.counter.calls * 10

    x, model = torch.ones(1, 3), Counter()
    peek = Peek(model)
    module = backends.lower({"step": export(model, x), "peek": export(peek, x)}, "reference")
    module.step(x)
    module.save(tmp_path / "m.tfold")
    for twin in (backends.load(tmp_path / "m.tfold"), copy.deepcopy(module), module):
        torch.testing.assert_close(twin.step(x)[0], model.linear(x).detach())
        torch.testing.assert_close(twin.peek(x), (peek.linear(x).detach(), torch.tensor(20.0)))


def test_as_a_submodule(counter, tmp_path):
    parent, x = nn.Sequential(nn.Linear(3, 3), counter), torch.ones(4, 3)
    assert parent.eval().float().cpu()(x)[1] == 1
    assert list(parent.state_dict())[2:] == ["1.linear.weight", "1.linear.bias", "1.calls"]
    state = copy.deepcopy(parent.state_dict())
    torch.save(parent, tmp_path / "whole.pt")
    twins = [copy.deepcopy(parent), torch.load(tmp_path / "whole.pt", weights_only=False)]
    assert [model(x)[1] for model in (parent, parent, *twins)] == [2, 3, 2, 2]
    parent.load_state_dict(state)
    assert parent(x)[1] == 2
    with pytest.raises(RuntimeError, match=r"1\.calls must be a tensor of torch\.Size\(\[\]\)"):
        parent.load_state_dict(state | {"1.calls": torch.ones(2)})
    assert "LoweredModule('reference', methods=['forward'], device='cpu')" in repr(parent)


def test_a_backward_pass_is_an_error_and_not_a_missing_gradient(counter):
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no backward pass"):
        (counter(x)[0] + x).sum().backward()
    with torch.no_grad():
        assert not counter(x)[0].requires_grad


def test_ambient_modes_change_nothing(counter_program, tmp_path):
    x = torch.ones(2, 3)
    with torch.inference_mode():
        module = backends.lower(counter_program, "reference")
        expected = module(x)[0]
        module.save(tmp_path / "m.tfold")
        twins = [backends.load(tmp_path / "m.tfold"), pickle.loads(pickle.dumps(module))]
        twins.append(copy.deepcopy(module))
    with torch.autocast("cpu", torch.bfloat16):
        for twin in (module, *twins):
            torch.testing.assert_close(twin(x), (expected, torch.tensor(2.0)))


def test_what_to_cannot_do_is_refused_and_changes_nothing(counter):
    with pytest.raises(TypeError, match=r"cannot become torch\.float16"):
        counter.half()
    with pytest.raises(backends.BackendUnavailableError, match="runs on cpu or cuda, not on meta"):
        counter.to("meta")
    assert counter(torch.ones(1, 3))[1] == 1


@pytest.mark.gpu
def test_reference_moves_to_the_gpu_and_back(tmp_path):
    def function(x):
        return x.view(-1) * torch.arange(x.numel()) + torch.tensor([2.0])

    module, x = lowered(function, torch.ones(2, 3), dims=[{0: BATCH}]), torch.randn(4, 3)
    torch.testing.assert_close(module.cuda()(x.cuda()), function(x).cuda())
    with pytest.raises(backends.InputError, match="is on cpu, expected cuda:0"):
        module(x)
    module.save(tmp_path / "m.tfold")
    assert backends.load(tmp_path / "m.tfold")(x.cuda()).is_cuda
    torch.save(module, tmp_path / "m.pt")
    mapped = torch.load(tmp_path / "m.pt", map_location="cpu", weights_only=False)
    for twin in (backends.load(tmp_path / "m.tfold", "cpu"), mapped, module.to("cpu")):
        torch.testing.assert_close(twin(x), function(x))


@pytest.mark.gpu
def test_a_gpu_program_keeps_its_cpu_parts_on_the_cpu():
    def function(x, scale):
        return x * scale * torch.tensor(0.5), (x.sum(0).cpu() + torch.tensor([1.0, 2.0]))

    x, scale = torch.randn(3, 2, device="cuda"), torch.tensor(3.0)
    torch.testing.assert_close(lowered(function, x, scale)(x, scale), function(x, scale))


class Recording(backends.Backend):
    def preprocess(self, programs, method_compile_spec):
        return None

    def is_available(self):
        return self.plugged_in

    def why_unavailable(self):
        return "the dongle is unplugged"

    def compile(self, processed, method_compile_spec):
        self.events.append("compile")
        return dict.fromkeys(method_compile_spec)

    def execute(self, handle, inputs):
        self.during_call()
        self.events.append("execute")
        return inputs

    def release(self, handle):
        self.events.append("release")


@pytest.fixture
def recording():
    members = {"events": [], "plugged_in": True, "during_call": lambda self: None}
    cls, name = type("Recording", (Recording,), members), f"backend_{uuid.uuid4().hex}"
    backends.register_backend(name, cls)
    return cls, lambda: lowered(torch.sin, torch.ones(1), backend=name)


def test_handles_are_made_again_and_released_once(recording):
    cls, make = recording
    module = make()
    twin = copy.deepcopy(module)
    twin(torch.ones(1))
    module.release()
    module.release()
    del twin
    gc.collect()
    assert cls.events == ["compile", "compile", "execute", "release", "release"]


def test_a_handle_outlasts_a_call_in_flight(recording):
    cls, make = recording
    module = make()

    def release_from_another_thread(self):
        thread = threading.Thread(target=module.release)
        thread.start()
        thread.join()

    cls.during_call = release_from_another_thread
    module(torch.ones(1))
    assert cls.events == ["compile", "execute", "release"]


def test_an_unavailable_backend_can_be_lowered_to_and_says_why_it_cannot_run(recording, tmp_path):
    cls, make = recording
    cls.plugged_in = False
    module = make()
    module.save(tmp_path / "m.tfold")
    assert not module.is_available()
    for attempt in (lambda: module(torch.ones(1)), lambda: backends.load(tmp_path / "m.tfold")):
        with pytest.raises(backends.BackendUnavailableError, match="the dongle is unplugged"):
            attempt()
    cls.plugged_in = True
    assert backends.load(tmp_path / "m.tfold")(torch.ones(1)) == 1
    with pytest.raises(backends.BackendUnavailableError, match="runs on cpu, not on meta"):
        module.to("meta")
