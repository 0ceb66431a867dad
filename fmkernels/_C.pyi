from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

LARGEST_ASSIGNMENT: int
MOST_POINT_DIMS: int

_Instruction = tuple[str, Sequence[int]]
_Port = tuple[int, int, Sequence[int], int]

_Run = Callable[[Callable[..., Any], tuple[Any, ...]], Any]

def native_method(function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...

class Plan:
    def __init__(
        self,
        reads: Sequence[int],
        constants: Sequence[Any],
        instructions: Sequence[_Instruction],
        guards: Sequence[tuple[int, bool]],
        launches: Sequence[tuple[Callable[..., Any], Sequence[int], Sequence[int]]],
        result: tuple[str, Any],
    ) -> None: ...

class Runner:
    def __init__(
        self,
        cache: dict[int, Any],
        roles: dict[type, Any],
        record: Callable[..., Plan],
        remember: Callable[[int, Any], None],
    ) -> None: ...
    def plain(self) -> _Run: ...
    def guarded(
        self,
        context: Any,
        is_grad_enabled: Callable[[], bool],
        watchers: Sequence[Callable[[], Any]],
    ) -> _Run: ...

class Buffers:
    def __init__(
        self,
        operand_bytes: Sequence[int],
        allocators: Sequence[tuple[Callable[..., Tensor] | None, tuple[Any, ...]]],
    ) -> None: ...
    def opener(self) -> Callable[..., tuple[tuple[Tensor, ...], tuple[int, ...], int]]: ...

class Pass:
    def __init__(
        self,
        formula: int,
        wide: bool,
        sizes: Sequence[int],
        kept: int,
        arrays: Sequence[tuple[int, Sequence[int], int]],
        terms: Sequence[Sequence[int]],
        results: Sequence[int],
    ) -> None: ...

class Prelude:
    def __init__(
        self,
        sizes: Sequence[int],
        loads: Sequence[_Port],
        stores: Sequence[_Port],
        numbers: int,
        instructions: Sequence[_Instruction],
    ) -> None: ...

def elementwise_launcher(
    buffers: Buffers,
    scratch_ends: Sequence[int],
    prelude: Prelude | None,
    placed_pass: tuple[Pass, Sequence[int]] | None,
    number_count: int,
    count_threads: Callable[[], int],
) -> Callable[..., tuple[Tensor, ...]]: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def select_instruction_set(name: str) -> None: ...
def assign(
    costs: NDArray[Any],
    offsets: NDArray[Any],
    tolerance: float,
    threads: int,
    points: NDArray[Any] | None,
) -> tuple[NDArray[Any], NDArray[Any]]: ...
def posterior(points: NDArray[Any], queries: NDArray[Any], threads: int) -> NDArray[Any]: ...
def row_launcher(
    kernel: str,
    buffers: Buffers,
    sizes: Sequence[int],
    width: int,
    arrays: Sequence[tuple[int, int, Sequence[int], int]],
    options: Sequence[int],
    count_threads: Callable[[], int],
) -> Callable[..., tuple[Tensor, ...]]: ...
def advise_fresh_pages(address: int, size: int) -> None: ...
