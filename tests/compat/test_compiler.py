"""The compiler and its disk cache."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.harness.process import python_env, run_python
from truefold import compat
from truefold.compat import compiler, disk_cache, versions, worker
from truefold.compat.kernel import KernelSource, Param

needs_triton = pytest.mark.skipif(not compat.features().triton, reason="needs a Triton")

COPY = KernelSource(
    "copy",
    "@triton.jit\n"
    "def copy(x, y, n):\n"
    "    i = tl.arange(0, 1024)\n"
    "    tl.store(y + i, libdevice.tanh(tl.load(x + i, mask=i < n)), mask=i < n)\n",
    (Param("x", "*fp32", True), Param("y", "*fp32", True), Param("n", "i32", True)),
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """The calls that reach Triton."""
    calls, call = [], worker.call
    monkeypatch.setattr(worker, "call", lambda *args: calls.append(args) or call(*args))
    return calls


@needs_triton
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_it_gives_a_cubin_and_portable_ptx(arch):
    binary = compiler.compile_kernel(COPY, arch)
    assert binary.cubin.startswith(b"\x7fELF") and binary.entry.encode() in binary.cubin
    assert re.search(r"\.target sm_\d+\n", binary.ptx)
    assert binary.threads == 128 and 0 <= binary.hidden_params <= 2
    assert compiler.decode(compiler.encode(binary)) == binary


@needs_triton
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_kernel_that_starts_early_waits_before_it_reads(arch):
    binary = compiler.compile_kernel(dataclasses.replace(COPY, leads=True, follows=True), arch)
    possible = arch == "sm_90" and compat.features().triton_version.release >= (3, 4)
    order = re.findall(r"griddepcontrol\.\w+|ld\.global", binary.ptx)
    chained = order[:2] == ["griddepcontrol.wait", "griddepcontrol.launch_dependents"]
    assert binary.follows == chained == possible


@needs_triton
def test_promised_alignment_gives_vector_loads():
    unaligned = dataclasses.replace(COPY, params=tuple(Param(p.name, p.type) for p in COPY.params))
    vector, scalar = compiler.compile_kernels([COPY, unaligned], "sm_90")
    assert "ld.global.v4" in vector.ptx and "ld.global.v4" not in scalar.ptx


@needs_triton
def test_the_cache_is_keyed_by_source_architecture_and_flags(builds):
    first = compiler.compile_kernel(COPY, "sm_90")
    assert compiler.compile_kernel(COPY, "sm_90") == first and len(builds) == 1
    compiler.compile_kernel(COPY, "sm_80")
    compiler.compile_kernel(dataclasses.replace(COPY, num_warps=8), "sm_90")
    assert len(builds) == 3
    with compat.override(tl_reduce=False):
        compiler.compile_kernel(COPY, "sm_90")
    assert len(builds) == 3 + compat.features().tl_reduce


@pytest.mark.skipif(not compat.features().tl_reduce, reason="Triton 2.0.0 reads no setting")
def test_another_ptxas_compiles_again_and_is_the_one_used(tmp_path, monkeypatch):
    first = compiler.compile_kernel(COPY, "sm_80")
    real = next(versions.package_dir("triton").glob("*/*/bin/ptxas"))
    ptxas, log = tmp_path / "ptxas", tmp_path / "log"
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    for word in ("one", "another"):
        ptxas.write_text(f'#!/bin/sh\necho {word} > {log}\nexec {real} "$@"\n')
        ptxas.chmod(0o755)
        assert compiler.compile_kernel(COPY, "sm_80").ptx == first.ptx
        assert log.read_text().strip() == word


@needs_triton
def test_tritons_settings_are_in_the_key_and_others_are_not(builds, monkeypatch):
    compiler.compile_kernel(COPY, "sm_90")
    for name in ("TRITON_INTERPRET", "TRITON_CACHE_DIR", "EDITOR"):
        monkeypatch.setenv(name, "1")
    compiler.compile_kernel(COPY, "sm_90")
    assert len(builds) == 1
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    compiler.compile_kernel(COPY, "sm_90")
    assert len(builds) == 2 and worker.call("os", "getenv", "TRITON_DEFAULT_FP_FUSION") == "0"


@needs_triton
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_corrupt_entry_is_compiled_again(cache, builds, damage):
    good = compiler.compile_kernel(COPY, "sm_90")
    (entry,) = (cache / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.compile_kernel(COPY, "sm_90").ptx == good.ptx
    compiler.compile_kernel(COPY, "sm_90")
    assert len(builds) == 2


@needs_triton
def test_a_home_that_cannot_be_written_is_no_obstacle(tmp_path):
    # Root may write anywhere, but nobody can make a folder inside a file.
    (tmp_path / "home").write_text("")
    code = f"""
        import sys
        from truefold.compat import compiler
        from truefold.compat.kernel import KernelSource, Param
        print(compiler.compile_kernel({COPY!r}, "sm_90").cubin[1:4], "triton" in sys.modules)
    """
    said = run_python(code, HOME=tmp_path / "home", TRUEFOLD_CACHE_DIR=None, XDG_CACHE_HOME=None)
    assert said == "b'ELF' False"


@needs_triton
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (COPY.text.replace("tl.arange", "tl.no_such_function"), "no_such_function"),
        ("import os\nos.abort()\n", "signal 6"),
        (COPY.text.replace("(x, y, n)", "(y, x, n)"), "are declared"),
    ],
)
def test_a_failure_is_an_error_and_the_next_kernel_compiles(text, cause):
    with pytest.raises(compiler.CompileError, match=cause):
        compiler.compile_kernel(dataclasses.replace(COPY, text=text), "sm_90")
    assert compiler.compile_kernel(COPY, "sm_90").cubin


def test_no_triton_is_an_error_that_says_so():
    with compat.override(triton=False), pytest.raises(compiler.CompileError, match="Triton is"):
        compiler.compile_kernel(COPY, "sm_90")


@pytest.mark.parametrize("arch", ["90", "sm_", "sm_90; ls", "gfx942", 90])
def test_a_bad_architecture_is_refused(arch):
    with pytest.raises(ValueError, match="such as 'sm_80'"):
        compiler.compile_kernel(COPY, arch)


def test_racing_and_killed_writers_never_leave_half_an_entry(cache):
    code = (
        "import sys; from truefold.compat import disk_cache\n"
        "for _ in range(2000): disk_cache.write('race', 'key', sys.argv[1].encode() * 500_000)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code, c], env=python_env()) for c in "ab"]
    whole, seen, deadline = {b"a" * 500_000, b"b" * 500_000}, set(), time.monotonic() + 60
    try:
        while seen != whole and time.monotonic() < deadline:
            entry = disk_cache.read("race", "key")
            assert entry in whole or (entry is None and not seen)
            seen |= {entry} - {None}
    finally:
        for writer in writers:
            writer.send_signal(signal.SIGKILL)
            writer.wait()
    assert seen == whole and disk_cache.read("race", "key") in whole


def test_abandoned_drafts_are_swept(cache):
    disk_cache.write("kind", "first", b"1")
    old, fresh = cache / "drafts" / "old", cache / "drafts" / "fresh"
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    disk_cache.write("kind", "second", b"2")
    assert list((cache / "drafts").iterdir()) == [fresh]


def test_a_worker_that_left_for_idleness_is_replaced():
    first = worker.call("os", "getpid")
    worker.call("builtins", "exec", "import truefold.compat.worker as w; w._IDLE_SECONDS = 0")
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert worker.call("os", "getpid") not in (first, os.getpid())


def test_a_compile_that_never_ends_is_an_error(monkeypatch):
    worker.call("os", "getpid")
    monkeypatch.setattr(worker, "_DEADLINE_SECONDS", 0.2)
    with pytest.raises(worker.WorkerError, match="had not finished"):
        worker.call("time", "sleep", 60)
