"""What autocast does with `flex_attention`."""

from __future__ import annotations

from typing import Any

import torch


def flex_attention_under_autocast(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    device_type = query.device.type
    dtype = query.dtype if query.dtype is torch.float64 else torch.get_autocast_dtype(device_type)
    with torch.autocast(device_type, enabled=False):
        return flex_attention(query.to(dtype), key.to(dtype), value.to(dtype), *options)
