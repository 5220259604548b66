"""`load`: from a file to a module that is ready to call."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from truefold.backends.runtime.backend import BACKENDS, instantiate
from truefold.backends.runtime.errors import BackendUnavailableError, FormatError, brief, reading
from truefold.backends.runtime.format import document, tfold
from truefold.backends.runtime.format.archive import Progress
from truefold.backends.runtime.module import (
    LoweredModule,
    available,
    check_device,
    check_method_names,
    indexed,
)
from truefold.compat.torch_internals.calls import cuda_libraries

# Such a model has matrix products, and takes long enough to load to hide the start of cuBLAS.
_LARGE_MODEL_BYTES = 16 << 20


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    allow_operators: Collection[str] = (),
    progress: Progress | None = None,
) -> LoweredModule:
    """The module saved at `path`, ready to call. No pickle and no Python in the file is run.

    Args:
        path: A .tfold file. Any GPU kernels in it are code, so trust it as you would a library.
        device: Where to run it. By default, the kind of device that it was saved from.
        allow_operators: The custom operators that it may call, each as `namespace::name`.
        progress: Told how many bytes of the weights have been read, and of how many.

    Raises:
        FormatError: The file is damaged, too new, past a limit, or calls a forbidden operator.
        BackendUnavailableError: Its backend is not installed, or cannot run here.
    """
    if isinstance(allow_operators, str):
        raise TypeError(f"allow_operators is a list of names, such as [{allow_operators!r}]")
    with tfold.opened(path) as file:
        header = file.header
        if refused := [name for name in header.custom_operators if name not in allow_operators]:
            raise FormatError(
                f"it calls custom operators that were not allowed: {brief(refused)}; "
                "name them in allow_operators if you trust the file with them"
            )
        with reading("the manifest"):
            check_method_names(header.signatures)
        try:
            saved_on = torch.device(header.device)
        except RuntimeError:
            raise FormatError(f"the manifest names the device {brief(header.device)}") from None
        target = saved_on if device is None else torch.device(device)
        try:
            backend = instantiate(BACKENDS.get(header.backend), target)
        except LookupError as error:
            raise BackendUnavailableError(f"{os.fspath(path)}: {error}") from None
        check_device(header.backend, backend, header.device)
        available(header.backend, backend)
        with _waking(target, file.weight_bytes):
            stored, target = file.document(progress), indexed(target)
            header = dataclasses.replace(header, device=target.type)
            processed = document.decode(stored.to(target))
            module = LoweredModule(header, processed, target, annex=document.decode_annex(stored))
            module.prepare()
        return module


@contextlib.contextmanager
def _waking(device: torch.device, weight_bytes: int) -> Iterator[None]:
    """Starts a GPU that is not yet in use during the block. If it fails, its first use says why."""
    with ThreadPoolExecutor(1) as pool:
        if device.type == "cuda" and not torch.cuda.is_initialized():
            index = torch.cuda.current_device() if device.index is None else device.index
            gpu = torch.device("cuda", index)
            pool.submit(lambda: torch.empty(1, device=gpu))
            if weight_bytes >= _LARGE_MODEL_BYTES:
                pool.submit(cuda_libraries.start_cublas, gpu)
        yield
