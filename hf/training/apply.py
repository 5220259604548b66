"""`hf.apply`: decides which parts a model or a Trainer can take, and sets them up."""

from __future__ import annotations

import collections
import inspect
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from truefold.hf.training import head, layers, optimizer, patching
from truefold.hf.training.report import Report

_Target = TypeVar("_Target")


def apply(
    target: _Target,
    *,
    compile_layers: bool = True,
    fuse_head: bool | None = None,
    replace_optimizer: bool = True,
    cuda_graphs: bool = False,
) -> _Target:
    """Sets a Trainer or a model up to train with truefold, in place, and returns it.

    The logger `truefold.hf` tells what was changed, and warns of each part that could not be.
    Only training mode is affected, and checkpoints keep their keys. A second call does nothing.

    Args:
        target: A `Trainer`, or a module that is or holds a transformers model, as peft's does.
        compile_layers: Compiles each layer with `backend="truefold"`.
        fuse_head: A training call with `labels` computes its loss without the logits, and gives
            None for them. By default it does, unless a Trainer has a `compute_loss` of its own.
        replace_optimizer: A Trainer's AdamW becomes `optim.AdamW`, which also does its clipping.
        cuda_graphs: Replays the compiled layers as CUDA graphs. That speeds up a small model, whose
            step waits for the host, and takes more memory.
    """
    if cuda_graphs and not compile_layers:
        raise ValueError("cuda_graphs=True replays compiled layers, but compile_layers is False")
    report = Report()
    mode = "reduce-overhead" if cuda_graphs else "default" if compile_layers else None
    if isinstance(target, nn.Module):
        _set_up_model(target, mode, fuse_head is not False, report)
        return target
    if not isinstance(target, transformers.Trainer):
        raise TypeError(f"apply takes a Trainer or a model, got {type(target).__name__}")
    trainer: Any = target
    if reason := _model_obstacle(trainer):
        report.kept("the model", reason)
    else:
        if fuse_head is None and (reason := _own_loss(trainer)):
            report.kept("the head", reason)
        fused = not reason and fuse_head is not False
        _set_up_model(trainer.model, mode, fused, report)
    if replace_optimizer:
        optimizer.set_up(trainer, report)
    return target


def _model_obstacle(trainer: Any) -> str | None:
    if _pretrained(trainer.model) is None:
        return "it holds no transformers model"
    if trainer.args.torch_compile:
        return "the Trainer compiles it with another backend; drop torch_compile"
    if trainer.args.n_gpu > 1:
        return "DataParallel would share one patched layer among its GPUs; launch with torchrun"
    if trainer.model_init is not None:
        return "model_init makes a new one for each run; call hf.apply(model) there"
    return None


def _own_loss(trainer: Any) -> str | None:
    if type(trainer).compute_loss is not transformers.Trainer.compute_loss:
        return f"{type(trainer).__name__} has its own compute_loss, which may read the logits"
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return "the Trainer computes the loss from the logits (compute_loss_func, label smoothing)"
    if trainer.args.use_liger_kernel:
        return "use_liger_kernel brings its own"
    return None


def _pretrained(module: nn.Module) -> Any:
    return next((m for m in module.modules() if isinstance(m, transformers.PreTrainedModel)), None)


def _set_up_model(module: nn.Module, mode: str | None, fuse_head: bool, report: Report) -> None:
    if (model := _pretrained(module)) is None:
        raise TypeError(
            f"a {type(module).__name__} holds no transformers model; "
            "use torch.compile(model, backend='truefold')"
        )
    if patching.is_patched(model):
        return
    if mode:
        _compile_layers(model, mode, report)
    _patch_model(model, _head_path(model, report) if fuse_head else None, report)


def _compile_layers(model: nn.Module, mode: str, report: Report) -> None:
    found = list(dict.fromkeys(layers.find(model)))
    if not found:
        report.kept("the layers", "none is in a ModuleList; use torch.compile(backend='truefold')")
        return
    for layer in found:
        layers.compile_(layer, mode)
    counts = collections.Counter(type(layer).__name__ for layer in found)
    report.changed("compiled " + ", ".join(f"{count} {name}" for name, count in counts.items()))


def _head_path(model: Any, report: Report) -> str | None:
    linear = model.get_output_embeddings()
    if linear is None:
        return None  # A classifier has no head worth fusing, so there is nothing to warn of.
    if reason := head.obstacle(linear):
        report.kept("the head", reason)
        return None
    path: str = next(name for name, module in model.named_modules() if module is linear)
    report.changed(f"{path} is fused with its loss, so training with labels gives no logits")
    return path


def _patch_model(model: nn.Module, head_path: str | None, report: Report) -> None:
    original = patching.current_forward(model)
    names = list(inspect.signature(model.forward).parameters)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.training or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        if "use_cache" in names[len(args) :] and given.get("use_cache") is None:
            # By default the model would fill a cache that training never reads.
            kwargs["use_cache"] = layers.has_cache(args, kwargs)
        if head_path is None or given.get("labels") is None:
            return original(self, *args, **kwargs)
        # Adapters and hooks may have come since.
        if reason := head.obstacle(self.get_submodule(head_path)):
            outputs = original(self, *args, **kwargs)
        else:
            outputs, reason = head.run_fused(
                self, head_path, lambda: original(self, *args, **kwargs)
            )
        if reason:
            report.kept("the head", reason)
        return outputs

    patching.set_forward(model, forward)
