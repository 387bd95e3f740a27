from collections.abc import Callable
from typing import Any

class Program:
    def __init__(
        self,
        code: bytes,
        arguments: bytes,
        launches: bytes,
        slots: bytes,
        constants: tuple[object, ...],
        input_count: int,
        object_count: int,
        skipped_keys: int,
        /,
    ) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...

def connect(
    threading: bytes,
    allocation: bytes,
    key_guard: bytes,
    thread_count: Callable[[], int],
    deliver_signals: Callable[[], None],
    profiler_globals: dict[str, Any],
    profiler_flag: str,
    profiler_range: Callable[[str], Any],
    /,
) -> None: ...
def idle_bytes() -> int: ...
