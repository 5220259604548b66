"""The `truefold` command, mostly in this process to save starting torch again and again."""

import io
import json
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

from tests.backends import decoders
from tests.harness.process import python_env
from truefold import backends
from truefold.cli import display
from truefold.cli.main import main
from truefold.compat import versions


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x, *, extra, mode):
        y = self.linear(x) + extra["bias"]
        return {"scores": y.t(), "rest": (y.argmax(-1), None, x.shape[0])}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("cli"), Model()
    batch = torch.export.Dim("batch", min=1, max=9)
    program = torch.export.export(
        model,
        (torch.ones(4, 3),),
        {"extra": {"bias": torch.ones(2)}, "mode": "fast"},
        dynamic_shapes={"x": {0: batch}, "extra": {"bias": None}, "mode": None},
    )
    torch.export.save(program, folder / "model.pt2")
    backends.lower(program, "reference").save(folder / "model.tfold")
    x, bias = torch.randn(6, 3), torch.randn(2)
    safetensors.torch.save_file({"x": x, "extra['bias']": bias}, folder / "in.safetensors")
    safetensors.torch.save_file({"x": x}, folder / "few.safetensors")
    safetensors.torch.save_file({"x": x.repeat(2, 1), "extra['bias']": bias}, folder / "big.st")
    torch.save(model(x, extra={"bias": bias}, mode="fast")["scores"].detach(), folder / "scores.pt")
    (folder / "cut.tfold").write_bytes((folder / "model.tfold").read_bytes()[:500])
    return folder


@pytest.fixture
def truefold(folder, monkeypatch, capsys):
    def run(line, *more):
        with pytest.raises(SystemExit) as caught:
            main(["truefold", *line.split(), *more])
        return caught.value.code, *capsys.readouterr()

    monkeypatch.chdir(folder)
    return run


def test_lower_then_run(truefold, tmp_path):
    file, results = tmp_path / "new.tfold", tmp_path / "out.safetensors"
    status, out, _ = truefold(f"lower model.pt2 again=model.pt2 -o {file} --json")
    assert status == 0 and json.loads(out)["methods"] == ["forward", "again"]
    status, out, _ = truefold(f"run {file} -i in.safetensors -o {results} --method again")
    assert status == 0 and "output['scores']: float32[2, 6]" in out
    tensors, scores = safetensors.torch.load_file(results), torch.load("scores.pt")
    expected = {
        "['scores']": scores,
        "['rest'][0]": scores.argmax(0),
        "['rest'][2]": torch.tensor(6),
    }
    torch.testing.assert_close(tensors, {f"output{k}": v for k, v in expected.items()})


def test_inspect(truefold):
    status, out, _ = truefold("inspect model.tfold")
    assert status == 0
    for line in ("x: float32[batch, 3]", "batch: 1 to 9", "size: 32 bytes", "linear.default: 1"):
        assert line in out
    report = json.loads(truefold("inspect model.tfold --json")[1])
    assert report["weights"] == {"tensors": {"float32": 2}, "size_bytes": 32}
    assert report["methods"]["forward"]["inputs"]["mode"] == "'fast'"


def test_inspect_shows_kernels_and_what_was_left(truefold, tmp_path):
    file, spec = tmp_path / "fused.tfold", '{"archs":["sm_90"]}'
    assert truefold(f"lower model.pt2 -o {file} --backend triton --spec {spec}")[0] == 0
    status, out, _ = truefold(f"inspect {file}")
    assert status == 0
    for line in ("architectures: sm_90", "operations: add, argmax", "why: it is a matrix product"):
        assert line in out


def test_doctor_gives_each_route_and_why(truefold, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    report = json.loads(truefold("doctor --json")[1])
    assert report["versions"]["torch"] == torch.__version__
    assert len(report["gpus"]) == torch.cuda.device_count()
    assert report["routes"]["optim"]["cpu"].startswith("aten (the tensor is on the CPU")
    assert report["routes"]["backends"]["reference"].startswith("runs on cpu")
    monkeypatch.setenv("TRUEFOLD_DISABLE", "triton")
    status, out, _ = truefold("doctor")
    assert status == 0 and "tl_reduce: no" in out and "but not to triton" in out


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "required: COMMAND"),
        ("frobnicate", 2, "invalid choice"),
        ("lower model.pt2", 2, "required: -o"),
        ("inspect absent.tfold", 1, "absent.tfold: No such file"),
        ("inspect cut.tfold", 1, "cut.tfold: the zip is truncated"),
        ("inspect model.pt2", 1, "not a .tfold file"),
        ("lower in.safetensors -o made", 1, "is not what torch.export.save writes"),
        ("lower model.tfold -o made", 1, "is not what torch.export.save writes"),
        ("lower scores.pt -o made", 1, "it holds no exported program"),
        ("lower model.pt2 -o made --backend tpu", 1, "the known ones are"),
        ("lower model.pt2 -o made --spec {", 1, "--spec is not JSON"),
        ('lower model.pt2 -o made --spec {"x":1}', 1, "has no option 'x'"),
        ("lower model.pt2 model.pt2 -o made", 1, "METHOD=FILE"),
        ("lower model.pt2 -o nowhere/made", 1, "there is no folder nowhere"),
        ("lower model.pt2 -o model.pt2", 1, "it is also an input"),
        ("run model.tfold -o made", 1, "there is no --input"),
        ("run model.tfold -i few.safetensors -o made", 1, "but few.safetensors has ['x']"),
        ("run model.tfold -i model.pt2 -o made", 1, "is not a safetensors file"),
        ("run model.tfold -i absent.st -o made", 1, "absent.st: No such file"),
        ("run model.tfold -i . -o made", 1, ". is a folder"),
        ("run model.tfold -i big.st -o made", 1, "dim 0 is 12, but batch <= 9"),
        ("run model.tfold -i in.safetensors -o made --method f", 1, "pass --method forward"),
        ("run model.tfold -i in.safetensors -o made --device meta", 1, "not on meta"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(truefold, folder, line, status, words):
    before = sorted(folder.iterdir())
    got, out, err = truefold(line, *["--quiet"] * (status == 1))
    assert (got, out, err.count("\n")) == (status, "", 1) and words in err
    assert sorted(folder.iterdir()) == before


def test_an_error_is_json_too(truefold):
    status, out, _ = truefold("inspect cut.tfold --json")
    assert status == 1 and "truncated" in json.loads(out)["error"]
    status, out, _ = truefold("inspect --json")
    assert status == 2 and "required: FILE.tfold" in json.loads(out)["error"]


def test_lower_names_the_class_that_it_lacks(truefold, tmp_path):
    script = """
import dataclasses, torch

@dataclasses.dataclass
class Scores:
    logits: torch.Tensor

class Model(torch.nn.Module):
    def forward(self, x):
        return Scores(x + 1)

torch.export.register_dataclass(Scores, serialized_type_name="elsewhere.Scores")
torch.export.save(torch.export.export(Model(), (torch.ones(2),)), "foreign.pt2")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    status, _, err = truefold(f"lower {tmp_path}/foreign.pt2 -o {tmp_path}/made --quiet")
    assert (status, err.count("\n")) == (1, 1) and "elsewhere.Scores" in err


def test_doctor_says_when_a_version_is_newer_than_any_tested(truefold, monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", {"torch": "99.0", "Triton": "99.0"})
    assert "newer than" not in truefold("doctor")[1]
    monkeypatch.setitem(versions.NEWEST_TESTED, "torch", "1.13")
    assert "is newer than any that truefold is tested with (1.13)" in truefold("doctor")[1]


def test_version(truefold):
    version = json.loads(truefold("doctor --json")[1])["versions"]["truefold"]
    assert truefold("--version")[:2] == (0, f"truefold {version}\n")


@pytest.mark.parametrize("command", ["", "doctor", "lower", "inspect", "run"])
def test_help(truefold, command):
    status, out, _ = truefold(f"{command} --help")
    assert status == 0 and out.startswith(f"usage: truefold {command}")


def test_help_needs_no_torch_and_run_no_compiler(folder, tmp_path):
    def imported(*words):
        command = [sys.executable, "-X", "importtime", "-m", "truefold.cli", *words]
        done = subprocess.run(command, env=python_env(), cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert "torch" not in imported("--help")
    modules = imported("run", "model.tfold", "-i", "in.safetensors", "-o", str(tmp_path / "out"))
    assert "truefold.backends.runtime.module" in modules
    assert not modules & {"triton", "sympy", "truefold.backends.compiler.graph.flat"}


def test_long_work_shows_progress_and_short_work_does_not(monkeypatch):
    stream = io.StringIO()
    with display.Progress(stream).stage("blinking"):
        pass
    monkeypatch.setattr(display, "_PATIENCE_SECONDS", 0.01)
    with display.Progress(stream).stage("writing") as tell:
        tell(500_000, 2_000_000)
        deadline = time.monotonic() + 30
        while not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert stream.getvalue().startswith("writing: 25% of 2.0 MB, ")


def test_text_from_a_file_cannot_drive_the_terminal():
    assert display.text({"\x1b[2J": ["a\nb c"]}) == "\\x1b[2J:\n  - a\\nb c"


def test_generate_streams_text_and_refuses_bad_prompts(truefold, tmp_path, monkeypatch):
    pytest.importorskip("tokenizers", reason="text needs tokenizers")
    decoders.echo().save(file := tmp_path / "echo.tfold")
    status, out, err = truefold(f"generate {file} --chat", "日本 🌈", "b")
    assert (status, out) == (0, "日本 🌈\n\nb\n") and "tokens a second" in err
    assert truefold(f"generate {file} -q --ids 7,8,256")[1:] == ("7 8 256 \n", "")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\r\nb\r\n")))
    assert truefold(f"generate {file} --chat -")[1] == "a\nb\n"
    for words, cause in [
        (["x" * 256], "does not fit"),
        (["a", "b", "c"], "3 prompts, and the module was lowered for at most 2"),
        (["--system", "a", "b"], "needs --chat"),
        (["--top-p", "2", "a"], "top_p is None, or over 0"),
    ]:
        status, out, err = truefold(f"generate {file}", *words)
        assert (status, out) == (1, "") and cause in err


def test_a_custom_operator_is_imported_and_allowed_by_name(truefold, tmp_path, monkeypatch):
    (tmp_path / "cli_halving.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('cli_halving::half', mutates_args=())\n"
        "def half(x: torch.Tensor) -> torch.Tensor: return x / 2\n"
        "half.register_fake(torch.empty_like)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "No module named 'cli_absent'" in truefold("inspect model.tfold --import cli_absent")[2]
    assert truefold("inspect model.tfold --import cli_halving")[0] == 0

    class Halving(torch.nn.Module):
        def forward(self, x):
            return torch.ops.cli_halving.half(x)

    program = torch.export.export(Halving(), (torch.ones(6, 3),))
    backends.lower(program, "reference").save(tmp_path / "m.tfold")
    line = f"run {tmp_path}/m.tfold -i few.safetensors -o {tmp_path}/out"
    assert "not allowed: ['cli_halving::half']" in truefold(line)[2]
    assert truefold(f"{line} --allow-operator cli_halving::half")[0] == 0
    given, result = map(safetensors.torch.load_file, ["few.safetensors", tmp_path / "out"])
    assert torch.equal(result["output"], given["x"] / 2)
