"""Time grids for sampling. Each is defined on the noise level, which falls from 1 to 0."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias, cast

from torch import Tensor

from fmkernels._runtime.context import is_readable
from fmkernels._runtime.precision import widest_dtype
from fmkernels.checks import check_count, check_number
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.sampling.field import Field
from fmkernels.times import shift_level

Times: TypeAlias = Sequence[float] | Sequence[Tensor]


@dataclass(frozen=True, kw_only=True)
class Grid(ABC):
    """A spacing of steps. A `shift` above 1 moves them towards the noise."""

    shift: float = 1.0

    def __post_init__(self) -> None:
        check_number("shift", self.shift, above=0)

    def times(self, steps: int, *, path: Path = LINEAR, start: float | None = None) -> list[float]:
        """steps + 1 times from `start`, by default `path`'s noise end, to its data end."""
        check_count("steps", steps)
        check_path(path)
        top = 1.0
        if start is not None:
            check_number("start", start, 0, 1)
            top = cast(float, path.noise_level(start))
            if top == 0:
                raise ValueError(f"start is {start}, the path's data end, so no step is left")
        inner: list[Any] = [self._level(step, steps) for step in range(1, steps)]
        if self.shift != 1:
            inner = [shift_level(level, self.shift) for level in inner]
        rising = path.noise_level(0.0)
        return [1.0 - top * level if rising else top * level for level in (1.0, *inner, 0.0)]

    @abstractmethod
    def _level(self, step: int, steps: int) -> float:
        """The level after `step` of `steps` steps, for neither the first nor the last time."""


@dataclass(frozen=True)
class UniformGrid(Grid):
    def _level(self, step: int, steps: int) -> float:
        return (steps - step) / steps


@dataclass(frozen=True)
class SwayGrid(Grid):
    """F5-TTS's level = 1 − u − sway (cos(πu/2) − 1 + u), for evenly spaced u."""

    sway: float = -1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        # Outside these bounds the grid is not monotonic.
        check_number("sway", self.sway, -1, 2 / (math.pi - 2))

    def _level(self, step: int, steps: int) -> float:
        u = step / steps
        return 1 - u - self.sway * (math.cos(math.pi / 2 * u) - 1 + u)


@dataclass(frozen=True)
class CosineGrid(Grid):
    """level = cos(πu/2), for evenly spaced u."""

    def _level(self, step: int, steps: int) -> float:
        return math.cos(math.pi / 2 * step / steps)


@dataclass(frozen=True)
class KarrasGrid(Grid):
    """σ = level / (1 − level), evenly spaced in σ^(1/rho) from `sigma_max` to `sigma_min`.

    The first time moves to the noise end, and a last step goes to the data end.
    """

    rho: float = 7.0
    sigma_min: float = 0.002
    sigma_max: float = 80.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rho", self.rho, above=0)
        check_number("sigma_min", self.sigma_min, above=0)
        check_number("sigma_max", self.sigma_max, above=self.sigma_min)

    def _level(self, step: int, steps: int) -> float:
        high, low = self.sigma_max ** (1 / self.rho), self.sigma_min ** (1 / self.rho)
        sigma = (high + (low - high) * step / (steps - 1)) ** self.rho
        return sigma / (1 + sigma)


def resolve_times(
    like: Tensor,
    path: Path,
    steps: int | None,
    times: Any,
    grid: Grid | None,
    start: float | None,
    default_steps: int,
) -> Times:
    """The times of a run: numbers, or scalar tensors where reading them would wait or retrace."""
    if times is None:
        if grid is not None and not isinstance(grid, Grid):
            raise TypeError(f"grid must be a grid such as fmkernels.KarrasGrid(), got {grid!r}")
        steps = default_steps if steps is None else steps
        return checked_times((grid or _UNIFORM).times(steps, path=path, start=start))
    refuse_beside("times", steps=steps, grid=grid, start=start)
    if not hasattr(times, "__len__") or getattr(times, "ndim", 1) != 1 or len(times) < 2:
        raise ValueError("times must be a flat sequence of at least two times")
    if not isinstance(times, Tensor):
        return checked_times([float(t) for t in times])
    if is_readable(times, like):
        return checked_times([float(t) for t in times.tolist()])
    return times.to(like.device, widest_dtype(like)).unbind()


def refuse_beside(name: str, **others: Any) -> None:
    for other, value in others.items():
        if value is not None:
            raise ValueError(f"{name} is the whole grid, so {other} does not go with it")


def check_on_path(field: Field, times: Times, name: str = "times") -> None:
    """Plain integration of a velocity takes any times; whatever reads the path needs [0, 1]."""
    if field.uses_schedule and not isinstance(times[0], Tensor):
        check_number(name, times[0], 0, 1)
        check_number(name, times[-1], 0, 1)


def checked_times(times: list[float], name: str = "times") -> list[float]:
    rising = times[-1] > times[0]
    for before, after in pairwise(times):
        if not 0 < (after - before if rising else before - after) < math.inf:
            raise ValueError(
                f"{name} must be finite and strictly rising or falling, "
                f"but {after} follows {before}"
            )
    return times


_UNIFORM = UniformGrid()
