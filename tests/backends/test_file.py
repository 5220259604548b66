"""The .tfold format: sound files, damaged ones and hostile ones. It needs the runtime alone."""

import builtins
import contextlib
import json
import os
import pickle
import random
import struct
import zipfile

import pytest
import safetensors.torch
import torch

from tests.backends import files
from tests.harness.depth import examples
from tests.harness.process import run_python
from truefold.backends import runtime
from truefold.backends.runtime.format import archive, document, tfold

X = torch.tensor([[1.0, 0.0, 2.0]])
OPTIONS = {"gain": 2, "shift": torch.tensor([[0.5]])}
# x @ w is [8, 11]; times w.T, [11, 49, 87]; plus 1, doubled, plus 0.5.
Y = [[24.5, 100.5, 176.5]]

REFUSALS = (runtime.FormatError, runtime.BackendUnavailableError)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tfold"


def answer(path):
    result = runtime.load(path)(X, options=OPTIONS)
    return result["y"].tolist(), result["calls"].item()


def refused(path, parts, words, **options):
    with pytest.raises(runtime.FormatError, match=words) as caught:
        runtime.load(files.write(path, parts, **options))
    assert str(caught.value).startswith(f"{path}: ")


def stored(path, processed):
    """`processed`, after a trip through a file."""
    header = tfold.Header("none", "cpu", {"forward": {}}, {"forward": {}})
    tfold.write(path, header, document.encode(processed))
    with tfold.opened(path) as file:
        return document.decode(file.document())


def test_there_is_a_file_of_every_format_version_and_it_runs():
    for version in range(1, tfold.VERSION + 1):
        assert answer(files.VERSION_1.with_name(f"version{version}.tfold")) == (Y, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["tl_reduce", "mask_and_sum"])
def test_a_file_lowered_with_no_gpu_runs_on_one(form):
    module = runtime.load(files.VERSION_1.with_name(f"version1_{form}.tfold"))
    (kernel,) = module.processed_module["kernels"]
    assert ("tl.reduce(" in kernel["text"]) == (form == "tl_reduce")
    for batch in (1, 7, 100):
        x = torch.randn(batch, 24, generator=torch.Generator().manual_seed(batch))
        torch.testing.assert_close(module(x.cuda()), files.Ranker()(x), check_device=False)


@pytest.mark.gpu
def test_running_kernels_imports_no_compiler():
    code = f"""
        import sys, torch
        from truefold import backends
        module = backends.load("{files.VERSION_1.with_name("version1_tl_reduce.tfold")}")
        module(torch.ones(3, 24, device="cuda"))
        print({{"triton", "sympy", "torch._dynamo", "torch._inductor"}} & set(sys.modules))
    """
    assert run_python(code) == "set()"


def test_a_file_of_kernels_is_never_interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = files.VERSION_1.with_name("version1_tl_reduce.tfold")
    with pytest.raises(runtime.BackendUnavailableError, match="it needs an NVIDIA GPU"):
        runtime.load(path)
    with pytest.raises(runtime.BackendUnavailableError, match="runs on cuda, not on cpu"):
        runtime.load(path, "cpu")


@pytest.mark.parametrize("original", [files.VERSION_1, files.VERSION_2])
def test_saving_what_was_loaded_gives_the_same_bytes(path, original):
    runtime.load(original).save(path)
    assert path.read_bytes() == original.read_bytes()


def test_other_tools_can_read_it_and_repack_it(path):
    parts = files.entries()
    weights = safetensors.torch.load(parts["weights.safetensors"])
    assert weights.keys() == {"weight", "calls"}  # Its transpose is not stored again.
    assert weights["weight"].tolist() == [[0, 1], [2, 3], [4, 5]]
    parts = files.replaced(
        parts, "weights.safetensors", safetensors.torch.save(weights, {"a": "b"})
    )
    assert answer(files.write(path, parts, zipfile.ZIP_DEFLATED)) == (Y, 1)


def test_any_nest_of_plain_values_comes_back(path):
    nest = {"$tensor": [(), (1, -0.0, float("-inf"))], 3: {None: b"\0", "é\ud800": [b"", True]}}
    assert repr(stored(path, nest)) == repr(nest)
    with pytest.raises(TypeError, match=r"processed_module\['a'\]\[0\] is \{1\}; only dicts"):
        stored(path, {"a": [{1}]})
    with pytest.raises(TypeError, match="'w' cannot be stored"):
        stored(path, {"w": torch.ones(1).to_sparse()})


def test_tensors_of_every_dtype_and_layout_come_back(path):
    names = "bool uint8 int16 uint32 int64 float8_e5m2 bfloat16 float64 complex64 complex128"
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in names.split()} | {
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 3),
        "empty complex": torch.ones(0, 3, dtype=torch.complex64),
        "channels last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "expanded": torch.randn(3).expand(1000, 3),
        "column": torch.randn(1000, 100)[:3, 7],
        "one of a column": torch.randn(9, 9)[:1, 7],
        "conjugate": torch.tensor([1j]).conj(),
        "__metadata__": torch.ones(1),
    }
    back = stored(path, tensors)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)
    assert back["channels last"].stride() == tensors["channels last"].stride()
    assert len(files.entries(path)["weights.safetensors"]) < 2000
    safetensors.torch.load(files.entries(path)["weights.safetensors"])


def test_tensors_that_overlap_are_stored_once_and_still_overlap(path):
    memory = torch.arange(1000.0)
    views = [memory[10:600], memory[500:].view(20, 25).t(), memory.view(torch.uint8)[41:99]]
    back = stored(path, [*views, views[0]])
    assert len(files.entries(path)["weights.safetensors"]) < 4200
    for each in (views, back):
        each[0].neg_()
    torch.testing.assert_close(back, [*views, views[0]])


def test_weights_are_aligned_and_writing_to_them_leaves_the_file_alone(path):
    back = stored(path, [torch.ones(3).bool(), torch.ones(4096), torch.ones(1), torch.ones(16)])
    before = path.read_bytes()
    assert [back[i].data_ptr() % 64 for i in (1, 3)] == [0, 0]
    back[1].zero_()
    assert path.read_bytes() == before
    path.write_bytes(b"")
    assert back[3].sum() == 16


def test_weights_of_many_pieces_in_a_zip64(path, monkeypatch):
    monkeypatch.setattr(archive, "PIECE_BYTES", 1000)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5000)
    weights = [torch.randn(1234), torch.randn(77, 31)]
    torch.testing.assert_close(stored(path, weights), weights)
    data = bytearray(path.read_bytes())
    assert b"PK\x06\x06" in data
    data[9000] ^= 1
    path.write_bytes(data)
    for read in (tfold.File.document, tfold.File.outline):
        with pytest.raises(runtime.FormatError, match="was altered"), tfold.opened(path) as file:
            read(file)


@pytest.mark.skipif(
    not os.environ.get("TRUEFOLD_TEST_LARGE"),
    reason="takes 5 GB of memory and of disk; set TRUEFOLD_TEST_LARGE=1",
)
def test_weights_over_4_gb(path):
    large = torch.zeros(2**32 + 64, dtype=torch.uint8)
    large[[0, 2**31, 2**32 + 63]] = 7
    processed = document.encode({"large": large, "after": torch.arange(3), "blob": b"end"})
    tfold.write(path, tfold.Header("none", "cpu", {"f": {}}, {"f": {}}), processed)
    del large, processed
    with tfold.opened(path) as file:
        back = document.decode(file.document())
    path.unlink()
    assert back["large"][[0, 1, 2**31, 2**32, 2**32 + 63]].tolist() == [7, 0, 7, 0, 7]
    assert back["after"].tolist() == [0, 1, 2] and back["blob"] == b"end"


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    module = runtime.load(files.VERSION_1)
    with pytest.raises(KeyboardInterrupt):
        module.save(path, progress=interrupt)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"
    with pytest.raises(FileNotFoundError, match=r"nowhere/m\.tfold"):
        module.save(path.parent / "nowhere" / "m.tfold")
    with pytest.raises(OSError, match="not a regular file"):
        module.save(path.parent)


def test_saving_keeps_a_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest.tfold")).symlink_to(path)
    runtime.load(files.VERSION_1).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and answer(path) == (Y, 1)


def test_what_is_not_a_tfold_file(path):
    for content in (b"", b"hello", pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(runtime.FormatError, match="it is not a zip"):
            runtime.load(path)
    torch.save({}, path)
    with pytest.raises(runtime.FormatError, match=r"not a \.tfold file"):
        runtime.load(path)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(runtime.FormatError, match="not a regular file"):
        runtime.load(pipe)


def test_every_truncation_is_refused(path):
    data = files.VERSION_1.read_bytes()
    for length in range(2, len(data), examples(brief=41, deep=3)):
        path.write_bytes(data[:length])
        with pytest.raises(runtime.FormatError, match="truncated"):
            runtime.load(path)


@pytest.mark.parametrize("name", files.entries())
def test_a_missing_or_altered_entry_is_named(path, name):
    parts = files.entries()
    refused(path, {k: v for k, v in parts.items() if k != name}, f"'{name}' is missing")
    altered = parts[name][:-1] + b"?" if name != "manifest.json" else parts[name] + b" "
    refused(path, parts | {name: altered}, f"{name.replace('sha256', 'json')} was altered")


def test_an_entry_that_the_manifest_does_not_account_for(path):
    parts = files.entries()
    refused(path, parts | {"../data.pkl": b""}, r"'\.\./data\.pkl' is not in the manifest")
    refused(path, parts | {"program.json": b"{}"}, "has 2 bytes, but the manifest says")
    with zipfile.ZipFile(files.write(path, parts), "a") as zipped, pytest.warns(UserWarning):
        zipped.writestr("program.json", b"{}")
    with pytest.raises(runtime.FormatError, match="the same name"):
        runtime.load(path)


def test_a_newer_file_says_to_upgrade(path):
    refused(path, {"manifest.json": '{"format": "tfold", "version": 3}'}, "version 3.*upgrade")


def test_an_unknown_backend_is_named(path):
    parts = files.edited(files.entries(), "manifest.json", lambda m: m.update(backend="os.path"))
    with pytest.raises(runtime.BackendUnavailableError, match=r"'os\.path'; the known ones are"):
        runtime.load(files.write(path, parts))


@pytest.mark.parametrize("name", ["manifest.json", "program.json", "weights.safetensors"])
@pytest.mark.parametrize("surplus", [10, 10_000_000])
def test_an_entry_that_inflates_past_its_declared_size(path, name, surplus):
    parts = files.entries()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        for each, data in parts.items():
            zipped.writestr(each, data + b" " * surplus * (each == name))
        zipped.getinfo(name).file_size = len(parts[name])
    with pytest.raises(runtime.FormatError, match=f"{name} inflates past its declared size"):
        runtime.load(path)


def test_limits(path):
    parts = files.entries()
    refused(path, parts | {"manifest.json": b" " * (4 << 20) + b"{}"}, "over the limit of 4194304")
    refused(path, files.replaced(parts, "manifest.json", b"[" * 100_000), "nested too deeply")
    refused(path, files.replaced(parts, "program.json", b"[" * 100_000), "nested too deeply")
    refused(path, parts | {f"{i:>60000}": b"" for i in range(70)}, "directory.*over the limit")
    header = struct.pack("<Q", 2**40)
    refused(path, files.replaced(parts, "weights.safetensors", header), "header.*over the limit")
    changes = {
        "257 methods": lambda m: m.update(methods={f"m{i}": {} for i in range(257)}),
        "blobs, over the limit": lambda m: m["entries"].update(dict.fromkeys(range(20_000))),
        "program.json has.*limit": lambda m: m["entries"]["program.json"].update(size=2**40),
    }
    for words, change in changes.items():
        refused(path, files.edited(parts, "manifest.json", change), words)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("weights.safetensors", b"")
        zipped.getinfo("weights.safetensors").file_size = 2**40
    with pytest.raises(runtime.FormatError, match="would inflate to 1099511627776 bytes"):
        runtime.load(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda block: block.update(padding=[[]] * 2_100_000), "JSON values, over the limit"),
        (lambda block: block["steps"].extend([0] * 140_000), "more steps than the limit"),
        (lambda block: block.update(more=[{"inputs": 60_000, "steps": []}] * 3), "more steps"),
        (lambda block: block["steps"][0]["args"].append([None] * 600_000), "more arguments"),
    ],
)
def test_a_small_file_cannot_ask_for_a_huge_program(path, change, words):
    parts = files.edited(files.entries(), "program.json", lambda p: change(p["methods"]["forward"]))
    refused(path, parts, words, compression=zipfile.ZIP_DEFLATED)
    assert path.stat().st_size < 30_000


def test_what_could_not_be_loaded_is_not_saved(path):
    with pytest.raises(runtime.FormatError, match="more steps than the limit"):
        stored(path, {"inputs": 1, "steps": [None] * document.MAX_STEPS})
    assert not path.exists()


def test_version_2_lists_empty_state_and_keeps_metadata(path):
    module, parts = runtime.load(files.VERSION_2), files.entries(files.VERSION_2)
    assert module.metadata == {"example": {"blob": b"\0\1", "list": [1.5, None]}}
    assert "recent" not in safetensors.torch.load(parts["weights.safetensors"])
    assert torch.equal(module.state_dict()["recent"], torch.zeros(64, 3))
    for listed, words in [
        (["float32", [2**20, 2**20]], "the empty state has .* over the limit"),
        (["float32", [-1]], "whole number"),
        (["object", [1]], "not a dtype"),
    ]:
        zeros = {"zeros": {"recent": listed}}
        refused(path, files.edited(parts, "manifest.json", lambda m, z=zeros: m.update(z)), words)
    for annex in (b"[]", b'{"metadata": 1}', b'{"initial": {"calls": 1}}'):
        refused(path, files.replaced(parts, "annex.json", annex), "is malformed")


def test_a_module_pickled_by_the_first_release_runs():
    module = torch.load(files.VERSION_1.with_name("version1.pt"), weights_only=False)
    session = module.eval().session()
    results = [each(X, options=OPTIONS) for each in (module, module, session)]
    assert [(each["y"].tolist(), each["calls"]) for each in results] == [(Y, 2), (Y, 3), (Y, 2)]
    assert module.metadata == {}


def with_step(step):
    def change(program):
        program["methods"]["forward"]["steps"].append(step)

    return files.edited(files.entries(), "program.json", change)


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.set_.source_Storage",
        "aten.resize_.default",
        "aten._unsafe_index.Tensor",
        "aten.__class__.default",
        "prims.add.default",
        "python.eval",
        "os.system",
        "truefold.launch",
    ],
)
def test_an_operator_off_the_allowlist_is_refused_at_load(path, op):
    step = {"op": op, "args": []}
    refused(path, with_step(step), "is not on the allowlist")
    block = {"block": {"inputs": 0, "steps": [step], "outputs": []}}
    refused(path, with_step({"op": "python.cond", "args": [False, block]}), "not on the allowlist")


@pytest.mark.parametrize("overload", ["str", "op", "overloads", "__call__", "", "a b"])
def test_only_dispatcher_overloads_are_found(path, overload):
    refused(path, with_step({"op": f"aten.add.{overload}", "args": []}), "has no operator")


def test_no_text_of_the_file_is_compiled_or_unpickled(path, monkeypatch):
    marker, sources, real_compile = "print('MARKER')", [], compile
    parts = with_step({"op": "python.eq", "args": [marker, [marker]]})
    manifest = parts["manifest.json"].replace(b"batch", marker.encode())
    files.write(path, files.replaced(parts, "manifest.json", manifest))
    assert answer(path) == (Y, 1)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    monkeypatch.setattr(
        builtins,
        "compile",
        lambda text, *a, **k: sources.append(text) or real_compile(text, *a, **k),
    )
    assert answer(path) == (Y, 1)
    assert sources and not [text for text in sources if "MARKER" in str(text)]
    step = {"op": "aten.add.Tensor", "args": [], "kwargs": {f"alpha={marker},alpha": 1}}
    refused(path, with_step(step), "has no keyword")
    refused(path, with_step({"op": "python.neg", "args": [{"value": marker}]}), "whole number")


def test_a_view_cannot_reach_past_its_tensor(path):
    def change(program):
        program["weights"]["transposed"]["offset"] = 1

    refused(path, files.edited(files.entries(), "program.json", change), "reaches past the end")


def test_fuzzed_bytes_are_refused_or_change_nothing(path):
    rng, outcomes = random.Random(0), set()
    deflated = files.write(path, files.entries(), zipfile.ZIP_DEFLATED).read_bytes()
    for _ in range(examples(brief=500, deep=4000)):
        data = bytearray(rng.choice([deflated, files.VERSION_1.read_bytes()]))
        for _ in range(rng.randint(1, 3)):
            # Half of the damage goes to the directory, where no hash would show it.
            at = rng.randrange(rng.choice([0, len(data) - 300]), len(data))
            patch = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, b"\0" * 4, b""])
            data[at : at + (len(patch) or 3)] = patch
        path.write_bytes(data)
        try:
            assert answer(path) == (Y, 1)
            outcomes.add("harmless")
        except runtime.FormatError:
            outcomes.add("refused")
    assert outcomes == {"harmless", "refused"}


def mutate(rng, root):
    """Replaces, removes or swaps one value somewhere in a JSON document."""
    places, waiting = [], [root]
    while waiting:
        parent = waiting.pop()
        for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            waiting += [parent[key]] * isinstance(parent[key], dict | list)
    (parent, key), (donor, donor_key) = rng.choices(places, k=2)
    junk = [None, True, -1, 0, 1, 5, 2**31, 2**64, 1.5, "", "cpu", "tuple", [], [[]], {}, {"a": 1}]
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = json.loads(json.dumps(rng.choice([rng.choice(junk), donor[donor_key]])))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["manifest.json", "program.json", "weights.safetensors"])
def test_fuzzed_structure_with_the_right_hashes_is_refused_cleanly(path, name):
    rng, parts, refusals = random.Random(name), files.entries(), 0
    rounds = examples(brief=200, deep=1200)
    for _ in range(rounds):
        if name.endswith(".json"):
            changed = files.edited(parts, name, lambda value: mutate(rng, value))
        else:
            (length,) = struct.unpack_from("<Q", parts[name])
            mutate(rng, header := json.loads(parts[name][8 : 8 + length]))
            text = json.dumps(header).encode()
            data = struct.pack("<Q", len(text)) + text + parts[name][8 + length :]
            changed = files.replaced(parts, name, data)
        try:
            module = runtime.load(files.write(path, changed))
        except REFUSALS:
            refusals += 1
            continue
        # It is now some other program. That may fail as any model can, but not crash.
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError, OverflowError):
            module(X, options=OPTIONS)
    assert rounds // 2 < refusals < rounds
