"""The names of torch's private module for nested containers, on which `torch.func` is built."""

from __future__ import annotations

from typing import Any

import torch

_PYTREE: Any = torch.utils._pytree

TreeSpec, flatten, unflatten = _PYTREE.TreeSpec, _PYTREE.tree_flatten, _PYTREE.tree_unflatten
list_leaves, map_tree, for_each_leaf = _PYTREE.tree_leaves, _PYTREE.tree_map, _PYTREE.tree_map_
broadcast = _PYTREE._broadcast_to_and_flatten
is_registered = _PYTREE.SUPPORTED_NODES.__contains__
