"""For a tensor subclass, `svdvals` and `eigvalsh` also compute the vectors, which takes most of the time."""

from __future__ import annotations

from torch import fx
from torch._ops import OpOverload

from framejit.operators import traits


def skip_unused_vectors(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and (flag := traits(node.target).facts.vectors_flag) is not None:
            name, kept = flag
            if all(user.args[1] == kept for user in node.users):
                if (position := traits(node.target).positions[name]) < len(node.args):
                    node.update_arg(position, False)
                else:
                    node.update_kwarg(name, False)
