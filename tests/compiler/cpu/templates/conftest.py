import pytest


@pytest.fixture(params=["", "avx512", "neon"], ids=["host", "16 lanes", "4 lanes"])
def isa(request, monkeypatch):
    """Code shaped for another instruction set runs on the host's."""
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", request.param)
