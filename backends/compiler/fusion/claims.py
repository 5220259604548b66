"""Forms the groups of a decode step, before the partitioner gets what is left.

Each grows from an anchor that the partitioner does not know: products with few rows, with the norm
before them and the pointwise work after; an attention of few queries; a write into state; or a
packed weight that a library's product needs whole. A group ends where least must go through memory.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Graph, Node

from truefold import symshape
from truefold.backends.compiler.fusion import anchored
from truefold.backends.compiler.fusion.fusion_group import Subgraphs, kind_of
from truefold.backends.compiler.fusion.layouts import Layouts
from truefold.backends.compiler.fusion.partition import Group
from truefold.backends.compiler.graph import markers, normalize
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.families import attention, matvec

_MAX_NODES = 64
# How far past its products a group looks, and how many of its possible ends are tried.
_REACH = 256
_TRIES = 6
_NORMS = (
    *("_fused_rms_norm", "layer_norm", "native_layer_norm", "rms_norm"),
    *("linalg_vector_norm", "mean", "norm", "std", "sum", "var", "var_mean"),
)
# What attention does to its keys and values as it reads them. Anything else is made once, before.
_COPIES = ("_to_copy", "clone", "index", "index_select")


def has_few_rows(x: Node, sizes: Sizes) -> bool:
    """Whether the matrix-vector kernel takes `x` as the input of a product, at every size."""
    shape = sizes.shape(x.meta["val"])
    if not shape or not symshape.known_true(shape[-1] <= matvec.MAX_DEPTH):
        return False
    return symshape.known_true(math.prod(shape[:-1]) <= matvec.max_rows(x.meta["val"].dtype))


class Claims:
    """The groups of one graph. The nodes of each are moved next to each other.

    Args:
        constant: The weights that kernels can address, and that no call changes.
        state: The other weights that kernels can address.
    """

    def __init__(
        self,
        graph: Graph,
        layouts: Layouts,
        sizes: Sizes,
        constant: Collection[str],
        state: Collection[str],
    ) -> None:
        self._layouts, self._sizes, self._subgraphs = layouts, sizes, Subgraphs(layouts, sizes)
        self._state = state
        for node in graph.find_nodes(op="get_attr"):
            if node.target in constant:
                node.meta["unchanging"] = True
        self._refusals: dict[Hashable, str | None] = {}
        self.groups: dict[Node, Group] = {}
        for node in graph.find_nodes(op="call_function", target=anchored.ATTENTION):
            self._attention(node)
        by_input: dict[Node, list[Node]] = {}
        for node in filter(self._is_product, graph.nodes):
            by_input.setdefault(node.all_input_nodes[0], []).append(node)
        # From the last, so that a norm goes with the products after it, not with those before.
        for x, siblings in reversed(by_input.items()):
            self._products(x, siblings)
        for node in list(graph.nodes):
            if node not in self.groups and node.target is markers.dequantized:
                self._adopt([node])
            elif node not in self.groups and self._is_write(node):
                producers = self._producers([node], lambda each: True)
                lengths = range(len(producers), -1, -1)
                any(self._adopt([node, *producers[:length]]) for length in lengths)

    # Anchors

    def _attention(self, node: Node) -> None:
        values = export.named_arguments(node)
        tensors = [values[name] for name in ("query", "key", "value")]
        if not self._has_layouts(node) or any(len(self._layouts[x].sizes) != 4 for x in tensors):
            return
        query, key, _ = (self._layouts[each].sizes for each in tensors)
        plain = not values["dropout_p"] and isinstance(values["is_causal"], bool)
        plain = plain and not (values["is_causal"] and values["attn_mask"])
        heads = isinstance(query[1], int) and isinstance(key[1], int) and query[1] % key[1] == 0
        whole = all(
            map(symshape.known_true, map(operator.eq, query[:3], self._layouts[node].sizes))
        )
        if plain and heads and whole and symshape.known_true(query[2] <= attention.MAX_QUERIES):
            copies = self._producers([node], self._is_copy)
            if not self._adopt([node, *copies]) and not self._adopt([node]):
                node.meta["why"] = self._refusal([node])

    def _is_product(self, node: Node) -> bool:
        if node.target is not anchored.LINEAR or not self._has_layouts(node):
            return False
        x, weight, _ = export.named_arguments(node).values()
        stored = weight.all_input_nodes if weight.target is markers.dequantized else [weight]
        fixed = all("unchanging" in self._layouts[each].root.meta for each in stored)
        return fixed and weight.meta["val"].dim() == 2 and has_few_rows(x, self._sizes)

    def _is_write(self, node: Node) -> bool:
        """Whether `node` is one of `reinplace`'s writes, into memory that a kernel can address."""
        if node.target not in anchored.WRITES or not self._has_layouts(node):
            return False
        state = self._storage(node.all_input_nodes[0])
        in_place = any(user.target is markers.written for user in node.users)
        return in_place and state.op == "get_attr" and state.target in self._state

    def _products(self, x: Node, siblings: list[Node]) -> None:
        parts = [part for each in self._epilogues(siblings) if (part := self._best_end(each))]
        together = [node for part in parts for node in part]
        norm = self._norm(together, x) if together else []
        if together and not (self._adopt([*norm, *together]) or self._adopt(together)):
            for part in parts:
                bare = (self._with_weights([node]) for node in part if node in siblings)
                if not self._adopt(part):
                    list(map(self._adopt, bare))

    # Growing

    def _epilogues(self, products: Sequence[Node]) -> list[list[Node]]:
        """The products and all the pointwise work that follows from them, in connected parts."""
        parts = {node: [node] for node in products}
        beyond = set[Node]()
        for node in itertools.islice(_following(products[0]), _REACH):
            inputs = node.all_input_nodes
            joined = {id(parts[each]): parts[each] for each in inputs if each in parts}.values()
            if node in parts or not (joined or beyond.intersection(inputs)):
                continue
            pointwise = self._is_free(node) and kind_of(node) != "reduction"
            small = sum(map(len, joined)) < _MAX_NODES
            if (pointwise or self._is_write(node)) and small and beyond.isdisjoint(inputs):
                merged = sorted([*(each for part in joined for each in part), node])
                parts.update(dict.fromkeys(merged, merged))
            else:
                beyond.add(node)
        return list({id(part): part for part in parts.values()}.values())

    def _best_end(self, part: list[Node]) -> list[Node]:
        """The start of `part` that stores the fewest elements, and of such the longest."""
        products = [node for node in part if node.target is anchored.LINEAR]
        rest = [node for node in part if node not in products]
        starts = [self._trimmed([*products, *rest[:length]]) for length in range(len(rest), -1, -1)]

        def stored(nodes: list[Node]) -> float:
            outputs = Group(tuple(nodes)).outputs
            return sum(self._elements(n) for n in outputs if not export.writes_arguments(n))

        choices = [*sorted(starts, key=stored)[:_TRIES], products]
        fitting = (each for each in map(self._with_weights, choices) if not self._refusal(each))
        return next(fitting, [])

    def _norm(self, members: list[Node], x: Node) -> list[Node]:
        """The norm that makes `x` for `members` alone, from as few bytes as it can."""
        if not set(members).issuperset(x.users) or not self._is_free(x):
            return []
        producers = [x, *self._producers([x], lambda each: True)]
        starts = [producers[:length] for length in range(1, len(producers) + 1)]
        norms = [each for each in starts if any(kind_of(node) == "reduction" for node in each)]

        def read(nodes: list[Node]) -> float:
            inputs = (each for each in Group(tuple(nodes)).inputs if each in self._layouts)
            return sum(self._elements(each) * each.meta["val"].element_size() for each in inputs)

        return min(norms, key=read, default=[])

    def _producers(self, nodes: Sequence[Node], wanted: Callable[[Node], bool]) -> list[Node]:
        """What is computed for `nodes` alone, from the last to the first."""
        members, found = set(nodes), list[Node]()
        waiting = {each for node in nodes for each in node.all_input_nodes}
        while waiting and len(found) < _MAX_NODES:
            waiting.remove(node := max(waiting))
            if members.issuperset(node.users) and self._is_free(node) and wanted(node):
                members.add(node)
                found.append(node)
                waiting.update(node.all_input_nodes)
        return found

    def _with_weights(self, nodes: list[Node]) -> list[Node]:
        operands = (each for node in nodes for each in node.all_input_nodes)
        return [*(each for each in operands if each.target is markers.dequantized), *nodes]

    def _trimmed(self, nodes: Iterable[Node]) -> list[Node]:
        """`nodes` in order, less the views that they start or end with, which need no kernel."""
        kept = dict.fromkeys(sorted(set(nodes)))
        for order, neighbours in ((list, "all_input_nodes"), (reversed, "users")):
            for node in order(list(kept)):
                if self._layouts.is_view(node) and kept.keys().isdisjoint(
                    getattr(node, neighbours)
                ):
                    del kept[node]
        return list(kept)

    # Questions

    def _has_layouts(self, node: Node) -> bool:
        return all(each in self._layouts for each in (node, *node.all_input_nodes))

    def _is_free(self, node: Node) -> bool:
        """Whether these kernels can do `node`, and no group has it yet."""
        call = node.all_input_nodes[0] if node.target is operator.getitem else node
        name = export.base_name(call.target)
        suits = name in _NORMS if kind_of(call) == "reduction" else name != "flip"
        return suits and node not in self.groups and self._subgraphs.obstacle(call) is None

    def _is_copy(self, node: Node) -> bool:
        return self._layouts.is_view(node) or export.base_name(node.target) in _COPIES

    def _elements(self, node: Node) -> float:
        if node not in self._layouts:
            return math.inf
        return float(self._sizes.typical(math.prod(self._layouts[node].sizes)))

    def _storage(self, node: Node) -> Node:
        """The node that first held the memory of `node`."""
        root = self._layouts[node].root if node in self._layouts else node
        return self._storage(root.all_input_nodes[0]) if root.target is markers.written else root

    def _refusal(self, nodes: Sequence[Node]) -> str | None:
        group = Group(tuple(sorted(nodes)))
        if any(node not in self._layouts or self._layouts.is_view(node) for node in group.outputs):
            return "its results are not all plain tensors"
        targets = [node.all_input_nodes[0] for node in nodes if export.writes_arguments(node)]
        storages = [self._storage(each) for each in group.inputs]
        if any(storages.count(self._storage(target)) > 1 for target in targets):
            return "it reads what it writes"
        if (key := self._subgraphs.key(group)) not in self._refusals:
            try:
                anchored.prepare(self._subgraphs.subgraph(group))
                self._refusals[key] = None
            except (NotFusable, symshape.UndecidableError) as error:
                self._refusals[key] = str(error)
        return self._refusals[key]

    # Placing

    def _adopt(self, wanted: Iterable[Node]) -> bool:
        """Makes a group of `wanted` where its last node stands, if it can be one launch there."""
        nodes = self._trimmed(wanted)
        if self._refusal(nodes) or (delayed := self._delayed(nodes)) is None:
            return False
        for node in nodes[:-1]:
            nodes[-1].prepend(node)
        for node in reversed(delayed):
            nodes[-1].append(node)
        self.groups.update(dict.fromkeys(nodes, Group(tuple(nodes))))
        return True

    def _delayed(self, nodes: list[Node]) -> list[Node] | None:
        """What stands among `nodes` and needs their results. None if it cannot wait."""
        members = set(nodes)
        span = itertools.takewhile(lambda node: node is not nodes[-1], _following(nodes[0]))
        others = [node for node in span if node not in members]
        delayed = dict[Node, None]()
        for node in others:
            unit = self.groups[node].nodes if node in self.groups else [node]
            inputs = (each for member in unit for each in member.all_input_nodes)
            if any(each in members or each in delayed for each in inputs):
                delayed[node] = None
        if any(each in delayed for node in nodes for each in node.all_input_nodes):
            return None
        # No read of state moves past a write to it, and no check past any write.
        writes = [node for node in (*others, *nodes) if export.writes_arguments(node)]
        for node in (*nodes, *delayed):
            later = {self._storage(w.all_input_nodes[0]) for w in writes if w > node}
            read = map(self._storage, node.all_input_nodes)
            if later and (normalize.is_check(node) or not later.isdisjoint(read)):
                return None
        return None if any(export.is_random(node.target) for node in delayed) else list(delayed)


def _following(node: Any) -> Iterator[Node]:
    while node.op != "output":
        yield node
        node = node.next
