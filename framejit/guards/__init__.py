"""Guards: where traced values came from, what was assumed of them, and the evaluator that checks it again."""

from framejit.support.tensor_layout import is_plain_tensor

__all__ = ["is_plain_tensor"]
