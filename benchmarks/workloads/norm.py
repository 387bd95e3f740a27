"""The backward of layer norm, which reduces the same data along its rows and down its columns."""

import dataclasses

import torch

from benchmarks.case import Case, Setting, Step, plain_call


def layer_norm_backward(setting: Setting) -> Case:
    x, gradient = (torch.randn(65536, 384, device=setting.device) for _ in range(2))
    weight, bias = (torch.randn(384, device=setting.device) for _ in range(2))
    _, mean, inverse_deviation = torch.native_layer_norm(x, [384], weight, bias, 1e-5)
    args = gradient, x, mean, inverse_deviation, weight, bias

    def gradients(wanted: list[bool]):
        def backward(gradient, x, *rest):
            return torch.ops.aten.native_layer_norm_backward(gradient, x, [384], *rest, wanted)

        return backward

    def two_passes() -> Step:
        import framejit

        of_input = framejit.jit(gradients([True, False, False]))
        of_weights = framejit.jit(gradients([False, True, True]))
        return lambda _: (of_input(*args)[0], *of_weights(*args)[1:])

    case = plain_call(gradients([True, True, True]), *args)
    return dataclasses.replace(case, variants={"framejit, two passes": two_passes})
