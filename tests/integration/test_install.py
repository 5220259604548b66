"""truefold installed by pip into a new environment, and used far from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.integration.checkout import LIBRARIES, ROOT, copy_to, sources

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]

USE = """
import importlib.util, sys, torch
from truefold import backends, compat, frameguard, optim, reductions, symshape

for library in (backends, compat, frameguard, optim, reductions, symshape):
    assert library.__file__.startswith(sys.prefix), library
    assert not importlib.util.find_spec(library.__name__.removeprefix("truefold."))

x = torch.tensor([1.0, 5.0, 5.0, 0.0], requires_grad=True)
assert frameguard.guarded(reductions.argmax)(x) == 1
reductions.sum(x).backward()
optim.Adam([x], lr=0.5).step()
torch.testing.assert_close(x.detach(), torch.tensor([0.5, 4.5, 4.5, -0.5]))
assert symshape.evaluate(symshape.ShapeEnv().symbol("n", hint=7) // 2, {"n": 9}) == 4
if compat.features().triton:
    # The compiler's child process must find the installed package too.
    assert reductions.precompile(reductions.argmax, x.detach(), arch="sm_90")[0].cubin
backends.lower(torch.export.export(torch.nn.ReLU(), (x.detach(),)), "reference").save("m.tfold")
assert backends.load("m.tfold")(x.detach()).min() == 0
"""

TYPED = """
from truefold import backends, compat, frameguard, optim, reductions, symshape

reveal_type(backends.load("m.tfold"))
reveal_type(compat.features().tl_reduce)
reveal_type(frameguard.snapshot())
reveal_type(reductions.explain(print).kernels)
reveal_type(symshape.ShapeEnv().symbol("n", hint=7))
n = symshape.ShapeEnv().symbol("n", hint=7)
reveal_type((n + 7) // 8)
reveal_type(n * 0.5)
reveal_type(symshape.evaluate(n + 1, {"n": 9}))
optim.AdamW([], rounding="up")
"""


def run(*command, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """The `bin` of a new environment that has `requirement`, and borrows this one's torch."""
    venv.create(folder / "env", symlinks=True)
    (site,) = (folder / "env").glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    run(folder / "env/bin/python", "-m", "pip", "install", *OFFLINE, requirement, cwd=folder)
    return folder / "env" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source, folder = copy_to(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, cwd=folder)
    shutil.rmtree(source)
    (built,) = folder.glob("truefold-*-py3-none-any.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("from_wheel"))


@pytest.fixture
def from_git(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    source = copy_to(tmp_path_factory.mktemp("repository"))
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run("git", *settings, *command, cwd=source)
    return install(f"git+{source.as_uri()}", tmp_path_factory.mktemp("from_git"))


def test_the_wheel_holds_every_source_and_py_typed_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    files = [file for each in LIBRARIES for file in (*sources(each), ROOT / each / "py.typed")]
    assert shipped == {"truefold" / file.relative_to(ROOT) for file in files}


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_every_library_and_the_command_work(origin, request, tmp_path):
    programs = request.getfixturevalue(origin)
    run(programs / "python", "-c", USE, cwd=tmp_path)
    assert "reference" in run(programs / "truefold", "inspect", "m.tfold", cwd=tmp_path)


def test_a_users_mypy_sees_real_types(from_wheel, tmp_path):
    pytest.importorskip("mypy", reason="this leg has no mypy")
    (tmp_path / "user.py").write_text(TYPED)
    # Reading torch's own annotations takes mypy most of a minute.
    skipped = "torch.*,numpy.*,triton.*,safetensors.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{skipped}]\nfollow_imports = skip\n")
    said = run(from_wheel / "python", "-m", "mypy", "user.py", cwd=tmp_path, check=False)
    expected = [
        "LoweredModule",
        "bool",
        "Snapshot",
        "KernelSource",
        "SymInt",
        "int | truefold.symshape.wrappers.SymInt",
        "float | truefold.symshape.wrappers.SymFloat",
        'int"',
        "arg-type",
        "1 error",
    ]
    lines = said.splitlines()
    assert len(lines) == len(expected), said
    assert all(word in line for word, line in zip(expected, lines, strict=True)), said
