"""What `torch.utils.checkpoint` keeps while it runs a block, with `use_reentrant=False`."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from framejit.torch_internals.autograd_state import saved_tensor_hooks


class CheckpointPass(NamedTuple):
    """One run of a checkpointed block: the first, or a recomputation, which must save the same tensors."""

    block: Any  # stands for one call of `checkpoint`, and takes attributes
    recomputation: Any  # identifies the backward pass; None in the first run

    @property
    def saved_count(self) -> int:
        """The number of tensors that it has saved so far."""
        if self.recomputation is None:
            return len(self.block.weak_holders)
        return int(self.block.recomp_counter[self.recomputation])

    def keep_with_saved(self, first: int, kept: object) -> None:
        """In the first run: keep an object alive as long as any tensor that was saved from the `first` on."""
        for reference in self.block.weak_holders[first:]:
            if (holder := reference()) is not None:
                holder.framejit_kept = kept


def is_inside() -> bool:
    """Whether a tensor that is saved now goes to a checkpoint."""
    return (hooks := saved_tensor_hooks()) is not None and _is_checkpoints(hooks[0])


def current_pass() -> CheckpointPass | None:
    if not is_inside():
        return None
    pack = inspect.unwrap(saved_tensor_hooks()[0])
    cells = {name: cell.cell_contents for name, cell in zip(pack.__code__.co_freevars, pack.__closure__, strict=True)}
    if "frame" in cells:
        return CheckpointPass(cells["frame"], None)
    return CheckpointPass(cells["target_frame_ref"](), cells["gid"])


def _is_checkpoints(pack: Any) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"
