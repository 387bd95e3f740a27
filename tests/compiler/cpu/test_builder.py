import pytest
import torch

from framejit.compiler.cpu.builder import F32, F64, I32, I64, PTR, Carried
from framejit.compiler.cpu.function import KernelFunction, Routine
from framejit.compiler.cpu.target import current_target
from tests.helpers.bare_kernel import load_kernel


def test_vector_steps_carry_values_and_mask_the_tail():
    k = KernelFunction(current_target())
    source, doubled, total, size = k.argument(0), k.argument(1), k.argument(2), k.argument(3, I64)
    k.reserve(size)
    sums = Carried([k.constant(0, F32.of(8))])
    for index, mask in k.vector_steps(*k.share(size), 8, sums):
        x = k.load(source, F32.of(8), index, mask)
        k.store(x * 2, doubled, index, mask)
        sums.values = [sums.values[0] + x]
    k.store(k.reduce(sums.values[0]), total)
    run = load_kernel(k)
    for count in (1, 8, 21):
        x, out, result = torch.arange(32.0), torch.zeros(32), torch.zeros(1)
        run(x, out, result, count)
        assert torch.equal(out, torch.where(x < count, x * 2, 0))
        assert result.item() == x[:count].sum()


@pytest.mark.parametrize(("element", "dtype"), [(F32, torch.float32), (F64, torch.float64)])
@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
def test_transpose(lanes, element, dtype):
    k = KernelFunction(current_target())
    k.reserve(1)
    rows = [k.load(k.argument(0), element.of(lanes), row * lanes) for row in range(lanes)]
    for row, vector in enumerate(k.transpose(rows)):
        k.store(vector, k.argument(1), row * lanes)
    x, out = torch.randn(2, lanes, lanes, dtype=dtype)
    load_kernel(k)(x, out)
    assert torch.equal(out, x.T)


def test_masked_gather_reports_a_bad_index():
    k = KernelFunction(current_target())
    k.reserve(1)
    index = k.load(k.argument(1), I32.of(4))
    valid = k.compare("ult", index, 3)
    k.fail_if(~valid, 7)
    k.store(k.load(k.argument(0), F32.of(4), index, valid), k.argument(2))
    run, x, out = load_kernel(k), torch.tensor([1.0, 2.0, 3.0]), torch.empty(4)
    assert run(x, torch.tensor([2, 0, 1, 1], dtype=torch.int32), out) == 0
    assert run(x, torch.tensor([2, -1, 1 << 30, 1], dtype=torch.int32), out) == 7
    assert out.tolist() == [3, 0, 0, 2]


def test_operands_of_different_types_are_refused():
    k = KernelFunction(current_target())
    with pytest.raises(TypeError, match="float and double"):
        k.constant(1, F32) + k.constant(1, F64)


def test_a_shared_routine_calls_back_into_the_kernel():
    def write(routine):
        callback, count = routine.parameters
        with routine.loop(0, count) as loop:
            routine.invoke(callback, loop.index)

    k = KernelFunction(current_target())
    k.reserve(1)
    square = k.helper([I64])
    (index,) = square.parameters
    square.store(index * index, square.argument(0), index)
    k.invoke(k.routine(Routine("test.repeat", [PTR, I64], write)), square.address, 4)
    out = torch.zeros(5, dtype=torch.int64)
    load_kernel(k)(out)
    assert out.tolist() == [0, 1, 4, 9, 0]
