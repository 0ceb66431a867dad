"""The one cache. A plan stands in for a function that checks arguments and launches kernels.

Checks, coefficient arithmetic and binding take many times as long as a small kernel, and a training
loop repeats them with the same outcome. So the first call records them, and later calls are C++.
"""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from fmkernels import _C
from fmkernels._runtime.context import context
from fmkernels._runtime.recorder import ROLES, Recorder
from fmkernels._runtime.torch_private import WATCHERS

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_KEYS = 2048
# Plans under one key differ in the branches that their numbers took.
MOST_PLANS_PER_KEY = 12

cache: dict[int, tuple[Any, ...]] = {}  # by the hash of a key
_lock = threading.RLock()


def planned(function: Function) -> Function:
    """Decorates a function of positional arguments that has no effect but to launch kernels.

    It may return tensors, numbers, tuples and records. Under a compiler or a transform, for
    an argument that no key describes, or if it needs torch ops, the function itself runs.
    """

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if is_dynamo_compiling() else _run(function, arguments)

    return cast(Function, call)


def _record(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    tensors: Sequence[Tensor],
) -> Any:
    recorder = Recorder(tensors)
    try:
        # While another thread compiles, functions take their branches for a compiler.
        return recorder.fallback() if is_compiling() else recorder.record(function, arguments)
    except (TypeError, ValueError, OverflowError):
        # Run on the real arguments, the function either works or words its error in their terms.
        return recorder.fallback()


def _remember(key: int, plan: Any) -> None:
    if is_compiling():
        return
    with _lock:
        cache[key] = (*cache.pop(key, ())[1 - MOST_PLANS_PER_KEY :], plan)
        if len(cache) > MOST_KEYS:
            del cache[next(iter(cache))]


_runner = _C.Runner(cache, ROLES, _record, _remember)
_run = _runner.guarded(context, is_grad_enabled, WATCHERS)
# For a caller who has seen to the thread's state: `run_planned(function, arguments)`.
run_planned = _runner.plain()
