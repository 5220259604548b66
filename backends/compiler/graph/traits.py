"""What a lowered module must remember of its exported programs, beside their graphs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from torch.export import ExportedProgram
from torch.fx import Node

from truefold.backends.compiler.graph import flat
from truefold.backends.compiler.graph.own_operators import IN_ATEN
from truefold.compat.torch_internals.graphs import export

Programs = Mapping[str, ExportedProgram]


def custom_operators(programs: Programs) -> tuple[str, ...]:
    """The operators from outside ATen that they call, each as `namespace::name`."""
    targets = (node.target for node in _nodes(programs) if export.is_operator(node.target))
    custom = {str(target) for target in targets if export.base_name(target) is None}
    return tuple(sorted({"::".join(name.split(".")[:2]) for name in custom - IN_ATEN.keys()}))


def training_operators(programs: Programs) -> list[str]:
    """The operators that were exported in their training form, such as an active dropout."""
    calls = (node for node in _nodes(programs) if export.base_name(node.target))
    return sorted({str(export.base_name(node.target)) for node in calls if _is_training(node)})


def weight_sources(programs: Programs, kept: Collection[str]) -> dict[str, list[str]]:
    """How the model's state dict differs from the `kept` weights, as `load_state_dict` is told."""
    saved = {name for program in programs.values() for name in program.state_dict}
    return {"unused": sorted(saved.difference(kept)), "constants": sorted(set(kept) - saved)}


def _nodes(programs: Programs) -> Iterator[Node]:
    return (node for each in programs.values() for node in flat.all_nodes(each.graph_module))


def _is_training(node: Node) -> bool:
    values = export.named_arguments(node)
    if "dropout_p" in values:
        return bool(values["dropout_p"])
    if "train" in values:
        return bool(values["train"] and values.get("p", values.get("dropout")))
    # A batch norm with no running statistics takes the batch's in either mode.
    return bool(values.get("training")) and values.get("running_mean", True) is not None
