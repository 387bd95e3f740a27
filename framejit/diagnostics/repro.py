"""Writes a failing case as a script that needs only torch and framejit."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import sys
import zlib
from pathlib import Path
from typing import Any

import torch

import framejit
from framejit.backends import list_backends, resolve_backend
from framejit.diagnostics import compare
from framejit.diagnostics.shrink import Case, find_fault
from framejit.support.backend_contract import Backend
from framejit.torch_internals import accelerators

_MOST_LISTED_ELEMENTS = 256

_IMPORTS = "import base64\nimport os\nimport zlib\nfrom math import inf, nan\n\nimport framejit"
_HELPERS = """
def laid_out(flat, shape, strides, requires_grad=False, is_leaf=True):
    if is_leaf:
        return flat.as_strided(shape, strides).detach().requires_grad_(requires_grad)
    return flat.requires_grad_().clone().as_strided(shape, strides)


def decoded(text, dtype):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).clone()
"""


def write_script(case: Case, backend: Backend, folder: Path) -> Path:
    """Large inputs become random numbers if the fault survives that; else the script holds their data."""
    head = _head(backend) + "\n" + case.source + "\n" + _HELPERS + "\n\n"
    setup = _setup(case, exact=False)
    if find_fault(dataclasses.replace(case, inputs=_evaluate(case, setup)), backend) is None:
        setup = _setup(case, exact=True)
    text = head + _state() + setup + _call(case)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"repro_{hashlib.sha256(text.encode()).hexdigest()[:10]}.py"
    path.write_text(text, encoding="utf-8")
    return path


def _head(backend: Backend) -> str:
    versions = f"framejit {framejit.__version__} and torch {torch.__version__}"
    return f'"""Raises while the fault lasts. From {versions}."""\n\n{_IMPORTS}\n{_backend(backend)}'


def _backend(backend: Backend) -> str:
    """Defines `backend`."""
    function = backend.compile_fn
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    is_ours = module.startswith("framejit.") and backend.name in list_backends()
    if not is_ours and module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        flags = f"symbolic_sizes={backend.symbolic_sizes}, transactional={backend.transactional}"
        register = f'framejit.register_backend(backend := "suspect", {name}, {flags})'
        return f"from {module} import {name}\n\n{register}"
    is_bundled = is_ours and resolve_backend(backend.name) == backend
    return f"\nbackend = {backend.name!r}" + "  # it cannot be imported: define it here, as it was" * (not is_bundled)


def _state() -> str:
    lines = ['os.environ["FRAMEJIT_STRICT"] = "1"', f"torch.set_num_threads({torch.get_num_threads()})"]
    if torch.get_default_dtype() != torch.float32:
        lines.append(f"torch.set_default_dtype({torch.get_default_dtype()})")
    if not torch.is_grad_enabled():
        lines.append("torch.set_grad_enabled(False)")
    for kind in filter(torch.is_autocast_enabled, ("cpu", accelerators.GPU)):
        lines.append(f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)}).__enter__()")
    return "\n".join(lines) + "\n"


def _setup(case: Case, *, exact: bool) -> str:
    entries = "".join(f"    {name!r}: {_spell(value, exact)},\n" for name, value in case.inputs.items())
    return f"torch.manual_seed(0)\ninputs = {{\n{entries}}}\n"


def _evaluate(case: Case, setup: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {}
    with compare.leaving_no_trace(list(case.inputs.values())):
        exec(f"import base64, zlib, torch\nfrom math import inf, nan\n{_HELPERS}\n{setup}", namespace)
    return dict(namespace["inputs"])


def _call(case: Case) -> str:
    lines = [f"framejit.mark_dynamic(inputs[{n!r}], {dim})" for n, dims in case.dynamic_dims.items() for dim in dims]
    options = "backend=backend, verify=True" + ", dynamic=True" * case.has_symbolic_numbers
    return "\n".join([*lines, f"framejit.jit(graph, {options})(*inputs.values())", ""])


def _spell(value: Any, exact: bool) -> str:
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return f"[{', '.join(_spell(item, exact) for item in value)}]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    flat = _spell_elements(value.detach().as_strided((span if value.numel() else 0,), (1,)).cpu(), exact)
    moved = f".to({str(value.device)!r})" * (value.device.type != "cpu")
    flags = ", requires_grad=True" * value.requires_grad + ", is_leaf=False" * (not value.is_leaf)
    return f"laid_out({flat}{moved}, {tuple(value.shape)}, {value.stride()}{flags})"


def _spell_elements(flat: torch.Tensor, exact: bool) -> str:
    if len(flat) <= _MOST_LISTED_ELEMENTS and not flat.is_complex():
        return f"torch.tensor({flat.tolist()}, dtype={flat.dtype})"
    if flat.is_floating_point() and not exact:
        deviation, mean = torch.std_mean(flat.double().nan_to_num(0, 0, 0))
        return f"(torch.randn({len(flat)}) * {deviation:.3g} + {mean:.3g}).to({flat.dtype})"
    data = base64.b64encode(zlib.compress(bytes(flat.clone().view(torch.uint8).tolist()))).decode()
    lines = "\n".join(data[at : at + 116] for at in range(0, len(data), 116))
    return f'decoded("""\n{lines}""", {flat.dtype})'
