from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

LARGEST_ASSIGNMENT: int

def prepare(
    count_threads: Callable[[], int],
    formula: int,
    wide: bool,
    sizes: Sequence[int],
    kept: int,
    arrays: Sequence[tuple[int, Sequence[int]]],
    terms: Sequence[Sequence[int]],
    results: Sequence[int],
) -> Callable[[Any, list[Tensor], list[Tensor], bool], None]: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def select_instruction_set(name: str) -> None: ...
def assign(
    costs: NDArray[Any], offsets: NDArray[Any], tolerance: float, threads: int
) -> tuple[NDArray[Any], NDArray[Any]]: ...
def posterior(points: NDArray[Any], queries: NDArray[Any], threads: int) -> NDArray[Any]: ...
