import pytest
import torch

from framejit.compiler import ops
from framejit.compiler.index import var
from framejit.compiler.ir import Argument, Kernel, Mode, Store
from framejit.compiler.ops import Scalar
from framejit.compiler.verifier import verify

ROW, COLUMN = var("p0", 4), var("r0", 8)
SOURCE, TARGET, HALF = Argument(0, torch.float32), Argument(1, torch.float32), Argument(2, torch.float16)
ELEMENT, HALF_ELEMENT = ops.load(SOURCE, ROW * 8 + COLUMN), ops.load(HALF, ROW)


def kernel(store):
    return Kernel((SOURCE, TARGET, HALF), (), (), (ROW,), (COLUMN,), (store,))


def test_a_row_sum_is_sound():
    sound = kernel(Store(TARGET, ROW, ops.reduce("add", ELEMENT)))
    verify(sound)
    assert sound.stages[sound.stores[0].value] == 1


@pytest.mark.parametrize(
    "store",
    [
        Store(TARGET, ROW, ELEMENT),
        Store(TARGET, ROW, HALF_ELEMENT),
        Store(TARGET, var("stray", 4), ops.constant(0, torch.float32)),
        Store(TARGET, ROW * 8 + COLUMN, ops.load(TARGET, ROW)),
        Store(TARGET, ROW, ELEMENT, Mode.COLUMN_SUM),
        Store(HALF, ROW, Scalar("add", torch.float16, (HALF_ELEMENT, HALF_ELEMENT), None, None)),
    ],
    ids=["element per row", "dtype", "undeclared", "reloaded", "column sum by row", "half arithmetic"],
)
def test_faults_are_found(store):
    with pytest.raises(ops.IllTyped):
        verify(kernel(store))


@pytest.mark.parametrize(
    "build",
    [
        lambda: ELEMENT + HALF_ELEMENT,
        lambda: HALF_ELEMENT * 2,
        lambda: ops.apply("exp", ops.index(ROW)),
        lambda: ops.where(ELEMENT, ELEMENT, 0),
        lambda: ops.bitcast(ELEMENT, torch.int64),
    ],
)
def test_ill_typed_values_cannot_be_built(build):
    with pytest.raises(ops.IllTyped):
        build()
