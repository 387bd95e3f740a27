"""A backend is a function from a captured graph to a callable. This one prints the graph and runs it as it is."""

import torch

import framejit


def show(graph_module, example_inputs):
    print("inputs:", [tuple(tensor.shape) for tensor in example_inputs])
    print(graph_module.code.strip())
    return graph_module.forward


framejit.register_backend("show", show)


@framejit.jit(backend="show", verify=True)
def polynomial(x, coefficients):
    total = torch.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


print(polynomial(torch.arange(4.0), [2, 0, 1]))
print(framejit.stats(polynomial))
