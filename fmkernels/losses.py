"""Penalties of the losses that have settings."""

from dataclasses import dataclass

from torch import Tensor

from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_number, check_values


@record_type
@dataclass(frozen=True, eq=False)
class PseudoHuber:
    """The penalty 2c (√(d² + c²) − c): d² for small errors and 2c |d| for large ones.

    `c` is a positive number, or a tensor along the leading axes.
    """

    c: float | Tensor

    def __post_init__(self) -> None:
        if isinstance(self.c, Tensor):
            check_values("c", self.c, 0, exclusive=True)
        else:
            check_number("c", self.c, above=0)
