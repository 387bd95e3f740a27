import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from framejit.torch_internals import autograd_state
from framejit.torch_internals.tensor_layout import is_plain_tensor


def test_bare_kernels():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), autograd_state.bare_kernels():
        y = (x @ x).add_(1)
    assert (y.dtype, y.requires_grad, autograd_state.version(y)) == (torch.float32, False, 0)


def test_versions():
    x = torch.ones(2)
    autograd_state.bump_versions([x, x])
    with autograd_state.keeping_version(x):
        x.add_(1)
    with torch.inference_mode():
        frozen = torch.ones(2)
    assert (autograd_state.version(x), autograd_state.version(frozen)) == (2, 0)


def test_view_base():
    x = torch.ones(2, 2)
    assert autograd_state.view_base(x[0][1:]) is autograd_state.view_base(x) is x


def test_is_plain():
    x, under_vmap = torch.ones(2, dtype=torch.complex64), []
    torch.vmap(lambda row: under_vmap.append(is_plain_tensor(row)) or row)(x)
    assert is_plain_tensor(x)
    assert not any([*under_vmap, *map(is_plain_tensor, (x.conj(), x.conj().imag, x.to_sparse()))])


def test_autograd_nodes():
    x, number = torch.ones(3, requires_grad=True), autograd_state.next_sequence_number()
    y, kept = x * 2, []
    assert autograd_state.sequence_number(y.grad_fn) == number
    assert autograd_state.gradient_shapes(y.grad_fn) == [([3], torch.float32)]
    y.register_hook(lambda _: kept.append(autograd_state.backward_keeps_graph()))
    assert autograd_state.run_backward([get_gradient_edge(y)], [torch.ones(3)], [x])[0].tolist() == [2, 2, 2]
    y.sum().backward()
    assert kept == [True, False]


def test_no_bucket_size_outside_ddp():
    assert autograd_state.gradient_bucket_bytes() is None


def test_view_restrictions():
    x = torch.ones(2, 2, requires_grad=True) * 1
    assert autograd_state.view_restriction(x) is autograd_state.view_restriction(x[0]) is None
    with pytest.raises(RuntimeError, match="multiple views"):
        autograd_state.restrict_view(x[0], autograd_state.view_restriction(x.unbind()[0])).add_(1)


def test_saved_tensors():
    x = torch.ones(2, requires_grad=True)
    assert [autograd_state.saves_tensors(y.grad_fn) for y in (x + 1, x * 2, x.sum(), x.exp())] == [
        False,
        True,
        False,
        True,
    ]
    assert not autograd_state.saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert autograd_state.saved_tensor_hooks()


def test_what_a_backward_pass_wants():
    a, b, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    y = a + b
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(
        lambda _: seen.append([autograd_state.backward_wants_everything(), *map(autograd_state.backward_wants, nodes)])
    )
    torch.autograd.grad(y, a)
    y.backward(inputs=[b])
    y.backward()
    assert seen == [[False, True, False], [False, False, True], [True, True, True]]


def test_transforms():
    seen = []

    def look(row):
        seen.append(autograd_state.backward_is_transformed())
        with autograd_state.outside_transforms():
            seen.append((autograd_state.backward_is_transformed(), torch.rand(2).shape))
        return row

    with torch.no_grad():
        torch.vmap(look)(torch.ones(1))
    assert seen == [True, (False, (2,))]
