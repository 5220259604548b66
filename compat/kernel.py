"""What a kernel is, before and after it is compiled. Plain data, with no dependency."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

Grid = tuple[int, int, int]

# A statement that says where a kernel waits for the one before it. Above it, every earlier kernel
# of the chain may still be running: load only what none of them writes, and store nothing.
WAIT_MARKER = "wait_for_previous_kernel()"

# The `struct` code of each type that a kernel can take by value.
_SCALAR_CODES = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}


def capability(arch: str) -> int:
    """The compute capability that `arch` names: 90 for "sm_90"."""
    if not isinstance(arch, str) or not re.fullmatch(r"sm_[1-9]\d{1,2}", arch):
        raise ValueError(f"expected an architecture such as 'sm_80' or 'sm_90', got {arch!r}")
    return int(arch.removeprefix("sm_"))


@dataclass(frozen=True)
class Param:
    """One parameter of a kernel.

    Attributes:
        name: Its name in the source.
        type: `i32`, `i64`, `fp32`, `fp64`, or a pointer in Triton's spelling, such as `*bf16`.
        divisible_by_16: The caller promises an address, or an integer, that is a multiple of
            16. The compiler needs that to emit vector loads.
    """

    name: str
    type: str
    divisible_by_16: bool = False

    def __post_init__(self) -> None:
        if not self.type.startswith("*") and self.type not in _SCALAR_CODES:
            raise ValueError(
                f"parameter {self.name!r} has type {self.type!r}; "
                f"expected a pointer or one of {', '.join(_SCALAR_CODES)}"
            )

    @property
    def struct_code(self) -> str:
        """How the `struct` module packs this parameter."""
        return _SCALAR_CODES.get(self.type, "Q")


@dataclass(frozen=True)
class KernelSource:
    """A Triton kernel as text, with all that is needed to compile it.

    Attributes:
        name: The `@triton.jit` function to launch.
        text: A module that defines it. `triton`, `tl` and `libdevice` are in scope, wherever
            the installed Triton keeps them. Constants are written into the text.
        params: The function's parameters, in order.
        num_warps: Warps in each program.
        leads: It lets the next kernel start early, by programmatic dependent launch.
        follows: It may start while the kernel before it runs, and waits on the GPU for that to
            end, which hides the launch. It waits first thing, or where its text has
            `WAIT_MARKER`. Before sm_90 or Triton 3.4, both are ignored.
        num_stages: How deep Triton pipelines the loads of a loop. Triton 2.0.0 ignores it.
        max_registers: The most for each thread, so that more programs fit on a multiprocessor.
            Triton 2 ignores it.
        carveout: The KiB of a multiprocessor's L1 cache that it asks to have as shared memory.
            With 0 the driver chooses, for as many programs as could ever fit.
    """

    name: str
    text: str
    params: tuple[Param, ...]
    num_warps: int = 4
    leads: bool = False
    follows: bool = False
    num_stages: int = 1
    max_registers: int | None = None
    carveout: int = 0

    def text_to_run(self, dependent_launch: bool) -> str:
        """The text, with the instructions of a programmatic dependent launch or with none."""
        wait = ast.parse("tl.extra.cuda.gdc_wait()").body * (dependent_launch and self.follows)
        release = ast.parse("tl.extra.cuda.gdc_launch_dependents()").body * (
            dependent_launch and self.leads
        )
        if not wait and not release and WAIT_MARKER not in self.text:
            return self.text
        module = ast.parse(self.text)
        functions = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
        body = functions[self.name].body
        marked = _marked(body)
        if len(marked) != ast.unparse(module).count(WAIT_MARKER):
            raise ValueError(
                f"{WAIT_MARKER} may stand once in {self.name}, or once in every arm of an `if`, "
                "and in no loop or helper"
            )
        for statements, at in marked:
            statements[at : at + 1] = wait
        # Released first, the next kernel can load its weights while this one still waits.
        body[:0] = release if marked else [*wait, *release]
        return ast.unparse(module)


def _marked(body: list[ast.stmt]) -> list[tuple[list[ast.stmt], int]]:
    """Where the first waits stand that every path through `body` meets, if there are such."""
    for at, statement in enumerate(body):
        if ast.unparse(statement) == WAIT_MARKER:
            return [(body, at)]
        if isinstance(statement, ast.If):
            arms = _marked(statement.body), _marked(statement.orelse)
            if all(arms):
                return arms[0] + arms[1]
    return []


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. Launching it needs the CUDA driver and no Triton.

    Attributes:
        source: The text that it was compiled from.
        arch: The architecture of `cubin`, such as `sm_90`.
        entry: The function's name in `cubin` and `ptx`.
        params: The parameters that a caller passes.
        hidden_params: How many pointers Triton appended to them; each is passed as null.
        threads: Threads in each program.
        shared_bytes: Dynamic shared memory of each program.
        carveout: That of its `KernelSource`.
    """

    source: str
    arch: str
    entry: str
    params: tuple[Param, ...]
    hidden_params: int
    threads: int
    shared_bytes: int
    cubin: bytes
    ptx: str
    carveout: int = 0

    def __repr__(self) -> str:
        return f"<Binary {self.entry} for {self.arch}, {len(self.cubin)} bytes>"

    @property
    def follows(self) -> bool:
        """Whether it waits by itself for the kernel before it."""
        return "griddepcontrol.wait" in self.ptx

    def metadata(self) -> dict[str, Any]:
        """Everything but `cubin` and `ptx`, as JSON values."""
        fields = {name: value for name, value in vars(self).items() if name not in ("cubin", "ptx")}
        return {**fields, "params": [[p.name, p.type, p.divisible_by_16] for p in self.params]}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], cubin: bytes, ptx: str) -> Binary:
        """The inverse of `metadata`."""
        params = tuple(Param(*param) for param in metadata["params"])
        return cls(**{**metadata, "params": params}, cubin=cubin, ptx=ptx)


class Kernel(Protocol):
    """A kernel that is ready to run, on a GPU or in the interpreter."""

    def launch(self, grid: Grid, *args: float) -> None:
        """Runs `grid` programs. A pointer is passed as its address, `tensor.data_ptr()`."""

    def bind(self, grid: Grid, *last_args: float) -> Callable[..., None]:
        """A quicker `launch` for one grid and fixed last arguments. It takes the others."""
