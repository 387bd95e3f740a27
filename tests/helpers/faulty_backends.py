"""Backends with known faults, importable so that reproduction scripts can name them."""

import torch


def _replace(graph_module, target, replacement):
    for node in graph_module.graph.nodes:
        if node.target is target:
            node.target = replacement
    graph_module.recompile()
    return graph_module.forward


def wrong_cosine(graph_module, example_inputs):
    return _replace(graph_module, torch.cos, torch.sin)


def _cosine_without_gradient(x):
    return x.cos().detach() + x * 0


def wrong_gradient(graph_module, example_inputs):
    return _replace(graph_module, torch.cos, _cosine_without_gradient)


def crashes_on_symbolic_cosine(graph_module, example_inputs):
    for node in graph_module.graph.nodes:
        if node.target is torch.cos and any(
            isinstance(size, torch.SymInt) for size in node.meta["example_value"].shape
        ):
            raise NotImplementedError("no symbolic cosine")
    return graph_module.forward


def crashes_on_indexed_cond(graph_module, example_inputs):
    if graph_module.graph.find_nodes(op="get_attr") and any(x.dtype == torch.int64 for x in example_inputs):
        raise NotImplementedError("no cond after indexing")
    return graph_module.forward
