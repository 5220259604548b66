"""Drives each Triton's compiler with no GPU. This module runs in a worker process alone."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import shutil
import sys
import tempfile
import types
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl

from truefold.compat import versions
from truefold.compat.kernel import KernelSource

# A cubin, its PTX, and the bytes of shared memory that it needs.
Built = tuple[bytes, str, int]

_LIBDEVICE_HOMES = (
    "triton.language.extra.cuda.libdevice",  # from 3.0
    "triton.language.math",  # 2.1 to 2.3
    "triton.language.libdevice",  # 2.0
)


def build(source: KernelSource, capability: int, version: str, dependent_launch: bool) -> Built:
    """Compiles `source` with the imported Triton, which is of `version`."""
    drive = next(f for since, f in _DRIVERS if versions.at_least(versions.parse(version), since))
    scratch = os.environ["TRITON_CACHE_DIR"]
    folder = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    try:
        return drive(
            _define(source, source.text_to_run(dependent_launch), folder), source, capability
        )
    finally:
        os.environ["TRITON_CACHE_DIR"] = scratch
        shutil.rmtree(folder)


def _define(source: KernelSource, text: str, folder: str) -> Any:
    # `triton.jit` reads a function's text back from its file.
    path = os.path.join(folder, "kernel.py")
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
    module = sys.modules["truefold_kernel"] = types.ModuleType("truefold_kernel")
    vars(module).update(__file__=path, triton=triton, tl=tl, libdevice=_libdevice())
    exec(compile(text, path, "exec"), vars(module))
    kernel = getattr(module, source.name)
    declared = [param.name for param in source.params]
    if list(kernel.arg_names) != declared:
        raise ValueError(f"the function takes {kernel.arg_names}, but {declared} are declared")
    return kernel


def _libdevice() -> types.ModuleType | None:
    for home in _LIBDEVICE_HOMES:
        try:
            return importlib.import_module(home)
        except ImportError:
            continue
    return None


def _types(source: KernelSource) -> dict[int, str]:
    return {index: param.type for index, param in enumerate(source.params)}


def _divisible(source: KernelSource) -> tuple[int, ...]:
    return tuple(index for index, param in enumerate(source.params) if param.divisible_by_16)


def _triton_2_0(kernel: Any, source: KernelSource, capability: int) -> Built:
    stages = triton.compiler
    hints = stages.instance_descriptor(_divisible(source), ())
    module = stages.ast_to_ttir(kernel, _types(source), hints, {})
    passes = stages._triton.ir.pass_manager(module.context)
    passes.add_convert_triton_to_tritongpu_pass(source.num_warps)
    # When a loop carries several blocks, and its loads have another layout than theirs, the
    # pass that removes conversions can run for ever. Uncoalesced, all have the same layout:
    # neighbouring threads still read neighbouring elements, but one at a time.
    if not re.search(r"%\w+:\d+ = scf\.for", str(module)):
        passes.add_coalesce_pass()
    for cleanup in (passes.add_canonicalizer_pass, passes.add_licm_pass, passes.add_cse_pass):
        passes.add_tritongpu_combine_pass(capability)
        cleanup()
        passes.add_cse_pass()
    passes.add_tritongpu_decompose_conversions_pass()
    passes.add_symbol_dce_pass()
    passes.add_tritongpu_reorder_instructions_pass()
    passes.run(module)
    ptx = stages.llir_to_ptx(stages.ttgir_to_llir(module, None, capability), capability)
    return stages.ptx_to_cubin(ptx, capability), ptx, stages._triton.get_shared_memory_size(module)


def _triton_2_1(kernel: Any, source: KernelSource, capability: int) -> Built:
    # By stages, since `triton.compile` also builds a host launcher against libcuda.
    stages = importlib.import_module("triton.compiler.compiler")
    hints = stages.instance_descriptor(_divisible(source), ())
    module = stages.ast_to_ttir(kernel, _types(source), hints, {}, debug=False, arch=capability)
    module = stages.ttir_to_ttgir(stages.optimize_ttir(module, capability), source.num_warps)
    module = stages.optimize_ttgir(module, source.num_stages, capability)
    ptx = stages.llir_to_ptx(stages.ttgir_to_llir(module, {}, capability), capability)
    return stages.ptx_to_cubin(ptx, capability), ptx, stages.get_shared_memory_size(module)


def _triton_2_2(kernel: Any, source: KernelSource, capability: int) -> Built:
    front = importlib.import_module("triton.compiler.compiler")
    hints = front.AttrsDescriptor(_divisible(source), (), (), ())
    backend = front.CUDABackend(("cuda", capability))
    options = backend.parse_options(
        {"num_warps": source.num_warps, "num_stages": source.num_stages}
    )
    program = front.ASTSource(kernel, _types(source), {}, hints)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    metadata = {**vars(options), **program.metadata()}
    module, outputs = program.make_ir(options), {}
    for name, stage in stages.items():
        module = outputs[name] = stage(module, metadata)
    return outputs["cubin"], outputs["ptx"], metadata["shared"]


def _triton_3(kernel: Any, source: KernelSource, capability: int) -> Built:
    front = importlib.import_module("triton.compiler.compiler")
    # Triton hashes all of its own files to key its cache, which takes longer than most
    # compiles. That cache is a new folder each time.
    for home in (front, importlib.import_module("triton.runtime.cache")):
        if hasattr(home, "triton_key"):
            vars(home)["triton_key"] = lambda: ""
    compiled = triton.compile(
        _program(front, kernel, source),
        target=front.GPUTarget("cuda", capability, 32),
        options=_options(source),
    )
    return _built(compiled.asm, compiled.metadata._asdict())


def _triton_3_6(kernel: Any, source: KernelSource, capability: int) -> Built:
    # By stages, since `triton.compile` also prints each stage to a file, and reads them all back.
    front = importlib.import_module("triton.compiler.compiler")
    program = _program(front, kernel, source)
    target = front.GPUTarget("cuda", capability, 32)
    backend = front.make_backend(target)
    options = backend.parse_options(_options(source))
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, program.language)
    context = front.ir.context()
    front.ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    module, outputs = program.make_ir(target, options, *helpers, context), {}
    metadata = {"target": target, **vars(options)}
    for name, stage in stages.items():
        module = outputs[name] = stage(module, metadata)
    return _built(outputs, metadata)


def _program(front: types.ModuleType, kernel: Any, source: KernelSource) -> Any:
    divisible = _divisible(source)
    hints: Any
    if "constexprs" in inspect.signature(front.ASTSource).parameters:  # from 3.3
        hints = {(index,): [["tt.divisibility", 16]] for index in divisible}
    elif hasattr(front.AttrsDescriptor, "from_hints"):  # 3.2
        hints = front.AttrsDescriptor.from_hints(dict.fromkeys(divisible, 16))
    else:
        hints = front.AttrsDescriptor(divisible, ())
    signature = {param.name: param.type for param in source.params}
    return front.ASTSource(kernel, signature, attrs=hints)


def _options(source: KernelSource) -> dict[str, Any]:
    return {
        "num_warps": source.num_warps,
        "num_stages": source.num_stages,
        "maxnreg": source.max_registers,
        # By default libdevice flushes subnormal numbers to zero, which torch does not.
        "enable_reflect_ftz": False,
        # Outside debug mode, these checks are written only to be deleted.
        "sanitize_overflow": False,
    }


def _built(outputs: Mapping[str, Any], metadata: Mapping[str, Any]) -> Built:
    if metadata.get("global_scratch_size"):
        raise ValueError("the kernel needs Triton's global scratch, which we do not pass")
    return outputs["cubin"], outputs["ptx"], metadata["shared"]


_DRIVERS: tuple[tuple[str, Callable[[Any, KernelSource, int], Built]], ...] = (
    ("3.7", _triton_3),  # The public entry, for the versions whose stages have not been tried.
    ("3.6", _triton_3_6),
    ("3.0", _triton_3),
    ("2.2", _triton_2_2),
    ("2.1", _triton_2_1),
    ("2.0", _triton_2_0),
)
