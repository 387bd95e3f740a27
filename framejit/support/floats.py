"""Python prints both signs of NaN as `nan`, but `copysign` and `signbit` can tell them apart."""

from __future__ import annotations

import math


def is_negative_nan(value: object) -> bool:
    return isinstance(value, float) and value != value and math.copysign(1, value) < 0


def exact_repr(value: object) -> str:
    return "-nan" if is_negative_nan(value) else repr(value)
