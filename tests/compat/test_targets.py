"""Cards and drivers that this machine lacks: the route, and the binary that each would load."""

import ctypes
import dataclasses

import pytest
import torch

from truefold import compat
from truefold.compat import compiler, driver, launcher, routes, targets
from truefold.compat.kernel import Binary

needs_triton = pytest.mark.skipif(not compat.features().triton, reason="needs a Triton")
GPU = torch.device("cuda", 0)
REDUX = "redux.sync.max.f32 %r1, %r2, -1;"


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have a card, and a driver for a release of CUDA."""

    def pretend(arch, cuda=14000):
        monkeypatch.setattr(launcher, "device_arch", lambda index: arch)
        monkeypatch.setattr(driver, "version", lambda: cuda)
        routes._card_problem.cache_clear()

    yield pretend
    routes._card_problem.cache_clear()


def binary(arch, ptx_version="8.4", body="", shared_bytes=0):
    ptx = f".version {ptx_version}\n.target {arch}\n{body}"
    return Binary("", arch, "k", (), 0, 32, shared_bytes, b"cubin", ptx)


@needs_triton
def test_the_route_is_torchs_on_a_card_that_triton_does_not_know(machine):
    release = compat.features().triton_version.release
    for arch, known in [("sm_90", True), ("sm_120", release >= (3, 3)), ("sm_990", False)]:
        machine(arch)
        route = routes.choose(GPU)
        assert route.name == ("gpu" if known else "aten")
        assert known or f"cannot compile for this {arch} GPU" in route.reason
    machine("sm_75")
    assert routes.choose(GPU) == ("aten", "the GPU is sm_75, and the kernels need sm_80 or later")


@needs_triton
def test_the_route_is_torchs_under_a_driver_that_cannot_load_tritons_code(machine):
    machine("sm_80", cuda=11080)
    route = routes.choose(GPU)
    assert route.name == "aten" and "needs driver 525" in route.reason and "11.8" in route.reason
    machine("sm_80", cuda=12000)
    assert routes.choose(GPU).name == "gpu"


@needs_triton
def test_a_compiler_that_is_broken_for_every_card_stays_an_error(machine, monkeypatch):
    machine("sm_90")
    broken = dataclasses.replace(compiler.TRIAL, text="raise OSError('no space')")
    monkeypatch.setattr(compiler, "TRIAL", broken)
    assert routes.choose(GPU).name == "gpu"
    with pytest.raises(compiler.CompileError, match="no space"):
        routes.load(broken, GPU)


def test_on_rocm_nothing_loads_nvidias_driver(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: pytest.fail(f"loaded {name}"))
    monkeypatch.setattr(driver, "library", driver.library.__wrapped__)
    with launcher.relaxed_capture():
        assert routes.choose(GPU).name == "aten"
    with pytest.raises(driver.DriverError, match="built for ROCm"):
        driver.version()


@pytest.mark.parametrize(
    ("built", "card", "takes_cubin"),
    [("sm_80", "sm_86", True), ("sm_80", "sm_90", False), ("sm_100", "sm_103", False)],
)
def test_a_later_generation_takes_the_ptx(built, card, takes_cubin):
    kernel = binary(built)
    assert launcher.image_for(kernel, card) == (b"cubin" if takes_cubin else kernel.ptx.encode())
    with pytest.raises(driver.DriverError, match=f"compiled for {built}, and cannot run on"):
        launcher.image_for(kernel, "sm_75")


@pytest.mark.parametrize(
    ("card", "cuda", "latest", "chosen"),
    [
        ("sm_120", 13000, binary("sm_100"), "sm_100"),
        ("sm_120", 13000, binary("sm_100", body=REDUX), "sm_80"),
        ("sm_100", 13000, binary("sm_100", body=REDUX), "sm_100"),
        ("sm_120", 13000, binary("sm_90", shared_bytes=100 << 10), "sm_80"),
        ("sm_89", 13000, binary("sm_90"), "sm_80"),
        ("sm_90", 12080, binary("sm_90", "9.0"), "sm_80"),
        ("sm_90", 13000, binary("sm_90", "9.4"), "sm_90"),
        ("sm_100", 12080, binary("sm_90", "8.7"), "sm_90"),
        ("sm_100", 12080, binary("sm_90", "8.8"), "sm_80"),
    ],
)
def test_the_loader_takes_the_latest_build_that_loads(machine, card, cuda, latest, chosen):
    machine(card, cuda)
    assert launcher.best_binary([binary("sm_80"), latest], card).arch == chosen


def test_with_no_build_that_loads_the_error_gives_each_obstacle(machine):
    machine("sm_120", 12080)
    builds = [binary("sm_90", "9.0"), binary("sm_100", body=REDUX)]
    with pytest.raises(driver.DriverError, match=r"redux.*sm_120 lacks; .*CUDA 13\.0's PTX.*12\.8"):
        launcher.best_binary(builds, "sm_120")


def test_ptx_keeps_its_one_chip_target_only_where_it_needs_it():
    assert targets.portable(".target sm_100a\nredux.sync.max.s32") == (
        ".target sm_100\nredux.sync.max.s32"
    )
    assert targets.portable(f".target sm_100a\n{REDUX}").startswith(".target sm_100a\n")
