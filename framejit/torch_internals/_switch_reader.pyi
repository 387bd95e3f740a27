from collections.abc import Callable
from typing import Any

def read(getters: bytes, readers: tuple[tuple[Callable[[Any], int], Any], ...], /) -> bytes: ...
