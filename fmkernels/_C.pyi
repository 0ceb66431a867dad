from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

LARGEST_ASSIGNMENT: int

class Plan:
    def __init__(
        self,
        formula: int,
        wide: bool,
        sizes: Sequence[int],
        kept: int,
        arrays: Sequence[tuple[int, Sequence[int]]],
        terms: Sequence[Sequence[int]],
        results: Sequence[int],
    ) -> None: ...

def run(
    plan: Plan,
    operands: list[Tensor],
    outputs: list[Tensor],
    scalars: list[float],
    first_indices: list[int],
    divisor: float,
    fresh: bool,
    threads: int,
) -> None: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def select_instruction_set(name: str) -> None: ...
def assign(
    costs: NDArray[Any], offsets: NDArray[Any], tolerance: float, threads: int
) -> tuple[NDArray[Any], NDArray[Any]]: ...
def posterior(points: NDArray[Any], queries: NDArray[Any], threads: int) -> NDArray[Any]: ...
