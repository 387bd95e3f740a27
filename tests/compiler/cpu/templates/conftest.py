import pytest
import torch

from framejit.compiler.cpu import halves
from framejit.support.dtypes import HALVES


@pytest.fixture(params=["", "avx512", "neon"], ids=["host", "16 lanes", "4 lanes"])
def isa(request, monkeypatch):
    """Code shaped for another instruction set runs on the host's."""
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", request.param)


@pytest.fixture
def templates_only(monkeypatch, tmp_path):
    """Half precision is not left to ATen, even if the processor has AMX."""
    if any(halves._has_faster_library(torch.ops.aten._grouped_mm.default, dtype) for dtype in HALVES):
        monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(halves, "_has_faster_library", lambda *_: False)
