"""torch's walk over nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[list[Any], Any], Any] = _pytree.tree_unflatten
tree_map: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map
