"""Compiles Triton source to cubins, through the disk cache. The private parts of Triton's compiler are used only here.

`triton.compile` is avoided: each process would hash Triton's 400 MB library and fill a second cache.
"""

from __future__ import annotations

import linecache
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.language.extra.cuda import libdevice

from framejit.compiler.gpu.contract import MULTIPLE, TritonSource
from framejit.support import cache, system
from framejit.support.log import log

VERSION = f"Triton {triton.__version__}"
_OPTIONS = {
    "enable_fp_fusion": False,  # the IR says where a product is not rounded
    "enable_reflect_ftz": False,  # keep subnormal numbers, as eager does
    "debug": True,  # its only effect is to keep `device_assert`
    "sanitize_overflow": False,  # integers wrap around
}
_HEADER = struct.Struct("<I")
# Triton's front end runs in one thread at a time: it calls `ast.parse`, whose depth counter CPython 3.11 shares
# between threads. It holds the GIL throughout, so nothing is lost.
_front_end_lock = threading.Lock()


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int


def define(source: TritonSource) -> dict[str, Any]:
    """The globals of the source's functions, which hold those functions."""
    namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source.text, _filename(source), "exec"), namespace)
    return namespace


def binaries(sources: Sequence[TritonSource], capability: int) -> list[Binary]:
    """`capability` is 90 for sm_90. Triton's passes release the GIL, and ptxas is a process, so threads pay."""
    keys = [f"{VERSION}\nsm_{capability}\n{source!r}" for source in sources]
    entries = [cache.get("gpu", key) for key in keys]
    missing = [position for position, entry in enumerate(entries) if entry is None]
    with ThreadPoolExecutor(system.usable_cores()) as pool:
        compiled = pool.map(lambda position: compile_stages(sources[position], capability), missing)
        for position, stages in zip(missing, compiled, strict=True):
            entries[position] = entry = _HEADER.pack(stages["shared"]) + stages["cubin"]
            cache.put("gpu", keys[position], entry)
    return [Binary(entry[_HEADER.size :], *_HEADER.unpack_from(entry)) for entry in entries if entry is not None]


def compile_stages(source: TritonSource, capability: int) -> dict[str, Any]:
    """Triton's metadata, with the result of each stage, such as "ptx" and "cubin"."""
    log("kernels", lambda: source.text)
    target = GPUTarget("cuda", capability, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({**_OPTIONS, "num_warps": source.warps, "num_stages": source.stages})
    ir.load_dialects(context)
    backend.load_dialects(context)
    signature = {parameter.name: parameter.type for parameter in source.parameters}
    hints = {(at,): [["tt.divisibility", MULTIPLE]] for at, p in enumerate(source.parameters) if p.is_multiple}
    with _front_end_lock:
        tree = ASTSource(_jit_function(source), signature, attrs=hints)
        codegen = backend.get_codegen_implementation(options)
        module = tree.make_ir(target, options, codegen, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    results: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    for name, stage in stages.items():
        module = stage(module, results)
        if isinstance(module, (str, bytes)):  # earlier stages give MLIR, which must not outlive its context
            results[name] = module
    assert not results["global_scratch_size"] and not results["profile_scratch_size"]
    return results


def _jit_function(source: TritonSource) -> Any:
    """Triton reads a function's source through `inspect`, when it wraps the function."""
    namespace, filename = define(source), _filename(source)
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    try:
        functions = {name: value for name, value in namespace.items() if hasattr(value, "__code__")}
        namespace.update({name: triton.JITFunction(function) for name, function in functions.items()})
    finally:
        del linecache.cache[filename]
    return namespace[source.name]


def _filename(source: TritonSource) -> str:
    return f"<{source.name}>"
