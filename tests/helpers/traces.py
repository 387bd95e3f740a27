"""Compares what the tracer makes of repeated layers with what it makes of them when it interprets each one."""

import re
from unittest import mock

import torch

import framejit
from framejit.frames import runner
from framejit.tracer import layers


def _traces(job, repeat):
    """All that is kept of each segment, and the types of the modules that were not interpreted."""
    traces, repeated, compile_segment = [], [], runner.compile_segment

    def note_segment(segment, *rest):
        program, function = compile_segment(segment, *rest)
        tx, nodes = segment.tx, segment.tx.graph.scope.graph.nodes
        traces.append(
            {
                "guards": [re.sub(r"0x\w+|\d{12,}", "", guard) for guard in program.describe()],
                "graph": [(node.format_node().split("target=")[0], str(node.args), str(node.kwargs)) for node in nodes],
                "written": [str(tensor.source) for tensor in tx.graph.written_inputs],
                "locations": [node.meta.get("location") for node in nodes],
                "effects": segment.code.lines + segment.results,
                "steps": (tx.step, tx.jumps, tx.entered_users_code_at, tx.graph.exits.work_by_lines),
                "updates": [(update.place, update.first_step, update.last_step) for update in tx.updates],
                "ending": segment.ending and (segment.ending.step, segment.ending.action, segment.ending.cause),
            }
        )
        return program, function

    def note_layer(tx, layer, frame, module):
        if (result := repeat(tx, layer, frame, module)) is not None:
            repeated.append(module.type)
        return result

    framejit.reset()
    torch.manual_seed(0)
    with mock.patch.object(runner, "compile_segment", note_segment), mock.patch.object(layers, "_repeat", note_layer):
        job()
    return traces, repeated


def repeated_layers(job):
    """Run `job` both ways, and require the same segments. Gives the types of the layers that were repeated."""
    expected, _ = _traces(job, lambda *arguments: None)
    actual, repeated = _traces(job, layers._repeat)
    assert len(actual) == len(expected) > 0
    for ours, interpreted in zip(actual, expected, strict=True):
        for part in interpreted:
            assert ours[part] == interpreted[part], part
    return repeated
