import os
import tempfile

import pytest
import torch

os.environ["FRAMEJIT_STRICT"] = "1"
_cache_folder = tempfile.TemporaryDirectory(prefix="framejit-tests-")
os.environ["FRAMEJIT_CACHE_DIR"] = _cache_folder.name


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_backends(monkeypatch):
    """A backend that one test registers is gone in the next."""
    from framejit.backends import registry

    monkeypatch.setattr(registry, "_backends", dict(registry._backends))


@pytest.fixture(autouse=True)
def _small_graphs_are_compiled(monkeypatch):
    """Most tests of gradients and breaks are of a few small operators, which would otherwise be left to eager."""
    monkeypatch.setattr("framejit.aten.pipeline.MOST_EAGER_OPERATORS", 0)
    monkeypatch.setattr("framejit.frames.balance.MOST_LOST", float("inf"))


@pytest.fixture
def fresh_state():
    """The test starts with nothing compiled, and must not leave the frame hook installed."""
    import framejit
    from framejit.frames import _hook

    framejit.reset()
    yield
    assert not _hook.is_installed()
