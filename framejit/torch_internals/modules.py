"""How `nn.Module` stores its members and hooks, and how it is called."""

from __future__ import annotations

import inspect

import torch

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")  # in the order in which `__getattr__` searches them
# Each table of a module's own hooks, with the table of global hooks in `torch.nn.modules.module`.
HOOK_TABLES = {
    name: "_global" + name
    for name in ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
}
COMPILED_CALL = "_compiled_call_impl"  # set by `Module.compile`
CALL = "_call_impl"  # the method that runs the hooks and `forward`
STANDARD_CALL = inspect.unwrap(getattr(torch.nn.Module, CALL))
CALL_FRAMES = frozenset({"_wrapped_call_impl", CALL})  # what lies between a caller and `forward`
GRAPH_MODULE_CODE = "_code"  # where an `fx.GraphModule` keeps its generated source
