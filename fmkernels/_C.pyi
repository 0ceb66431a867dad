from collections.abc import Sequence

from torch import Tensor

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
