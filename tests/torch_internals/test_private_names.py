"""Only `torch_internals/` names what is private to torch, so that a new release touches only that folder."""

import ast
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[2] / "framejit"
INTERNALS = PACKAGE / "torch_internals"
# `torch._check` is documented. The operators of ATen keep their schemas, whatever their names.
ALLOWED = re.compile(r"torch\.(_ops\.OpOverload(Packet)?|utils\._pytree|_check|ops)\b")
PRIVATE = re.compile(r"torch(\.\w+)*\.(_[a-zA-Z]|experimental\b)")
OWNERS = (torch.Tensor, torch.nn.Linear(1, 1), torch.fx.Graph, torch.autograd.graph.Node, torch.autograd.forward_ad)
PRIVATE_ATTRIBUTES = {name for owner in OWNERS for name in dir(owner) if re.match("_(?!abc_)[a-z]", name)}


@functools.cache
def trees():
    return {path: ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}


def dotted_names(tree):
    """Imports, whole chains of attributes, and strings that are nothing but such a name."""
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and node not in inner:
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.]+", node.value):
            yield node.value


def own_attributes():
    for tree in trees().values():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.attr


def private_names(tree, ours=frozenset()):
    for name in dotted_names(tree):
        parts = name.split(".")
        if ALLOWED.match(name):
            continue
        is_operator = len(parts) == 2 and hasattr(torch.ops.aten, parts[1])
        attributes = [
            part for part in PRIVATE_ATTRIBUTES.intersection(parts) - ours if not hasattr(torch.ops.aten, part)
        ]
        if attributes or (PRIVATE.match(name) and not is_operator):
            yield name


def test_no_other_folder_names_what_is_private_to_torch():
    ours = frozenset(own_attributes())
    outside = {path: tree for path, tree in trees().items() if INTERNALS not in path.parents}
    assert len(outside) > 100
    assert [(path.name, name) for path, tree in outside.items() for name in private_names(tree, ours)] == []


@pytest.mark.parametrize(
    "line",
    [
        "torch._C._set_grad_enabled(True)",
        "from torch._subclasses import FakeTensor",
        "from torch.fx.node import _get_qualified_name",
        "import torch.fx.experimental.sym_node",
        "x._base.shape",
        "find(module, '_forward_hooks')",
        "handles_named('torch._dynamo.decorators', 'graph_break')",
    ],
)
def test_the_search_finds(line):
    assert list(private_names(ast.parse(line)))


def exists(name):
    parts = name.split(".")
    found = torch
    for length, part in enumerate(parts[1:], 2):
        if not hasattr(found, part):
            try:
                importlib.import_module(".".join(parts[:length]))
            except ImportError:
                return False
        found = getattr(found, part)
    return True


def test_every_private_name_exists_in_this_torch():
    """Also those that are looked up only on a rare path."""
    inside = [tree for path, tree in trees().items() if INTERNALS in path.parents]
    names = {re.sub(r"^_C\.", "torch._C.", name) for tree in inside for name in dotted_names(tree)}
    names = {
        name
        for name in names
        if PRIVATE.match(name) and "(" not in name and not re.match(r"torch\._ops\.(aten)?$", name)
    }
    if not torch.backends.cuda.is_built():
        names = {name for name in names if "._cuda_" not in name}
    assert len(names) > 60
    assert sorted(name for name in names if not exists(name)) == []


def test_functions_that_are_known_by_name_exist():
    from framejit.torch_internals import dynamo, functions

    for module, name, *others in (dynamo.GRAPH_BREAK, dynamo.TAG_NEW_MODULE, functions.ASSOCIATIVE_SCAN):
        function = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        assert function.__module__ == module and function.__qualname__ in (name, *others)


def test_modules_keep_their_members_and_hooks_where_expected():
    from framejit.torch_internals import modules

    module = torch.nn.Linear(1, 1)
    own = {name for name in vars(module) if re.fullmatch("_(for|back)ward(_pre)?_hooks", name)}
    assert own == set(modules.HOOK_TABLES)
    assert set(modules.HOOK_TABLES.values()) <= set(vars(torch.nn.modules.module))
    assert [list(vars(module)[table]) for table in modules.MEMBER_TABLES] == [["weight", "bias"], [], []]
    assert getattr(module, modules.COMPILED_CALL) is None
    assert all(callable(getattr(module, name)) for name in modules.CALL_FRAMES)
