"""What FakeTensor gave for symbolic sizes comes back from the disk cache, with the same guards."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from framejit.shapes import inference
from tests.shapes.test_symbolic import Trace, attention


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path / "cache"))


def inferred(function, *sizes):
    """All that is known afterwards, and whether FakeTensor was asked. The sizes must be eager's."""
    trace = Trace(real := torch.randn(sizes))
    with mock.patch.object(inference, "FakeProbe", wraps=inference.FakeProbe) as probe:
        result = trace.run(function).value
    assert trace.accepts(real) and trace.geometry(result, real)[0] == function(real).shape
    return (str(result), str(result.storage_offset()), trace.shapes.solver.knowledge()), probe.called


@pytest.mark.parametrize(
    "function",
    [
        attention,
        lambda x: torch.cat([x, x.new_ones(4, 1, 6)], 1).mean(1),
        lambda x: x[1:, ::2, -3:].transpose(0, 2).reshape(3, -1),
        lambda x: x.view(2, -1).split(x.shape[1] * x.shape[1] // 5, 1)[1],
        lambda x: F.max_pool1d(x, 3, 2).expand(2, -1, -1, -1),
    ],
)
def test_a_second_trace_asks_nothing(function):
    known, has_asked = inferred(function, 4, 5, 6)
    assert has_asked and inferred(function, 4, 5, 6) == (known, False)


def test_an_entry_serves_other_sizes_only_if_its_decisions_hold():
    asked = [inferred(lambda x: x[:, :10], 4, size)[1] for size in (9, 8, 12, 13, 9)]
    assert asked == [True, False, True, False, True]
