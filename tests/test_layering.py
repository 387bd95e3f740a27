"""Imports point down the layers of docs/architecture.md, and the two sides meet only at the backend contract."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "framejit"

TOP = [
    "__init__",
    "__main__",
    "testing",
    "cache_archive",
    "inspection",
    "api",
    "module",
    "methods",
    "jitted",
    "sessions",
    "diagnostics",
]
FRONT_END = ["frames", "tracer", "variables", "guards", "polyfills"]
BACK_END = ["backends", "aten", "compiler"]
GROUND = ["support.higher_order", "shapes", "operators", "torch_internals", "support"]
NEVER = ("torch._dynamo", "torch._inductor", "torch._functorch.aot_autograd", "torch._functorch._aot_autograd")


def layer_of(module):
    return "support.higher_order" if module.startswith("support.higher_order") else module.split(".")[0]


def may_import(importer, imported):
    if (importer, imported) == ("frames", "backends"):
        return True  # the registry, to ask for a backend by name
    orders = (TOP + FRONT_END + GROUND, TOP + BACK_END + GROUND)
    return any(importer in order and imported in order[order.index(importer) :] for order in orders)


def imports():
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)


def our_imports():
    return [(module, name.removeprefix("framejit.")) for module, name in imports() if name.startswith("framejit.")]


def test_imports_point_down():
    ours = our_imports()
    assert len(ours) > 100
    assert [pair for pair in ours if pair[1] != "__version__" and not may_import(*map(layer_of, pair))] == []


def test_cuda_is_named_only_where_it_is_known():
    """Comments may name it, and so may the public option `cuda_graphs`."""
    named = re.compile(r"""\.(is_)?cuda\b|["']cuda["']""")
    files = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    homes = ("compiler/gpu/", "torch_internals/", "testing/")
    assert [name for name, text in files.items() if named.search(text) and not name.startswith(homes)] == []


def test_the_package_never_imports_torchs_compiler():
    assert [pair for pair in imports() if pair[1].startswith(NEVER)] == []


def test_compiling_does_not_load_it_either():
    program = """
import sys, torch, framejit
model = framejit.jit(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU()))
for rows in (2, 3, 4):
    model(torch.ones(rows, 4)).sum().backward()
assert framejit.stats(model).graphs == 2
print('torch._dynamo' in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def module_named(name):
    """The module of ours that `import name` runs last: "a.b.f" is in "a.b" or in "a.b.__init__"."""
    parts = name.split(".")
    while parts and not (
        any(PACKAGE.joinpath(*parts).with_suffix(ending).exists() for ending in (".py", ".pyi"))
        or PACKAGE.joinpath(*parts).is_dir()
    ):
        parts.pop()
    return ".".join([*parts, "__init__"] if PACKAGE.joinpath(*parts).is_dir() else parts)


def test_no_import_goes_round_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count. CPython's protocols call one another, so they may."""

    def unit(module):
        return "tracer.protocols" if module.startswith("tracer.protocols.") else module

    needs = defaultdict(set)
    for module, name in our_imports():
        needs[unit(module)] |= {unit(module_named(name))} - {unit(module)}
    graphlib.TopologicalSorter(needs).prepare()
