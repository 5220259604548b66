"""What a card and its driver can load. Facts of CUDA, with no dependency and no driver call."""

from __future__ import annotations

import re

from truefold.compat.kernel import Binary, capability

OLDEST_ARCH = "sm_80"

# The most shared memory that one block can ask for, in KiB. Every other card from sm_80 has 99.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99

# The first Linux driver of each major release of CUDA.
_FIRST_DRIVER = {12: 525, 13: 580}

# Instructions that need an `a` target, such as sm_90a, and so exist on one chip alone.
_ONE_CHIP = re.compile(
    r"\b(wgmma\.|tcgen05\.|setmaxnreg\.|tensormap\.replace|redux\.sync[.\w]*\.f32|cvt\.rs\.)"
    r"|\.(kind::|cta_group::|m16n16\.|m16n8\.x|e2m1|e2m3|e3m2|ue8m0)"
)


def shared_memory_limit(arch: str) -> int:
    """The bytes of shared memory that one program can have on `arch`."""
    return 1024 * _SHARED_KIB.get(capability(arch), _LEAST_SHARED_KIB)


def one_chip_instruction(ptx: str) -> str | None:
    """The start of an instruction in `ptx` that no later card has, if there is one."""
    found = _ONE_CHIP.search(ptx)
    return found[0].strip(".:") if found else None


def portable(ptx: str) -> str:
    """`ptx` for later cards too, if it can be. Triton targets `sm_90a` even with no need."""
    return ptx if one_chip_instruction(ptx) else re.sub(r"(\.target sm_\d+)a", r"\1", ptx)


def takes_cubin(card: str, built: str) -> bool:
    """Whether `card` runs a cubin for `built`. From sm_90 on, Triton's are for one chip."""
    ours, theirs = capability(built), capability(card)
    return ours == theirs or (ours < theirs < 90 and ours // 10 == theirs // 10)


def cuda_release(ptx: str) -> tuple[int, int]:
    """The release of CUDA that a driver needs to compile `ptx`."""
    found = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if found is None:
        raise ValueError("the PTX states no version")
    major, minor = int(found[1]) + 4, int(found[2])
    # CUDA 12.5 and 12.6 share PTX 8.5.
    return major, minor + (major == 12 and minor > 5)


def obstacle(binary: Binary, card: str, driver: int) -> str | None:
    """Why `binary` cannot load on `card`, or None. `driver` is its CUDA: 12030 for 12.3."""
    built = f"compiled for {binary.arch}"
    if capability(card) < capability(binary.arch):
        return f"{built}, and cannot run on this {card} GPU"
    if binary.shared_bytes > shared_memory_limit(card):
        return f"{built} with {binary.shared_bytes} bytes of shared memory, more than {card} has"
    (major, minor), supported = cuda_release(binary.ptx), (driver // 1000, driver % 1000 // 10)
    too_old = "but the driver supports only CUDA {}.{}".format(*supported)
    if takes_cubin(card, binary.arch):
        # Any driver of the same major release loads a cubin. Triton 2.0.0 writes CUDA 11's PTX,
        # but like every Triton, it assembles with CUDA 12 or later.
        major = max(major, 12)
        if supported[0] >= major:
            return None
        first = _FIRST_DRIVER.get(major, f"for CUDA {major}")
        return f"{built} by CUDA {major}, which needs driver {first} or later, {too_old}"
    if instruction := one_chip_instruction(binary.ptx):
        return f"{built} with {instruction}, which {card} lacks"
    if supported < (major, minor):
        return (
            f"{built}, so on {card} the driver must compile CUDA {major}.{minor}'s PTX, {too_old}"
        )
    return None
