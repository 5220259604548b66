"""Sessions, state in files, the model's state dict, training mode and custom operators."""

import copy
import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.backends import files
from tests.backends.programs import export, fused, handle, kernels, lowered
from truefold import backends
from truefold.backends.runtime import weight_sources
from truefold.backends.runtime.format import tfold


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(4096, 4))
        self.register_buffer("cursor", torch.tensor([3]))

    def forward(self, x):
        self.cache.index_copy_(0, self.cursor, self.linear(x))
        self.cursor += 1
        return self.cache.sum(0) * self.cursor


X = torch.ones(1, 4)


@pytest.fixture(scope="module")
def memory():
    """Its program, and what its first calls give."""
    model = Memory().requires_grad_(False)
    twin = copy.deepcopy(model)
    return export(model, X), [twin(X) for _ in range(20)]


def remade(module, processed=None, **header):
    """The module with another header or program, as a compiler might have made it."""
    header = dataclasses.replace(module._header, **header)
    processed = processed or module.processed_module
    return backends.LoweredModule(header, processed, module.device, module._stand_in)


def test_a_session_shares_the_weights_and_starts_from_the_state_at_lowering(memory, tmp_path):
    program, expected = memory
    module = backends.lower(program, "reference")
    module.metadata["note"] = [b"\xff", 1]
    module(X)
    module.save(tmp_path / "m.tfold")
    copies = [backends.load(tmp_path / "m.tfold"), pickle.loads(pickle.dumps(module))]
    for twin in (*copies, module):
        with torch.inference_mode():
            session = twin.session()
        torch.testing.assert_close(
            [session(X), twin(X), session.session()(X)], [*expected[:2], expected[0]]
        )
        ours, theirs = session.state_dict(), twin.state_dict()
        shared = {name for name in ours if ours[name].data_ptr() == theirs[name].data_ptr()}
        assert shared == {"linear.weight", "linear.bias"}
        assert session.metadata == {"note": [b"\xff", 1]}
        twin.reset_state()
        torch.testing.assert_close([twin(X), session(X)], expected[:2])


def test_threads_decode_in_sessions_of_one_module(memory, kernel_device):
    program, expected = memory
    on_gpu = kernel_device.type == "cuda"
    backend, spec = ("triton", {"cuda_graphs": True}) if on_gpu else ("reference", None)
    module, x = backends.lower(program, backend, spec), X.to(kernel_device)

    def converse(_):
        session = module.session()
        return [session(x).cpu() for _ in expected]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(converse, range(8))), [expected] * 8)


def test_an_empty_cache_is_not_stored(memory, tmp_path):
    program, expected = memory
    module, path = backends.lower(program, "reference"), tmp_path / "m.tfold"
    module.save(path)
    empty = path.read_bytes()
    assert len(empty) < 8000 < module.state_dict()["cache"].nbytes
    loaded = backends.load(path)
    torch.testing.assert_close([loaded(X), loaded(X)], expected[:2])
    loaded.reset_state()
    loaded.save(path)
    assert path.read_bytes() == empty
    loaded.state_dict()["cache"].neg_()
    loaded.save(path)
    assert backends.load(path).state_dict()["cache"].signbit().all()


def test_state_that_is_written_through_views_is_found():
    module = lowered(nn.Linear(4, 4), X)
    block = module.processed_module["methods"]["forward"]
    at = block["inputs"] + len(block["steps"])
    block["steps"] += [
        {"op": "aten.split.Tensor", "args": [{"weight": "bias"}, 2]},
        {"op": "python.getitem", "args": [{"value": at}, 1]},
        {"op": "aten.add_.Tensor", "args": [{"value": at + 1}, 1]},
        {"op": "aten.neg.default", "args": [{"weight": "weight"}]},
        {"op": "aten.neg_.default", "args": [{"value": at + 3}]},
    ]
    assert list(remade(module)._required_state().tensors) == ["bias"]


def test_a_backend_that_does_not_name_its_state_has_no_sessions():
    class Echo(backends.Backend):
        def preprocess(self, programs, spec):
            return {}

        def compile(self, processed, spec):
            return dict.fromkeys(spec)

        def execute(self, handle, inputs):
            return inputs

    backends.register_backend("silent_about_state", Echo)
    with pytest.raises(NotImplementedError, match="needs a `state` method"):
        lowered(torch.sin, X, backend="silent_about_state").session()


@pytest.mark.parametrize("name", ["session", "metadata", "reset_state"])
def test_a_method_may_have_the_name_of_a_newer_attribute(name, tmp_path):
    module = backends.lower({name: export(torch.neg, X)}, "reference")
    module.save(tmp_path / "m.tfold")
    for twin in (module, backends.load(tmp_path / "m.tfold"), pickle.loads(pickle.dumps(module))):
        assert getattr(twin, name)(X).sum() == -4


def test_a_check_that_fails_after_a_write_does_not_repeat_the_write(kernel_device):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.ones(4))

        def forward(self, x, seen):
            self.calls += 1
            seen += 2
            return (x * self.calls).sin().sum(1)

    x, seen = X.to(kernel_device), torch.zeros(4, device=kernel_device)
    module = fused(Counter().to(kernel_device), x, seen)
    method = module.processed_module["methods"]["forward"]
    method["slots"] += [{"sizes": [9, 9]}]
    wrong = {"slot": len(method["slots"]) - 1}
    step = {"op": "truefold.conform", "args": [{"value": 0}, wrong, wrong, {"dtype": "float32"}]}
    method["block"]["steps"].append(step)
    module = remade(module)
    fallbacks, plain = [], handle(module)._plain
    handle(module)._plain = lambda *args: fallbacks.append(args) or plain(*args)
    results = [module(x, seen).item() for _ in range(2)]
    assert results == pytest.approx((4 * torch.tensor([2.0, 3.0]).sin()).tolist(), abs=1e-5)
    assert len(fallbacks) == 2 and seen.tolist() == [4] * 4
    assert module.state_dict()["calls"].tolist() == [3] * 4


def test_a_refused_input_changes_no_state(memory):
    program, expected = memory
    module = backends.lower(program, "reference")
    with pytest.raises(backends.InputError):
        module(torch.ones(2, 4))
    torch.testing.assert_close(module(X), expected[0])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 1))
        self.bias, self.spare = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(2))
        self.register_buffer("gain", torch.full((4,), 2.0), persistent=False)
        self.requires_grad_(False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.scale * self.gain, self.bias)


def product(output, *inputs):
    step = {"op": "aten.mul_.Tensor", "args": [{"value": 0}, {"value": 1}]}
    block = {"inputs": 2, "steps": [step], "outputs": [{"value": 2}]}
    described = [[name, "float32", shape] for name, shape in inputs]
    return {"inputs": described, "block": block, "outputs": [output]}


@pytest.fixture
def folded(tmp_path):
    """`Scaled`, with its products folded in two derivations, after a trip through a file."""
    model = Scaled()
    derivations = [
        product("scaled", ("weight", [4, 4]), ("scale", [4, 1])),
        product("folded", ("scaled", [4, 4]), ("gain", [4])),
    ]
    tensors = dict(model.state_dict(), gain=model.gain)
    for each in derivations:
        (tensors[each["outputs"][0]],) = weight_sources.derive(each, tensors, torch.device("cpu"))
    step = {
        "op": "aten.linear.default",
        "args": [{"value": 0}, {"weight": "folded"}, {"weight": "bias"}],
    }
    processed = {
        "weights": {name: tensors[name] for name in ("folded", "bias", "gain")},
        "methods": {"forward": {"inputs": 1, "steps": [step], "outputs": [{"value": 1}]}},
        "sources": {"unused": ["spare"], "constants": ["gain"], "derivations": derivations},
    }
    remade(lowered(torch.sin, X), processed).save(tmp_path / "m.tfold")
    module = backends.load(tmp_path / "m.tfold")
    torch.testing.assert_close(module(X), model(X))
    return module


def test_the_models_state_dict_and_the_modules_own_both_load(folded):
    own, before, session = copy.deepcopy(folded.state_dict()), folded(X), folded.session()
    model = Scaled()
    expected = model(X)
    for state in (model.state_dict(), copy.deepcopy(model).double().state_dict()):
        folded.load_state_dict(state)
        torch.testing.assert_close([folded(X), session(X), model(X)], [expected] * 3)
        folded.load_state_dict(own)
        torch.testing.assert_close(folded(X), before)
    parent = nn.ModuleDict({"part": folded})
    parent.load_state_dict(nn.ModuleDict({"part": model}).state_dict())
    torch.testing.assert_close(folded(X), expected)


def test_a_wrong_state_dict_is_reported_in_the_models_names(folded):
    state, before = Scaled().state_dict(), folded(X)
    for wrong, message in [
        (state | {"scale": torch.ones(4)}, r"scale must be a tensor of torch.Size\(\[4, 1\]\)"),
        ({"weight": state["weight"], "bias": state["bias"]}, "scale must be given too"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            folded.load_state_dict(wrong, strict=False)
        torch.testing.assert_close(folded(X), before)
    report = folded.load_state_dict({"bias": state["bias"], "other": X}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["weight", "scale"], ["other"])


def test_the_state_dict_of_a_wrapped_model_with_a_padded_weight(kernel_device):
    def make():
        return nn.Linear(8, 1025).to(kernel_device, torch.float16).requires_grad_(False)

    x, model = torch.ones(64, 8).to(kernel_device, torch.float16), make()
    module = fused(nn.Sequential(make()), x)
    assert any(len(tensor) == 1032 for tensor in module.state_dict().values())
    module.metadata["state_dict_prefix"] = "0."
    module.load_state_dict(model.state_dict())
    torch.testing.assert_close(module(x), model(x), atol=1e-2, rtol=1e-2)
    assert "bias" in module.load_state_dict({"weight": model.weight}, strict=False).missing_keys


@pytest.mark.parametrize("lower", [lowered, fused])
def test_a_state_dict_may_have_unused_entries_and_lack_constants(kernel_device, lower):
    def make():
        model = nn.Sequential(nn.BatchNorm1d(4), Scaled()).to(kernel_device).eval()
        model[0].running_mean.normal_()
        return model.requires_grad_(False)

    x, model = X.to(kernel_device), make()
    module = lower(make(), x)
    module.load_state_dict(model.state_dict())
    torch.testing.assert_close(module(x), model(x))
    state = {key: value for key, value in model.state_dict().items() if key != "0.running_mean"}
    assert module.load_state_dict(state, strict=False).missing_keys == ["0.running_mean"]


def test_a_module_lowered_in_training_mode_refuses_eval(tmp_path):
    module = lowered(torch.sin, X)
    assert not module.training and module.train().eval() is module
    with pytest.warns(UserWarning, match="training mode, so it keeps its batch_norm, dropout"):
        lowered(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), X.repeat(2, 1)).save(
            tmp_path / "m.tfold"
        )
    loaded = backends.load(tmp_path / "m.tfold")
    with pytest.raises(RuntimeError, match=r"exported in training mode.*call model\.eval\(\)"):
        nn.Sequential(loaded).eval()
    assert loaded.train().training


@torch.library.custom_op("truefold_state_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(torch.empty_like)


def test_a_custom_operator_runs_between_kernels(kernel_device):
    x = X.to(kernel_device)
    module = fused(lambda x: triple(x.sin() + 1).cos() * 2, x)
    assert len(kernels(module)) == 2
    torch.testing.assert_close(module(x), (3 * (x.sin() + 1)).cos() * 2)


def test_a_custom_operator_runs_only_if_it_is_allowed_by_name(tmp_path):
    path, name = tmp_path / "m.tfold", "truefold_state_tests::triple"
    lowered(lambda x: triple(x), X).save(path)
    loaded = backends.load(path, allow_operators=[name])
    for twin in (loaded, loaded.session(), copy.deepcopy(loaded)):
        assert twin(X).sum() == 12
    for allowed in ((), ["truefold_state_tests::other"]):
        with pytest.raises(backends.FormatError, match=f"not allowed: .*{name}.*allow_operators"):
            backends.load(path, allow_operators=allowed)

    parts = files.entries(path)
    unlisted = files.edited(parts, "manifest.json", lambda m: m.pop("custom_operators"))
    with pytest.raises(backends.FormatError, match="not on the allowlist"):
        backends.load(files.write(path, unlisted))
    for other, error, message in [
        ("aten::from_file", backends.FormatError, "not on the allowlist"),
        ("absent::op", backends.BackendUnavailableError, "import what defines it"),
    ]:
        program = parts["program.json"].replace(
            *(x.replace("::", ".").encode() for x in (name, other))
        )
        manifest = json.loads(parts["manifest.json"]) | {"custom_operators": [other]}
        changed = files.replaced(parts, "manifest.json", json.dumps(manifest).encode())
        files.write(path, files.replaced(changed, "program.json", program))
        with pytest.raises(error, match=message):
            backends.load(path, allow_operators=[other])


def test_a_file_has_the_newer_version_only_if_it_needs_it(tmp_path):
    def version():
        module.save(tmp_path / "m.tfold")
        with tfold.opened(tmp_path / "m.tfold") as file:
            return file.version

    module = lowered(nn.Linear(4, 4), X)
    assert version() == 1
    module.metadata["owner"] = "tests"
    assert version() == 2
    module.metadata["owner"] = {1}
    with pytest.raises(TypeError, match=r"metadata\['owner'\] is \{1\}; only dicts"):
        version()
