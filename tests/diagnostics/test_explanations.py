"""A break is reported at the user's line, by the name of what that line calls."""

import heapq
import io
import json
import random
import re
import time
import uuid

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import framejit

pytestmark = pytest.mark.filterwarnings("ignore:framejit compiled nothing")
LINEAR, ARRAY = torch.nn.Linear(4, 4), np.ones(4)


def offloading(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return LINEAR(x)


@pytest.mark.parametrize(
    ("function", "kind", "name"),
    [
        (lambda x: random.seed(), "side-effect", "Random.seed"),
        (lambda x: time.time(), "side-effect", "time.time"),
        (lambda x: np.sin(ARRAY), "native-call", "sin"),
        (lambda x: np.mean(x.tolist()), "native-call", "numpy.mean"),
        (lambda x: np.random.rand(), "native-call", "rand"),
        (lambda x: json.dumps(x.tolist()), "native-call", "dumps"),
        (lambda x: heapq.nlargest(2, x[0].tolist()), "tensor-branch", "nlargest"),
        (lambda x: uuid.uuid4(), "native-call", "uuid4"),
        (lambda x: torch.save(x, io.BytesIO()), "native-call", "save"),
        (lambda x: torch.set_default_dtype(torch.float32), "native-call", "set_default_dtype"),
        (offloading, "native-call", "saved_tensors_hooks"),
        (lambda x: sorted(x[0]), "tensor-branch", "sorted"),
        (lambda x: torch.testing.assert_close(x, x * 1), "tensor-branch", "assert_close"),
        (lambda x: x.tensor_split(x[0].gt(0).cumsum(0)), "tensor-data", "Tensor.tensor_split"),
        (lambda x: torch.linalg.lstsq(x, x), "tensor-data", "torch.linalg.lstsq"),
        (lambda x: x.share_memory_(), "tensor-internals", "Tensor.share_memory_"),
    ],
)
def test_a_break_names_what_the_line_calls(function, kind, name):
    jitted = framejit.jit(function, backend="eager")
    jitted(torch.randn(4, 4))
    causes = framejit.report(jitted).breaks
    assert any(cause.kind == kind and f"{name}`" in cause.reason for cause in causes), causes
    assert all(cause.filename == __file__ and not re.search(r"[`.]_[^_]", cause.reason) for cause in causes), causes


def test_advice_is_not_about_code_inside_a_library():
    jitted = framejit.jit(lambda x: max(x), backend="eager")
    jitted(torch.randn(4))
    assert "plain tensor operators" in framejit.report(jitted).breaks[0].fix


def test_a_jitted_library_function_is_named_itself():
    jitted = framejit.jit(F.ctc_loss, backend="eager")
    jitted(torch.randn(4, 1, 3), torch.tensor([[1]]), torch.tensor([4]), torch.tensor([1]))
    assert framejit.report(jitted).breaks[0].function == "ctc_loss"
