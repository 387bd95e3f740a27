from importlib.metadata import EntryPoint, EntryPoints

import pytest
import torch
import torch.nn.functional as F

from framejit.backends import list_backends, native, register_backend, registry, resolve_backend
from tests.helpers.captured import check


def plain_backend(graph_module, example_inputs):
    return graph_module.forward


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))


def test_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'inductor'.*aten, eager, native"):
        resolve_backend("inductor")


def test_callable_gets_static_graphs():
    backend = resolve_backend(plain_backend)
    assert (backend.name, backend.symbolic_sizes, backend.transactional) == ("plain_backend", False, False)


def test_registered_backend():
    register_backend("mine", plain_backend, symbolic_sizes=True)
    assert "mine" in list_backends()
    assert resolve_backend("mine").symbolic_sizes


def test_installed_backend(monkeypatch):
    entry = EntryPoint("installed", "operator:add", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: EntryPoints([entry]).select(group=group))
    assert "installed" in list_backends()
    assert resolve_backend("installed").compile_fn(1, 2) == 3


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: resolve_backend(42), TypeError),
        (lambda: register_backend(plain_backend, "swapped"), TypeError),
        (lambda: register_backend("mine", None), TypeError),
        (lambda: register_backend("native", plain_backend), ValueError),
        (lambda: native(fallback="rms_norm"), TypeError),
        (lambda: native(fallback=["no_such_operator"]), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call()


def test_named_operator_calls_aten():
    record = check(lambda x: F.gelu(x) * 2, torch.randn(300), backend=native(fallback=["gelu"]), atol=0, rtol=0)
    assert list(record.fallbacks) == ["aten.gelu.default"]
    assert len(record.kernels) == 1
