"""The half that is needed only where models are lowered."""

from typing import Any

from truefold.backends.compiler import LoweringError, flatten
from truefold_numpy.runtime import OPERATIONS


def preprocess(programs: Any, method_compile_spec: Any) -> dict[str, Any]:
    flat = flatten(programs)
    methods, problems = {}, []
    for name, graph in flat.graphs.items():
        outputs: Any = graph.output_node().args[0]
        calls = [node for node in graph.nodes if node.op == "call_function"]
        unknown = [node for node in calls if str(node.target) not in OPERATIONS]
        problems += [(node, f"NumPy has no {node.target}") for node in unknown]
        methods[name] = {
            "weights": {node.name: node.target for node in graph.find_nodes(op="get_attr")},
            "inputs": [node.name for node in graph.find_nodes(op="placeholder")],
            "steps": [[node.name, str(node.target), list(map(str, node.args))] for node in calls],
            "outputs": list(map(str, outputs)),
        }
    if problems:
        raise LoweringError(problems)
    return {"weights": flat.weights, "methods": methods}
