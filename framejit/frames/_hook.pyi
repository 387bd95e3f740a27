from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

class Entry:
    """Calls `function`, with `first` before the caller's arguments, and hands its frame to the runner.

    Besides `entry` and `finish`, this runner has `after_first_call()`. It may have `rest`, a bytearray whose one byte
    counts down the calls that go straight to `function`.
    """

    def __new__(cls, runner: Any, function: FunctionType | Callable[..., Any], first: Any = ..., /) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    @property
    def _framejit_runner(self) -> Any: ...

def call_intercepting(runner: Any, function: Callable[..., Any], /, *args: Any) -> Any:
    """Call `function`, and offer the frames that start meanwhile in this thread, but for its own, to the runner."""

def call_reaching_modules(runner: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same, for the outermost frames with a name from `module_entries`, and those around them that take a tensor.

    Inside such a call with an equal runner, that one goes on.
    """

def give_way(end_thread_pool: int, /) -> None:
    """Make this thread rest while jitted calls are running, until `sys.setprofile(None)`. It takes an address, or 0."""

def hurrying(function: Callable[[], Any], /) -> Any:
    """Call `function`, which waits for that thread. Meanwhile it does not rest."""

def call_users(function: Callable[..., Any], /, *args: Any) -> Any:
    """From the runner, call a piece of the user's code: signals get in, and the recursion limit is the user's again."""

def forget_caches() -> None:
    """Make every `Entry` ask its runner for a cache again."""

def is_installed() -> bool: ...
def configure(
    run_original: object,
    suspension: type,
    failure: type,
    opaque_files: tuple[str, ...],
    dynamo_callback: Callable[[], Any],
    module_entries: tuple[str, str],
    tensor_type: type,
    /,
) -> None: ...
