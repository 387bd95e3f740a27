"""Makes kernels of a schedule's templates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from framejit.compiler.cpu.invocation import Argument, Invocation
from framejit.compiler.cpu.matmul.template import Matmul
from framejit.compiler.cpu.templates.call import TemplateCall
from framejit.compiler.schedule import Step, TemplateLaunch

_MOST_JOINED = 4


def invocations_by_step(steps: Sequence[Step]) -> dict[Step, Invocation]:
    """By the step that starts each. A template step that is missing runs as part of the one before."""
    groups: list[list[TemplateLaunch]] = []
    for previous, step in zip([None, *steps], steps, strict=False):
        if isinstance(step, TemplateLaunch):
            if groups and groups[-1][-1] is previous and _can_join(groups[-1], step):
                groups[-1].append(step)
            else:
                groups.append([step])
    return {group[0]: _invocation(group) for group in groups}


def _can_join(group: Sequence[TemplateLaunch], step: TemplateLaunch) -> bool:
    """Whether all multiply one input by weights, as the projections of queries, keys and values do."""
    return len(group) < _MOST_JOINED and all(
        isinstance(member.template, Matmul)
        and member.inputs[0] == step.inputs[0]
        and isinstance(member.inputs[1].sizes[2], int)
        for member in (group[0], step)
    )


def _invocation(group: Sequence[TemplateLaunch]) -> Invocation:
    calls: list[TemplateCall] = []
    arguments: list[Argument] = []
    for step in group:
        calls.append(TemplateCall(step, len(arguments)))
        arguments += calls[-1].arguments()
    template: Any = group[0].template
    key = "\n".join(call.key() for call in calls)
    return Invocation(template.name, key, lambda f: template.write(f, *calls), arguments)
