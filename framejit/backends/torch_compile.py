"""`torch.compile(fn, backend="framejit")`: the `native` backend, on graphs that Dynamo has captured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from framejit.backends.registry import resolve_backend
from framejit.shapes import ShapeContext
from framejit.shapes.contract import Symbolic
from framejit.support import higher_order
from framejit.support.backend_contract import CompiledGraph
from framejit.support.nested import tensors_in
from framejit.torch_internals.tensor_layout import is_plain_tensor


def compile_for_dynamo(
    module: fx.GraphModule, example_inputs: Sequence[Any], mode: str = "default", options: Any = None
) -> CompiledGraph:
    """There is nothing to tune, so every `mode` is the same."""
    if options:
        raise ValueError(f"torch.compile's options {sorted(options)} are for Inductor; the framejit backend takes none")
    _use_own_checkpoints(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta["example_value"] for node in placeholders]
    if not all(map(_is_supported_input, example_inputs)) or any(map(_uses_transforms, module.graph.nodes)):
        return module.forward
    environments = [tensor.fake_mode.shape_env for tensor in tensors_in(examples)]  # type: ignore[attr-defined]
    environments += [number.node.shape_env for number in examples if isinstance(number, Symbolic)]
    module.meta["shapes"] = ShapeContext(next(iter(environments), None))
    compiled = resolve_backend("native").compile_fn(module, list(example_inputs))
    written = module.meta.get("written_inputs")
    if not written:
        return compiled

    def run(*inputs: Any) -> Sequence[Any]:
        """Dynamo does not guard against inputs that overlap."""
        return (module.forward if _shares_storage(inputs, written) else compiled)(*inputs)

    return run


def _use_own_checkpoints(module: fx.GraphModule) -> None:
    """Called as it is, Dynamo's checkpoint draws other random numbers when it recomputes."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            nodes = [node for node in part.graph.nodes if str(node.target) == "tag_activation_checkpoint"]
            for node in nodes:
                node.target, node.args, node.kwargs = higher_order.checkpoint, (node.args[0], node.args[1:]), {}
            if nodes:
                part.recompile()


def _is_supported_input(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return is_plain_tensor(example, subclasses=False)
    return isinstance(example, int | float | Symbolic)


def _uses_transforms(node: fx.Node) -> bool:
    """These push state that would be left behind if recording stopped halfway."""
    home = getattr(node.target, "__module__", None) or ""
    return node.op == "call_module" or "functorch" in home or "forward_ad" in home


def _shares_storage(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    addresses = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors_in(inputs))
    return any(addresses[inputs[position].untyped_storage().data_ptr()] > 1 for position in written)
