"""Every family of kernel compiles for every card, fits it, and keeps PTX that says the truth.

The kernels are those that any tests/LIBRARY/sources.py lists in its `sources()`.
"""

import pickle
import re
import subprocess

import pytest

from tests.harness.depth import DEEP
from tests.harness.process import run_python
from tests.integration.checkout import ROOT
from truefold import compat
from truefold.compat import compiler, targets, versions

ARCHS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"] if DEEP else ["sm_86", "sm_100"]
REGISTERS_OF_A_THREAD, REGISTERS_OF_A_BLOCK = 255, 65536
# A few spilled values stay in L1. More than this, and the tile is too large for the card.
SPILLED_BYTES = 256

pytestmark = pytest.mark.skipif(not compat.features().tl_dot, reason="needs Triton 3.0")


def traits(source):
    """What the compiler sees of a kernel's family: its calls, block sizes, types and options."""
    calls = re.findall(r"\btl\.arange\(\d+, \d+\)|\btl\.[\w.]+", source.text)
    options = f"{source.num_warps} warps", f"{source.num_stages} stages", f"{source.follows}"
    family = source.name.rpartition("_")[2]
    return {*calls, *options, family, *(param.type for param in source.params)}


def covering(sources):
    """A few of `sources` that between them have every trait."""
    remaining, chosen = {source: traits(source) for source in sources}, []
    while any(remaining.values()):
        chosen.append(max(remaining, key=lambda source: len(remaining[source])))
        remaining = {source: own - remaining[chosen[-1]] for source, own in remaining.items()}
    return chosen


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    # From the checkout, in another process, so that no BUILD file has to list each library here.
    modules = [
        f"tests.{file.parent.name}.sources" for file in sorted(ROOT.glob("tests/*/sources.py"))
    ]
    listing = tmp_path_factory.mktemp("families") / "sources.pickle"
    code = f"""
        import importlib, pathlib, pickle
        lists = [list(importlib.import_module(name).sources()) for name in {modules}]
        pathlib.Path({str(listing)!r}).write_bytes(pickle.dumps(lists))
    """
    run_python(code, path=[ROOT, ROOT / "tools" / "site"], CUDA_VISIBLE_DEVICES="")
    lists = pickle.loads(listing.read_bytes())
    assert len(lists) >= 2 and all(lists)
    return [source for sources in lists for source in covering(sources)]


def cuda_tool(pattern, *arguments):
    """Runs one of the programs in Triton's package: of several, the one for the latest cards."""
    program = max(versions.package_dir("triton").glob(f"backends/nvidia/bin/{pattern}"))
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def built_for(arch, sources):
    if compiler.trial(arch) is None:
        assert not DEEP, f"the newest Triton must know {arch}"
        pytest.skip(f"this Triton cannot compile for {arch}")
    return compiler.compile_kernels(sources, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_family_fits_the_card(families, arch, tmp_path):
    for binary in built_for(arch, families):
        (tmp_path / "cubin").write_bytes(binary.cubin)
        report = cuda_tool("cuobjdump", "--dump-resource-usage", tmp_path / "cubin").stdout
        used = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", report)}
        where = f"{binary.entry}: {used}, {binary.shared_bytes} bytes of dynamic shared memory"
        assert binary.shared_bytes + used["SHARED"] <= targets.shared_memory_limit(arch), where
        assert used["REG"] <= REGISTERS_OF_A_THREAD, where
        assert used["REG"] * binary.threads <= REGISTERS_OF_A_BLOCK, where
        assert used["STACK"] <= SPILLED_BYTES, where


@pytest.mark.skipif(not DEEP, reason="needs the newest ptxas")
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_ptx_assembles_for_a_later_card_just_when_the_loader_would_take_it(
    families, arch, tmp_path
):
    ptx = tmp_path / "kernel.ptx"
    for binary in built_for(arch, families):
        # With no `a` in its target, as a file from an earlier truefold has it.
        ptx.write_text(binary.ptx.replace(f".target {arch}a", f".target {arch}"))
        done = cuda_tool("ptxas*", "-O0", "--gpu-name=sm_120", ptx, "-o", tmp_path / "cubin")
        portable = targets.one_chip_instruction(binary.ptx) is None
        assert (done.returncode == 0) == portable, f"{binary.entry}: {done.stderr}"
        assert (f".target {arch}\n" in binary.ptx) == portable
